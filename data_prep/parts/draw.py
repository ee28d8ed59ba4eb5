"""`max_tokens`: drawing about that many tokens from a source's files, and reading little else.

The source's streams are put in the order of a hash of their names, and the draw is the shortest beginning of that order
with enough tokens. So every stream has the same chance, and a larger draw holds a smaller one. Tokens are known only
once a part is made, so parts are made in rounds, each sized by the tokens for a byte that the earlier ones gave.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, takewhile

from data_prep.parts.store import StoredPart
from data_prep.parts.streams import Feed, LargeFile, Stream
from data_prep.read import tasks
from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.read.inputs import InputFile
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.files import digest

MIN_STREAMS = 256
"""A pool that is too small for this many tasks is divided into smaller streams, so that a draw has many of them."""
MIN_STREAM_BYTES = 1 << 10
MIN_FILES = 64
"""A file is drawn whole, unless it is larger than the pool over this number. Then each of its pieces has own chance."""
FIRST_ROUND_BYTES_PER_TOKEN = 1 / 8
"""Even compressed text gives well under all of `max_tokens` from this many bytes for each token."""
ROUND_MARGINS = (0.9, 1.1, 1.5)
"""What each later round reads, as a multiple of what seems to be missing. Should that not do, the last is repeated."""
MAX_GROWTH = 32
"""A round reads at most this many times the bytes of all before it, whose yield may have been low by chance."""
MAX_ROUNDS = 1 + len(ROUND_MARGINS)
MAX_EXCESS = 0.02
"""If the last stream takes the draw further over `max_tokens` than this share, only some of its documents are kept."""
BYTES_PER_TOKEN = 4
"""About how many stored bytes a draw reads for each token. It only sizes arrays."""

MakeParts = Callable[[Feed, Sequence[Stream], str], list[StoredPart]]
"""make_parts(feed, streams, label): runs the pass that makes the streams' parts, and returns those."""


def stream_bytes(files: Sequence[InputFile]) -> int:
    """Returns the most bytes of one stream of a pool. It is a power of two, so an added file seldom changes it."""
    wanted = max(sum(file.size for file in files) // MIN_STREAMS, MIN_STREAM_BYTES)
    return min(1 << (wanted.bit_length() - 1), tasks.TASK_BYTES)


def pool_folder(files: Sequence[InputFile]) -> str:
    """Returns the folder that holds all of the files. Names are hashed without it, so a moved pool draws the same."""
    folders = [file.url.split("/")[:-1] for file in files]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
    return "".join(f"{names[0]}/" for names in shared)


def in_drawing_order[Unit: Stream | LargeFile](units: Iterable[Unit]) -> list[Unit]:
    return sorted(units, key=lambda unit: digest(unit.name))


def enough[Unit: Stream | LargeFile](units: Sequence[Unit], size: float) -> Sequence[Unit]:
    """Returns the shortest beginning of the units that has `size` bytes, or else all."""
    return units[: bisect_left(list(accumulate(unit.size for unit in units)), size) + 1]


@dataclass(frozen=True)
class KeepShare:
    """The step that keeps a share of the documents. A larger share holds a smaller one."""

    share: float

    def apply(self, items: Iterable[DocumentOrDrop], _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_document(self._process, items)

    def _process(self, document: Document) -> DocumentOrDrop:
        if document.rng("max_tokens").random() < self.share:
            return document
        return document.dropped("max_tokens", "it was read with the last documents that were drawn")


def draw(feed: Feed, max_tokens: int, make_parts: MakeParts, run_pass: tasks.RunPass) -> list[StoredPart]:
    """Returns the parts of a draw of about `max_tokens`, in the order of the input."""
    pool_bytes = sum(unit.size for unit in feed.units)
    huge_files = [unit for unit in feed.units if isinstance(unit, LargeFile) and unit.size * MIN_FILES > pool_bytes]
    pieces = dict(zip((file.name for file in huge_files), feed.streams_by_unit(huge_files, run_pass), strict=True))
    units = [each for unit in feed.units for each in pieces.get(unit.name, [unit])]
    order = in_drawing_order(units)

    size = max_tokens * FIRST_ROUND_BYTES_PER_TOKEN
    for round_index in count():
        taken = enough(order, size)
        streams_by_unit = feed.streams_by_unit(taken, run_pass)
        all_streams = [stream for streams in streams_by_unit for stream in in_drawing_order(streams)]
        streams = enough(all_streams, size)
        parts = make_parts(feed, streams, f"reading, round {round_index + 1}")
        tokens_so_far = list(accumulate(part.tokens for part in parts))
        tokens = tokens_so_far[-1]
        if tokens >= max_tokens or (len(taken), len(streams)) == (len(order), len(all_streams)):
            break
        size = max(size, sum(stream.size for stream in streams))
        margin = ROUND_MARGINS[min(round_index, len(ROUND_MARGINS) - 1)]
        size += 1 + size * min(margin * (max_tokens - tokens) / max(tokens, 1), MAX_GROWTH)

    last = min(bisect_left(tokens_so_far, max_tokens), len(parts) - 1)
    excess = tokens_so_far[last] - max_tokens
    if excess > MAX_EXCESS * max_tokens:
        share = 1 - excess / parts[last].tokens
        (trimmed,) = make_parts(feed.then(KeepShare(share), share), [streams[last]], "trimming")
        if trimmed.documents or last:
            parts[last] = trimmed

    drawn = {stream.name: part for stream, part in zip(streams[: last + 1], parts, strict=False)}
    streams_of = dict(zip((unit.name for unit in taken), streams_by_unit, strict=True))
    in_input_order = (stream for unit in units for stream in streams_of.get(unit.name, ()))
    return [drawn[stream.name] for stream in in_input_order if stream.name in drawn]
