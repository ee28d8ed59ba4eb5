"""Searching for a stage's LongRoPE factors, once for all of its seeds, so that they can be averaged."""

from itertools import islice
from pathlib import Path

import numpy as np

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch
from data_prep.loader.data_loader import DataLoader
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_json
from recipes.expand.runs import TrainRun
from recipes.schema.rope import Rope

FACTORS = "longrope.json"
SEQUENCES_SCANNED = 512


def search_key(step: TrainRun) -> str:
    return digest(step.settings.model_dump(mode="json", include={"rope", "seq_len", "parent"}))


def searched(workspace: Workspace, step: TrainRun) -> Path | None:
    """The step's own factors, or else those of another seed."""
    for one in (step, *workspace.steps.named(step.stage)):
        path = workspace.stage_folder(one.name) / FACTORS
        if path.is_file() and read_json(path)["key"] == search_key(step):
            return path
    return None


def resolved_rope(workspace: Workspace, step: TrainRun) -> Rope | None:
    rope = step.settings.rope
    if rope and rope.needs_search and (path := searched(workspace, step)):
        return rope.model_copy(update={"long_factor": read_json(path)["long_factor"]})
    return rope


def longest_document(row: PackedBatch) -> int:
    return int(np.diff(np.flatnonzero(row.labels == IGNORE_INDEX), prepend=-1).max())


def search_rows(feed: DataLoader, count: int, original_length: int) -> list[PackedBatch]:
    """From the stage's own first batches, never from held-out text: the sequences with the longest documents."""
    draws = (draw for step in range(1, feed.settings.steps + 1) for draw in feed.draws(step))
    lengths = {draw: longest_document(feed.row(*draw)) for draw in islice(draws, SEQUENCES_SCANNED)}
    long = sorted((draw for draw in lengths if lengths[draw] > original_length), key=lambda draw: -lengths[draw])
    if not long:
        raise MidtrainError(
            f"rope: the search needs documents longer than {original_length:,} tokens, and the stage's first "
            f"{len(lengths)} sequences hold none. Add a long source from the start, or give long_factor."
        )
    return [feed.row(*draw) for draw in long[:count]]
