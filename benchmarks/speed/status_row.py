"""The benchmark row of `midtrain status` and `midtrain report` on a run that has logged very many steps."""

import json
from collections.abc import Iterable
from pathlib import Path

from benchmarks.speed import process
from megatron_ext.checkpoint.stage_folder import METRICS, SPIKES, last_metrics
from megatron_ext.curves.eval_rows import EVALS
from midtrain_common.files import Json, digest, remove_folder

LOGGED_STEPS = 500_000
SOURCES = 30
STEPS_PER_EVAL = 100
"""The shortest interval of `eval_every: auto`."""
STEPS_PER_SPIKE = 1000


def write_rows(path: Path, rows: Iterable[Json]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def lengthen_logs(folder: Path) -> None:
    """Repeats a stage's last line of metrics, widened to SOURCES, and gives it scores and spikes along the way."""
    row = last_metrics(folder)
    assert row
    names = [f"source-{index}" for index in range(SOURCES)]
    losses = dict.fromkeys(names, row["loss"])
    steps = range(LOGGED_STEPS + 1)
    metrics = {**row, "loss_by_source": losses}
    write_rows(
        folder / METRICS,
        (metrics | {"step": step, "tokens": step, "sequences": dict.fromkeys(names, step)} for step in steps[1:]),
    )
    keys = {f"heldout_loss/{name}": digest(name) for name in names}
    scores = {"heldout_loss": losses, "capabilities": {}, "keys": keys}
    write_rows(folder / EVALS, ({"step": step, "tokens": step, **scores} for step in steps[::STEPS_PER_EVAL][1:]))
    spike = {"loss": row["loss"] + 1, "excess": 1.0, "skipped": True}
    write_rows(folder / SPIKES, ({"step": step, **spike} for step in steps[::STEPS_PER_SPIKE][1:]))


def long_run(scratch: Path, _data: Path) -> dict:
    """Trains the quickstart's first stage briefly, and then makes it look like a long one that is not finished."""
    recipe = scratch / "recipe.yaml"
    stages = {"pretrain": {"tokens": "40Ki"}, "anneal": None, "merged": None, "long": None}
    recipe.write_text(json.dumps({"extends": "quickstart", "workdir": str(scratch / "run"), "stages": stages}))
    process.midtrain("run", recipe)
    folder = scratch / "run" / "stages" / "pretrain"
    remove_folder(folder / "hf")
    lengthen_logs(folder)
    costs = {command: process.midtrain(command, recipe) for command in ("status", "report")}
    return costs | {"metrics_mb": (folder / METRICS).stat().st_size / 1e6}
