"""Spikes, divergence, `evals.jsonl` and the default interval, on series that are made up here."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ext.checkpoint.stage_folder import METRICS, SPIKES
from megatron_ext.curves.dashboards import add_task_scores
from megatron_ext.curves.divergence import find_divergence, possible_rises, rewind_command
from megatron_ext.curves.eval_rows import EVALS, add_eval_row, drop_eval_rows_after, eval_curves, read_eval_rows
from megatron_ext.curves.interval import default_interval
from megatron_ext.curves.spikes import SpikeFinder, find_spikes, read_spikes
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import parse_stage
from recipes.schema.training import Divergence, StageConfig


def series(steps, shares, level, batch=512, sequence_noise=0.5, lr=lambda _: 1e-4):
    """Rows of metrics, in which each sequence's loss is `level(step, source)` with noise."""
    rng = random.Random(0)
    read = {}
    rows = []
    for step in range(1, steps + 1):
        weights = shares(step)
        drawn = rng.choices(list(weights), list(weights.values()), k=batch)
        counts = {source: drawn.count(source) for source in sorted(set(drawn))}
        losses = {source: rng.gauss(level(step, source), sequence_noise / n**0.5) for source, n in counts.items()}
        read = read | {source: read.get(source, 0) + n for source, n in counts.items()}
        loss = sum(losses[source] * n for source, n in counts.items()) / batch
        row = {"step": step, "lr": lr(step), "loss": loss, "loss_by_source": losses, "sequences": read}
        rows.append(row | {"skipped": False})
    return rows


LEVELS = {"web": 3.0, "code": 1.0}


def even(_step):
    return {"web": 1, "code": 1}


def usual(_step, source):
    return LEVELS[source]


def raised(by):
    return lambda step, source: LEVELS[source] + by(step)


def first_stop(rows, config=Divergence()):  # noqa: B008
    """The step at which the training job would stop, with the rise."""
    stops = ((step, find_divergence(rows[:step], config)) for step in range(25, len(rows) + 1, 25))
    return next(((step, rise) for step, rise in stops if rise), None)


HEALTHY = {
    "a mix that moves to a harder source": lambda: series(300, lambda step: {"web": step, "code": 300 - step}, usual),
    "an amended mix": lambda: series(300, lambda step: {"code": 1} if step < 150 else {"web": 1}, usual),
    "a new RoPE": lambda: series(300, even, raised(lambda step: 4 * 0.98**step)),
    "batches of one sequence": lambda: series(600, even, usual, batch=1, sequence_noise=1.0),
    "batches of 32 noisy sequences": lambda: series(300, even, usual, batch=32, sequence_noise=1.0),
}
NO_DIVERGENCE = HEALTHY | {
    "a warmup": lambda: series(300, even, raised(lambda step: min(step / 100, 1)), lr=lambda step: min(step, 100)),
    "a spike that passes": lambda: series(300, even, raised(lambda step: 3 * (100 <= step < 130))),
    "a forgotten source that comes back": lambda: series(
        400,
        lambda step: {"web": 1} if 100 < step < 250 else {"code": 1},
        lambda step, source: LEVELS[source] + (source == "code" and step >= 250),
    ),
}


@pytest.mark.parametrize("case", NO_DIVERGENCE)
def test_no_false_alarm(case):
    assert first_stop(NO_DIVERGENCE[case]()) is None


@pytest.mark.parametrize("case", HEALTHY)
def test_no_false_spike(case):
    assert find_spikes(HEALTHY[case]()) == []


@pytest.mark.parametrize(
    ("rows", "first_step", "stop"),
    [
        (lambda: series(300, even, raised(lambda step: 0.7 * (step >= 120))), 120, 175),
        (lambda: series(300, even, raised(lambda step: 5 * (step >= 120)), batch=2, sequence_noise=1.0), 120, 175),
        (lambda: series(100, even, raised(lambda step: 5 * (step >= 2))), 2, 75),
        (lambda: series(200, even, raised(lambda step: 5 * (step >= 40)), lr=lambda step: step), 40, 100),
        (lambda: series(500, even, raised(lambda step: max(step - 100, 0) / 500)), pytest.approx(225, abs=10), 425),
        # The mean loss falls from 3 to 2 here.
        (
            lambda: series(
                300, lambda step: {"web": 300 - step, "code": step}, raised(lambda step: 0.7 * (step >= 200))
            ),
            200,
            250,
        ),
    ],
    ids=["a jump", "tiny batches", "at the first update", "in the warmup", "a slow rise", "hidden by the mix"],
)
def test_a_lasting_rise_is_found_with_its_start(rows, first_step, stop):
    step, rise = first_stop(rows())
    assert (rise.first_step, step) == (first_step, pytest.approx(stop, abs=25))


def test_a_rise_is_suspected_from_its_first_step_until_it_has_passed():
    rows = series(200, even, raised(lambda step: 3 * (100 <= step < 110)))
    assert [possible_rises(rows[:step], Divergence()) for step in (99, 100, 109, 130)] == [set(), {100}, {100}, set()]
    assert rewind_command("main", 100, 109, [50, 98, 99, 105]).endswith("main --step 98 --skip-steps 99-109")


