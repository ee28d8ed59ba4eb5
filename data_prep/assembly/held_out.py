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


def candidates_among(tables: Sequence[Columns], holdout_tokens: int | None, tokens_so_far: int) -> Columns:
    """Returns the rows that may be chosen, whatever other documents the source has."""
    rows = {name: np.concatenate([table[name] for table in tables]) for name in ("hashes", "lengths", "parts")}
    is_candidate = may_be_chosen(rows["hashes"], rows["lengths"], holdout_tokens, tokens_so_far)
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
            tables = [candidates_among([*tables, own], self.holdout_tokens, tokens)]
        write_arrays(self.output, tokens=tokens, **tables[0])


@dataclass(frozen=True)
class ChooseTask:
    """Chooses among all groups' candidates, and notes which parts hold the chosen documents."""

    output: Path
    candidates: tuple[Path, ...]
    holdout_tokens: int | None
    as_released: bool

    def do(self) -> None:
        tables: list[Columns] = []
        tokens = 0
        for table in map(load_arrays, self.candidates):
            tokens += int(table["tokens"])
            tables = [candidates_among([*tables, table], self.holdout_tokens, tokens)]
        (rows,) = tables
        hashes, cut = choose(rows["hashes"], rows["lengths"], tokens, self.holdout_tokens, self.as_released)
        parts = np.unique(rows["parts"][np.isin(rows["hashes"], hashes)])
        write_arrays(self.output, hashes=hashes, cut=np.array(cut or (), np.uint64), parts=parts)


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
    choice = folder / CANDIDATES / f"{name}-{'released' if as_released else 'chosen'}.npz"
    if not choice.is_file():
        run_pass(tasks, "choosing held-out documents")
        candidates = tuple(task.output for task in tasks)
        run_pass([ChooseTask(choice, candidates, holdout_tokens, as_released)], "settling the held-out documents")
    chosen = load_arrays(choice)
    cut = tuple(chosen["cut"].tolist()) or None
    holders = set(chosen["parts"].tolist())
    return [
        replace(selection, held_out_hashes=chosen["hashes"], may_hold_out=index in holders, cut=cut)
        for index, selection in enumerate(selections)
    ]
