"""`backend: auto` runs nothing of Transformer Engine or Apex, also where they are installed."""

import subprocess
import sys

import pytest

from tests.support.models import save_awkward


@pytest.mark.slow
def test_a_step_and_a_save_call_nothing_that_megatron_picks_by_import(awkward, tmp_path):
    bases = [awkward["llama"], save_awkward(tmp_path, "olmoe")]
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.beside_nvidia", *bases], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "[]"
