"""Cost follows the change: what is redone after files change, and that the result is that of a first build."""

import contextlib
import itertools
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from data_prep.assembly.selection import PartSelection
from data_prep.build.earlier_selection import with_released_dedup
from data_prep.build.passes import PassRunner
from data_prep.build.source import SourceBuild
from data_prep.parts.drop_list import write_drop_list
from data_prep.parts.part import names_of
from data_prep.parts.source_parts import paths_of_version
from data_prep.read.inputs import InputFile, find_inputs
from data_prep.read.tasks import group_files, map_here
from data_prep.shards.dataset import TokenizedDataset
from data_prep.spills import shuffle
from midtrain_common.errors import MidtrainError
from recipes.schema.sources import DataConfig, Source
from recipes.schema.steps.filters import Length
from tests.support.corpus import tagged_documents, training_documents, words, write_documents, write_jsonl

DOCUMENTS = tagged_documents(0, 1500, longest=20)


class Folder:
    """A source's input files and its workdir. `prepare` counts the tasks that it runs, by their pass."""

    def __init__(self, path, tokenizer):
        self.path = path
        self.tokenizer = tokenizer
        self.source = {"files": f"{path}/in/*"}
        self.data = {"holdout_tokens": 0, "task_bytes": 3000}

    def write(self, name, first, count):
        return write_documents(self.path / f"in/{name}.jsonl", DOCUMENTS[first : first + count], first)

    def builder(self, work="work", **keys):
        return SourceBuild(
            self.path / work / "data/a", Source(**self.source), self.tokenizer, DataConfig(**self.data), **keys
        )

    def prepare(self, work="work"):
        self.tasks = Counter()

        def counting(function, tasks, label):
            self.tasks[label] += len(tasks)
            return [function(task) for task in tasks]

        return TokenizedDataset(self.builder(work).run(counting))

    def assert_as_first_build(self, dataset):
        self.data = self.data | {"task_bytes": None}
        assert training_documents(dataset) == training_documents(self.prepare("fresh"))


@pytest.fixture
def folder(tmp_path, tokenizer):
    return Folder(tmp_path, tokenizer)


def test_groups_fit_and_a_changed_file_moves_few_of_them():
    rng = random.Random(0)
    files = [InputFile(f"/d/{n // 40}/{n % 40}.txt", rng.choice([1, 5, 20, 300]), "") for n in range(3000)]
    before = group_files(files, 2000)
    assert [file for group in before for file in group] == files
    assert max(sum(file.size for file in group) for group in before) <= 2000 and len(before) < 300
    for trial in range(60):
        at = rng.randrange(len(files))
        put = rng.choice([[], [InputFile(files[at].url, 999, "")], [InputFile(f"/new{trial}", 50, ""), files[at]]])
        redone = set(group_files([*files[:at], *put, *files[at + 1 :]], 2000)) - set(before)
        assert sum(file.size for group in redone for file in group) <= 2 * 2000 + 999


CHANGES = {
    "added in the middle": lambda folder: folder.write("04b", 1000, 25),
    "edited": lambda folder: folder.write("04", 1000, 25),
    "touched": lambda folder: os.utime(folder.path / "in/04.jsonl", (1, 1)),
    "removed": lambda folder: (folder.path / "in/04.jsonl").unlink(),
}


@pytest.mark.parametrize(("change", "read", "scanned"), list(zip(CHANGES, [1, 1, 1, 0], [1, 1, 0, 0], strict=True)))
def test_one_file_redoes_only_its_own_tasks(folder, change, read, scanned):
    folder.data["dedup"] = "exact"
    for number in range(8):
        folder.write(f"{number:02}", 20 * number, 25)
    folder.write("large", 200, 100)
    folder.prepare()
    CHANGES[change](folder)
    dataset = folder.prepare()
    assert (folder.tasks["reading"], folder.tasks["scanning"]) == (read, scanned)
    assert not folder.tasks["cutting"] and not folder.tasks["cutting again"]
    folder.assert_as_first_build(dataset)


def test_bad_lines_are_reported_together_and_mending_one_redoes_its_file(folder):
    paths = [folder.write(number, 25 * number, 25) for number in range(5)]
    whole = paths[3].read_text()
    for path in paths[1::2]:
        path.write_text(path.read_text() + '{"text": "cut sho\n')
    with pytest.raises(MidtrainError, match=r"(?s)1\.jsonl, line 26.*3\.jsonl, line 26"):
        folder.prepare()
    paths[3].write_text(whole)
    folder.source["max_bad_lines"] = 1
    assert folder.prepare().manifest.dropped == {"bad_line": 1} and folder.tasks["reading"] == 1
    del folder.source["max_bad_lines"]
    with pytest.raises(MidtrainError, match="1 bad line"):
        folder.prepare()


