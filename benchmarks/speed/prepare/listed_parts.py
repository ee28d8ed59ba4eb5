"""Parts made of given texts, with as much as dedup reads of one, so that nothing has to be tokenized."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from data_prep.dedup.passes import DuplicateSearch
from data_prep.dedup.signatures import SignatureTask
from data_prep.parts.drop_list import read_drop_lists
from data_prep.parts.part import COLUMNS, SUMMARY, TokenizedPart, in_text_batches, summary_of
from data_prep.parts.texts import text_writer
from data_prep.read.tasks import Task
from midtrain_common.files import write_arrays, write_json


def text_hash(text: str) -> int:
    """Stands in for a document's `document_hash`."""
    return xxhash.xxh3_64_intdigest(text.encode())


def listed_part(folder: Path, texts: Sequence[str], first_id: int) -> TokenizedPart:
    """Writes a part whose documents' ids count from `first_id`, unless it is there. Its name is a digest of them."""
    hashes = np.fromiter(map(text_hash, texts), np.uint64, len(texts))
    part = TokenizedPart(folder / xxhash.xxh3_64_hexdigest(hashes.data, first_id), tokenizer=None)
    if part.output.exists():
        return part
    part.output.mkdir(parents=True)
    with text_writer(part.output) as writer:
        for batch in in_text_batches(texts):
            lines = "".join(json.dumps({"id": first_id + number}) + "\n" for number in range(len(batch)))
            writer.add(batch, lines.encode())
            first_id += len(batch)
    ones = np.ones(len(texts), np.int32)
    write_arrays(part.output / COLUMNS, hashes=hashes, lengths=ones, copies=ones)
    write_json(part.output / SUMMARY, {"documents": len(texts)})
    return part


def run_pass(tasks: Sequence[Task], _label: str = "") -> None:
    for task in tasks:
        if not task.output.exists():
            task.do()


def search_of(
    folder: Path,
    texts: Sequence[str],
    earlier_source: Sequence[str] = (),
    part_size: int = 10_000,
    method: str = "near",
) -> DuplicateSearch:
    """Writes parts and their signatures. Each document's id is its index in its list."""

    def signed(source: str, strings: Sequence[str]) -> list[SignatureTask]:
        starts = range(0, len(strings), part_size)
        parts = [listed_part(folder / source, strings[start : start + part_size], start) for start in starts]
        tasks = [SignatureTask(part, method, source) for part in parts]
        run_pass(tasks)
        return tasks

    source, earlier = signed("later", texts), signed("earlier", earlier_source)
    key = xxhash.xxh3_64_hexdigest(" ".join(task.output.name for task in (*earlier, *source)).encode())
    return DuplicateSearch(folder / f"copies-{key}", source, earlier)


def originals_of(search: DuplicateSearch) -> dict[int, int]:
    """By the id of each copy that a finished search has listed, that of its original."""
    originals = {}
    first_id = 0
    for signed, path in zip(search.source, search.drop_lists, strict=True):
        for number, drop in read_drop_lists([path]).items():
            originals[first_id + number] = int(drop["evidence"].split()[0])
        first_id += summary_of(signed.part)["documents"]
    return originals
