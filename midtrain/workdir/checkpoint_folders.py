"""What a workdir knows of a checkpoint that is given by its folder, and not by a recipe's name for it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.checkpoint.needed_steps import remove_mark, write_marks
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from midtrain.workdir.branching.kept import stage_claim
from midtrain.workdir.layout import Layout
from midtrain.workdir.stage_record import load_record
from midtrain_common.locks import holder_of
from recipes.schema.training import Schedule

FOR_SOUP = "(soup)"
"""The owner of the marks of `midtrain soup`. No stage can have this name."""


@dataclass(frozen=True)
class SavedStep:
    """A checkpoint that lies where its run saved it."""

    layout: Layout
    run: str
    step: int

    @staticmethod
    def at(location: str) -> "SavedStep | None":
        """Returns the checkpoint in that folder, or None if the folder is not among a workdir's checkpoints."""
        # The folder may be a link into a workdir, or a stage's checkpoints a link out of it.
        for path in (Path(location).absolute(), Path(location).resolve()):
            if len(path.parents) > 3 and (match := re.fullmatch(r"step-(\d+)", path.name)):
                layout = Layout(path.parents[3].resolve())
                saved = SavedStep(layout, path.parents[1].name, int(match[1]))
                is_there = checkpoint_path(saved.stage_folder, saved.step).resolve() == path.resolve()
                if is_there and layout.stage_record(saved.run).is_file():
                    return saved
        return None

    @property
    def stage_folder(self) -> Path:
        return self.layout.stage(self.run)

    def schedule(self) -> Schedule | None:
        """Returns the learning rates that its run had, with all amendments. None for a run that takes no steps."""
        record = load_record(self.layout.stage_record(self.run))
        return record.schedule if record.length else None


@contextmanager
def kept_from_pruning(locations: Sequence[str]) -> Iterator[None]:
    """Marks those of these checkpoints whose runs are training now, and takes the marks away after the block."""
    with ExitStack() as stack:
        for saved in filter(None, map(SavedStep.at, locations)):
            marks = saved.layout.needed_steps(saved.run)
            # Another user's workdir cannot be marked.
            with suppress(PermissionError):
                if holder_of(saved.layout.lock(stage_claim(saved.run))):
                    write_marks(marks, [(saved.step, FOR_SOUP)], replaced=[])
                    stack.callback(remove_mark, marks, saved.step, FOR_SOUP)
        yield
