"""The benchmark row of `midtrain status` and `midtrain report` on a run that has logged very many steps."""

import json
from pathlib import Path

from benchmarks.speed import process
from megatron_ext.checkpoint.stage_folder import METRICS, last_metrics

LOGGED_STEPS = 500_000
SOURCES = 30


def long_run(scratch: Path, _data: Path) -> dict:
    """Trains the quickstart's first stage briefly, and then repeats its last line of metrics, widened to SOURCES."""
    recipe = scratch / "recipe.yaml"
    stages = {"pretrain": {"tokens": "40Ki"}, "anneal": None, "merged": None, "long": None}
    recipe.write_text(json.dumps({"extends": "quickstart", "workdir": str(scratch / "run"), "stages": stages}))
    process.midtrain("run", recipe)
    folder = scratch / "run" / "stages" / "pretrain"
    row = last_metrics(folder)
    assert row
    names = [f"source-{index}" for index in range(SOURCES)]
    row["loss_by_source"] = dict.fromkeys(names, row["loss"])
    with (folder / METRICS).open("w") as file:
        for step in range(1, LOGGED_STEPS + 1):
            print(json.dumps(row | {"step": step, "tokens": step, "sequences": dict.fromkeys(names, step)}), file=file)
    costs = {command: process.midtrain(command, recipe) for command in ("status", "report")}
    return costs | {"metrics_mb": (folder / METRICS).stat().st_size / 1e6}
