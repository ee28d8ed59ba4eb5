"""The four questions of the Bridges study, from a finished `midtrain run bridges-small`. Prints JSON.

python -m benchmarks.bridges OUT.png [KEY=VALUE...]
"""

import json
import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import pearsonr

from data_prep import proximity
from data_prep.shards.dataset import TokenizedDataset
from evals.stats.intervals import compare
from midtrain.cli import open_workspace
from midtrain.commands.proximity import target_pool
from midtrain.experiments.judge import Judge
from midtrain.graph.evaluate import Evaluator
from midtrain.workdir.lineage import Lineage
from recipes.expand.runs import CheckpointRef

MATCHED = {"code": "stdlib", "math": "problems"}
SOURCES = ("stdlib", "problems", "textbook", "wiki")
STARTS = (20, 50, 80)


def mixed(source: str) -> str:
    return f"{source}-at20-share25"


class Study:
    def __init__(self, overrides: list[str]) -> None:
        self.workspace = open_workspace("bridges-small", overrides)
        self.judge = Judge(Evaluator(Lineage(self.workspace), None))

    def losses(self, sweep: str, target: str, capability: str) -> dict[str, list]:
        """By arm and seed, after the target's SFT."""
        experiment, steps = self.workspace.steps.experiments[sweep], self.workspace.steps
        tuned = {step.parent.name: CheckpointRef(step.name) for step in steps.named(f"{target}-sft")}
        (runs,) = experiment.runs.values()
        return {
            arm.label: [self.judge.reading(tuned[step.name], capability, "loss") for step in seeds]
            for arm, seeds in zip(experiment.arms, runs, strict=True)
        }

    def gain(self, sweep: str, target: str, capability: str, arm: str, over: str, comparisons: int) -> dict:
        """How much lower the arm's loss is. All arms of the sweep tell how large the seed noise is."""
        losses = self.losses(sweep, target, capability)
        found = compare([losses[label] for label in dict.fromkeys([over, arm, *losses])], comparisons)
        return {"gain": float(found.gain[0]), "margin": float(found.margin[0])}

    def matched(self) -> dict:
        found = {}
        for target, own in MATCHED.items():
            gains = {name: self.gain("sources", target, target, mixed(name), "control", 8) for name in SOURCES}
            others = [self.gain("sources", target, target, mixed(own), mixed(name), 6) for name in gains if name != own]
            found[target] = gains | {"matched, over the next best": min(others, key=lambda one: one["gain"])}
        return found

    def advantage(self, target: str, source: str) -> dict:
        pools = {
            name: proximity.source_pool(TokenizedDataset(self.workspace.shards(name))) for name in ("novels", source)
        }
        text = target_pool(self.workspace, self.workspace.recipe.evals[target])
        own, anchor = (proximity.draws(pools, mix, text) for mix in ({"novels": 3, source: 1}, {"novels": 1}))
        return proximity.summarize(own, anchor)["advantage"]

    def by_proximity(self, gains: dict) -> dict:
        advantages = {target: {name: self.advantage(target, name) for name in SOURCES} for target in MATCHED}
        pairs = [(one["mean"], gains[t][name]["gain"]) for t, own in advantages.items() for name, one in own.items()]
        found = pearsonr(*np.transpose(pairs))
        return {"advantages": advantages, "r": found.statistic, "interval": list(found.confidence_interval())}

    def mixed_over_pure(self) -> dict:
        return {
            f"{capability}, after {target} SFT": self.gain(
                "sources", target, capability, mixed(own), f"{own}-at80-pure", 4
            )
            for target, own in MATCHED.items()
            for capability in (target, "general")
        }

    def timing(self) -> dict:
        def gains(share: int, over: str) -> dict:
            return {
                capability: [
                    self.gain("timing", "code", capability, f"stdlib-at{at}-share{share}", over.format(at), 6)
                    for at in STARTS
                ]
                for capability in ("code", "general")
            }

        return {
            "25%": gains(25, "control"),
            "75%": gains(75, "control"),
            "75% over 25%": gains(75, "stdlib-at{}-share25"),
        }


def columns(gains: list[dict]) -> tuple[list[float], list[float]]:
    return [one["gain"] for one in gains], [one["margin"] for one in gains]


def plot(found: dict, path: str) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    matched, close, pure, timing = figure.subplots(2, 2).flat
    for number, target in enumerate(MATCHED):
        gains, margins = columns([found["matched"][target][name] for name in SOURCES])
        matched.bar(np.arange(4) + 0.4 * number - 0.2, gains, 0.4, yerr=margins, label=f"on {target}")
        advantages = [found["proximity"]["advantages"][target][name]["mean"] for name in SOURCES]
        close.errorbar(advantages, gains, margins, fmt="o", label=f"on {target}")
    matched.set(title="Matched and unmatched data", xticks=range(4), xticklabels=SOURCES, ylabel="gain, in nats")
    close.set(title=f"Proximity: r = {found['proximity']['r']:.2f}", xlabel="advantage", ylabel="gain, in nats")
    gains, margins = columns(list(found["mixed over pure"].values()))
    pure.bar([name.replace(", after ", ",\n") for name in found["mixed over pure"]], gains, yerr=margins, color="grey")
    pure.set(title="Mixed over pure", ylabel="gain, in nats")
    for number, share in enumerate(("25%", "75%")):
        for capability, style in (("code", "o-"), ("general", "s--")):
            gains, margins = columns(found["timing"][share][capability])
            timing.errorbar(
                STARTS, gains, margins, fmt=style, color=f"C{number + 2}", label=f"{share}, on {capability}"
            )
    timing.set(title="Timing and share", xlabel="start, in % of pretraining", xticks=STARTS, ylabel="gain, in nats")
    for axes in figure.axes:
        axes.axhline(0, color="black", linewidth=0.5)
    for axes in (matched, close, timing):
        axes.legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    study = Study(sys.argv[2:])
    answers = {"matched": (gains := study.matched()), "proximity": study.by_proximity(gains)}
    answers |= {"mixed over pure": study.mixed_over_pure(), "timing": study.timing()}
    plot(answers, sys.argv[1])
    print(json.dumps(answers, indent=1))