def test_spikes_have_their_steps_and_height_also_when_read_back(tmp_path):
    heights = {60: 0.4, 61: 2.0, 62: 0.5, 140: 1.0, 200: 1.0}
    rows = series(200, lambda step: {"web": 200 + step, "code": 300 - step}, raised(lambda step: heights.get(step, 0)))
    rows[99]["skipped"] = True
    spikes = find_spikes(rows)
    assert [(spike.first_step, spike.peak_step, spike.last_step, spike.has_ended) for spike in spikes] == [
        (60, 61, 62, True),
        (140, 140, 140, True),
        (200, 200, 200, False),
    ]
    assert [spike.excess for spike in spikes] == pytest.approx([2, 1, 1], abs=0.08)
    assert read_spikes(tmp_path) is None
    (tmp_path / SPIKES).write_text("".join(json.dumps(odd) + "\n" for odd in map(SpikeFinder().add, rows) if odd))
    (tmp_path / METRICS).write_text("".join(json.dumps(row) + "\n" for row in rows[:150]))
    assert read_spikes(tmp_path) == (spikes[:2], [100])


def loss_row(step, key="a", **losses):
    keys = {f"heldout_loss/{source}": key for source in losses}
    return {"step": step, "tokens": 10 * step, "heldout_loss": losses, "capabilities": {}, "keys": keys}


def task_row(step, score):
    return loss_row(step) | {"capabilities": {"math": {"tasks": {"gsm8k": score}}}}


def test_a_changed_evaluation_begins_a_curve_of_its_own():
    rows = [loss_row(1, web=3.0), loss_row(2, web=2.9, code=1.0), loss_row(3, "b", web=2.0), loss_row(4, "b", web=1.9)]
    assert [(curve.name, curve.is_current, curve.points) for curve in eval_curves(rows)] == [
        ("heldout_loss/web", False, [(1, 10, 3.0), (2, 20, 2.9)]),
        ("heldout_loss/code", True, [(2, 20, 1.0)]),
        ("heldout_loss/web from step 3", True, [(3, 30, 2.0), (4, 40, 1.9)]),
    ]


def test_two_writers_share_one_row_for_each_step(tmp_path):
    rows = [row for step in range(20, 0, -1) for row in (loss_row(step, web=step), task_row(step, -step))]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda row: add_eval_row(tmp_path, row), rows * 2))
    assert [row["step"] for row in drop_eval_rows_after(tmp_path, 18)] == [19, 20]
    lines = [json.loads(line) for line in (tmp_path / EVALS).read_text().splitlines()]
    scores = [(row["step"], row["heldout_loss"]["web"], row["capabilities"]["math"]["tasks"]["gsm8k"]) for row in lines]
    assert scores == [(step, step, -step) for step in range(1, 19)]


def test_task_scores_reach_tensorboard_once(tmp_path):
    for step, score in [(8, 0.5), (4, 0.25), (8, 0.5)]:
        add_task_scores(tmp_path, "main", None, task_row(step, score), print)
    events = EventAccumulator(str(tmp_path / "tensorboard/tasks")).Reload().Scalars("capabilities/math/tasks/gsm8k")
    assert sorted((event.step, event.value) for event in events) == [(4, 0.25), (8, 0.5)]
    assert read_eval_rows(tmp_path) == [task_row(4, 0.25), task_row(8, 0.5)]


@pytest.mark.parametrize("batch_sequences", [4, 512, 4096])
@pytest.mark.parametrize("num_sequences", [1, 50, 1500, 100_000])
def test_the_default_interval_holds_scoring_under_two_percent_of_the_flops(batch_sequences, num_sequences):
    settings = StageConfig(tokens=4096, seq_len=4096, batch_tokens=4096 * batch_sequences, lr={"peak": 0})
    interval = default_interval(settings.with_micro_batch(1), [4096] * num_sequences)
    # Whatever size `auto` takes, its interval is long enough.
    assert default_interval(settings, [4096] * num_sequences) == default_interval(
        settings.with_micro_batch(batch_sequences), [4096] * num_sequences
    )
    # The worst stage ends one step after the interval, and so is scored twice. A forward pass is a third of training.
    share = 2 * num_sequences / 3 / (batch_sequences * (interval + 1))
    assert share < 0.02 and (interval == 100 or share > 0.002)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"eval_every": "often"}, "may also be auto or false"),
        ({"eval_every": 100}, "For steps, write '100 steps'"),
        ({"profile": "12-10"}, "range of steps"),
        ({"profile": {"steps": 0}}, "count from 1"),
    ],
)
def test_mistakes_in_the_keys_are_named(settings, words):
    train = {"seq_len": 32, "batch_tokens": 128, "lr": {"peak": 0}}
    with pytest.raises(MidtrainError, match=words):
        parse_stage("main", {"tokens": 1024, "mix": {"web": 1}, **settings}, train)
