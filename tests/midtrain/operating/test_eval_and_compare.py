"""`midtrain eval` and `midtrain compare`, on one stage that was stopped after its second checkpoint."""

import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from scipy import stats

from megatron_ext.checkpoint.needed_steps import read_needed_steps
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.cli import open_workspace
from midtrain.scoring.evaluator import Evaluator
from midtrain_common.errors import MidtrainError, Stopped
from tests.support.corpus import EOD, write_documents, write_word_tokenizer
from tests.support.models import load
from tests.support.project import Project

pytestmark = pytest.mark.slow

DOCUMENTS = [[700 + number, *range(100 + number, 110 + number)] for number in range(12)]


def document_losses(folder):
    """By transformers."""
    documents = [[*ids, EOD] for ids in DOCUMENTS]
    model = load(folder)
    with torch.no_grad():
        return [model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item() for ids in documents]


def models_only(folder, base, pools):
    project = Project(folder, base, pools)
    evals = {"math": {"loss": [{"files": str(write_documents(folder / "test.jsonl", DOCUMENTS))}]}}
    project.recipe = {"workdir": str(project.work), "base": str(base), "evals": evals}
    return project


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, awkward, pools):
    project = Project(tmp_path_factory.mktemp("stopped"), awkward["olmo3"], pools)
    texts = write_documents(project.folder / "test.jsonl", DOCUMENTS)
    project.change(
        data={"holdout_tokens": 300},
        train={"save_every": "2 steps"},
        stages={"anneal": {"tokens": 1024}},
        evals={"math": {"loss": [{"files": str(texts)}]}},
    )
    with pytest.raises(Stopped):
        project.run(stop_after=4)
    checkpoint = project.stage() / "checkpoints" / "step-4"
    export = project.folder / "converted"
    from midtrain.checkpoint_io import OutputOptions
    from midtrain.commands.convert import convert

    convert(str(checkpoint), OutputOptions(export, "hf", None, None, None))
    return SimpleNamespace(project=project, checkpoint=checkpoint, export=export, base=awkward["olmo3"])


def math_loss(scores):
    return scores["capabilities"]["math"]["loss"]


def no_scoring():
    return mock.patch.object(Evaluator, "score", side_effect=AssertionError("It was scored again."))


def test_a_stopped_stage_is_scored_beside_a_run_once_and_as_transformers_does(stopped):
    project = stopped.project
    held = []
    score = Evaluator.score

    def score_and_look(self, *arguments):
        held.append(read_needed_steps(project.work / "needed" / "anneal"))
        score(self, *arguments)

    with open_workspace(str(project.path), None).locked(), mock.patch.object(Evaluator, "score", score_and_look):
        scores = project.json("eval", "anneal@step-4")["anneal@step-4"]
    assert math_loss(scores) == pytest.approx(sum(document_losses(stopped.export)) / len(DOCUMENTS), abs=1e-4)
    assert held == [{4}] and not read_needed_steps(project.work / "needed" / "anneal")
    assert saved_steps(project.stage()) == [2, 4] and len(project.metrics()) == 4
    with no_scoring():
        assert project.json("eval", stopped.checkpoint) == {"anneal@step-4": scores}
        assert f"{math_loss(scores):.4f}" in project.command("eval", "anneal@50%")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("anneal", "has not finished.*anneal@step-2"),
        ("anneal@step-3", "no checkpoint of step 3.*anneal@step-4"),
        ("anneal@step-6", "no checkpoint of step 6"),
        ("aneal", "no stage 'aneal'"),
        ("/no/such/model", "no such folder"),
    ],
)
def test_a_model_that_is_not_there_is_refused(stopped, model, message):
    with pytest.raises(MidtrainError, match=message):
        stopped.project.command("eval", model)


def test_a_folder_is_scored_by_its_content_and_refused_with_another_tokenizer(stopped, tmp_path):
    project = stopped.project
    folder = shutil.copytree(stopped.export, tmp_path / "model")
    scores = project.json("eval", folder, "anneal@step-4", "base")
    assert scores[str(folder)]["heldout_loss"] == pytest.approx(scores["anneal@step-4"]["heldout_loss"])
    shutil.rmtree(folder)
    shutil.copytree(stopped.base, folder)
    assert math_loss(project.json("eval", folder)[str(folder)]) == math_loss(scores["base"])
    write_word_tokenizer(folder, words=990)
    with pytest.raises(MidtrainError, match="its tokenizer is not the recipe's"):
        project.command("eval", folder)


def test_compare_gives_the_paired_t_interval_of_transformers_losses(stopped):
    comparison = stopped.project.json("compare", "base", "anneal@step-4")
    rows = {row["name"]: row for row in comparison["measures"]}
    assert {"heldout_loss/web", "heldout_loss/math", "heldout_loss/code", "heldout_loss/(mean of 3)"} < rows.keys()
    (row,) = (row for name, row in rows.items() if name.startswith("math/loss"))
    expected = stats.ttest_rel(document_losses(stopped.export), document_losses(stopped.base)).confidence_interval()
    assert row["interval"] == pytest.approx(list(expected), abs=1e-4)
    assert row["paired"]
    assert "95% interval" in stopped.project.command("compare", "base", "anneal@step-4")


def test_a_recipe_of_models_and_evaluations_runs_and_is_compared_across_workdirs(stopped, tmp_path, pools):
    other = models_only(tmp_path, stopped.export, pools)
    other.command("plan")
    other.run()
    with no_scoring():
        loss = math_loss(other.json("eval")["base"])
        assert f"{loss:.3f}" in other.command("status")
    other.command("report")
    assert f"{loss:.3f}" in (other.work / "report.html").read_text()

    def math_row(name):
        comparison = stopped.project.json("compare", "base", name)
        assert any("Only 'base' is scored on heldout_loss/web" in note for note in comparison["notes"])
        (row,) = comparison["measures"]
        return row

    # The two recipes cut text to other lengths, and no document is that long.
    paired = math_row(f"{other.path}:base")
    assert paired["paired"] and paired["b"] == pytest.approx(loss)
    assert math_row(other.stage("base")) == paired

    other.change(evals={"math": {"limit": 11}})
    with pytest.raises(MidtrainError, match="not scored yet"):
        math_row(f"{other.path}:base")
    other.command("eval")
    unpaired = math_row(f"{other.path}:base")
    assert (unpaired["paired"], unpaired["better"], unpaired["note"]) == (False, None, "other text")
    assert unpaired["items"] == [12, 11]
