"""What decoding and hashing text costs, and the search for held-out text: at first, and after a change."""

import shutil
import time
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from benchmarks.speed.corpus import real_texts, rounds
from benchmarks.speed.prepare.listed_parts import listed_part, run_pass
from data_prep.heldout.documents import HeldOutDocument
from data_prep.heldout.files import sketch_path
from data_prep.heldout.search import IndexTask, find_copies
from data_prep.parts.part import in_text_batches
from data_prep.read.documents import read_texts
from data_prep.text.batch_decoding import unescaped_texts
from data_prep.text.normalize import NormalizedText
from data_prep.text.utf8 import Utf8Texts
from midtrain_common.files import fresh_folder

PART_DOCUMENTS = 20_000
HELD_OUT_CHARACTERS = 800_000
"""About the 200K tokens that a large source holds out."""


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def text_rates(_scratch: Path, data: Path) -> dict:
    """Returns MB per CPU-second from batches of UTF-8, on mixed text and on its LaTeX alone, with kernels loaded."""
    mixed = real_texts(data)
    stages = {
        "decoded": unescaped_texts,
        "hashed": lambda batch: NormalizedText(batch).gram_hashes(5),
        "decoded_and_hashed": lambda batch: NormalizedText(unescaped_texts(batch)[0]).gram_hashes(5),
    }

    def rates(texts: list[str]) -> dict:
        batches = list(map(Utf8Texts.encoded, in_text_batches(texts)))
        megabytes = sum(len(batch.data) for batch in batches) / 1e6

        def seconds(stage: Callable) -> float:
            return min(cpu_seconds(lambda: all(map(stage, batches))) for _ in range(2))

        return {name: megabytes / seconds(stage) for name, stage in stages.items()}

    return {"mixed": rates(mixed), "latex": rates([text for text in mixed if "\\frac" in text and len(text) < 5000])}


def held_out_among(source: str, texts: Sequence[str], characters: int) -> list[HeldOutDocument]:
    documents = []
    for number, text in enumerate(texts):
        if len(text) <= characters:
            documents.append(HeldOutDocument(source, str(number), text))
            characters -= len(text)
        if characters < 1000:
            break
    return documents


def held_out_search(scratch: Path, data: Path, num_rounds: int = 4) -> dict:
    """Returns the CPU-seconds of all passes of a first search, and of one after a document or a source is added."""
    real = real_texts(data)
    texts = list(islice(rounds(real), num_rounds * len(real)))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    own = held_out_among("text", texts[:: len(texts) // 2000], HELD_OUT_CHARACTERS)
    unseen = list(read_texts([f"{data}/benchmarks/mmlu_test.jsonl.gz"], "{question}\n{choices}"))[::7]
    held_out = {
        "first": own,
        "after_a_document": [*own[1:], *held_out_among("text", unseen, 4000)],
        "after_a_source": [*own[1:], *held_out_among("other", unseen, HELD_OUT_CHARACTERS)],
    }

    def searches(source: list[str]) -> dict:
        folder = fresh_folder(scratch / "held_out")
        starts = range(0, len(source), PART_DOCUMENTS)
        parts = [listed_part(folder / "parts", source[start : start + PART_DOCUMENTS], start) for start in starts]

        def search(documents: list[HeldOutDocument]) -> None:
            indexing = IndexTask(tuple(documents), folder)
            run_pass([indexing])
            find_copies(parts, indexing.output, len(source), folder, run_pass)

        seconds = {name: cpu_seconds(lambda held=documents: search(held)) for name, documents in held_out.items()}
        sketch_bytes = sum(sketch_path(part).stat().st_size for part in parts)
        shutil.rmtree(folder)
        return {"cpu_seconds": seconds, "sketch_share": sketch_bytes / 1e6 / megabytes}

    searches(texts[:100])  # This loads the kernels.
    row = searches(texts)
    return row | {"megabytes": megabytes, "mb_per_cpu_second": megabytes / row["cpu_seconds"]["first"]}
