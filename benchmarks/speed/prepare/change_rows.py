"""The benchmark of what a change to a prepared source costs, in CPU time and in disk."""

import json
import shutil
from itertools import islice
from pathlib import Path

from benchmarks.speed import process
from benchmarks.speed.corpus import real_texts, rounds, write_jsonl
from data_prep.shards.dataset import TokenizedDataset

MEGABYTES = 200
FILES = 20
ITEMS = 3
"""The size of the benchmark that is added. Each item is the end of one document, and so causes a drop."""


def disk_of(folder: Path) -> tuple[int, int]:
    """Returns the bytes and the number of the files and folders in a folder. One with several names counts once."""
    sizes = {stat.st_ino: stat.st_size for stat in (path.lstat() for path in folder.rglob("*"))}
    return sum(sizes.values()), len(sizes)


def prepare(folder: Path, data: Path, benchmarks: list[dict]) -> dict:
    """Runs `midtrain prepare` under the default settings. Returns its cost, and what the source's folder then holds."""
    recipe = {
        "workdir": str(folder / "run"),
        "tokenizer": {"path": str(data / "tokenizers" / "dolma2.json"), "eod": "<|endoftext|>"},
        "data": {"decontaminate": benchmarks},
        "sources": {"text": {"files": f"{folder}/in/*"}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    source = folder / "run/data/text"
    shards_before = set(source.glob("shards/train-*.bin"))
    cost = process.midtrain("prepare", folder / "recipe.yaml", "--procs", 1, one_thread=True)
    dataset = TokenizedDataset(source)
    manifest = dataset.manifest
    size, files = disk_of(source)
    return cost | {
        "disk_over_tokens": size / (manifest.tokens * dataset.open_shard(manifest.train[0]).dtype.itemsize),
        "files": files,
        "shards": len(manifest.train),
        "shards_written": len(set(source.glob("shards/train-*.bin")) - shards_before),
        "dropped": manifest.dropped,
    }


def write_inputs(folder: Path, texts: list[str], megabytes: float) -> None:
    """Empties `folder`, and writes the source's files into it, and one more that is added later."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "in").mkdir(parents=True)
    endless = rounds(texts)
    for path in [*(folder / "in" / f"{number:02d}.jsonl" for number in range(FILES)), folder / "added.jsonl"]:
        write_jsonl(path, endless, megabytes / FILES)


def with_items(folder: Path) -> list[dict]:
    """Writes a benchmark whose items are in files far apart, and returns the recipe's list of benchmarks."""
    with (folder / "items.jsonl").open("w") as items:
        for path in islice(sorted(folder.glob("in/*")), 0, ITEMS * (FILES // ITEMS), FILES // ITEMS):
            with path.open() as lines:
                text = next(text for line in lines if len(text := json.loads(line)["text"]) > 1000)
            print(json.dumps({"question": text[-600:]}), file=items)
    return [{"name": "added", "files": str(folder / "items.jsonl"), "question": "{question}"}]


def changes(scratch: Path, data: Path, megabytes: float = MEGABYTES) -> dict:
    """Returns the cost of a first build, an added file and an added benchmark, and then of a mended line."""
    texts = real_texts(data)
    # numba compiles its kernels once for each installation, which is not to be timed.
    write_inputs(scratch, texts, 1)
    prepare(scratch, data, with_items(scratch))

    write_inputs(scratch, texts, megabytes)
    rows = {"first build": prepare(scratch, data, [])}
    (scratch / "added.jsonl").rename(scratch / "in" / f"{FILES}.jsonl")
    rows["an added file"] = prepare(scratch, data, [])
    benchmarks = with_items(scratch)
    rows["an added benchmark"] = prepare(scratch, data, benchmarks)
    mended = scratch / "in" / f"{FILES // 2}.jsonl"
    mended.write_text(mended.read_text().replace(" the ", " a ", 1))
    return rows | {"a mended line": prepare(scratch, data, benchmarks)}
