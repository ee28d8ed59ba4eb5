"""What the passes of near-dedup cost as a source grows. Run as a module with a folder, it does one case."""

import json
import random
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice
from pathlib import Path

from benchmarks.speed import process
from benchmarks.speed.corpus import real_texts
from benchmarks.speed.prepare.listed_parts import listed_part, run_pass
from data_prep.dedup.passes import DuplicateSearch, find_duplicates
from data_prep.dedup.signatures import SignatureTask
from data_prep.parts.part import TokenizedPart
from data_prep.read.tasks import Task
from midtrain_common.files import digest

PARTS = "parts.json"


def pages(words: list[str], count: int, seed: int = 0) -> Iterator[str]:
    """Pages of 160 random words. A fifth are copies of any earlier one, half of those with another footer."""
    rng = random.Random(seed)
    for number in range(count):
        original = rng.randrange(number) if number and rng.random() < 0.2 else number
        footer = f"\nViews: {number}" if original != number and number % 2 else ""
        yield " ".join(random.Random(f"{seed} {original}").choices(words, k=160)) + footer


def write_parts(folder: Path, texts: Iterable[str], documents_in_part: int) -> float:
    """Adds parts to a case. Returns their megabytes of text."""
    names = json.loads((folder / PARTS).read_text()) if (folder / PARTS).exists() else []
    size = 0
    for batch in batched(texts, documents_in_part):
        names.append(listed_part(folder / "parts", batch, len(names) * documents_in_part).output.name)
        size += sum(len(text.encode()) for text in batch)
    (folder / PARTS).write_text(json.dumps(names))
    return size / 1e6


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def run_case(folder: Path) -> dict:
    """Signs and searches the parts in `folder`. Nothing is deleted before the last pass, so disk peaks there."""
    names = json.loads((folder / PARTS).read_text())
    signed = [SignatureTask(TokenizedPart(folder / "parts" / name, None), "near", "text") for name in names]
    search = DuplicateSearch(folder / f"copies-{digest(names)}", signed)
    bytes_before = disk_bytes(folder)
    opened = [0]
    seconds = {}

    def count_open(event: str, arguments: tuple) -> None:
        opened[0] += event == "open" and str(arguments[0]).startswith(str(folder))

    def timed_pass(tasks: Sequence[Task], label: str) -> None:
        start = time.process_time()
        run_pass(tasks)
        seconds[label] = round(time.process_time() - start, 2)

    sys.addaudithook(count_open)
    timed_pass(signed, "signing")
    find_duplicates([search], timed_pass)
    figures = {"parts": len(names), "files_opened": opened[0], "cpu_seconds_by_pass": seconds}
    figures["peak_disk_mb"] = (disk_bytes(folder) - bytes_before) / 1e6
    figures["dropped"] = sum(path.read_bytes().count(b"\n") - 1 for path in search.drop_lists)
    search.remove_scratch()
    return figures | {"kept_disk_mb": (disk_bytes(folder) - bytes_before) / 1e6}


def measured(folder: Path) -> dict:
    result = process.run(sys.executable, "-m", __spec__.name, folder, one_thread=True)
    return json.loads(result.pop("output").splitlines()[-1]) | result


def dedup_at_scale(scratch: Path, data: Path, num_parts: int = 1000) -> dict:
    """Returns the time, files opened, disk and memory of near-dedup, in one process. Parts are scaled down to 1 MB.

    Temporary files that a task sorts in are not counted as disk: they hold no more than the task has received.
    """
    words = [word for word in " ".join(real_texts(data)[:3000]).split() if word.isascii() and word.isalpha()]
    prompt = " ".join(words[:300])
    cases = {
        "compiling": (pages(words, 100), 100),
        "a tenth": (pages(words, 100 * num_parts), 1000),
        "the whole": (pages(words, 1000 * num_parts), 1000),
        "a million tiny documents in one part": (
            (" ".join([str(n % 800_000), *words[n % 8000 : n % 8000 + 6]]) for n in range(10**6)),
            10**6,
        ),
        "copies of one page": ((prompt for _ in range(1000 * num_parts)), 10_000),
        "exchanges under one prompt": (
            (f"{prompt}\nUser: {' '.join(islice(page.split(), 12))}?" for page in pages(words, 100 * num_parts)),
            1000,
        ),
    }
    rows = {}
    for name, (texts, documents_in_part) in cases.items():
        shutil.rmtree(scratch, ignore_errors=True)
        rows[name] = {"megabytes": write_parts(scratch, texts, documents_in_part)} | measured(scratch)
        if name == "the whole":
            rows["one part more"] = {"megabytes": write_parts(scratch, pages(words, 1000, 1), 1000)} | measured(scratch)
    del rows["compiling"]
    return rows


if __name__ == "__main__":
    print(json.dumps(run_case(Path(sys.argv[1]))))
