"""A large index is built in passes: they give the bytes of one built in memory, whoever runs them and however often."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_prep.build.passes import PassRunner
from data_prep.decontamination import index_passes, indexing
from data_prep.decontamination.index_passes import IndexBuild
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import BenchmarkItem
from data_prep.read.tasks import map_here
from midtrain_common.errors import Damaged
from tests.data_prep.matching.test_benchmark_index import words
from tests.data_prep.matching.test_damaged_indexes import flip_a_bit
from tests.midtrain.sources.test_held_out_search import run_pass

# No chunk alone has the template or the repeated question often enough to know it.
TEMPLATE = f"{words('system', 12)}. "
ITEMS = [
    *(BenchmarkItem("chat", str(n), TEMPLATE * (n % 3 == 0) + words(n, 20), words(-n - 1, 90)) for n in range(12)),
    *(BenchmarkItem("quiz", str(n), words(n % 3 and n + 50, 9), words(-n - 50, 200 if n % 3 else 2)) for n in range(9)),
    BenchmarkItem(
        "code", "0", "def count_red_apples(basket, shade):\n", "    return sum(a == shade for a in basket)\n"
    ),
    BenchmarkItem("blank", "0", "", ""),
]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def expected(tmp_path):
    (folder := tmp_path / "in-memory").mkdir()
    indexing.write_index(ITEMS, None, folder)
    return contents(folder)


@pytest.fixture
def build(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(indexing, "BATCH_CHARACTERS", 600)
    monkeypatch.setattr(index_passes, "CHUNK_CHARACTERS", 1200)
    return IndexBuild((ItemSet.of(ITEMS),), None, tmp_path / "indexes" / "index")


class Killed(Exception):
    pass


def test_it_is_killed_after_every_task_and_repeats_none(build, expected):
    done = []

    def run_one(tasks, _label):
        for task in tasks:
            if not task.output.exists():
                task.do()
                done.append(task.output.name)
                raise Killed

    while not build.index.exists():
        with pytest.raises(Killed):
            build.run(run_one)
    assert len(set(done)) == len(done) > 30
    assert contents(build.index) == expected
    assert list(build.index.parent.iterdir()) == [build.index]


def test_the_elements_of_an_array_share_the_tasks_and_all_end_with_the_index(build, expected, tmp_path):
    def element(share):
        build.run(PassRunner(tmp_path / "source", tmp_path / "locks", map_here, share, 4).whole)
        return contents(build.index)

    # The fourth element has not started yet.
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(element, range(3))) == [expected] * 3
    assert element(3) == expected


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
@pytest.mark.parametrize(
    ("label", "file"), [("hashes", "items/chunk-1"), ("table", "rows-0/ngrams"), ("", "table-ngrams/ngrams.rows")]
)
def test_damaged_scratch_is_refused(build, expected, label, file, damage):
    def run_and_damage(tasks, given_label):
        if given_label.partition(": ")[2] == label and (build.scratch / file).exists():
            damage(build.scratch / file)
        run_pass(tasks, given_label)

    with pytest.raises(Damaged, match=f"{build.scratch} is damaged"):
        build.run(run_and_damage)
    assert not build.index.exists()
    shutil.rmtree(build.scratch)
    build.run(run_pass)
    assert contents(build.index) == expected
