"""What an RLVR run has measured, as its folder holds it. It needs no torch."""

import statistics
from pathlib import Path
from typing import Literal, TypedDict, cast

from megatron_ext.checkpoint.stage_folder import metrics_from_start
from midtrain_common.spares import read_json_or_spare

PASSING_REWARD = 1.0
CURVES = ("reward", "length", "entropy")
"""The figures of each step that are kept with the probe's results."""
Moment = Literal["before", "after"]


class HeldOutProblem(TypedDict):
    id: str
    source: str
    rewards: list[float]
    responses: list[str]


class HeldOutSamples(TypedDict):
    """The content of `heldout-before.json` and `heldout-after.json`."""

    length: float
    entropy: float
    problems: list[HeldOutProblem]


def held_out_path(folder: Path, moment: Moment) -> Path:
    return folder / f"heldout-{moment}.json"


def read_held_out(folder: Path, moment: Moment) -> HeldOutSamples:
    return cast(HeldOutSamples, read_json_or_spare(held_out_path(folder, moment)))


def pass_rates(held_out: HeldOutSamples) -> list[float]:
    """Returns the share of each problem's responses that pass."""
    return [statistics.fmean(each >= PASSING_REWARD for each in problem["rewards"]) for problem in held_out["problems"]]


def read_curves(folder: Path) -> dict[str, list[float]]:
    """Returns each of `CURVES`, with a value for each step."""
    rows = [row["probe"] for row in metrics_from_start(folder)]
    return {name: [row[name] for row in rows] for name in CURVES}


def reward_area(folder: Path) -> float:
    """Returns the area under the reward curve, divided by its length. So it is the mean of the steps' rewards."""
    return statistics.fmean(read_curves(folder)["reward"])


def summarize(folder: Path) -> dict[str, float]:
    """Returns a finished run's figures."""
    figures = {"reward_area": reward_area(folder)}
    by_moment = {}
    for moment in ("before", "after"):
        held_out = read_held_out(folder, moment)
        rates = pass_rates(held_out)
        by_moment[moment] = {
            "pass@1": statistics.fmean(rates),
            "pass@k": statistics.fmean(rate > 0 for rate in rates),
            "length": held_out["length"],
            "entropy": held_out["entropy"],
        }
    for name, after in by_moment["after"].items():
        figures |= {f"{name}_before": by_moment["before"][name], name: after}
    return figures
