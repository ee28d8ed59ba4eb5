"""What a DPO run keeps in its folder: the reference's scores, and the margin of each held-out pair."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from midtrain_common.spares import read_json_or_spare, write_json_with_spare

REFERENCE = "reference"
"""The folder of the reference's scores."""
PREFERENCES = "preferences.json"


class HeldOutPair(TypedDict):
    """One entry under `pairs` in `preferences.json`."""

    source: str
    id: str
    margin: float
    policy: list[float]
    """The tuned model's mean log-probability of the chosen response's tokens, and of the rejected one's."""
    reference: list[float]
    """The same of the model that the run started from."""


def standard_error(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def is_preferred(margins: Sequence[float]) -> list[float]:
    """Returns 1 for each pair whose chosen response has gained on the rejected one, and else 0."""
    return [float(margin > 0) for margin in margins]


def read_margins(stage_folder: Path) -> list[float]:
    return [pair["margin"] for pair in read_json_or_spare(stage_folder / PREFERENCES)["pairs"]]


def write_preferences(stage_folder: Path, figures: Path, pairs: Sequence[HeldOutPair]) -> None:
    """Writes `preferences.json`, and then their means with standard errors to the file `figures`."""
    write_json_with_spare(stage_folder / PREFERENCES, {"pairs": pairs})
    margins = [pair["margin"] for pair in pairs]
    is_right = is_preferred(margins)
    summary = {
        "preference_accuracy": statistics.fmean(is_right),
        # Agresti and Coull's two more of each, without which a few pairs that are all right would have no error.
        "accuracy_error": standard_error([*is_right, 0, 0, 1, 1]),
        "preference_margin": statistics.fmean(margins),
        "margin_error": standard_error(margins),
    }
    write_json_with_spare(figures, summary)
