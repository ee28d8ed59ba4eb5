"""Benchmarks of all of `prepare` with OLMo's tokenizer: beside a ten-line script, and on each format of input."""

import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import sys
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
import xxhash
from backports import zstd

from benchmarks.speed import process
from benchmarks.speed.corpus import real_texts, rounds, write_jsonl
from data_prep.shards.indexed_dataset import Shard
from data_prep.shards.manifest import Manifest

SCRIPT = Path(__file__).parents[2] / "peers" / "run_gigatoken.py"
EOD = "<|endoftext|>"
Rows = list[dict[str, str]]


def prepare(scratch: Path, data: Path, path: Path, settings: dict) -> dict:
    """Returns the cost of `midtrain prepare` of one file in a new workdir, with these `data` settings."""
    shutil.rmtree(scratch / "run", ignore_errors=True)
    recipe = {
        "workdir": str(scratch / "run"),
        "tokenizer": {"path": str(data / "tokenizers/dolma2.json"), "eod": EOD},
        "data": settings,
        "sources": {"text": {"files": str(path)}},
    }
    (scratch / "recipe.yaml").write_text(json.dumps(recipe))
    return process.midtrain("prepare", scratch / "recipe.yaml", "--procs", 1, one_thread=True)


def ids_digest(ids: Sequence[int] | np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(ids, np.int32).tobytes())


def reference_digests(data: Path, path: Path) -> list[int]:
    """Returns a digest of each document's ids by Hugging Face's `tokenizers`, with control tokens kept as text."""
    reference = tokenizers.Tokenizer.from_file(str(data / "tokenizers/dolma2.json"))
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    reference.add_special_tokens([token for token in added if token.startswith("<|")])
    reference.encode_special_tokens = True
    digests = []
    with path.open() as lines:
        while batch := lines.readlines(4 << 20):
            encodings = reference.encode_batch_fast([json.loads(line)["text"] for line in batch])
            digests += [ids_digest([*encoding.ids, reference.token_to_id(EOD)]) for encoding in encodings]
    return digests


def shard_digests(scratch: Path) -> list[int]:
    """Returns the same for the documents of the prepared source's training shards, and then its held-out ones."""
    folder = scratch / "run/data/text"
    manifest = Manifest.read(folder)
    shards = (Shard.open(folder / prefix) for prefix in (*manifest.train, *manifest.heldout))
    return [ids_digest(ids) for shard in shards for ids in shard.each_document()]


def beside_script(scratch: Path, data: Path, megabytes: float = 500) -> dict:
    """Returns the cost of the script and of `prepare` on one file, and whether all ids are the reference's."""
    scratch.mkdir(parents=True, exist_ok=True)
    path = scratch / "text.jsonl"
    texts = real_texts(data)
    # numba compiles its kernels once for each installation, which is not timed.
    write_jsonl(path, rounds(texts), 1)
    prepare(scratch, data, path, {})
    size = write_jsonl(path, rounds(texts), megabytes)
    expected = reference_digests(data, path)
    script = process.cost(
        sys.executable, SCRIPT, data / "tokenizers/dolma2.json", path, scratch / "ids.bin", one_thread=True
    )
    rows = {"script": script | {"mb_per_cpu_second": size / script["cpu_seconds"]}}
    for name, settings in {"default": {}, "holdout_tokens: 0": {"holdout_tokens": 0}}.items():
        cost = prepare(scratch, data, path, settings)
        found = shard_digests(scratch)
        dropped = sum(Manifest.read(scratch / "run/data/text").dropped.values())
        same_ids = found == expected if settings else Counter(found) <= Counter(expected)
        rows[name] = cost | {
            "mb_per_cpu_second": size / cost["cpu_seconds"],
            "ratio": script["cpu_seconds"] / cost["cpu_seconds"],
            "same_ids": same_ids and len(found) + dropped == len(expected),
        }
    return {"megabytes": size, "documents": len(expected), **rows}


def as_lines(rows: Rows) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def as_delimited(rows: Rows, delimiter: str) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_parquet(rows: Rows) -> bytes:
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=1000)
    return file.getvalue()


def as_arrow(rows: Rows) -> bytes:
    table = pyarrow.Table.from_pylist(rows)
    file = io.BytesIO()
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    return file.getvalue()


def as_tar(rows: Rows) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for row in rows:
            content = row["text"].encode()
            member = tarfile.TarInfo(f"{row['id']}.txt")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


FORMATS: dict[str, Callable[[Rows], bytes]] = {
    "jsonl": as_lines,
    "jsonl.gz": lambda rows: gzip.compress(as_lines(rows), 1),
    "jsonl.zst": lambda rows: zstd.compress(as_lines(rows)),
    "jsonl.xz": lambda rows: lzma.compress(as_lines(rows), preset=0),
    "jsonl.bz2": lambda rows: bz2.compress(as_lines(rows), 1),
    "json.gz": lambda rows: gzip.compress(as_lines(rows), 1),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "parquet": as_parquet,
    "arrow": as_arrow,
    "csv": partial(as_delimited, delimiter=","),
    "tsv": partial(as_delimited, delimiter="\t"),
    "tar": as_tar,
}


def rows_of_length(text: str, characters: int, megabytes: float) -> Rows:
    """Returns consecutive pieces of the text, from its start again if need be, until they have about `megabytes`."""

    def pieces() -> Iterator[str]:
        for start in count(0, characters):
            yield text[start % len(text) : start % len(text) + characters]

    rows = []
    size = 0
    for piece in filter(str.strip, pieces()):
        if size >= megabytes * 1e6:
            break
        size += len(piece.encode())
        rows.append({"id": str(len(rows)), "text": piece})
    return rows


def formats(scratch: Path, data: Path, megabytes: float = 100) -> dict:
    """Returns the cost of `prepare` without holding out for each format, on large, ordinary and tiny documents.

    The tiny ones have a tenth of `megabytes`. `start_up` is the cost of one document, which the rates leave out.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    text = "\n".join(real_texts(data))
    settings = {"holdout_tokens": 0}
    (scratch / "text.jsonl").write_bytes(as_lines(rows_of_length(text, 100, 1e-6)))
    start_up = min(
        (prepare(scratch, data, scratch / "text.jsonl", settings) for _ in range(2)),
        key=lambda cost: cost["cpu_seconds"],
    )
    results: dict = {"start_up": start_up}
    for characters, wanted_megabytes in {2_000_000: megabytes, 3000: megabytes, 50: megabytes / 10}.items():
        rows = rows_of_length(text, characters, wanted_megabytes)
        size = sum(len(row["text"].encode()) for row in rows) / 1e6
        by_format = results[f"{characters:,} characters"] = {}
        for suffix, save in FORMATS.items():
            path = scratch / f"text.{suffix}"
            path.write_bytes(save(rows))
            cost = prepare(scratch, data, path, settings)
            path.unlink()
            by_format[suffix] = cost | {
                "mb_per_cpu_second": size / (cost["cpu_seconds"] - start_up["cpu_seconds"]),
                "has_all_documents": Manifest.read(scratch / "run/data/text").documents_kept == len(rows),
            }
    return results
