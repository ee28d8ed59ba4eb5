"""Benchmarks of tokenizing, near-dedup and decontamination: against datatrove, at scale, and on awkward input."""

import filecmp
import gzip
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed import process
from benchmarks.speed.corpus import real_texts, rounds, write_jsonl
from data_prep.shards.indexed_dataset import beside
from data_prep.shards.manifest import Manifest
from midtrain.workdir.hub import fetch

MEGABYTES = 200
PEER = Path(__file__).parents[2] / "peers" / "run_datatrove.py"
PROTECTED = {"gsm8k_test": ("question", "answer"), "humaneval": ("prompt", "canonical_solution")}
STEPS = ("tokenize", "dedup", "decontaminate")


def tokenizer() -> Path:
    return fetch("HuggingFaceTB/SmolLM2-135M", weights=False) / "tokenizer.json"


def olmo_tokenizer(data: Path) -> Path:
    return data / "tokenizers" / "dolma2.json"


def benchmark_items(data: Path) -> list[dict]:
    """Returns the recipe's `data.decontaminate` for `PROTECTED`."""
    return [
        {
            "name": name,
            "files": f"{data}/benchmarks/{name}.jsonl.gz",
            "question": f"{{{question}}}",
            "answer": f"{{{answer}}}",
        }
        for name, (question, answer) in PROTECTED.items()
    ]


def prepare(folder: Path, data: Path, step: str, procs: int = 1) -> dict:
    """Runs `midtrain prepare` with one of `STEPS`, or `held_out`, turned on. Returns its cost and its drops.

    After `tokenize`, the others start from the tokenized parts, and end with the kept documents' shards.
    """
    settings_by_step = {
        "tokenize": {},
        "dedup": {"dedup": "near"},
        "decontaminate": {"decontaminate": benchmark_items(data)},
        "held_out": {"holdout_tokens": 200_000},
    }
    recipe = {
        "workdir": str(folder / "run"),
        "tokenizer": str(tokenizer()),
        "data": {"holdout_tokens": 0} | settings_by_step[step],
        "sources": {"text": {"files": f"{folder}/in/*"}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    cost = process.midtrain("prepare", folder / "recipe.yaml", "--procs", procs, one_thread=True)
    return cost | {"dropped": sum(Manifest.read(folder / "run/data/text").dropped.values())}


def with_input(folder: Path, texts: Iterator[str], megabytes: float) -> float:
    """Empties `folder`, and writes one input file into it. Returns the megabytes of text."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "in").mkdir(parents=True)
    return write_jsonl(folder / "in" / "text.jsonl", texts, megabytes)


def compile_kernels(scratch: Path, data: Path) -> None:
    """Has numba compile its kernels, which it does once for each installation, so that this is not timed."""
    with_input(scratch, rounds(real_texts(data)), 1)
    for step in STEPS:
        prepare(scratch, data, step)


def same_ids(folder: Path) -> bool:
    """Returns whether midtrain and datatrove wrote the same token ids."""
    manifest = Manifest.read(folder / "run/data/text")
    with (folder / "ours.bin").open("wb") as joined:
        for prefix in manifest.train:
            joined.write(beside(folder / "run/data/text" / prefix, ".bin").read_bytes())
    return filecmp.cmp(folder / "ours.bin", next((folder / "tokenize").glob("*.bin")), shallow=False)


def with_rate(cost: dict, megabytes: float) -> dict:
    return cost | {"megabytes": megabytes, "mb_per_cpu_second": megabytes / cost["cpu_seconds"]}


def beside_datatrove(scratch: Path, data: Path, megabytes: float = 1000, peer_megabytes: float = 50) -> dict:
    """Returns the cost of each of `STEPS` in midtrain and in datatrove, on one thread, and the ratio of their rates.

    datatrove would take an hour for the whole input, so it gets the first `peer_megabytes`. midtrain runs on both.
    """
    compile_kernels(scratch, data)
    texts = real_texts(data)
    size = with_input(scratch, rounds(texts), peer_megabytes)
    rows: dict[str, dict] = {}
    protected = [f"{data}/benchmarks/{name}.jsonl.gz,{','.join(fields)}" for name, fields in PROTECTED.items()]
    for step, arguments in zip(STEPS, ([tokenizer()], [], protected), strict=True):
        ours = prepare(scratch, data, step)
        peer = process.cost(
            process.PEERS / "python", PEER, step, scratch / "in", scratch / step, *arguments, one_thread=True
        )
        rows[step] = {"midtrain, small": with_rate(ours, size), "datatrove": with_rate(peer, size)}
        if step == "tokenize":
            rows[step]["same_ids"] = same_ids(scratch)
    size = with_input(scratch, rounds(texts), megabytes)
    for step in STEPS:
        ours = with_rate(prepare(scratch, data, step), size)
        ratio = ours["mb_per_cpu_second"] / rows[step]["datatrove"]["mb_per_cpu_second"]
        rows[step] |= {"midtrain": ours, "ratio": ratio}
    rows["held_out"] = {"midtrain": with_rate(prepare(scratch, data, "held_out"), size)}
    return rows


def scale(scratch: Path, data: Path) -> dict:
    """Returns the cost of each of `STEPS` on large and awkward inputs. Each is one file, read by two workers."""
    compile_kernels(scratch, data)
    texts = real_texts(data)
    with_input(scratch, rounds(texts), 1)
    rows = {"1 MB, one worker": {step: prepare(scratch, data, step) for step in STEPS}}
    words = " ".join(texts[:3000]).split()
    cases = {
        "200 MB": (lambda: rounds(texts), MEGABYTES),
        "2 GB": (lambda: rounds(texts), 10 * MEGABYTES),
        "600 MB, gzipped": (lambda: rounds(texts), 3 * MEGABYTES),
        "one document of 50 MB": (lambda: iter(["\n".join(texts)]), MEGABYTES),
        "a million tiny documents": (
            lambda: (" ".join([str(n), *words[n // 2 : n // 2 + 6]]) for n in range(10**6)),
            MEGABYTES,
        ),
    }
    for name, (make_texts, megabytes) in cases.items():
        rows[name] = {"megabytes": with_input(scratch, make_texts(), megabytes)}
        if "gzipped" in name:
            with (
                (scratch / "in/text.jsonl").open("rb") as plain,
                gzip.open(scratch / "in/text.jsonl.gz", "wb", 1) as packed,
            ):
                shutil.copyfileobj(plain, packed)
            (scratch / "in/text.jsonl").unlink()
        rows[name] |= {step: prepare(scratch, data, step, procs=2) for step in STEPS}
    return rows
