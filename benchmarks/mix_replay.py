"""`fit_mix`'s fit on RegMix's and Olmix's published runs: python -m benchmarks.mix_replay DATA. Prints JSON."""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.mix_tables import read_table
from evals.stats import mix_fit

PILE_CC = "metric/the_pile_pile_cc_val_loss"
OLMIX_SETS = ("dclm", "full_recomputation", "full_reuse_update_5_seed_0")
FOLDS = 5


def regmix_correlations(folder: Path, test_size: str, runs: int = 512) -> dict[str, float]:
    """Returns, for each loss, the Spearman correlation on one test set of a fit to the first `runs` of the 1M runs."""
    mixes = read_table(folder / "train_mixture_1m.csv")[:runs]
    losses = read_table(folder / "train_pile_loss_1m.csv").loc[mixes.index]
    test_mixes = read_table(folder / f"test_mixture_{test_size}.csv")[mixes.columns]
    test_losses = read_table(folder / f"test_pile_loss_{test_size}.csv").loc[test_mixes.index]
    correlations = {}
    for column in losses.columns:
        fit = mix_fit.fit(mixes.to_numpy(), -losses[column].to_numpy())
        correlations[column] = float(spearmanr(fit(test_mixes.to_numpy()), -test_losses[column]).statistic)
    return correlations


def capability_of(task: str) -> str:
    if task.startswith("minerva_math"):
        return "math"
    return "code" if "mbpp" in task or "humaneval" in task else "other"


def olmix_correlation(folder: Path, name: str) -> float:
    """Returns the Spearman correlation of held-out predictions of the mean of three capabilities, each fitted alone."""
    mixes = read_table(folder / f"{name}_ratios.csv")
    losses = read_table(folder / f"{name}_metrics.csv").loc[mixes.index]
    capabilities = -losses.T.groupby(capability_of).mean().to_numpy()
    predictions = [mix_fit.held_out_predictions(mixes.to_numpy(), values, FOLDS) for values in capabilities]
    return float(spearmanr(np.mean(predictions, axis=0), capabilities.mean(0)).statistic)


def main(data: Path) -> None:
    figures: dict[str, object] = {}
    for test_size, runs in (("1m", 512), ("60m", 512), ("60m", 53)):
        correlations = regmix_correlations(data / "mixing" / "regmix", test_size, runs)
        figures[f"regmix_{test_size}_from_{runs}_runs"] = {
            "pile_cc": correlations[PILE_CC],
            "mean": float(np.mean(list(correlations.values()))),
            "lowest": min(correlations.values()),
        }
    figures |= {f"olmix_{name}": olmix_correlation(data / "mixing" / "olmix", name) for name in OLMIX_SETS}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
