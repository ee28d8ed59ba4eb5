"""Following dedup ids from one search into another, to the document that is kept.

A search gives a copy the id of an original that it keeps itself. But another search may drop that original: the earlier
source's own, or one across sources. No search waits for another, so these links are followed afterwards, by the drop
lists alone. They decide nothing about what is dropped.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from data_prep.dedup import originals, passes
from data_prep.dedup.groups import (
    Group,
    divide,
    drop_list_path,
    first_document,
    numbers_in_part,
    records_of,
    scratch_of,
)
from data_prep.dedup.pairs import with_firsts
from data_prep.dedup.passes import DuplicateSearch, SerialTask, Step, StepTask
from data_prep.exchange.outbox import Channel, Outbox, received
from data_prep.parts.drop_list import read_drop_lists, write_drop_list
from data_prep.parts.part import columns_of
from data_prep.read.tasks import RunPass, Task, missing_paths
from midtrain_common.files import Json, digest, remove_folder

IDS = Channel(0, np.dtype([("key", "<u8"), ("document", "<u8"), ("dedup_id", "<u8")]))
"""A dropped document with its id. It is sent with that id as the key, and with its own hash if that is another."""
SENDING = "sending dedup ids"
LINKING = "linking dedup ids"
FOLLOWING = "following dedup ids"
LISTING = "listing dedup ids"
ListsByPart = Mapping[int, Sequence[Path]]
"""By a part's index in the search: the drop lists of its source's own dedup, and then of that across sources."""


def send_ids(lists: ListsByPart, group: Group, outbox: Outbox) -> None:
    for index, signed in group.parts.items():
        ids = {number: drop["dedup_id"] for number, drop in read_drop_lists(lists[index]).items() if "dedup_id" in drop}
        if ids:
            numbers = np.fromiter(ids, np.int64)
            dedup_ids = np.fromiter((int(dedup_id, 16) for dedup_id in ids.values()), np.uint64)
            by_id = records_of(IDS, key=dedup_ids, document=first_document(index) + numbers, dedup_id=dedup_ids)
            by_hash = by_id.copy()
            by_hash["key"] = columns_of(signed.part).hashes[numbers]
            for records in (by_id, by_hash[by_hash["key"] != dedup_ids]):
                outbox.send(IDS, records, group.group_for_key(records["key"]))


def send_links(group: Group, outbox: Outbox) -> None:
    """Finds the copies whose id is the hash of a document that was dropped for another."""
    for records, firsts in with_firsts(group.sorted(group.received(IDS, SENDING), "key", "document"), ["key"]):
        # An original comes before its copies, so if it was dropped, it is the first with its hash as the key.
        is_link = (firsts["dedup_id"] != firsts["key"]) & (records["dedup_id"] == records["key"])
        later, earlier = records[is_link], firsts[is_link]
        columns = {"later": later["document"], "earlier": earlier["document"], "dedup_id": earlier["dedup_id"]}
        outbox.send(originals.LINKS, records_of(originals.LINKS, **columns), 0)


def corrected_rows(roots: Iterator[np.ndarray], lists: Sequence[Path]) -> Iterator[Json]:
    drops = None
    for chunk in roots:
        drops = drops or read_drop_lists(lists)
        for number, dedup_id in zip(numbers_in_part(chunk["later"]).tolist(), chunk["dedup_id"].tolist(), strict=True):
            yield {"number": number, **drops[number], "dedup_id": f"{dedup_id:016x}"}


@dataclass(frozen=True)
class ListIdsTask:
    """The task that lists again those copies in one group's parts whose ids change."""

    output: Path
    group: Group
    lists: ListsByPart

    def do(self) -> None:
        group = self.group
        roots = received([group.outbox_path(FOLLOWING, 0)], originals.ROOTS, group.index)
        own_roots = (chunk[group.may_be_dropped(chunk["later"])] for chunk in roots)
        for index, _, chunks in group.by_part(own_roots, "later"):
            if index >= group.num_earlier_parts:
                path = drop_list_path(group.folder, index - group.num_earlier_parts)
                write_drop_list(path, corrected_rows(chunks, self.lists[index]))


@dataclass(frozen=True)
class KeptIds:
    """The final dedup ids of a source's copies, where they are not those that its searches gave."""

    across: DuplicateSearch
    lists: Sequence[Sequence[Path]]
    """The lists of duplicates of each part of `across`, the earlier sources' first. All must be written."""

    @property
    def folder(self) -> Path:
        names = dict.fromkeys((path.parents[1].name, path.parent.name) for paths in self.lists for path in paths)
        return self.across.folder / f"ids-{digest(list(names))}"

    def drop_lists(self, run_pass: RunPass) -> list[Path]:
        """Returns one for each part of the source, to be read after its other lists. It writes them if need be."""
        folder = self.folder
        drop_lists = [drop_list_path(folder, index) for index in range(len(self.across.source))]
        if not (missing := missing_paths(drop_lists)):
            return drop_lists
        earlier = self.across.earlier_sources
        groups = divide([*earlier, *self.across.source], len(earlier), folder, memo_name="")
        lists = [{index: self.lists[index] for index in group.parts} for group in groups]
        planned: dict[str, list[Task]] = {
            SENDING: [StepTask(Step(SENDING, partial(send_ids, lists[group.index])), group) for group in groups],
            LINKING: [StepTask(Step(LINKING, send_links), group) for group in groups],
            FOLLOWING: [StepTask(Step(FOLLOWING, partial(originals.follow_links, LINKING)), groups[0])],
            LISTING: [
                ListIdsTask(output, group, lists[group.index])
                for output, group in passes.last_missing_lists(groups, drop_lists, missing)
            ],
        }
        if self.across.is_small:
            serial = SerialTask.of_missing(planned)
            planned = {FOLLOWING: [serial] if serial.tasks else []}
        for label, tasks in planned.items():
            run_pass(tasks, label)
        return drop_lists

    def remove_scratch(self) -> None:
        remove_folder(scratch_of(self.folder))


def max_passes(num_parts: int) -> int:
    """How many passes of `KeptIds` have several tasks, at most. `num_parts` includes the earlier sources' parts."""
    return 0 if num_parts <= passes.MAX_PARTS_IN_ONE_TASK else 3
