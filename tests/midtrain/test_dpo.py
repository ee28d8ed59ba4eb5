"""The DPO probe through the command line."""

import json
import math
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.runners.submission import Submission
from midtrain_common.errors import MidtrainError, Stopped
from tests.support.corpus import write_jsonl
from tests.support.models import save_awkward
from tests.support.pairs import pair_rows, pair_source
from tests.support.project import Project

RUN = "prefer-base"
ROWS = pair_rows(100)


def with_probe(project, **settings):
    del project.recipe["sources"]["math"], project.recipe["sources"]["code"]
    stage = {"dpo": {"data": "pairs", "batch_pairs": 4}, "lr": {"peak": 1e-3}, "save_every": "4 steps"}
    project.change(
        sources={"web": {"role": "anchor"}, "pairs": pair_source(project.folder / "pairs.jsonl", ROWS)},
        data={"holdout_tokens": 600},
        stages={"anneal": None, "prefer": stage},
    )
    return project.change(stages={"prefer": settings})


def outcome(project):
    results = [(project.stage(RUN) / name).read_text() for name in ("preferences.json", "figures.json")]
    return project.exported(RUN), results, [row | {"tokens_per_second": 0} for row in project.metrics(RUN)]


def batch_ids(project, step):
    sequences = project.json("explain", RUN, "--step", step)["sequences"]
    return [document["id"] for sequence in sequences for document in sequence["documents"]]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, awkward, pools):
    """A finished probe that tests compare with, and must not change."""
    project = with_probe(Project(tmp_path_factory.mktemp("unbroken"), awkward["olmo3"], pools))
    project.output = project.run()
    return project


@pytest.mark.slow
def test_it_learns_a_preference_in_one_epoch_and_reports_it(unbroken):
    held_out = json.loads((unbroken.stage(RUN) / "preferences.json").read_text())["pairs"]
    rows = unbroken.metrics(RUN)
    assert len(rows) == (len(ROWS) - len(held_out)) // 4 == unbroken.json("plan")["steps"][0]["steps"]
    trained = [name for row in rows for name in batch_ids(unbroken, row["step"])]
    assert len({*trained, *(pair["id"] for pair in held_out)}) == 4 * len(rows) + len(held_out)
    assert rows[0]["loss"] == math.log(2)
    lengths = {row["id"]: len(" ".join([row["prompt"]] * 2 + [row["chosen"], row["rejected"]]).split()) for row in ROWS}
    assert (
        rows[-1]["tokens"] == sum(lengths[name] + 2 for name in trained) == unbroken.json("plan")["steps"][0]["tokens"]
    )

    result = json.loads((unbroken.stage("prefer") / "probe.json").read_text())["models"]["base"]
    margins = [pair["margin"] for pair in held_out]
    assert len(margins) > 10 and result["figures"]["preference_accuracy"] > 0.9
    assert result["figures"]["preference_margin"] == pytest.approx(sum(margins) / len(margins))
    assert result["anchor_loss"] != result["anchor_loss_before"]
    for text in (unbroken.output, unbroken.command("status"), (unbroken.work / "report.html").read_text()):
        assert "after DPO" in text and f"{result['figures']['preference_margin']:.3f}"[:-1] in text
    margin = [
        line.split("│")[0].strip()
        for line in unbroken.command("show", "pairs", "--count", 1).splitlines()
        if "│" in line
    ]
    assert margin == ["prompt", "chosen", "prompt", "reject"]
    assert "Nothing to do" in unbroken.run()


@pytest.mark.slow
@pytest.mark.parametrize(
    "parallel",
    [{}, *(pytest.param({key: 2}, marks=pytest.mark.exhaustive) for key in ("tensor", "pipeline", "context"))],
    ids=str,
)
def test_two_ranks_match_one(unbroken, project, parallel):
    with pytest.raises(Stopped):
        with_probe(project, parallel=parallel).run(ranks=2, stop_after=5)
    assert project.curve(RUN) == pytest.approx(unbroken.curve(RUN)[:10], rel=1e-4, abs=1e-4)


