import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def peaks(name):
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks/memory.py", name]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=800).stdout)[name]
    print(f"GB: {found}")
    return found


def test_converting_a_1b_model_takes_under_half_its_size():
    found = peaks("convert")
    assert max(found["to_megatron"], found["to_hf"]) < found["model"] / 2


def test_a_soups_memory_does_not_grow_with_its_ingredients():
    found = peaks("soup")
    assert found["of_16"] < found["of_2"] + found["model"] / 4


def test_a_step_at_65536_tokens_takes_under_6_gb():
    assert peaks("long")["step"] < 6
