"""`Comparer` on score files written by hand."""

from types import SimpleNamespace

import pytest

from evals.comparison import Comparer, MeasureName, Side

LOSS = MeasureName("", "loss", "web")
TASK = MeasureName("math", "tasks", "gsm8k")
NO_SUITE = SimpleNamespace(measures=[], capabilities={})


def side(shift, tokenizer="words", length=64, ids="abcdefgh"):
    model = {"precision": "bf16"}
    losses = [3 + shift + noise * (1 + shift) for noise in (-0.2, -0.1, 0.1, 0.2)]
    loss = {"items": losses, "weights": [5] * 4, "loss": 3 + shift, "bits_per_byte": 1 + shift / 3}
    task = {"items": [float(shift > 0)] * 8, "ids": list(ids), "settings": {"task": "digest"}, "model": model}
    settings = {"text": "digest", "length": length}
    return Side("model", [0], [{LOSS: loss | {"settings": settings, "model": model}, TASK: task}], tokenizer)


def rows(first, second):
    return Comparer(NO_SUITE, first, second).compare()["measures"]


def test_a_lower_loss_and_a_higher_score_are_better():
    assert [row["better"] for row in rows(side(0), side(0.3))] == ["a", "b"]
    assert [row["better"] for row in rows(side(0.3), side(0))] == ["b", "a"]
    assert [row["better"] for row in rows(side(0), side(0))] == [None, None]


def test_other_items_or_settings_are_not_paired_and_name_no_winner():
    loss, task = rows(side(0), side(0.3, length=32, ids="hgfedcba"))
    assert (loss["note"], task["note"]) == ("other length", "other items")
    assert not any(row["paired"] or row["better"] for row in (loss, task))


def test_losses_under_two_tokenizers_are_in_bits_per_byte():
    loss, _ = rows(side(0), side(0.3, tokenizer="bytes"))
    assert [loss["a"], loss["b"]] == pytest.approx([1, 1.1]) and not loss["paired"]