@pytest.mark.slow
def test_lost_and_damaged_scores_of_the_reference_are_made_again_by_the_starting_model(unbroken, project):
    with pytest.raises(Stopped):
        with_probe(project).run(stop_after=5)
    first, second, third = sorted((project.stage(RUN) / "reference").iterdir())
    first.unlink()
    second.write_bytes(second.read_bytes()[:-40])
    third.write_bytes(third.read_bytes()[:200] + b"?" + third.read_bytes()[201:])
    assert "resuming from step 5" in project.run()
    assert outcome(project) == outcome(unbroken)


@pytest.mark.slow
def test_a_probe_that_is_killed_ends_as_an_unbroken_one(unbroken, project):
    stage = with_probe(project).stage(RUN)

    def scores():
        return {path: path.stat().st_mtime_ns for path in stage.glob("reference/*.npz")}

    def kill_when(has_come):
        command = [sys.executable, "-m", "midtrain", "run", project.path]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
            while not has_come():
                assert process.poll() is None
                time.sleep(0.005)
            for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
                victim.kill()

    project.command("prepare")
    kill_when(scores)
    first_scores = scores()
    assert len(first_scores) < 3 and not (stage / "metrics.jsonl").exists(), "the kill must hit the reference's pass"
    kill_when(lambda: saved_steps(stage))
    all_scores = scores()
    assert not (stage / "figures.json").exists() and first_scores.items() < all_scores.items()
    assert "resuming from step" in project.run()
    assert outcome(project) == outcome(unbroken) and scores() == all_scores


@pytest.mark.exhaustive
def test_experts_in_bf16_start_at_no_margin_and_can_be_rewound(tmp_path, pools):
    project = Project(tmp_path / "project", save_awkward(tmp_path / "base", "olmoe"), pools)
    with_probe(project, precision="bf16", parallel={"expert": 2}, dpo={"pairs": 32}).run(ranks=2)
    rows = project.metrics(RUN)
    assert rows[0]["probe"]["margin"] == 0 and rows[0]["balance_loss"] > 0 and rows[-1]["probe"]["margin"] > 0
    left_out = batch_ids(project, 5)
    project.command("rewind", RUN, "--step", 4, "--skip-steps", "5-5")
    num_files = len(list((project.stage(RUN) / "reference").iterdir()))
    project.run(ranks=2)
    assert not set(left_out) & {name for step in range(1, 9) for name in batch_ids(project, step)}
    assert len(list((project.stage(RUN) / "reference").iterdir())) == num_files + 1, "other batches are scored anew"


@pytest.mark.exhaustive
def test_a_started_probe_keeps_its_length_and_skips_pairs_that_a_new_benchmark_has(unbroken, project):
    with pytest.raises(Stopped):
        with_probe(project).run(stop_after=5)
    by_id = {row["id"]: row for row in ROWS}
    steps = range(6, len(unbroken.metrics(RUN)) + 1)
    coming = [(step, name) for step in steps for name in batch_ids(project, step) if len(by_id[name]["prompt"]) > 50][
        :4
    ]
    items = [{"question": by_id[name]["prompt"]} for _, name in coming]
    path = write_jsonl(project.folder / "items.jsonl", items)
    project.change(data={"decontaminate": [{"name": "new", "files": str(path)}]})
    assert "skips 4 documents of 'pairs'" in project.run()
    assert all(name not in batch_ids(project, step) for step, name in coming)
    assert len(project.metrics(RUN)) == len(unbroken.metrics(RUN))
    project.run("--restart", "prefer")
    assert len(project.metrics(RUN)) == len(unbroken.metrics(RUN)) - 1


