"""A new kind of node takes one file and its key in the schema. Both runners then run it as they are."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from midtrain_common.installation import OWN_PACKAGES, ROOT
from tests.slurm.test_cluster import TWO_NODES, jobs, until
from tests.support.corpus import write_documents

SCHEMA_ANCHOR = "    workdir: Path\n"
NEW_KEY = '    census: list[str] = []\n    """The sources whose tokens are counted."""\n'


@pytest.fixture
def midtrain(project, tmp_path):
    """Runs a command of a copy of midtrain that has the new kind, on a recipe that uses it."""
    code = tmp_path / "code"
    for package in OWN_PACKAGES:
        shutil.copytree(ROOT / package, code / package)
    shutil.copy(Path(__file__).with_name("new_kind.py"), code / "midtrain/graph/nodes/census.py")
    schema = code / "recipes/schema/recipe.py"
    schema.write_text(schema.read_text().replace(SCHEMA_ANCHOR, NEW_KEY + SCHEMA_ANCHOR))
    project.change(census=["web"], sources={"math": None, "code": None}, stages={"anneal": None}, slurm=TWO_NODES)

    def command(name):
        arguments = [sys.executable, "-P", "-m", "midtrain", name, str(project.path)]
        environment = os.environ | {"PYTHONPATH": str(code)}
        result = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return command


def census(project):
    """The job that counted, after checking the count."""
    saved = json.loads((project.work / "data/web/census.json").read_text())
    assert saved["tokens"] == sum(len(ids) + 1 for ids in project.documents["web"])
    return saved["job"]


def test_it_is_planned_and_runs_on_this_machine_once_for_each_build(project, midtrain):
    assert "Note: The tokens of 'web' are still to be counted." in midtrain("plan")
    midtrain("prepare")
    assert census(project) is None
    assert "Nothing to do" in midtrain("prepare")

    project.documents["web"] = project.documents["web"][:-1]
    shorter = write_documents(project.folder / "shorter.jsonl", project.documents["web"])
    project.change(sources={"web": {"files": str(shorter)}})
    midtrain("prepare")
    assert census(project) is None


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_it_runs_on_slurm_once(project, midtrain):
    assert "census-web" in midtrain("submit")
    until(lambda: not jobs(project))
    assert census(project).startswith("census-web.")
    assert "Nothing to submit" in midtrain("submit")
