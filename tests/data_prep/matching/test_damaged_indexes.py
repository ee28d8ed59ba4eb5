"""One changed bit in an index of scored text stops the search, where it could have hidden an item."""

import pytest

from data_prep.build.protection import Scanners
from data_prep.decontamination import benchmarks
from data_prep.decontamination.indexing import verify_index
from data_prep.decontamination.item_sets import ItemSet
from data_prep.heldout.documents import HeldOutDocument
from data_prep.heldout.files import load_mapped
from data_prep.heldout.search import IndexTask
from midtrain_common.errors import Damaged
from tests.data_prep.matching.test_benchmark_index import sft_items, words
from tests.midtrain.sources.test_held_out_search import make_part, run_pass


@pytest.fixture
def index(tmp_path):
    task = benchmarks.Benchmarks((ItemSet("key", lambda: sft_items(20)),), None, tmp_path)
    task.indexing.run(run_pass)
    return task.index


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_every_file_of_the_benchmark_index_is_covered(index):
    for path in [path for path in index.iterdir() if path.stat().st_size]:
        verify_index(index)
        flip_a_bit(path)
        with pytest.raises(Damaged, match="Delete it"):
            verify_index(index)
        flip_a_bit(path)


def test_a_job_verifies_the_index_once_and_only_for_a_scan(index, tmp_path, monkeypatch):
    verified = []
    monkeypatch.setattr(benchmarks, "verify_index", lambda path: verified.append(path) or verify_index(path))
    sources = [[make_part(tmp_path / f"{source}/{n}", [words(n, 30)]) for n in range(2)] for source in "abc"]
    for parts in sources[:2]:
        Scanners((index,)).search(parts, 2, tmp_path, run_pass)
    assert verified == [index]
    flip_a_bit(index / "ngrams.rows")
    Scanners((index,)).search(sources[0], 2, tmp_path, run_pass)
    with pytest.raises(Damaged, match="Delete it"):
        Scanners((index,)).search(sources[2], 2, tmp_path, run_pass)


def test_a_damaged_index_of_held_out_text_is_refused(tmp_path):
    task = IndexTask((HeldOutDocument("web", "a", words(0, 5000)),), tmp_path)
    task.do()
    flip_a_bit(task.output)
    with pytest.raises(Damaged, match="Delete it"):
        load_mapped(task.output)