@pytest.mark.parametrize(
    "lost",
    [pytest.param("held-out tokens", marks=pytest.mark.slow), pytest.param("training", marks=pytest.mark.exhaustive)],
)
def test_a_model_that_is_added_later_is_not_probed_on_other_pairs(project, lost):
    with_probe(project, dpo={"pairs": 4}).run()

    def held_out(run):
        return [pair["id"] for pair in json.loads((project.stage(run) / "preferences.json").read_text())["pairs"]]

    before = held_out(RUN)
    rows = [row for row in ROWS if (row["id"] in before) != (lost == "training")]
    item = {"question": max((row["prompt"] for row in rows), key=len)}
    benchmark = {"name": "new", "files": str(write_jsonl(project.folder / "items.jsonl", [item]))}
    stages = {"anneal": {"tokens": 128, "mix": {"web": 1}}, "prefer": {"from": ["base", "anneal"]}}
    project.change(data={"decontaminate": [benchmark]}, stages=stages)
    with pytest.raises(MidtrainError, match=rf"(?s)other data than '{RUN}'.*pairs: \d+ {lost}.*--restart prefer"):
        project.run()
    project.run("--restart", "prefer")
    assert held_out(RUN) == held_out("prefer-anneal")
    assert len(held_out(RUN)) == len(before) - (lost != "training")


@pytest.mark.exhaustive
def test_it_follows_an_sft_probe_and_can_be_rehearsed(project, monkeypatch):
    with_probe(project, **{"from": "tune", "tokens": 400})
    chats = write_jsonl(project.folder / "chats.jsonl", pair_rows(140)[100:])
    project.change(
        sources={"answers": {"files": str(chats), "prompt": "{prompt} ", "text": "{chosen}", "max_epochs": 4}},
        stages={"tune": {"sft": {"data": "answers", "gradient_sequences": 2}, "tokens": 256, "lr": {"peak": 1e-3}}},
    )
    assert "known once its pairs are prepared" in project.command("plan")
    project.run()
    assert [row["loss"] == math.log(2) for row in project.metrics("prefer-tune-base")] == [True, False, False]
    with pytest.raises(MidtrainError, match=r"dpo\.tokens: was 400, now 800"):
        project.change(stages={"prefer": {"tokens": 800}}).run()
    monkeypatch.chdir(project.folder)
    assert "after DPO" in project.run("--rehearse")
    shutil.move(project.folder / "pairs.jsonl", project.folder / "elsewhere.jsonl")
    project.change(sources={"pairs": {"prompt": None}})
    assert "after DPO" in project.run("--rehearse")


@pytest.mark.slow
def test_a_job_that_was_submitted_before_the_data_has_the_length_of_one_epoch(unbroken, project):
    with_probe(project).change(slurm={"nodes": 3, "gpus_per_node": 8}).command("submit", "--dry-run")
    (script,) = project.work.glob(f"slurm/*/train-{RUN}.sbatch")
    submission = Submission(script.parent)
    project.command("prepare")
    submission.save_prepared_shards(submission.graph("cpu").scope.workspace)
    assert submission.graph("ranks")[f"train-{RUN}"].spec.last_step == len(unbroken.metrics(RUN))


def test_the_defaults_are_tulu_3s(project):
    with_probe(project, dpo="pairs", lr=None).command("prepare")
    with pytest.raises(MidtrainError, match=r"one epoch of 'pairs' \(\d\d pairs\) fills no batch of 128"):
        project.command("plan")
    project.change(stages={"prefer": {"dpo": {"data": "pairs", "pairs": 2560}}}, sources={"pairs": {"max_epochs": 40}})
    (entry,) = project.json("plan")["steps"]
    expected = {"decay": "linear", "peak": 5e-7, "final": 0, "warmup_steps": 2}
    assert entry["steps"] == 20 and entry["lr"].items() >= expected.items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_tokens": 128}, "batch is a number of pairs"),
        ({"tokens": 128, "dpo": {"pairs": 8}}, "'tokens' or 'dpo.pairs'"),
        ({"z_loss": 1e-5}, "z_loss does not apply"),
        ({"lr": {"warmup": 256}}, "Give steps or a percentage"),
        ({"dpo": {"data": "web"}}, "holds plain text"),
        ({"tasks_every": "2 steps"}, "tasks_every needs the probe's length"),
    ],
)
def test_settings_that_do_not_fit_are_refused(project, settings, message):
    with pytest.raises(MidtrainError, match=message):
        with_probe(project, **settings).command("plan")


def test_pairs_longer_than_a_sequence_are_refused(project):
    with pytest.raises(MidtrainError, match="keeps pairs of up to 64 tokens, and seq_len is 32"):
        with_probe(project).change(sources={"pairs": {"max_length": 64}}).command("plan")
