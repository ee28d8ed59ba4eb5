import os
import subprocess

import pytest

from midtrain_common.errors import MidtrainError
from midtrain_common.private_files import write_recipe
from tests.slurm.test_scripts import HOSTILE, scripts

ENV = {"TYPED": "canary-typed", "FROM_VARIABLE": "${CANARY}", "AWKWARD": f"canary {HOSTILE}\nsecond line"}
# Each notes its command line and runs what follows its options. The container starts with an environment of its own.
LAUNCHER = """#!/bin/bash
printf '%s\\n' "$@" >>"$(dirname "$0")/command-lines"
until [[ $1 == /bin/sh || $1 == apptainer ]]; do shift; done
exec env -i PATH="$PATH" TYPED=from-the-image "$@"
"""
PYTHON = """#!/bin/sh
printf '%s\\n' "$@" >>"$(dirname "$0")/command-lines"
env -0 >"$(dirname "$0")/environment"
"""


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("runtime", [None, "pyxis", "apptainer"])
def test_values_reach_the_task_through_private_files_alone(project, tmp_path, monkeypatch, usual_umask, runtime):
    (tools := tmp_path / "bin").mkdir()
    for name, text in {"srun": LAUNCHER, "apptainer": LAUNCHER, "python": PYTHON, "scontrol": "#!/bin/sh\n"}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    (tmp_path / "site.yaml").write_text("env: {OF_SITE: canary-site}")
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n", "PATH": f"{tools}:{os.environ['PATH']}"}
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CANARY", "canary-variable")
    slurm = {"env": ENV, "python": str(tools / "python"), "site": str(tmp_path / "site.yaml")}
    slurm["container"] = runtime and {"runtime": runtime, "image": "image"}
    project.change(slurm=slurm, stages={"anneal": {"slurm": {"env": {"OF_STAGE": "canary-stage"}}}})
    script = scripts(project)["train-anneal"]
    expected = ENV | {"FROM_VARIABLE": "canary-variable", "OF_SITE": "canary-site", "OF_STAGE": "canary-stage"}
    for restarts in "01":
        subprocess.run(["bash", script], env=job | {"SLURM_RESTART_COUNT": restarts}, check=True, timeout=30)
        seen = dict(entry.split("=", 1) for entry in (tools / "environment").read_text().split("\0") if entry)
        (tools / "environment").unlink()
        assert expected.items() <= seen.items() and seen["PYTHONPATH"] == str(script.parent / "code")
    assert "canary" not in (tools / "command-lines").read_text() + project.command("plan", "--json")
    holders = [path for path in project.work.rglob("*") if path.is_file() and b"canary-" in path.read_bytes()]
    assert {path.suffix for path in holders} == {".env", ".json"}
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}


@pytest.mark.parametrize(
    ("written", "mode"),
    [
        ({"slurm": {"nodes": 2}}, 0o644),
        ({"slurm": {"env": ENV}}, 0o600),
        ({"stages": {"a": {"slurm": {"env": ENV}}}}, 0o600),
    ],
)
def test_a_copy_of_a_recipe_is_private_if_it_sets_variables(tmp_path, usual_umask, written, mode):
    write_recipe(tmp_path / "copy.yaml", b"text", written)
    assert [(path.read_text(), path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("text", mode)]


@pytest.mark.parametrize("value", ["{A: canary, A: canary}", '{A: "canary}', "{A: [canary]}", "A=canary"])
def test_an_error_quotes_no_value(project, value):
    with pytest.raises(MidtrainError, match=r"slurm\.env") as caught:
        project.command("plan", "--set", f"slurm.env={value}")
    assert "canary" not in str(caught.value)
