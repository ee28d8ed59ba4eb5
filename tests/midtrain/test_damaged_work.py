"""Damage that was once read as the truth, or that ended in a traceback. `tests/faults` looks for more."""

import json
import os
import shutil
import threading
from unittest import mock

import pytest

from data_prep.tokenization.folders import checksums_path, is_whole, write_unless_whole
from evals.backends.specs import Batch
from evals.harness.journal import AnswerJournal
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.stage_folder import drop_metrics_after, last_metrics
from megatron_ext.curves.dashboards import TensorBoardRun
from megatron_ext.curves.eval_rows import add_eval_row, read_eval_rows
from midtrain_common.errors import Damaged, Stopped
from midtrain_common.spares import keep_spare, pieces_of
from tests.support.project import Project


def replace_in(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new, 1))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, awkward, pools):
    """Each test leaves it whole."""
    project = Project(tmp_path_factory.mktemp("finished"), awkward["llama"], pools)
    project.change(data={"holdout_tokens": 60}, evals={"web": {"loss": "web", "guard": {"tolerance": 9}}})
    project.change(stages={"anneal": {"tokens": 256, "save_every": "1 steps", "eval_every": "1 steps"}}).run()
    return project


def test_a_run_mends_its_logs_its_record_its_decisions_and_a_card(finished):
    names = ("metrics.jsonl", "evals.jsonl", "stage.json", "guards.json", "hf/README.md")
    *records, guards, card = paths = [finished.stage() / name for name in names]
    contents = [path.read_bytes() for path in paths]
    for path in records:
        flip_a_bit(path)
    os.truncate(guards, 9)
    replace_in(card, b"## Scores", b"## Scorez")
    assert finished.run().count("was mended") == 3
    assert [path.read_bytes() for path in paths] == contents


def test_a_run_mends_a_spare_and_the_summary_of_a_checkpoint(finished):
    finished.command("eval", "anneal@step-1")
    paths = [finished.stage() / "evals-step-1.json", pieces_of(finished.stage() / "stage.json")[0].path]
    contents = [path.read_bytes() for path in paths]
    for path in paths:
        flip_a_bit(path)
    assert "mended from the stored scores" in finished.run()
    assert [path.read_bytes() for path in paths] == contents


def test_only_the_journal_of_a_complete_score_is_deleted(finished):
    scores = finished.stage() / "scores"
    complete, open_ = next(scores.glob("*.json")).with_suffix(".0.answers"), scores / "other.0.answers"
    complete.touch()
    open_.touch()
    (finished.stage() / "evals.json").unlink()
    finished.run()
    assert list(scores.glob("*.answers")) == [open_]
    open_.unlink()


def test_damage_that_no_node_would_read_is_named_with_its_remedy(finished, tmp_path):
    stage = finished.stage()
    shutil.copytree(stage, tmp_path / "copy")
    flip_a_bit(stage / "checkpoints/step-1/__0_0.distcp")
    flip_a_bit(stage / "checkpoints/step-2/__0_0.distcp")
    replace_in(stage / "hf/README.md", b"library_name", b"library_same")
    first, last, card = (line for line in finished.run().splitlines() if "damaged" in line)
    assert "--restart anneal" in first and f"delete {stage / 'hf'}" in last and "README.md is edited or" in card
    flip_a_bit(stage / "hf/model.safetensors")
    assert "model.safetensors has changed" in finished.run()
    (stage / "hf/config.json").write_text("{")
    with pytest.raises(Damaged, match=f"delete {stage / 'hf'}"):
        open_checkpoint(stage / "hf")
    # A copy has new times, and the same bytes.
    shutil.copytree(tmp_path / "copy", stage, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (stage / "hf/README.md").unlink()
    assert "damaged" not in finished.run()
    assert (stage / "hf/README.md").read_bytes() == (tmp_path / "copy/hf/README.md").read_bytes()


def test_an_arms_checkpoints_are_deleted_though_a_kill_comes_just_after_its_export(tmp_path, awkward, pools):
    project = Project(tmp_path, awkward["llama"], pools)
    screen = {"microanneal": {"anchor": "web", "candidates": ["math"]}, "tokens": 128, "seeds": [1]}
    project.change(data={"holdout_tokens": 60}, evals={"math": {"loss": "code"}})
    project.change(stages={"anneal": None, "screen": screen})
    with mock.patch("midtrain.graph.nodes.train.remove_folder", side_effect=Stopped), pytest.raises(Stopped):
        project.run()
    (left,) = project.work.glob("stages/*/checkpoints")
    assert (left.parent / "hf").is_dir()
    project.run()
    assert not list(project.work.glob("stages/*/*checkpoints*"))


def test_a_damaged_line_after_the_last_save_is_not_taken_for_an_earlier_step(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text(saved := '{"step": 1}\n{"step": 2}\n')
    keep_spare(path)
    path.write_text(saved.replace("1", "0") + '{"step": 1}\n\0\0\0\n')
    assert last_metrics(tmp_path) == {"step": 1}
    drop_metrics_after(tmp_path, 2)
    assert path.read_text() == saved


def test_a_new_row_of_scores_does_not_make_damage_lasting(tmp_path):
    rows = [{"step": step, "tokens": 1, "heldout_loss": {"web": 2.5}, "capabilities": {}} for step in (1, 2)]
    add_eval_row(tmp_path, rows[0])
    replace_in(tmp_path / "evals.jsonl", b"2.5", b"2.4")
    add_eval_row(tmp_path, rows[1])
    assert read_eval_rows(tmp_path) == rows


def test_a_damaged_answer_is_asked_for_again(tmp_path):
    journal = AnswerJournal(tmp_path / "score.json")
    for key in "ab":
        journal.add(0, Batch(**dict.fromkeys(Batch.__dataclass_fields__) | {"keys": [key]}), [[-2.5, False]])
    replace_in(tmp_path / "score.0.answers", b"2.5", b"2.4")
    assert journal.read() == {"b": (-2.5, False)}


def test_a_damaged_tokenizer_is_written_again(tmp_path):
    def write(folder):
        (folder / "tokenizer.json").write_text(json.dumps({"a": 1}))

    write_unless_whole(folder := tmp_path / "trained", write)
    replace_in(folder / "tokenizer.json", b"1", b"0")
    assert not is_whole(folder)
    write_unless_whole(folder, write)
    assert is_whole(folder) and json.loads((folder / "tokenizer.json").read_text()) == {"a": 1}
    checksums = (path := checksums_path(folder)).read_bytes()
    flip_a_bit(path)
    write_unless_whole(folder, write)
    assert path.read_bytes() == checksums


def test_tensorboard_is_written_at_once_and_by_no_thread(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    threads = set(threading.enumerate())
    runs = []
    for first_step, loss in ((1, 3.0), (2, 2.0)):
        runs.append(TensorBoardRun(tmp_path, first_step))
        for step in range(first_step, 4):
            runs[-1].log({"step": step, "loss": loss})
    assert set(threading.enumerate()) <= threads
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in points] == [(1, 3), (2, 2), (3, 2)]
    for run in runs:
        run.close()
