"""The passes of dedup, which list the documents that are copies of an earlier one.

Each step is one pass, with a task for each group of parts. A task reads what earlier steps sent to its group, and
writes one outbox. No task reads a part of another group.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from data_prep.dedup import candidates, originals, pairs, verdicts
from data_prep.dedup.groups import Group, divide, drop_list_path, scratch_of
from data_prep.dedup.signatures import SignatureTask
from data_prep.exchange.outbox import Outbox, new_outbox
from data_prep.read.tasks import RunPass, Task, missing_paths
from midtrain_common.files import remove_folder

NEAR_REVISION = 4
"""Raise it when near-dedup comes to other verdicts on the same documents, so that builds do not reuse the old ones."""
MAX_PARTS_IN_ONE_TASK = 8
"""A search of so few parts takes seconds, and is not worth a wait in a queue for each step."""
LINKS = "following links"
NAMES = "naming originals"
LISTS = "listing copies"


class Step(NamedTuple):
    label: str
    """Also the name of the folder of its outboxes."""
    send: Callable[[Group, Outbox], None]


def steps_of(method: str) -> list[Step]:
    """The steps up to the naming of originals. Each function is given the labels of the steps that it reads."""
    keys, first_pairs = "sending keys", "pairing by bands" if method == "near" else "pairing"
    steps = [Step(keys, pairs.send_keys), Step(first_pairs, partial(pairs.pair_up_signatures, keys))]
    judged: list[str] = []
    for name in candidates.ROUNDS if method == "near" else ():
        paired, queried, read = f"pairing by {name}", f"comparing by {name}", f"reading by {name}"
        last_judged = judged[-1] if judged else None
        judged.append(f"aligning by {name}")
        if last_judged:
            steps.append(Step(paired, partial(pairs.pair_up, last_judged)))
        steps += [
            Step(queried, partial(candidates.send_queries, keys, paired, last_judged)),
            Step(read, partial(candidates.send_candidates, queried)),
            Step(judged[-1], partial(verdicts.judge, name, read)),
        ]
    return [*steps, Step(NAMES, partial(originals.name_originals, first_pairs, tuple(judged)))]


@dataclass(frozen=True)
class StepTask:
    """The task that does one step for one group."""

    step: Step
    group: Group

    @property
    def output(self) -> Path:
        return self.group.outbox_path(self.step.label, self.group.index)

    def do(self) -> None:
        with new_outbox(self.output, self.group.index, self.group.num_groups) as outbox:
            self.step.send(self.group, outbox)


@dataclass(frozen=True)
class ListCopiesTask:
    """The task that writes the drop lists of one group's parts."""

    output: Path
    """The last of them that is missing. They are written in order."""
    group: Group
    has_links: bool

    def do(self) -> None:
        originals.write_drop_lists(NAMES, LINKS if self.has_links else None, self.group)


def last_missing_lists(
    groups: Sequence[Group], drop_lists: Sequence[Path], missing: set[Path]
) -> Iterator[tuple[Path, Group]]:
    """Yields each group that writes drop lists, after the last of them that is missing, or else the last of all."""
    for group in groups:
        num_earlier = group.num_earlier_parts
        if lists := [drop_lists[index - num_earlier] for index in group.parts if index >= num_earlier]:
            yield next((path for path in reversed(lists) if path in missing), lists[-1]), group


@dataclass(frozen=True)
class SerialTask:
    """The task that does all passes of small searches, one task after another."""

    tasks: tuple[Task, ...]

    @staticmethod
    def of_missing(passes: dict[str, list[Task]]) -> "SerialTask":
        return SerialTask(tuple(task for tasks in passes.values() for task in tasks if not task.output.exists()))

    @property
    def output(self) -> Path:
        return self.tasks[-1].output

    def do(self) -> None:
        for task in self.tasks:
            if not task.output.exists():
                task.do()


@dataclass(frozen=True)
class DuplicateSearch:
    """A search for the copies within `source`, or else for its copies of the documents of `earlier_sources`."""

    folder: Path
    """Where the drop lists and the scratch go. Its name must stand for the method, and for all parts in order."""
    source: Sequence[SignatureTask]
    earlier_sources: Sequence[SignatureTask] = ()

    @property
    def drop_lists(self) -> list[Path]:
        """One for each part of `source`. A row has the `evidence` and the `dedup_id` of a copy's original."""
        return [drop_list_path(self.folder, index) for index in range(len(self.source))]

    @property
    def is_small(self) -> bool:
        return len(self.earlier_sources) + len(self.source) <= MAX_PARTS_IN_ONE_TASK

    def passes(self) -> dict[str, list[Task]]:
        """The tasks of each pass, by its label.

        Once all drop lists are written, the scratch may be gone, and only the last pass has tasks. It keeps them since
        another search may still be in that pass, and the elements of an array share tasks by their place in the list.
        """
        drop_lists = self.drop_lists
        missing = missing_paths(drop_lists)
        method, name = self.source[0].method, self.source[0].source
        num_earlier = len(self.earlier_sources)
        memo_name = f"aligned{NEAR_REVISION}-" + (f"across-{name}" if num_earlier else "within")
        groups = divide([*self.earlier_sources, *self.source], num_earlier, self.folder, memo_name)
        passes: dict[str, list[Task]] = {
            step.label: [StepTask(step, group) for group in groups] for step in steps_of(method)
        }
        # Exact copies all lead to the first, and so do copies of another source's documents.
        has_links = method == "near" and not num_earlier
        passes[LINKS] = [StepTask(Step(LINKS, partial(originals.follow_links, NAMES)), groups[0])] if has_links else []
        if not missing:
            passes = {label: [] for label in passes}
        passes[LISTS] = [
            ListCopiesTask(output, group, has_links)
            for output, group in last_missing_lists(groups, drop_lists, missing)
        ]
        return passes

    def remove_scratch(self) -> None:
        """Deletes all but the drop lists, once those are written."""
        remove_folder(scratch_of(self.folder))


def max_passes(method: str, num_parts: int) -> int:
    """How many passes of `find_duplicates` have several tasks, at most. `num_parts` includes earlier sources' parts."""
    return 0 if num_parts <= MAX_PARTS_IN_ONE_TASK else len(steps_of(method)) + 1


def find_duplicates(searches: Sequence[DuplicateSearch], run_pass: RunPass) -> None:
    """Writes the `drop_lists` of searches with one method, in the same passes. All their signatures must be done."""
    passes: dict[str, list[Task]] = {}
    for search in searches:
        if not search.is_small:
            for label, tasks in search.passes().items():
                passes.setdefault(label, []).extend(tasks)
        elif (serial := SerialTask.of_missing(search.passes())).tasks:
            run_pass([serial], f"finding copies {'across' if search.earlier_sources else 'within'}")
    for label, tasks in passes.items():
        run_pass(tasks, label)
