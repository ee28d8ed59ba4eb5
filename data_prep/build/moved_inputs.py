"""Recognizing a build of the first release whose input files were moved before midtrain was upgraded.

That release named a build by its inputs' paths, sizes and times, and recorded nothing else about them. The old paths
are still in the documents' places. So the name is computed again with those paths, and must come out the same.
"""

import filecmp
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from data_prep.read.inputs import InputFile, natural_order
from data_prep.shards.indexed_dataset import NAMES
from data_prep.shards.manifest import DROPPED

PLACE = re.compile(rb'"place": ("(?:[^"\\]|\\.)*?), (?:line|row|item|sample) ')


def recorded_urls(build: Path) -> set[str]:
    """Returns the input files that a build's kept and dropped documents came from."""
    quoted_urls = set()
    for path in (*build.glob(f"*{NAMES}"), *build.glob(f"{DROPPED}/*.jsonl")):
        with path.open("rb") as lines:
            quoted_urls |= {match[1] for line in lines if (match := PLACE.search(line))}
    return {json.loads(url + b'"') for url in quoted_urls}


def possible_moves(old_urls: set[str], new_urls: set[str]) -> Iterator[dict[str, str]]:
    """Yields guesses at where the files came from, each as a map from a new URL to an old one."""
    gone = sorted(old_urls - new_urls, key=natural_order)
    arrived = sorted(new_urls - old_urls, key=natural_order)
    if not gone or not arrived:
        return
    if len(gone) == len(arrived):
        yield dict(zip(arrived, gone, strict=True))
    # A file with no document is in no place, but it moves with its folder.
    old_root, new_root = min((without_shared_ending(gone[0], url) for url in arrived), key=lambda roots: len(roots[0]))
    yield {url: old_root + url.removeprefix(new_root) for url in arrived}


def without_shared_ending(old_url: str, new_url: str) -> tuple[str, str]:
    """Returns the folders that differ: `/a/x/f` and `/b/c/x/f` give `/a` and `/b/c`."""
    old_names = old_url.split("/")
    new_names = new_url.split("/")
    while old_names and new_names and old_names[-1] == new_names[-1]:
        old_names.pop()
        new_names.pop()
    return "/".join(old_names), "/".join(new_names)


def as_it_was(file: InputFile, old_url: str) -> InputFile:
    """Returns a file as the release would have listed it at its old path.

    A move keeps a file's time. A copy does not, but if the original is still there with the same bytes, it has it.
    """
    original = Path(old_url)
    is_copy = old_url != file.url and original.is_file() and Path(file.url).is_file()
    if is_copy and filecmp.cmp(original, file.url, shallow=False):
        return replace(file, url=old_url, version=str(original.stat().st_mtime))
    return replace(file, url=old_url)


def inputs_before_a_move(build: Path, inputs: Sequence[InputFile]) -> Iterator[list[InputFile]]:
    """Yields what today's input files may have been when a released build was made. The caller checks each guess."""
    for old_url_of in possible_moves(recorded_urls(build), {file.url for file in inputs}):
        yield [as_it_was(file, old_url_of.get(file.url, file.url)) for file in inputs]
