"""The pass that chooses a source's held-out documents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_prep.assembly.selection import GROUP_PARTS, PartSelection, holding_out, in_groups, selections_key
from data_prep.heldout.choice import choose, may_be_chosen
from data_prep.read.tasks import RunPass
from data_prep.shards.column_files import Columns
from data_prep.shards.dataset import load_arrays
from midtrain_common.files import write_arrays

CANDIDATES = "held-out-candidates"
"""The folder of this pass's outputs, which are small, and are read whenever the source's selections are needed."""


def candidates_among(tables: Sequence[Columns], holdout_tokens: int | None) -> Columns:
    """Returns the rows that may be chosen, whatever other documents the source has."""
    rows = {name: np.concatenate([table[name] for table in tables]) for name in ("hashes", "lengths", "parts")}
    is_candidate = may_be_chosen(rows["hashes"], rows["lengths"], holdout_tokens)
    return {name: column[is_candidate] for name, column in rows.items()}


@dataclass(frozen=True)
class CandidatesTask:
    """Finds the documents of a group of parts that may be held out, and counts the group's own tokens."""

    output: Path
    selections: tuple[PartSelection, ...]
    first_part: int
    holdout_tokens: int | None

    def do(self) -> None:
        tables: list[Columns] = []
        tokens = 0
        for index, selection in enumerate(self.selections, self.first_part):
            hashes, lengths, copies = selection.own_columns()
            is_own = copies > 0
            tokens += int(lengths[is_own].sum())
            own = {"hashes": hashes[is_own], "lengths": lengths[is_own], "parts": np.full(is_own.sum(), index)}
            tables = [candidates_among([*tables, own], self.holdout_tokens)]
        write_arrays(self.output, tokens=tokens, **tables[0])


def with_held_out_chosen(
    selections: Sequence[PartSelection],
    holdout_tokens: int | None,
    folder: Path,
    run_pass: RunPass,
    as_released: bool = False,
) -> list[PartSelection]:
    """Returns the selections with held-out documents chosen among the source's own. Its pass writes in `folder`.

    Later drops play no part, so that adding a benchmark or a source cannot move trained text into the held-out set.
    `as_released` is as in `choose`.
    """
    if holdout_tokens == 0:
        return holding_out(selections, np.empty(0, np.uint64))
    own = [PartSelection(selection.part, selection.duplicates_within) for selection in selections]
    name = f"{selections_key(own, folder)}-{holdout_tokens}"
    tasks = [
        CandidatesTask(folder / CANDIDATES / f"{name}-{index:05d}.npz", group, index * GROUP_PARTS, holdout_tokens)
        for index, group in enumerate(in_groups(own))
    ]
    run_pass(tasks, "choosing held-out documents")
    tables: list[Columns] = []
    source_tokens = 0
    for table in (load_arrays(task.output) for task in tasks):
        source_tokens += int(table["tokens"])
        tables = [candidates_among([*tables, table], holdout_tokens)]
    (rows,) = tables
    chosen, cut = choose(rows["hashes"], rows["lengths"], source_tokens, holdout_tokens, as_released)
    holders = set(rows["parts"][np.isin(rows["hashes"], chosen)].tolist())
    return [
        replace(selection, held_out_hashes=chosen, may_hold_out=index in holders, cut=cut)
        for index, selection in enumerate(selections)
    ]
