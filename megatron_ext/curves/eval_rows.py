"""`evals.jsonl`: a row for each step at which a stage was scored along the way, and the curves that the rows make.

The training job adds losses and other processes add task scores, so the file is rewritten whole, under a lock.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from midtrain_common import spares
from midtrain_common.files import Json
from midtrain_common.locks import locked_file

EVALS = "evals.jsonl"


class EvalRow(TypedDict):
    """One line of `evals.jsonl`. A score's **path** is its keys joined by slashes, such as `heldout_loss/web`."""

    step: int
    tokens: int
    heldout_loss: dict[str, float]
    """By source, in nats per token."""
    capabilities: dict[str, Json]
    """By capability, its scores under the keys that `evals.json` has for them. Every leaf is a number."""
    keys: dict[str, str]
    """By a score's path, a digest of what was measured. Two scores are comparable only if they have the same."""


@dataclass
class Curve:
    """The values of one score along a stage, all measured alike."""

    name: str
    """The path, followed by `from step N` if the score was measured otherwise before."""
    path: str
    points: list[tuple[int, int, float]] = field(default_factory=list)
    """Each has the step, the stage's tokens so far, and the value."""
    is_current: bool = True
    """Whether the newest row with this path belongs to this curve."""


def flattened(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields each number in nested dicts and lists with its path, such as `loss_by_source/web`."""
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}/")
        elif isinstance(value, list):
            yield from flattened({str(index): item for index, item in enumerate(value)}, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", float(value)


def scores_by_path(row: EvalRow) -> dict[str, float]:
    held_out = {f"heldout_loss/{source}": loss for source, loss in row["heldout_loss"].items()}
    return held_out | dict(flattened(row["capabilities"], "capabilities/"))


def eval_curves(rows: Sequence[EvalRow]) -> list[Curve]:
    """Returns the curves of rows in order of their steps. An evaluation that changed on the way begins a new one."""
    curves: dict[tuple[str, str | None], Curve] = {}
    current: dict[str, Curve] = {}
    for row in rows:
        step, tokens, keys = row["step"], row["tokens"], row.get("keys", {})
        for path, value in scores_by_path(row).items():
            if (curve := curves.get(measured := (path, keys.get(path)))) is None:
                curve = curves[measured] = Curve(f"{path} from step {step}" if path in current else path, path)
            curve.points.append((step, tokens, value))
            current[path] = curve
    for curve in curves.values():
        curve.is_current = current[curve.path] is curve
    return list(curves.values())


def read_eval_rows(stage: Path) -> list[EvalRow]:
    """Returns the stage's rows in order of their steps. A damaged line is left out."""
    if not (stage / EVALS).is_file():
        return []
    rows = []
    for line in (stage / EVALS).read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and row.keys() >= {"step", "tokens", "heldout_loss", "capabilities"}:
            rows.append(row)
    return rows  # type: ignore[return-value]


@contextmanager
def locked_evals(stage: Path) -> Iterator[bool]:
    """Holds the file's lock, and first mends it, so that no damage is written anew. Yields whether it had any."""
    with locked_file(stage / f".{EVALS}.lock"):
        yield spares.mend(stage / EVALS)


def _write(stage: Path, rows: Sequence[EvalRow]) -> None:
    spares.write_with_spare(stage / EVALS, "".join(json.dumps(row) + "\n" for row in rows).encode())


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> Any:
    """Returns nested dicts with the entries of both, and with the new value where both have one."""
    return dict(old) | {
        key: merged(old[key], value) if isinstance(value, dict) and isinstance(old.get(key), dict) else value
        for key, value in new.items()
    }


def with_row(rows: Sequence[EvalRow], row: EvalRow) -> list[EvalRow]:
    """Returns the rows with these scores added to those of the same step."""
    by_step = {other["step"]: other for other in rows}
    by_step[row["step"]] = merged(by_step.get(row["step"], {}), row)
    return [by_step[step] for step in sorted(by_step)]


def add_eval_row(stage: Path, row: EvalRow) -> None:
    """Adds scores to the row of their step. Adding them again changes nothing."""
    with locked_evals(stage):
        _write(stage, with_row(read_eval_rows(stage), row))


def drop_eval_rows_after(stage: Path, step: int) -> list[EvalRow]:
    """Takes the rows of later steps out of the file, and returns them."""
    if not (stage / EVALS).is_file():
        return []
    with locked_evals(stage):
        rows = read_eval_rows(stage)
        if dropped := [row for row in rows if row["step"] > step]:
            _write(stage, [row for row in rows if row["step"] <= step])
    return dropped


def scalars_of(stage: Path, row: EvalRow) -> dict[str, float]:
    """Returns a new row's step and scores for a dashboard, with each score under the name of its curve."""
    paths = scores_by_path(row)
    curves = [curve for curve in eval_curves(with_row(read_eval_rows(stage), row)) if curve.path in paths]
    scores = {curve.name: value for curve in curves for step, _, value in curve.points if step == row["step"]}
    return {"step": row["step"], **scores}
