import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.shared import DATA, needs_data

pytestmark = [pytest.mark.slow, needs_data]


def measure(name):
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks/curation.py", DATA, name]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=800).stdout
    return json.loads(output.splitlines()[-1])[name]


def test_decontamination():
    results = measure("decontamination")
    flagged = results.pop("flagged")
    assert all(figures.pop("too short") <= 0.03 and min(figures.values()) >= 0.995 for figures in results.values())
    assert flagged["gsm8k train"] <= 0.001 and flagged["mbpp"] <= 0.002 and not flagged["novels and textbooks"]


def test_stems():
    results = measure("stems")
    assert not results["mmlu_test"]["stems flagged"] and results["mmlu_test"]["alone"] >= 0.92
    assert all(figures["with its answer"] >= 0.99 for figures in results.values())


def test_templates():
    assert measure("templates") == {"found under another template": 1, "others flagged": 0}


def test_verifiers():
    results = measure("verifiers")
    assert (results["labels agreed"] >= 0.999, results["wrong answers accepted"], results["humaneval passed"]) == (
        True,
        0,
        1,
    )


def test_dedup():
    results = measure("dedup")
    assert all(results[f"{name} at 0.9"] >= 0.995 and not results[f"{name} at 0.5"] for name in ("english", "chinese"))


def test_defaults_do_no_harm():
    results = measure("harm")
    # The standard library's comments hold real email addresses.
    assert results["code"].pop("mask_private") < 0.03 and not any(
        share for figures in results.values() for share in figures.values()
    )


def test_proximity():
    results = measure("proximity")
    assert abs(results["gsm8k"].pop("gsm8k_tenth") - results["gsm8k"]["gsm8k"]) <= 0.02
    assert [max(figures, key=figures.get) for figures in results.values()] == ["gsm8k", "python"]
