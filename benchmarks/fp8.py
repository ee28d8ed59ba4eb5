"""FP8's losses beside bf16's, on the same batches: python -m benchmarks.fp8 [WORKDIR]

It runs benchmarks/fp8.yaml, and prints FP8's relative differences in percent. docs/results.md describes MIDTRAIN_DATA.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

RECIPE = Path(__file__).with_suffix(".yaml")
LAST_STEPS = 50


def training_losses(stage: Path) -> np.ndarray:
    return np.array([json.loads(line)["loss"] for line in (stage / "metrics.jsonl").read_text().splitlines()])


def held_out_losses(stage: Path) -> dict[str, float]:
    return json.loads((stage / "evals.json").read_text())["heldout_loss"]


def differences(bf16_stage: Path, fp8_stage: Path) -> dict[str, float]:
    bf16, fp8 = training_losses(bf16_stage), training_losses(fp8_stage)
    ratios = {
        "worst step": max(fp8 / bf16, key=lambda ratio: abs(ratio - 1)),
        f"last {LAST_STEPS} steps": fp8[-LAST_STEPS:].mean() / bf16[-LAST_STEPS:].mean(),
    }
    for source, loss in held_out_losses(bf16_stage).items():
        ratios[f"held-out {source}"] = held_out_losses(fp8_stage)[source] / loss
    percents = {name: round(100 * (ratio - 1), 3) for name, ratio in ratios.items()}
    return {"bf16's first loss": round(bf16[0], 3), "bf16's last loss": round(bf16[-1], 3)} | percents


def main(workdir: Path) -> None:
    command = [sys.executable, "-m", "midtrain", "run", str(RECIPE), "--set", f"workdir={workdir}"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    for name in ("pretrain", "anneal"):
        print(json.dumps({name: differences(workdir / f"stages/{name}-bf16", workdir / f"stages/{name}-fp8")}))


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/fp8"))
