"""The four questions of the Bridges study, answered from a finished `midtrain run bridges-small`. Prints JSON.

python -m benchmarks.bridges OUT.png [KEY=VALUE...]
"""

import json
import sys
from collections.abc import Iterable
from typing import TypedDict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import pearsonr

from data_prep import proximity
from data_prep.shards.dataset import TokenizedDataset
from evals.stats.intervals import compare
from evals.stats.metric import Metric
from midtrain.cli import open_workspace
from midtrain.commands.proximity import target_pool
from midtrain.experiments.metrics import MetricReader
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.lineage import Lineage
from recipes.expand.runs import CheckpointRef
from recipes.schema.experiments import Target

MATCHED_SOURCE = {"code": "stdlib", "math": "problems"}
"""By target, the source of the same domain."""
SOURCES = ("stdlib", "problems", "textbook", "wiki")
STARTS = (20, 50, 80)
"""Where the timing sweep's branches start, in percent of pretraining."""


class Estimate(TypedDict):
    """A fall in loss, with half the width of its 95% interval."""

    gain: float
    margin: float


def mixed_arm(source: str) -> str:
    """Returns the label of the arm that has the source as a quarter of its tokens from 20% on."""
    return f"{source}-at20-share25"


class Study:
    """The comparisons of the study, computed from the workdir's stored scores."""

    def __init__(self, overrides: list[str]) -> None:
        self.workspace = open_workspace("bridges-small", overrides)
        self.reader = MetricReader(ScoreStore(Lineage(self.workspace)))

    def losses(self, sweep: str, target: str, capability: str) -> dict[str, list[Metric]]:
        """Returns a capability's loss after the target's SFT, by arm and then by seed."""
        experiment = self.workspace.runs.experiments[sweep]
        tuned = {run.parent.name: CheckpointRef(run.name) for run in self.workspace.runs.named(f"{target}-sft")}
        loss = Target.single(capability, "loss")
        (runs,) = experiment.runs.values()
        return {
            arm.label: [self.reader.of_model(tuned[run.name], loss) for run in seeds]
            for arm, seeds in zip(experiment.arms, runs, strict=True)
        }

    def gain(self, sweep: str, target: str, capability: str, arm: str, baseline: str, comparisons: int) -> Estimate:
        """Returns how much lower an arm's loss is than the baseline arm's. Seed noise is pooled over the sweep."""
        losses = self.losses(sweep, target, capability)
        labels = dict.fromkeys([baseline, arm, *losses])
        gains = compare([losses[label] for label in labels], comparisons)
        return Estimate(gain=float(gains.gain[0]), margin=float(gains.margin[0]))

    def matched_against_unmatched(self) -> dict[str, dict[str, Estimate]]:
        """Returns, by target, each source's gain over the control, and the matched source's over the next best."""
        answers = {}
        for target, matched in MATCHED_SOURCE.items():
            gains = {name: self.gain("sources", target, target, mixed_arm(name), "control", 8) for name in SOURCES}
            leads = [
                self.gain("sources", target, target, mixed_arm(matched), mixed_arm(name), 6)
                for name in SOURCES
                if name != matched
            ]
            answers[target] = gains | {"matched, over the next best": min(leads, key=lambda lead: lead["gain"])}
        return answers

    def advantage(self, target: str, source: str) -> dict:
        """Returns how much closer to the target's text a mix with a quarter of the source is than novels alone."""
        pools = {
            name: proximity.source_pool(TokenizedDataset(self.workspace.shards(name))) for name in ("novels", source)
        }
        target_text = target_pool(self.workspace, self.workspace.recipe.evals[target])
        with_source = proximity.draws(pools, {"novels": 3, source: 1}, target_text)
        anchor_alone = proximity.draws(pools, {"novels": 1}, target_text)
        return proximity.summarize(with_source, anchor_alone)["advantage"]

    def proximity_against_gain(self, gains: dict[str, dict[str, Estimate]]) -> dict:
        """Returns the proximity advantages, and their correlation with the gains over all targets and sources."""
        advantages = {target: {name: self.advantage(target, name) for name in SOURCES} for target in MATCHED_SOURCE}
        pairs = [
            (advantages[target][name]["mean"], gains[target][name]["gain"])
            for target in MATCHED_SOURCE
            for name in SOURCES
        ]
        correlation = pearsonr(*np.transpose(pairs))
        interval = list(correlation.confidence_interval())
        return {"advantages": advantages, "r": correlation.statistic, "interval": interval}

    def mixed_over_pure(self) -> dict[str, Estimate]:
        """Returns the gains of mixing the matched source in, over training on it alone for as many of its tokens."""
        answers = {}
        for target, matched in MATCHED_SOURCE.items():
            for capability in (target, "general"):
                gain = self.gain("sources", target, capability, mixed_arm(matched), f"{matched}-at80-pure", 4)
                answers[f"{capability}, after {target} SFT"] = gain
        return answers

    def timing(self) -> dict[str, dict[str, list[Estimate]]]:
        """Returns the gains of a low and a high share of code, by capability and then by start."""

        def gains(share: int, baseline: str) -> dict[str, list[Estimate]]:
            return {
                capability: [
                    self.gain("timing", "code", capability, f"stdlib-at{start}-share{share}", baseline.format(start), 6)
                    for start in STARTS
                ]
                for capability in ("code", "general")
            }

        return {
            "25%": gains(25, "control"),
            "75%": gains(75, "control"),
            "75% over 25%": gains(75, "stdlib-at{}-share25"),
        }

    def answers(self) -> dict:
        matched = self.matched_against_unmatched()
        return {
            "matched": matched,
            "proximity": self.proximity_against_gain(matched),
            "mixed over pure": self.mixed_over_pure(),
            "timing": self.timing(),
        }


