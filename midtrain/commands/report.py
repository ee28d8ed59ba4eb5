"""`report`: gathers what a workdir holds, for the page."""

import json
import math
from itertools import pairwise
from pathlib import Path

import numpy as np

from data_prep.loader.mixture import ramps
from evals.report.page import render
from megatron_ext.checkpoint.stage_folder import metric_lines
from midtrain.commands.status import state_of
from midtrain.console import echo
from midtrain.experiments.decisions import Decisions
from midtrain.graph.evaluate import Evaluator
from midtrain.views.loss_table import read_results
from midtrain.workdir.exposure import exposure
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_files import FIT, PROBE, VERDICTS, guards, saved
from midtrain.workdir.stage_record import StageRecord, read_pin
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, NotBuiltYet
from midtrain_common.files import Json, read_json, update_bytes
from recipes.expand.runs import Run, TrainRun

POINTS = 200
LEAST_SEQUENCES = 64
"""In one point of the actual mix, or it would show little but rounding."""


def planned_mix(step: TrainRun, pin: StageRecord) -> dict[str, list[list[float]]]:
    """By source, the corners of its share over tokens, amendments included."""
    names = sorted({name for points in pin.mixes.values() for point in points for name in point.weights})
    corners: list[tuple[float, np.ndarray]] = []
    for start, end in pairwise([*sorted(pin.mixes), step.last_step]):
        for ramp in ramps(pin.mixes[start], names, step.last_step):
            if (low := max(ramp.start, start)) < (high := min(ramp.end, end)):
                corners += [(at, ramp.after(at).first) for at in (low, high)]
    size = step.settings.batch_tokens
    return {name: [[at * size, shares[n]] for at, shares in corners] for n, name in enumerate(names)}


def actual_mix(rows: list[Json]) -> dict[str, list[list[float]]]:
    shares: dict[str, list[list[float]]] = {}
    before: Json = {"tokens": 0, "sequences": {}}
    least = min(LEAST_SEQUENCES, sum(rows[-1]["sequences"].values()))
    for row in rows:
        counts = {name: count - before["sequences"].get(name, 0) for name, count in row["sequences"].items()}
        if (total := sum(counts.values())) >= least:
            for name, count in counts.items():
                shares.setdefault(name, []).append([(before["tokens"] + row["tokens"]) / 2, count / total])
            before = row
    return shares


def curves(workspace: Workspace, step: Run) -> Json | None:
    """Arms have none: there may be hundreds, and their verdicts say what matters."""
    if not isinstance(step, TrainRun) or step.is_arm:
        return None
    if not (lines := metric_lines(workspace.stage_folder(step.name))) or not (pin := read_pin(workspace, step.name)):
        return None
    rows = [json.loads(line) for line in lines[:: -math.ceil(len(lines) / POINTS)][::-1]]
    losses: dict[str, list[list[float]]] = {}
    for row in rows:
        for name, loss in row["loss_by_source"].items():
            losses.setdefault(name, []).append([row["tokens"], loss])
    rates = [[row["tokens"], row["lr"]] for row in rows]
    return {
        "planned": planned_mix(step, pin),
        "actual": actual_mix(rows),
        "lr": rates,
        "loss": dict(sorted(losses.items())),
    }


def lineage_rows(workspace: Workspace) -> list[Json]:
    """An experiment or an SFT probe takes one row."""
    rows = [
        {"name": name, "kind": "base", "from": base.path or "random weights", "state": "", "tokens": 0}
        for name, base in workspace.recipe.all_bases.items()
    ]
    groups: dict[str, list[Run]] = {}
    for step in workspace.steps.by_name.values():
        groups.setdefault(step.stage if getattr(step, "is_arm", False) else step.name, []).append(step)
    for name, steps in groups.items():
        parents = dict.fromkeys(str(origin) for step in steps for origin in step.origins)
        states = [state_of(workspace, step) for step in steps]
        first, is_group = steps[0], name != steps[0].name
        kind = (
            "soup"
            if not isinstance(first, TrainRun)
            else "SFT"
            if first.sft
            else "experiment"
            if is_group
            else "training"
        )
        rows.append(
            {
                "name": name,
                "kind": kind,
                "from": ", ".join(parents) if len(parents) <= 8 else f"{len(parents)} models",
                "state": f"{states.count('done')} of {len(steps)} runs done" if is_group else states[0],
                "tokens": sum(one.last_step * one.settings.batch_tokens for one in steps if isinstance(one, TrainRun)),
            }
        )
    return rows


def source_entries(workspace: Workspace) -> dict[str, Json]:
    paths = {name: workspace.root / "data" / name / "manifest.json" for name in workspace.recipe.sources}
    return {
        name: read_json(path)
        | workspace.recipe.sources[name].model_dump(include={"license", "origin", "decontaminate"})
        for name, path in paths.items()
        if path.is_file()
    }


def write_report(evaluator: Evaluator) -> Path:
    workspace, steps = evaluator.workspace, evaluator.lineage.steps
    with workspace.claim("report", patience=math.inf):
        try:
            waiting = Decisions(evaluator).draw() if steps else {}
            seen = [remark for name in steps for remark in exposure(workspace, name)]
        except NotBuiltYet as error:
            waiting = dict.fromkeys(workspace.steps.experiments, str(error))
            seen = [f"What the stages have read is not checked against what the recipe scores: {error}"]
        results = read_results(workspace)
        content = {
            "title": workspace.root.name,
            "remarks": workspace.recipe.remarks,
            "waiting": waiting,
            "verdicts": {name: one for name, one in saved(workspace, VERDICTS).items() if name not in waiting},
            "fits": {name: one for name, one in saved(workspace, FIT).items() if name not in waiting},
            "probes": saved(workspace, PROBE),
            "guards": guards(workspace),
            "models": {str(model): found for model, found in results.items()},
            "curves": {name: found for name, step in steps.items() if (found := curves(workspace, step))},
            "sources": source_entries(workspace),
            "exposure": seen,
            "lineage": lineage_rows(workspace),
        }
        update_bytes(path := workspace.root / "report.html", render(content).encode())
    return path


def report(workspace: Workspace) -> None:
    if not workspace.root.is_dir():
        raise MidtrainError(f"There is nothing in {workspace.root} to report on. Run the recipe first.")
    echo(f"The report is {write_report(Evaluator(Lineage(workspace), None))}")
