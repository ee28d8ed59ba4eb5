"""Plots a finished `midtrain run long-context`: python benchmarks/long_context_plot.py WORKDIR OUT.png"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

OLD_LENGTH = 128
CURVES = [
    ("control", "loss", "control"),
    ("control-yarn", "loss", "control, with YaRN"),
    ("extended", "cut_loss", f"extended, context cut to {OLD_LENGTH}"),
    ("extended", "loss", "extended"),
]

if __name__ == "__main__":
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for stage, key, label in CURVES:
        results = json.loads((Path(sys.argv[1]) / "stages" / stage / "evals.json").read_text())
        by_position = results["capabilities"]["long"]["by_position"]
        edges = np.array(by_position["edges"])
        losses = np.array(by_position[key])
        axes.plot((edges[1:] + edges[:-1]) / 2, losses, "o--" if key == "cut_loss" else "o-", label=label, markersize=4)
        long_loss = losses[edges[:-1] >= OLD_LENGTH].mean()
        short_loss = results["heldout_loss"]["novels"]
        print(f"{label}: {long_loss:.4f} beyond the old length, {short_loss:.4f} at it")
    axes.axvline(OLD_LENGTH, color="grey", linewidth=1)
    axes.set(xlabel="position in the window, in tokens", ylabel="held-out loss, in nats per token")
    axes.legend()
    figure.savefig(sys.argv[2], dpi=110)