def gains_and_margins(estimates: Iterable[Estimate]) -> np.ndarray:
    """Returns [2, estimates]."""
    return np.transpose([(estimate["gain"], estimate["margin"]) for estimate in estimates])


def plot_sources(answers: dict, gain_axes: Axes, proximity_axes: Axes) -> None:
    """Draws each source's gain on each target, once by source and once against its proximity advantage."""
    for index, target in enumerate(MATCHED_SOURCE):
        gains, margins = gains_and_margins(answers["matched"][target][name] for name in SOURCES)
        gain_axes.bar(np.arange(len(SOURCES)) + 0.4 * index - 0.2, gains, 0.4, yerr=margins, label=f"on {target}")
        advantages = [answers["proximity"]["advantages"][target][name]["mean"] for name in SOURCES]
        proximity_axes.errorbar(advantages, gains, margins, fmt="o", label=f"on {target}")
    gain_axes.set(title="Matched and unmatched data", xticks=range(len(SOURCES)), xticklabels=SOURCES)
    proximity_axes.set(title=f"Proximity: r = {answers['proximity']['r']:.2f}", xlabel="advantage")
    gain_axes.legend()
    proximity_axes.legend()


def plot_mixed_over_pure(estimates: dict[str, Estimate], axes: Axes) -> None:
    gains, margins = gains_and_margins(estimates.values())
    axes.bar([label.replace(", after ", ",\n") for label in estimates], gains, yerr=margins, color="grey")
    axes.set(title="Mixed over pure")


def plot_timing(timing: dict[str, dict[str, list[Estimate]]], axes: Axes) -> None:
    for share, color in (("25%", "C2"), ("75%", "C3")):
        for capability, style in (("code", "o-"), ("general", "s--")):
            gains, margins = gains_and_margins(timing[share][capability])
            axes.errorbar(STARTS, gains, margins, fmt=style, color=color, label=f"{share}, on {capability}")
    axes.set(title="Timing and share", xlabel="start, in % of pretraining", xticks=STARTS)
    axes.legend()


def plot(answers: dict, path: str) -> None:
    """Saves a figure with one panel for each of the four questions."""
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplots(2, 2)
    plot_sources(answers, panels[0, 0], panels[0, 1])
    plot_mixed_over_pure(answers["mixed over pure"], panels[1, 0])
    plot_timing(answers["timing"], panels[1, 1])
    for axes in figure.axes:
        axes.set(ylabel="gain, in nats")
        axes.axhline(0, color="black", linewidth=0.5)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    answers = Study(sys.argv[2:]).answers()
    plot(answers, sys.argv[1])
    print(json.dumps(answers, indent=1))
