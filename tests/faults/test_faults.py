"""A sample of the seeded faults, and the comparison that they rest on. `make test-faults` runs all of them."""

import json
import subprocess
import sys

import pytest

from midtrain_common.installation import ROOT
from tests.faults.comparing import differences, is_result
from tests.faults.plan import SAMPLE
from tests.faults.states import File


@pytest.mark.slow
def test_a_sample_of_faults_ends_in_the_unbroken_result(tmp_path):
    command = [sys.executable, "-m", "tests.faults", "--sample", "--stop-early", "--folder", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    logs = "".join(f"\n--- {path.name} ---\n{path.read_text()}" for path in tmp_path.glob("*.log"))
    assert result.returncode == 0, result.stdout + result.stderr + logs
    rows = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert [row["seed"] for row in rows if row["same_before"]] == list(SAMPLE)


def state(path, content):
    return {path: File(content, 0, 0)}


@pytest.mark.parametrize(
    "path",
    [
        "data/web/shards/train-0a.bin",
        "stages/main/checkpoints/step-2/__0_0.distcp",
        "stages/main/hf/model.safetensors",
        "stages/main/scores/0a.json",
        "stages/main/verdicts.json",
        "report.html",
    ],
)
def test_a_changed_missing_or_extra_result_is_a_difference(path):
    one, other = state(path, b"1"), state(path, b"2")
    assert is_result(path) and not differences(one, one)
    assert differences(one, other) == differences({}, one) == differences(one, {}) == [path]


def test_a_loss_is_compared_and_a_speed_is_not():
    def metrics(loss, speed):
        return state("stages/main/metrics.jsonl", json.dumps({"loss": loss, "tokens_per_second": speed}).encode())

    assert not differences(metrics(2.5, 1), metrics(2.5, 2))
    assert differences(metrics(2.5, 1), metrics(2.5000001, 1))
