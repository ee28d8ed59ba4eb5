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
    found = measure("decontamination")
    flagged = found.pop("flagged")
    assert all(own.pop("too short") <= 0.03 and min(own.values()) >= 0.995 for own in found.values())
    assert flagged["gsm8k train"] <= 0.001 and flagged["mbpp"] <= 0.002 and not flagged["novels and textbooks"]


def test_stems():
    found = measure("stems")
    assert not found["mmlu_test"]["stems flagged"] and found["mmlu_test"]["alone"] >= 0.92
    assert all(own["with its answer"] >= 0.99 for own in found.values())


def test_templates():
    assert measure("templates") == {"found under another template": 1, "others flagged": 0}


def test_verifiers():
    found = measure("verifiers")
    assert (found["labels agreed"] >= 0.999, found["wrong answers accepted"], found["humaneval passed"]) == (True, 0, 1)


def test_dedup():
    found = measure("dedup")
    assert all(found[f"{name} at 0.9"] >= 0.995 and not found[f"{name} at 0.5"] for name in ("english", "chinese"))


def test_defaults_do_no_harm():
    found = measure("harm")
    # The standard library's comments hold real email addresses.
    assert found["code"].pop("mask_private") < 0.03 and not any(
        share for own in found.values() for share in own.values()
    )


def test_proximity():
    found = measure("proximity")
    assert abs(found["gsm8k"].pop("gsm8k_tenth") - found["gsm8k"]["gsm8k"]) <= 0.02
    assert [max(own, key=own.get) for own in found.values()] == ["gsm8k", "python"]
