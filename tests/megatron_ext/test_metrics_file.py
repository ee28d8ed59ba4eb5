"""Reading `metrics.jsonl` from its end, against plain reading of the whole file."""

import json

import pytest

from megatron_ext.checkpoint import stage_folder
from megatron_ext.checkpoint.stage_folder import METRICS, drop_metrics_after, last_metrics, recent_metrics

ROWS = [{"step": step, "padding": "x" * (step * 7 % 23)} for step in range(1, 31)]
LINES = [json.dumps(row) + "\n" for row in ROWS]


@pytest.mark.parametrize("block_bytes", [1, 7, len(LINES[-1]), 100, 10_000])
@pytest.mark.parametrize("cut_line", ["", '{"step": 31, "pad'])
def test_the_end_is_read_and_cut_back_wherever_blocks_fall(tmp_path, monkeypatch, block_bytes, cut_line):
    monkeypatch.setattr(stage_folder, "METRICS_BLOCK_BYTES", block_bytes)
    path = tmp_path / METRICS
    for step in (0, 1, 17, 30, 99):
        path.write_text("".join(LINES) + cut_line)
        assert recent_metrics(tmp_path, None) == ROWS
        assert recent_metrics(tmp_path, 4) == ROWS[-4:]
        assert recent_metrics(tmp_path, None, stride=7) == ROWS[1::7]
        drop_metrics_after(tmp_path, step)
        assert path.read_text() == "".join(LINES[:step])


def test_the_last_step_is_found_without_reading_a_long_file(tmp_path):
    with (tmp_path / METRICS).open("wb") as file:
        # The hole takes no disk, and would not fit in memory.
        file.seek(1 << 38)
        file.write(("\n" + "".join(LINES)).encode())
    assert last_metrics(tmp_path) == ROWS[-1]
    (tmp_path / METRICS).unlink()
    assert last_metrics(tmp_path) is None