def test_a_deleted_part_is_made_again_alone(folder):
    folder.write("large", 0, 200)
    build = folder.prepare()
    documents = training_documents(build)
    builder = folder.builder()
    shutil.rmtree(builder.parts.finished(builder.cache).parts[2].output)
    shutil.rmtree(build.folder)
    assert training_documents(folder.prepare()) == documents
    assert (folder.tasks["cutting again"], folder.tasks["reading"]) == (1, 1)


def test_a_file_that_changes_after_it_was_listed_is_not_stored_under_its_old_time(folder):
    folder.write("a", 0, 5)
    listed = find_inputs([folder.source["files"]])
    folder.write("a", 5, 9)
    with pytest.raises(MidtrainError, match="changed while"):
        folder.builder(list_inputs=lambda _: listed).run()
    assert not folder.builder().parts.store.parts_by_key()


def form(number):
    return f"w1 w2 {number} w3"


@pytest.mark.parametrize("is_slow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_survey_counts_only_new_files_and_parts_stay_if_it_comes_out_the_same(folder, monkeypatch, is_slow):
    monkeypatch.setattr(Length, "MB_PER_CPU_SECOND", 1 if is_slow else 100)
    monkeypatch.setattr(shuffle, "MAX_RUNS_UNMERGED", 2)
    footer = words(range(500, 510))
    folder.source["steps"] = [{"length": {"min": 1}}, {"boilerplate": {"min_documents": 5}}]

    def write(name, first, last_line):
        rows = [{"text": words(ids)} for ids in DOCUMENTS[first : first + 30]]
        write_jsonl(folder.path / f"in/{name}.jsonl", [*rows, {"text": f"w{first}\n{last_line}"}])

    for number in range(9):
        write(number, 30 * number, footer if number < 4 else "w1")
    assert not folder.prepare().manifest.edits
    write("9", 300, "w1")
    folder.prepare()
    assert (folder.tasks["before boilerplate"], folder.tasks["reading"]) == (1, 1)
    # The fifth document with the footer, each in a task of its own.
    write("10", 330, footer)
    dataset = folder.prepare()
    assert (folder.tasks["before boilerplate"], folder.tasks["reading"]) == (1, 11)
    assert dataset.manifest.edits == {"boilerplate_lines": 5}
    assert len(list(folder.path.glob("work/data/a/parts/spill-*/items"))) == (11 if is_slow else 0)
    folder.assert_as_first_build(dataset)


@pytest.mark.slow
def test_regrouping_gives_one_order_however_many_tasks_there_are(folder, monkeypatch):
    folder.source["steps"] = ["join_repository"]
    folder.data["task_bytes"] = 600
    rng = random.Random(0)
    rows = [
        {"repo": f"r{rng.randrange(40)}", "path": f"{rng.randrange(12)}.py", "text": words(ids * 3)}
        for ids in DOCUMENTS[:150]
    ]
    write_jsonl(folder.path / "in/a.jsonl", rows)
    opened = []
    memory_map = shuffle.pyarrow.memory_map
    monkeypatch.setattr(shuffle.pyarrow, "memory_map", lambda path: opened.append(path) or memory_map(path))
    monkeypatch.setattr("data_prep.tokenization.tokenizer.MAX_UNKNOWN_SHARE", 1)
    dataset = folder.prepare()
    num_tasks = folder.tasks["reading"]
    assert num_tasks > 45 and len(opened) < 3 * num_tasks**1.5
    assert dataset.manifest.documents_kept == len({row["repo"] for row in rows})
    assert dataset.manifest.documents_in == 150 and not (folder.path / "work/data/a/parts/scratch").exists()
    folder.assert_as_first_build(dataset)


def numbers(dataset):
    return [100 * ids[1] + ids[2] for ids in training_documents(dataset)]


POOL_TOKENS = sum(len(ids) + 1 for ids in DOCUMENTS)


@pytest.mark.parametrize("num_files", [1, *(pytest.param(count, marks=pytest.mark.slow) for count in (3, 100))])
def test_a_draw_is_even_and_about_the_size_and_grows(folder, num_files):
    for first in range(0, 1500, 1500 // num_files):
        folder.write(first, first, 1500 // num_files)
    folder.source["max_tokens"] = POOL_TOKENS // 8
    small = folder.prepare()
    assert small.tokens == pytest.approx(POOL_TOKENS // 8, rel=0.05)
    assert numbers(small) == sorted(numbers(small)) and {number // 500 for number in numbers(small)} == {0, 1, 2}
    made = folder.builder().parts.store.parts_by_key()
    assert sum(part.tokens for part in made.values()) < 1.5 * small.tokens
    folder.source["max_tokens"] = POOL_TOKENS // 5
    large = folder.prepare()
    assert large.tokens == pytest.approx(POOL_TOKENS // 5, rel=0.05) and set(numbers(small)) < set(numbers(large))
    assert sum(count for label, count in folder.tasks.items() if "reading" in label) < len(made)


def test_a_draw_counts_after_the_steps_and_reads_no_other_file_and_may_be_moved(folder):
    paths = [folder.write(first, first, 15) for first in range(0, 1500, 15)]
    folder.source |= {"max_tokens": 400, "steps": [{"sample": {"share": 0.25}}]}
    dataset = folder.prepare()
    assert dataset.tokens == pytest.approx(400, rel=0.15)
    store = folder.builder().parts.store
    lines = (line for path in store.folder.glob("*/*.jsonl") for line in path.read_text().splitlines())
    read = {Path(json.loads(line)["place"].split(",")[0]) for line in lines}
    assert len(read) < 25
    for path in set(paths) - read:
        path.write_bytes(b"x" * path.stat().st_size)
    (folder.path / "in").rename(folder.path / "moved")
    folder.source["files"] = f"{folder.path}/moved/*"
    folder.assert_as_first_build(dataset)


@pytest.mark.parametrize(("max_tokens", "count"), [(1, range(1, 30)), (10**9, [40])])
def test_a_draw_is_never_empty_and_ends_with_the_pool(folder, max_tokens, count):
    folder.write("a", 0, 40)
    folder.source["max_tokens"] = max_tokens
    assert len(numbers(folder.prepare())) in count


def test_released_duplicates_are_carried_to_parts_that_are_grouped_otherwise(folder):
    folder.write("a", 0, 100)

    def parts_of(task_bytes):
        folder.data["task_bytes"] = task_bytes
        builder = folder.builder(str(task_bytes))
        builder.run_share("read", map_here, 0, 1)
        return builder.parts.finished(builder.cache)

    def dropped_ids(selections):
        return [name["id"] for each in selections for name in names_of(each.part, each.drops()).values()]

    old, new = parts_of(4000), parts_of(1500)
    released = []
    for index, part in enumerate(old.parts):
        shutil.copytree(part.output, folder.path / f"parts-0/{index:05d}")
        rows = [{"number": number, "reason": "duplicate", "evidence": ""} for number in (0, old.documents[index] - 1)]
        write_drop_list(path := folder.path / f"parts-0/within-near/pass-{index:05d}", rows)
        released.append(PartSelection(part, (path,)))

    def carried(parts):
        runner = PassRunner(folder.path, folder.path / "locks", map_here)
        return list(with_released_dedup(list(map(PartSelection, parts.parts)), parts, folder.path, runner))

    assert dropped_ids(*carried(new)) == dropped_ids(released) and len(old.parts) > 1
    folder.write("a", 1, 100)
    assert carried(parts_of(1500)) == []


def test_a_build_names_the_indexes_and_the_parts_that_it_uses(folder):
    folder.data["holdout_tokens"] = 50
    used = []
    for first in (0, 200):
        folder.write("a", first, 20)
        folder.prepare()
        builder = folder.builder()
        used.append(builder.indexes_used() | paths_of_version(builder.cache))
    store = builder.parts.store
    stored = {*builder.indexes.glob("heldout-*"), *store.folder.glob("[0-9a-f]" * 16), *store.folder.glob("whole-*")}
    assert len(stored) == 6 and [len(stored & paths) for paths in used] == [3, 3] and stored < used[0] | used[1]


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"steps": ["gzip_ratio"]}, {"max_tokens": 500}])
def test_a_build_that_is_stopped_at_every_few_renames_ends_like_an_unbroken_one(folder, monkeypatch, keys):
    folder.source |= keys
    folder.data |= {"holdout_tokens": 50, "dedup": "exact"}
    folder.write("large", 0, 80)
    folder.write("small", 70, 20)
    unbroken = folder.prepare("unbroken")
    stops = 0
    for allowed in itertools.count():
        calls = itertools.count()

        def stopping(real, limit=allowed // 2, calls=calls):
            def call(*arguments, **options):
                if next(calls) >= limit:
                    raise Killed
                return real(*arguments, **options)

            return call

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            # After the stop nothing is tidied up, as after a kill.
            for name in ("rename", "replace", "utime", "unlink", "rmdir"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            dataset = folder.prepare()
            break
        stops += 1
    assert stops > 20 and dataset.manifest == unbroken.manifest
    assert training_documents(dataset) == training_documents(unbroken)
