"""Reading a state never writes, and the report's page decides nothing."""

import shutil

import pytest

from midtrain.cli import open_workspace
from midtrain.graph.build import build_graph
from midtrain.graph.node import RunContext
from midtrain.graph.scope import Scope
from tests.support.corpus import tagged_documents, write_documents
from tests.support.project import Project

READING_COMMANDS = [["status"], ["plan"], ["submit", "--dry-run"], ["explain", "anneal", "--step", 1]]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, awkward, pools):
    project = Project(tmp_path_factory.mktemp("finished"), awkward["olmo3"], pools)
    texts = write_documents(project.folder / "test.jsonl", tagged_documents(5, 4))
    evals = {"skill": {"loss": [{"files": str(texts)}], "guard": {"tolerance": 9}}, "extra": {"loss": "code"}}
    anneal = {"tokens": 256, "gate": {"short_loss": 9}}
    project.change(evals=evals, data={"holdout_tokens": 100}, stages={"anneal": anneal}).run()
    return project


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    """A copy of the finished workdir, on a machine without Slurm."""
    monkeypatch.setattr("slurm.queue.answers", lambda: False)
    monkeypatch.setattr("midtrain.views.queue_status.shutil.which", lambda _: None)
    copy = Project.__new__(Project)
    vars(copy).update(vars(finished), folder=tmp_path, work=tmp_path / "work")
    shutil.copytree(finished.work, copy.work, symlinks=True)
    return copy.change(workdir=str(copy.work))


def snapshot(project):
    """Every file and folder, but for the locks and the scripts that a dry run is there to write."""
    paths = (
        path for path in project.work.rglob("*") if not {".locks", "slurm"} & set(path.parts[len(project.work.parts) :])
    )
    return {path: path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def drop_an_evaluation(project):
    project.change(evals={"extra": None})


def tighten_a_guard(project):
    project.change(evals={"skill": {"guard": {"tolerance": 1e-9}}})


def add_a_stage(project):
    project.change(stages={"more": {"from": "anneal", "tokens": 128, "mix": {"web": 1}}})


def add_a_source(project):
    path = write_documents(project.folder / "new.jsonl", tagged_documents(6, 20))
    project.change(sources={"new": {"files": str(path)}})


def lose_the_summaries(project):
    for path in [*project.work.glob("stages/*/evals.json"), *project.work.glob("stages/*/guards.json")]:
        path.unlink()


@pytest.mark.parametrize("change", [drop_an_evaluation, tighten_a_guard, add_a_stage, add_a_source, lose_the_summaries])
def test_commands_that_read_leave_the_workdir_as_it_is(project, change):
    change(project)
    before = snapshot(project)
    for command in READING_COMMANDS:
        project.command(*command)
        assert snapshot(project) == before, command


def test_a_summary_that_is_out_of_date_needs_no_job(project):
    drop_an_evaluation(project)
    assert "Nothing to submit" in project.command("submit", "--dry-run")
    assert "Nothing to do" in project.run()
    assert "extra" not in (project.stage() / "evals.json").read_text()


def test_decision_nodes_write_decisions_and_the_report_node_only_its_page(project):
    (guards := project.stage() / "guards.json").unlink()
    (project.work / "report.html").unlink()
    before = snapshot(project)
    workspace = open_workspace(str(project.path), [])
    graph = build_graph(Scope(workspace, workspace.runs.needed_for([])))
    graph["report"].run(RunContext(graph.nodes))
    after = snapshot(project)
    assert after.pop(project.work / "report.html") and after == before
    project.command("report")
    assert guards.is_file()
