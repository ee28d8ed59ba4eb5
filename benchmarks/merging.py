"""Can soups stand in for training? MIDTRAIN_DATA=DATA python -m benchmarks.merging [WORKDIR]. Prints JSON.

It runs `merging.yaml`, and compares the soups of `fit_mix` with trained mixes, and `linear_decay` with a real decay.
"""

import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from midtrain.cli import open_workspace
from midtrain.experiments.metrics import MetricReader
from midtrain.experiments.mix_soups import SoupScores, merging_experiments, mix_soups
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.lineage import Lineage
from midtrain_common.files import Json
from recipes.expand.runs import CheckpointRef
from recipes.schema.experiments import Target, unguarded_capabilities

RECIPE = Path(__file__).with_suffix(".yaml")
MIXES = [f"mix{number}" for number in range(1, 13)]
COMMANDS = {
    "shared": ["pretrain", "decay", "trained-control"],
    "trained": [f"trained-{mix}" for mix in MIXES],
    "merged": ["merged"],
    "tails": ["tail", "mean"],
}
"""The stages of each `midtrain run`. The two methods have one each, so that its CPU time is their whole cost."""


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_commands(workdir: Path) -> dict[str, float]:
    """Runs the commands that have not run in the workdir. Returns the CPU-seconds of each."""
    path = workdir / "cpu-seconds.json"
    seconds = json.loads(path.read_text()) if path.is_file() else {}
    for name, stages in COMMANDS.items():
        if name not in seconds:
            before = children_cpu_seconds()
            command = [sys.executable, "-m", "midtrain", "run", str(RECIPE), *stages, "--set", f"workdir={workdir}"]
            subprocess.run(command, stdout=sys.stderr, check=True)
            seconds[name] = children_cpu_seconds() - before
            path.write_text(json.dumps(seconds))
    return seconds


def compare_mixes(scores: ScoreStore, target: Target) -> Json:
    """Returns how well the soups rank the trained mixes in one loss, and how far each lies above its own control."""
    ((experiment, design),) = merging_experiments(scores.workspace)
    soups = {soup.label: soup for (soup,) in mix_soups(scores.workspace, experiment, design)}
    soup_scores = SoupScores(scores, design)
    reader = MetricReader(scores)

    def soup_loss(mix: str) -> float:
        losses = [soup_scores.metric(soups[mix], Target.single(name, "loss")).value for name in target.weights]
        return float(np.mean(losses))

    def loss(run: str) -> float:
        return reader.of_model(CheckpointRef(run), target).value

    trained = np.array([loss(f"trained-{mix}") for mix in MIXES])
    merged = np.array([soup_loss(mix) for mix in MIXES])
    return {
        "spearman": spearmanr(trained, merged).statistic,
        "rank_of_the_best_soup": int((trained <= trained[merged.argmin()]).sum()),
        "trained_spread": trained.std(ddof=1),
        "trained_over_control": (trained - loss("trained-control")).round(4).tolist(),
        "merged_over_control": (merged - loss("merged-control")).round(4).tolist(),
    }


def results(workdir: Path, seconds: dict[str, float]) -> Json:
    workspace = open_workspace(str(RECIPE), [f"workdir={workdir}"])
    scores = ScoreStore(Lineage(workspace))
    targets = [Target.single(name, "loss") for name in workspace.recipe.evals]
    targets.append(Target("objective", "loss", dict.fromkeys(unguarded_capabilities(workspace.recipe), 1.0)))
    runs = {name: [run for stage in COMMANDS[name] for run in workspace.runs.named(stage)] for name in COMMANDS}
    costs = {
        name: {"training_tokens": sum(run.tokens for run in runs[name]), "cpu_seconds": seconds[name]}
        for name in ("trained", "merged")
    }
    reader = MetricReader(scores)
    return {
        "costs": costs,
        "mixes": {target.name: compare_mixes(scores, target) for target in targets},
        "decay": {
            model: {target.name: reader.of_model(CheckpointRef(model), target).value for target in targets}
            for model in ("pretrain", "decay", "tail", "mean")
        },
    }


if __name__ == "__main__":
    workdir = Path(sys.argv[1] if sys.argv[1:] else "runs/merging").absolute()
    print(json.dumps(results(workdir, run_commands(workdir))))
