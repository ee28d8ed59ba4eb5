"""How well `fit_mix`'s fit ranks runs that it has not seen, on published tables of mixes and losses. Prints JSON.

    python -m benchmarks.mix_tables MIXES LOSSES TEST_MIXES TEST_LOSSES COLUMN

Each file is a CSV in RegMix's form: a column `index`, and then one for each domain's weight or for each loss. Rows are
joined by `index`, and domains by name. Olmix's form, which has `run` and `name` too, is read as well.
"""

import argparse
import json
import math
from pathlib import Path

import pandas as pd
from scipy.stats import spearmanr

from evals.stats import mix_fit

ROW_LABELS = ["Unnamed: 0", "run", "name", "index"]


def read_table(path: Path) -> pd.DataFrame:
    """Returns a table's numbers, with the run that each row is of as its index."""
    table = pd.read_csv(path)
    key = "run" if "run" in table else "index"
    if key not in table or table[key].duplicated().any():
        raise SystemExit(f"{path} needs a column '{key}' that names each run once.")
    numbers = table.set_index(table[key]).drop(columns=ROW_LABELS, errors="ignore")
    return numbers.apply(pd.to_numeric, errors="coerce").replace([math.inf, -math.inf], math.nan)


def read_runs(mixes_path: Path, losses_path: Path, column: str) -> tuple[pd.DataFrame, pd.Series]:
    """Returns the runs' weights and their losses in `column`, in the same order."""
    mixes = read_table(mixes_path)
    losses = read_table(losses_path)
    if column not in losses:
        raise SystemExit(f"{losses_path} has no column '{column}'. It has {', '.join(losses.columns)}.")
    if unmatched := mixes.index.symmetric_difference(losses.index).tolist():
        raise SystemExit(f"The run {unmatched[0]} is in only one of {mixes_path} and {losses_path}.")
    for path, table in ((mixes_path, mixes), (losses_path, losses[[column]])):
        if incomplete := table.index[table.isna().any(axis=1)].tolist():
            raise SystemExit(f"{path} lacks a number for the run {incomplete[0]}.")
    if unsound := mixes.index[(mixes < 0).any(axis=1) | (mixes.sum(axis=1) <= 0)].tolist():
        raise SystemExit(f"{mixes_path} has a negative weight, or only zeros, for the run {unsound[0]}.")
    if losses[column].nunique() < 2:
        raise SystemExit(f"{losses_path} has no two runs that differ in '{column}', so there is nothing to rank.")
    return mixes, losses.loc[mixes.index, column]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("mixes", "losses", "test_mixes", "test_losses"):
        parser.add_argument(name, type=Path)
    parser.add_argument("column")
    arguments = parser.parse_args()
    mixes, losses = read_runs(arguments.mixes, arguments.losses, arguments.column)
    test_mixes, test_losses = read_runs(arguments.test_mixes, arguments.test_losses, arguments.column)
    if unmatched := mixes.columns.symmetric_difference(test_mixes.columns).tolist():
        raise SystemExit(f"The domain {unmatched[0]} is in only one of {arguments.mixes} and {arguments.test_mixes}.")
    fit = mix_fit.fit(mixes.to_numpy(float), -losses.to_numpy(float))
    predicted_losses = -fit(test_mixes[mixes.columns].to_numpy(float))
    print(json.dumps({"spearman": float(spearmanr(predicted_losses, test_losses).statistic)}))


if __name__ == "__main__":
    main()
