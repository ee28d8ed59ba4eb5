"""Branches of a stopped stage, in its own workdir and in others. One trained workdir serves all tests."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from data_prep.loader.data_loader import DataLoader
from data_prep.shards.manifest import Manifest
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.record import inherited_reading, read_record, write_record
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.cli import app, open_workspace
from midtrain.workdir.branching.base_reading import reads_of_source, replayed
from midtrain.workdir.branching.reading import reading_of
from midtrain.workdir.lineage import Lineage
from midtrain_common.errors import MidtrainError, Stopped
from recipes.expand.runs import CheckpointRef
from tests.support.corpus import write_documents
from tests.support.project import Project

pytestmark = pytest.mark.slow

BRANCH = {"tokens": 256, "mix": {"web": 1, "math": 1}}


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def positions_read(project, name, steps):
    """Each token of those steps, as its source's first tag, its document's number and its offset there."""
    workspace = open_workspace(str(project.path), None)
    loader = DataLoader(Lineage(workspace).loader_config(workspace.runs.training[name]))
    positions = []
    for source, index in (draw for step in steps for draw in loader.draws(step)):
        dataset = loader.samplers[source].dataset
        for piece in loader.pieces(source, index):
            document = tuple(dataset.read(piece.document, piece.start - piece.offset, 3).tolist())
            positions += [(document, piece.offset + token) for token in range(piece.length)]
    return positions


@pytest.fixture(scope="module")
def first(tmp_path_factory, awkward, pools):
    """`anneal` is stopped at step 2 of 12. Then `decay` is asked for, from its step 6."""
    project = Project(tmp_path_factory.mktemp("first"), awkward["llama"], pools)
    project.change(stages={"anneal": {"tokens": 12 * 128, "save_every": "2 steps", "keep_checkpoints": 2}})
    with pytest.raises(Stopped):
        project.run(stop_after=2)
    project.change(stages={"decay": BRANCH | {"from": "anneal@step-6"}})
    project.remarks = project.json("plan")["remarks"]
    project.scripts = project.command("submit", "decay", "--dry-run", "--set", "slurm={nodes: 1, gpus_per_node: 1}")
    project.output = project.run("decay")
    return project


@pytest.fixture
def second(first, tmp_path):
    """Makes another workdir on the same documents, with a stage like `decay` from the given base."""

    def make(base, **changes):
        project = Project(tmp_path / "second", base, first.pools).change(stages={"anneal": BRANCH}, **changes)
        project.command("prepare")
        return project

    return make


def test_the_parent_is_trained_to_the_branch_and_no_further(first):
    assert "first trains 'anneal' from step 2 to there, and no further" in " ".join(first.remarks)
    assert "only to step 6 of 12" in " ".join(first.output.split())
    assert "train-anneal@step-6.sbatch" in first.scripts and "export-anneal" not in first.scripts
    assert [row["step"] for row in first.metrics()] == [1, 2, 3, 4, 5, 6]
    assert not (first.stage() / "hf").exists() and not (first.stage() / "evals.json").exists()
    assert (first.stage("decay") / "evals.json").is_file()
    positions = positions_read(first, "anneal", range(1, 7)) + positions_read(first, "decay", [1, 2])
    assert len(set(positions)) == len(positions) == 8 * 128


def test_plan_refuses_a_step_that_was_pruned(first):
    with pytest.raises(MidtrainError, match=r"step 2 of 'anneal'.* keeps anneal@step-4 \(33.3%\), anneal@step-6"):
        first.command("plan", "--set", "stages.late={from: anneal@step-2, tokens: 128, mix: {web: 1}}")


def test_a_job_with_the_recipe_of_before_keeps_what_a_branch_needs(first, tmp_path):
    copy = Project.__new__(Project)
    vars(copy).update(vars(first), folder=tmp_path, work=tmp_path / "work")
    shutil.copytree(first.work, copy.work, symlinks=True)
    copy.change(workdir=str(copy.work), stages={"late": BRANCH | {"from": "anneal@step-7"}}).run("decay")
    assert copy.metrics()[-1]["step"] == 6
    copy.change(stages={"decay": None, "late": None}).run()
    assert saved_steps(copy.stage()) == [6, 7, 10, 12]


def test_a_checkpoint_as_another_workdirs_base_trains_as_the_branch_did(first, second):
    project = second(first.stage() / "checkpoints" / "step-6")
    assert "'anneal' goes on with what 'base' has not read of math, web." in project.json("plan")["remarks"]
    project.run()
    assert project.exported() == first.exported("decay")
    reading = read_record(project.stage() / "hf")["reading"]
    assert [read["sequences"] for read in (*reading["earlier"], *reading["own"])] == [12, 12, 4, 4]
    assert "/" not in json.dumps(reading)
    card = (project.stage() / "hf" / "README.md").read_text()
    assert "### anneal@step-6\n\n768 tokens" in card and "| web | 384 |" in card
    assert "256 tokens at a length of 32, from anneal@step-6." in card


def test_a_card_names_a_base_of_midtrains_own_and_follows_eval(first, second):
    project = second(first.stage("decay") / "hf")
    project.run()
    card = project.stage() / "hf" / "README.md"
    assert ", from decay." in card.read_text()
    texts = write_documents(project.folder / "test.jsonl", [list(range(100, 120)), list(range(300, 330))])
    scores = project.change(evals={"late": {"loss": [{"files": str(texts)}]}}).json("eval")
    assert "| decay, which it began from" in card.read_text()
    assert f"| late loss: test | lower | {scores['anneal']['capabilities']['late']['loss']:.4f}" in card.read_text()


@pytest.mark.parametrize("kind", ["export", "converted", "soup"])
def test_no_token_is_read_again_from_any_kind_of_base(first, second, tmp_path, kind):
    base = first.stage("decay") / "hf" if kind == "export" else tmp_path / "base"
    if kind == "converted":
        command("convert", first.stage("decay") / "hf", "--to", "megatron", "--out", base)
    elif kind == "soup":
        command("soup", "anneal@step-4", "decay", "--recipe", first.path, "--out", base)
    project = second(base, train={"seq_len": 16, "packing": "best_fit"})
    sources = project.recipe["sources"]
    sources["renamed"] = sources.pop("math")
    project.recipe["stages"]["anneal"] = {"tokens": 40 * 128, "mix": {"web": 1, "renamed": 1}}
    project.command("prepare")
    before = {*positions_read(first, "anneal", range(1, 7)), *positions_read(first, "decay", [1, 2])}
    assert not before & set(positions_read(project, "anneal", range(1, 41)))


def test_the_soup_command_takes_checkpoints_by_name(first, tmp_path):
    folders = [first.stage() / "checkpoints" / f"step-{step}" for step in (6, 4)]
    command("soup", *folders, "--weights", "3,1", "--out", tmp_path / "folders")
    command(
        "soup", "anneal@step-6", "--last", 2, "--weights", "3,1", "--recipe", first.path, "--out", tmp_path / "names"
    )
    by_folder, by_name = (load_file(tmp_path / name / "model.safetensors") for name in ("folders", "names"))
    assert all(tensor.equal(by_name[key]) for key, tensor in by_folder.items())
    history = read_record(tmp_path / "names")["history"]
    assert {entry["name"]: entry["tokens"] for entry in history} == {"anneal@step-6": 768, "anneal@step-4": 512}
    with pytest.raises(MidtrainError, match=r"no checkpoint of step 8\. It keeps anneal@step-4"):
        command("soup", "anneal@step-8", "decay", "--recipe", first.path, "--out", tmp_path / "none")
    with pytest.raises(MidtrainError, match="Give --recipe"):
        command("soup", "anneal@step-4", "anneal@step-6", "--out", tmp_path / "none")


def test_plan_says_which_source_was_built_otherwise(first, second, tmp_path):
    other_files = write_documents(tmp_path / "fewer.jsonl", first.documents["math"][1:])
    project = second(first.stage("decay") / "hf", sources={"math": {"files": str(other_files)}})
    remarks = " ".join(project.json("plan")["remarks"])
    assert "has not read of web." in remarks and "'anneal' begins 'math' anew" in remarks


def test_a_stage_that_began_from_an_older_record_keeps_its_batches(first, second, tmp_path):
    base = shutil.copytree(first.stage("decay") / "hf", tmp_path / "base")
    record = open_checkpoint(base).record
    write_record(base, {key: value for key, value in record.items() if key != "reading"})
    project = second(base)
    assert "has read math, web before midtrain recorded" in " ".join(project.json("plan")["remarks"])
    with pytest.raises(Stopped):
        project.run(stop_after=1)
    batches = positions_read(project, "anneal", [1, 2])
    write_record(base, record)
    assert positions_read(project, "anneal", [1, 2]) == batches
    assert "keeps its batches" in " ".join(project.json("plan")["remarks"])


def test_a_sweep_added_later_follows_an_amended_parent(new_project):
    """The parent's mix moves, and is amended with its length and rate in the very command that adds the sweep."""
    project = new_project("llama")
    ramp = {"0%": {"web": 1}, "100%": {"math": 1}}
    anneal = {"tokens": 8 * 512, "batch_tokens": 512, "mix": ramp, "save_every": "2 steps", "keep_checkpoints": 9}
    project.recipe["stages"]["anneal"] = anneal
    project.change(data={"holdout_tokens": 100}, evals={"code": {"loss": "code"}})
    with pytest.raises(Stopped):
        project.run(stop_after=4)
    anneal = project.recipe["stages"]["anneal"]
    anneal |= {"tokens": 10 * 512, "mix": {"0%": {"math": 1}, "100%": {"web": 3, "math": 1}}, "lr": {"peak": 5e-4}}
    project.change(stages={"timing": {"from": "anneal", "sweep": {"data": "code", "starts": "step-2", "shares": 0.5}}})
    project.run("anneal", "timing-control", "--amend")
    parent = project.metrics()
    control = project.metrics("timing-control")
    assert [row["lr"] for row in control] == [row["lr"] for row in parent[2:]] and len(control) == 8
    for ours, theirs in zip(control, parent[2:], strict=True):
        since_start = {name: count - parent[1]["sequences"][name] for name, count in theirs["sequences"].items()}
        assert ours["sequences"] == pytest.approx(since_start, abs=1)

    def sweep_plan():
        steps = project.json("plan")["steps"]
        return [(step["state"], step["steps"], step["sources"]) for step in steps if step["name"].startswith("timing")]

    planned = sweep_plan()
    assert [state for state, _, _ in planned] == ["done", "to do", "to do"]
    project.recipe["stages"]["anneal"] |= {"tokens": 11 * 512, "mix": {"web": 1}}
    project.run("anneal", "--amend")
    assert sweep_plan() == planned


def test_a_replay_gives_the_position_of_a_lineage_with_seeds_soups_and_epochs(project):
    stages = {
        "anneal": {"tokens": 60 * 128, "seeds": [1, 2]},
        "merged": {"soup": ["anneal", "anneal-seed1@step-9"]},
        "long": {"from": "merged", "tokens": 50 * 128, "seq_len": 64, "packing": "best_fit", "mix": {"web": 1}},
    }
    project.change(stages=stages, sources={"web": {"max_epochs": 9}}).command("prepare")
    workspace = open_workspace(str(project.path), None)
    lineage = Lineage(workspace)
    reading = inherited_reading([{"reading": reading_of(lineage, workspace.runs.by_name["long"])}])
    for name in ("web", "math"):
        manifest = Manifest.read(workspace.shards(name))
        state = replayed(reads_of_source(reading, manifest), workspace.shards(name))
        expected = lineage.progress(CheckpointRef("long"))[manifest.own_hash]
        positions = np.arange(manifest.train_tokens)
        assert state.tokens == expected.tokens > 0
        assert np.array_equal(state.counts.at(positions), expected.counts.at(positions))
