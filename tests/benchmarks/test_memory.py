import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def peaks(name):
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks/memory.py", name]
    # Its models are too large for a temporary folder that lies in memory.
    on_disk = os.environ | {"TMPDIR": "/var/tmp"}
    output = subprocess.run(command, env=on_disk, stdout=subprocess.PIPE, check=True, timeout=800).stdout
    peak_gb = json.loads(output)[name]
    print(f"GB: {peak_gb}")
    return peak_gb


def test_converting_a_1b_model_takes_under_half_its_size():
    peak_gb = peaks("convert")
    assert max(peak_gb["to_megatron"], peak_gb["to_hf"]) < peak_gb["model"] / 2


def test_a_soups_memory_does_not_grow_with_its_ingredients():
    peak_gb = peaks("soup")
    assert peak_gb["of_16"] < peak_gb["of_2"] + peak_gb["model"] / 4


def test_a_step_at_65536_tokens_takes_under_6_gb():
    assert peaks("long")["step"] < 6
