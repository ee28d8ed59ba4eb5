"""The index of benchmark items: its tables, its key, its task, and what building and opening it cost."""

import os
import pickle
import random
import tracemalloc
from collections import Counter
from functools import partial

import numpy as np
import pytest

from data_prep.decontamination import index_passes, indexing, storage
from data_prep.decontamination.benchmarks import Benchmarks, benchmark_coverage
from data_prep.decontamination.counting import count_holders
from data_prep.decontamination.detector import Detector
from data_prep.decontamination.item_sets import ItemSet, file_item_sets
from data_prep.decontamination.items import BenchmarkItem
from data_prep.decontamination.matchers import ngram_index
from data_prep.decontamination.matchers.hash_table import HashTable, write_table
from midtrain_common.errors import Damaged, MidtrainError
from recipes.loading.loader import parse_recipe
from tests.midtrain.sources.test_held_out_search import run_pass
from tests.support.corpus import write_jsonl

WORDS = ["".join(random.Random(seed).choices("abcdefghiklmnoprstu", k=5)) for seed in range(3000)]


def words(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def sft_items(count):
    return (BenchmarkItem("sft", str(n), f"{words(n, 40)}?", words(-n - 1, 160)) for n in range(count))


@pytest.mark.parametrize(("num_rows", "partition_bits"), [(0, 0), (3, 0), (20_000, 3)])
def test_a_table_finds_every_row_of_a_hash_and_hardly_any_other(tmp_path, num_rows, partition_bits):
    rng = np.random.default_rng(0)
    distinct = np.append(rng.integers(0, 2**64, num_rows, np.uint64), np.array([0, 2**64 - 1], np.uint64))
    hashes = rng.choice(distinct, num_rows)
    dtype = np.dtype([("check", "<u2"), ("number", "<u4")])
    rows = storage.rows_of(dtype, number=np.arange(num_rows))
    masks = [hashes >> np.uint64(64 - partition_bits) == top for top in range(1 << partition_bits)]
    write_table(tmp_path / "table", [(hashes[mask], rows[mask]) for mask in masks], partition_bits, num_rows)
    table = HashTable(tmp_path / "table", dtype)
    queries = np.append(distinct, rng.integers(0, 2**64, 100_000, np.uint64))
    asked, found = table.find(queries)
    is_right = hashes[table.rows["number"][found]] == queries[asked]
    assert sorted(table.rows["number"][found][is_right]) == list(range(num_rows))
    assert np.count_nonzero(~is_right) <= 3


@pytest.mark.parametrize("size", [0, 1, 500])
def test_holders_are_counted_as_sets_would(size):
    keys, holders = np.random.default_rng(0).integers(0, [[200], [3]], (2, size), np.uint64)
    counts = Counter(key for key, _ in set(zip(keys.tolist(), holders.tolist(), strict=True)))
    assert count_holders(keys, holders).tolist() == [counts[key] for key in keys.tolist()]


def test_hits_do_not_depend_on_how_the_build_was_divided(monkeypatch):
    template = f"{words('system', 30)}. "
    items = [
        BenchmarkItem(f"set{n % 7 // 5}", str(n), template + words(n // 2, 30), words(-n - 1, 700 if n % 9 else 5))
        for n in range(60)
    ]
    texts = [template, *(item.question[20:-20] for item in items), *(item.answer[1300:1700] for item in items)]
    whole = Detector.of(items).scan(texts)
    assert 0 not in whole and len(whole) > 110
    monkeypatch.setattr(indexing, "BATCH_CHARACTERS", 1)
    monkeypatch.setattr(storage, "ROWS_PER_PARTITION", 2000)
    monkeypatch.setattr(ngram_index, "STATEMENTS_AT_ONCE", 7)
    assert Detector.of(items).scan(texts) == whole


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_building_takes_little_memory_for_each_item_and_opening_takes_none(tmp_path, monkeypatch):
    monkeypatch.setattr(index_passes, "CHUNK_CHARACTERS", 200_000)
    Detector.of(sft_items(5)).self_test()
    building, opening, sizes = [], [], []
    for count in (1000, 4000):
        folder = tmp_path / str(count)
        build = index_passes.IndexBuild((ItemSet("key", partial(sft_items, count)),), None, folder)
        building.append(peak_bytes(build.run, run_pass))
        opening.append(peak_bytes(lambda index: Detector(index).self_test(), folder))
        sizes.append(sum(path.stat().st_size for path in folder.iterdir()))
    added_bytes = 3000 * 1200
    assert building[1] - building[0] < 2 * added_bytes
    assert sizes[1] - sizes[0] < 4 * added_bytes
    assert opening[1] - opening[0] < added_bytes / 20


def benchmarks_of(tmp_path, may_write=True, **recipe):
    recipe = recipe or {"data": {"decontaminate": [{"name": "rl", "files": str(tmp_path / "items.jsonl")}]}}
    recipe = parse_recipe({"workdir": str(tmp_path), "tokenizer": "a/b", "sources": {"a": {"files": "a"}}} | recipe)
    folder = tmp_path / "benchmarks"
    return Benchmarks(tuple(file_item_sets(recipe, folder, may_write)), None, folder)


def write_questions(tmp_path, count):
    return write_jsonl(tmp_path / "items.jsonl", [{"question": words(n, 20)} for n in range(count)])


def test_the_key_follows_the_items_and_only_the_first_process_reads_them(tmp_path, monkeypatch):
    path = write_questions(tmp_path, 300)
    key = benchmarks_of(tmp_path, may_write=False).key
    assert not (tmp_path / "benchmarks").exists()
    os.utime(path, (1, 1))
    assert benchmarks_of(tmp_path).key == key
    with monkeypatch.context() as patch:
        patch.setattr("data_prep.decontamination.items.read_records", None)
        benchmarks = benchmarks_of(tmp_path)
    assert benchmarks.key == key and len(pickle.dumps(benchmarks)) < 2000

    write_questions(tmp_path, 301)
    assert benchmarks_of(tmp_path).key != key
    with pytest.raises(MidtrainError, match=r"data\.decontaminate\.0: its items changed"):
        benchmarks.indexing.run(run_pass)
    assert not benchmarks.index.exists()


def test_an_index_is_built_once_and_one_that_was_cut_short_is_refused(tmp_path):
    reads = []
    benchmarks = Benchmarks((ItemSet("key", lambda: reads.append(1) or sft_items(3)),), None, tmp_path)
    benchmarks.indexing.run(run_pass)
    benchmarks.indexing.run(run_pass)
    assert len(reads) == 1 and benchmark_coverage(benchmarks.index)["sft"].items == 3
    os.truncate(benchmarks.index / "ngrams.rows", 100)
    with pytest.raises(Damaged, match="Delete it"):
        Detector(benchmarks.index)


def test_the_tests_of_a_code_problem_are_protected_but_not_their_names(tmp_path):
    header = "def test_returns_nothing_for_empty_input():\n"
    tests = header + "".join(f"    assert middle([{n}, {7 * n}, {n * n}]) == {n + 11}\n" for n in range(6))
    path = write_jsonl(tmp_path / "code.jsonl", [{"prompt": "def middle(xs):\n", "test": tests, "name": "middle"}])
    sampled = {"files": str(path), "prompt": "{prompt}", "tests": "{test}\ncheck({name})"}
    benchmarks = benchmarks_of(tmp_path, evals={"code": {"pass_at_k": sampled}})
    benchmarks.indexing.run(run_pass)
    texts = [tests, tests.removeprefix(header), f"{header}    assert parse('') is None\n"]
    assert Detector(benchmarks.index).scan(texts).keys() == {0, 1}
