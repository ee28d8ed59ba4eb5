"""The benchmark of decontamination's index: the memory, disk and time that a large set of SFT items costs."""

import json
import random
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.speed import process
from benchmarks.speed.corpus import real_texts, write_jsonl
from data_prep.decontamination.index_passes import IndexBuild
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import read_items
from data_prep.read.tasks import Task
from data_prep.shards.manifest import Manifest

QUESTION_WORDS = 40
ANSWER_WORDS = 160
FEW_ITEMS = 100
SOURCE_MEGABYTES = 5
LEAKS = 10


def write_items(path: Path, texts: list[str], num_items: int) -> list[str]:
    """Writes items of words drawn from the texts, and returns LEAKS of their questions."""
    rng = random.Random(0)
    words = [word for text in texts[:3000] for word in text.split() if len(word) < 20]
    leaks = []
    with path.open("w") as file:
        for number in range(num_items):
            question, answer = (" ".join(rng.choices(words, k=count)) for count in (QUESTION_WORDS, ANSWER_WORDS))
            print(json.dumps({"question": question, "answer": answer}, ensure_ascii=False), file=file)
            if number % (num_items // LEAKS) == 0:
                leaks.append(question)
    return leaks


def prepare(folder: Path, data: Path, texts: list[str], num_items: int) -> dict:
    """Prepares a small source that holds LEAKS of `num_items` protected items. Returns the cost and the sizes."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    leaks = write_items(folder / "items.jsonl", texts, num_items)
    write_jsonl(folder / "text.jsonl", iter([*leaks, *texts]), SOURCE_MEGABYTES)
    protected = {"name": "sft", "files": str(folder / "items.jsonl"), "answer": "{answer}"}
    recipe = {
        "workdir": str(folder / "run"),
        "tokenizer": {"path": str(data / "tokenizers" / "dolma2.json"), "eod": "<|endoftext|>"},
        "data": {"holdout_tokens": 0, "dedup": "none", "decontaminate": [protected]},
        "sources": {"text": {"files": str(folder / "text.jsonl")}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    cost = process.midtrain("prepare", folder / "recipe.yaml", "--procs", 1, one_thread=True)
    return cost | {
        "items_mb": (folder / "items.jsonl").stat().st_size / 1e6,
        "index_mb": sum(path.stat().st_size for path in folder.glob("run/benchmarks/index-*/*")) / 1e6,
        "leaks": len(leaks),
        "dropped": Manifest.read(folder / "run/data/text").dropped.get("contaminated", 0),
    }


def large_index(scratch: Path, data: Path, num_items: int = 1_000_000) -> dict:
    """Returns what `prepare` costs with `num_items` items of about 1.2 KB, beside its cost with a few.

    The items are words drawn at random, so nearly every n-gram is new and takes a row. The peak counts the pages of the
    index that the scan touched, although all workers of a node share them.
    """
    texts = real_texts(data)
    prepare(scratch, data, texts, FEW_ITEMS)  # This compiles the kernels.
    few, many = (prepare(scratch, data, texts, count) for count in (FEW_ITEMS, num_items))
    return {
        f"{FEW_ITEMS:,} items": few,
        f"{num_items:,} items": many,
        "peak_per_byte_of_items": many["peak_mb"] / many["items_mb"],
        "added_peak_per_byte_of_items": (many["peak_mb"] - few["peak_mb"]) / many["items_mb"],
        "index_per_byte_of_items": many["index_mb"] / many["items_mb"],
        "cpu_ms_per_item": 1000 * (many["cpu_seconds"] - few["cpu_seconds"]) / num_items,
    }


def index_tasks(scratch: Path, data: Path, num_items: int = 200_000) -> dict:
    """Returns the number of tasks in each pass of building the index, their CPU time, and that of the longest."""
    scratch.mkdir(parents=True, exist_ok=True)
    path = scratch / "items.jsonl"
    write_items(path, real_texts(data), num_items)
    seconds = defaultdict[str, list[float]](list)

    def run_pass(tasks: Sequence[Task], _label: str) -> None:
        for task in tasks:
            start = time.process_time()
            task.do()
            seconds[task.output.name.partition("-")[0]].append(time.process_time() - start)

    items = ItemSet("items", partial(read_items, "sft", [str(path)], ["question"], "{answer}"))
    IndexBuild((items,), None, scratch / "index").run(run_pass)
    return {name: {"tasks": len(own), "cpu_seconds": sum(own), "longest": max(own)} for name, own in seconds.items()}
