"""Builds share their shards, tokens are stored once, and neither damage nor a kill changes what a build holds."""

import os
import random
import shutil
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import xxhash

from data_prep.assembly import assemble, part_shards, prefixes, trace
from data_prep.assembly.store import unneeded_files
from data_prep.build import integrity
from data_prep.build.matches import Matches
from data_prep.build.source import SourceBuild
from data_prep.decontamination.benchmarks import Benchmarks
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import BenchmarkItem
from data_prep.loader.sampler import SamplerState, SourceSampler
from data_prep.read.inputs import find_inputs
from data_prep.shards import blocks, column_files
from data_prep.shards.dataset import TokenizedDataset, load_arrays, shard_prefix
from data_prep.shards.indexed_dataset import ShardWriter, beside
from midtrain_common.errors import MidtrainError
from recipes.schema.sources import DataConfig, Source
from tests.support.corpus import EOD, tagged_documents, training_documents, words, write_documents, write_jsonl

DOCUMENTS = tagged_documents(0, 300)
LONG = [number for number, document in enumerate(DOCUMENTS) if len(document) > 40]


class Workdir:
    """One source, whose input files are in `in/`. `prepare` counts the tasks that it runs, by their pass."""

    def __init__(self, path, tokenizer):
        self.path = path
        self.tokenizer = tokenizer
        self.source = {"files": f"{path}/in/*"}
        self.data = {"holdout_tokens": 0}
        self.folder = path / "work/data/a"

    def write(self, name, documents, first=0):
        write_documents(self.path / f"in/{name}.jsonl", documents, first)
        return self

    def builder(self, benchmark=(), work="work"):
        items = tuple(BenchmarkItem("test", str(number), words(DOCUMENTS[number])) for number in benchmark)
        benchmarks = Benchmarks((ItemSet.of(items),), None, self.path / work / "benchmarks") if items else None
        folder = self.path / work / "data/a"
        return SourceBuild(folder, Source(**self.source), self.tokenizer, DataConfig(**self.data), benchmarks)

    def prepare(self, benchmark=(), work="work"):
        self.tasks = Counter()

        def counting(function, tasks, label):
            self.tasks[label] += len(tasks)
            return [function(task) for task in tasks]

        builder = self.builder(benchmark, work)
        builder.verify()
        return TokenizedDataset(builder.run(counting))

    def parts(self):
        builder = self.builder()
        return builder.parts.finished(builder.cache).parts

    def stored(self, pattern="*"):
        paths = self.folder.glob(f"shards/{pattern}")
        return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


@pytest.fixture
def workdir(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(part_shards, "MIN_SHARD_TOKENS", 1024)
    return Workdir(tmp_path, tokenizer)


def ended(documents):
    return [[*document, EOD] for document in documents]


def test_a_new_hit_writes_one_shard_and_leaves_the_earlier_build_as_it_was(workdir):
    workdir.data["holdout_tokens"] = 200
    first = workdir.write("a", DOCUMENTS).prepare()
    documents, before = training_documents(first), workdir.stored()
    hit = next(number for number in LONG if [*DOCUMENTS[number], EOD] in documents)
    second = workdir.prepare([hit])
    assert len(first.manifest.train) > 5 and len(set(second.manifest.train) - set(first.manifest.train)) == 1
    assert before.items() <= workdir.stored().items()
    assert training_documents(TokenizedDataset(first.folder)) == documents
    assert training_documents(second) == [document for document in documents if document[:-1] != DOCUMENTS[hit]]


def test_tokens_are_stored_once_and_a_dropped_document_can_come_back(workdir):
    dataset = workdir.write("a", DOCUMENTS).prepare(LONG[:9])
    paths = [*workdir.folder.rglob("*.bin"), *workdir.folder.rglob("tokens.*")]
    token_bytes = 2 * sum(map(len, ended(DOCUMENTS)))
    assert dataset.manifest.dropped == {"contaminated": 9}
    assert token_bytes <= sum(path.stat().st_size for path in paths) < 1.05 * token_bytes
    assert training_documents(workdir.prepare(LONG[:1])) == ended(DOCUMENTS[: LONG[0]] + DOCUMENTS[LONG[0] + 1 :])


def test_a_part_with_no_drop_gives_its_own_file_to_its_shard(workdir):
    workdir.write("a", DOCUMENTS).builder().end_first_half(lambda function, tasks, _: list(map(function, tasks)))
    (own_file,) = workdir.folder.glob("parts/*/tokens.bin")
    with own_file.open("rb") as held_open:
        workdir.prepare()
        assert [inode for inode, _ in workdir.stored("*.bin").values()] == [os.fstat(held_open.fileno()).st_ino]
    assert not own_file.exists()


def test_a_first_part_with_no_document_has_no_shard(workdir):
    workdir.data["task_bytes"] = 1000
    (workdir.write("b", DOCUMENTS[:5]).path / "in/a.jsonl").write_text("\n" * 990)
    dataset = workdir.prepare()
    assert training_documents(dataset) == ended(DOCUMENTS[:5]) and len(workdir.parts()) > len(dataset.manifest.train)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("damage", [Path.unlink, zero, lambda path: os.truncate(path, 10)])
@pytest.mark.parametrize("steps", [[], [{"fim": {"share": 0.5, "tokens": ["<|unk|>", "<|pad|>", "w999"]}}]])
def test_the_only_copy_of_some_tokens_is_made_again_from_the_text_or_the_input(workdir, damage, steps):
    workdir.source["steps"] = steps
    dataset = workdir.write("a", DOCUMENTS).prepare(LONG[:3])
    documents = training_documents(dataset)
    damage(beside(shard_prefix(dataset.folder, dataset.manifest.train[1]), ".bin"))
    assert training_documents(workdir.prepare(LONG[:3])) == documents
    assert workdir.tasks["tokenizing again"] == len(steps)
    damage(next(workdir.folder.glob("parts/*/tokens.rest")))
    assert training_documents(workdir.prepare()) == training_documents(workdir.prepare(work="fresh"))


def test_input_that_gives_other_tokens_than_the_lost_ones_is_refused(workdir):
    workdir.source["steps"] = [{"fim": {"share": 1, "tokens": ["<|unk|>", "<|pad|>", "w999"]}}]
    workdir.write("a", DOCUMENTS).prepare()
    path = workdir.path / "in/a.jsonl"
    before = path.stat()
    path.write_text(path.read_text().replace("w100", "w101"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    next(workdir.folder.glob("shards/*.bin")).unlink()
    with pytest.raises(MidtrainError, match="Nor does the input give them"):
        workdir.prepare()


def test_damage_to_a_shard_that_no_stage_reads_does_not_reach_a_new_build(workdir):
    dataset = workdir.write("a", DOCUMENTS).prepare(LONG[:1])
    zero(beside(shard_prefix(dataset.folder, dataset.manifest.train[-1]), ".bin"))
    kept = [document for number, document in enumerate(DOCUMENTS) if number not in LONG[:2]]
    assert training_documents(workdir.prepare(LONG[:2])) == ended(kept)


def test_a_build_of_many_files_is_still_checked_whole(workdir, monkeypatch):
    monkeypatch.setattr(integrity, "MAX_SIZES_TO_CHECK", 2)
    dataset = workdir.write("a", DOCUMENTS).prepare(LONG[:1])
    path = beside(shard_prefix(dataset.folder, dataset.manifest.train[-1]), ".idx")
    path.unlink()
    assert path.name in integrity.known_damage(dataset.folder)
    path.write_bytes(b"short")
    integrity.verify(dataset.folder)
    assert path.name in integrity.known_damage(dataset.folder)


def exit_before_change(moment):
    """Makes this process end, with no cleaning up, just before it names or removes a file for that many times."""
    changes = count()

    def ending(plain):
        return lambda *args, **keys: os._exit(9) if next(changes) == moment else plain(*args, **keys)

    for name in ("replace", "rename", "unlink", "link", "symlink", "rmdir"):
        setattr(os, name, ending(getattr(os, name)))


def lasting_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "files.json")
    return {path.relative_to(folder): path.read_bytes() for path in paths if "/." not in f"/{path.relative_to(folder)}"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_kill_at_any_moment_of_the_writing_changes_nothing(workdir):
    workdir.data |= {"holdout_tokens": 100, "task_bytes": 9000}
    builder = workdir.write("a", DOCUMENTS[:60]).write("b", DOCUMENTS[60:70], 60).builder(LONG[:1])
    assert builder.run_share("match", lambda function, tasks, _: list(map(function, tasks)), 0, 1)
    shutil.copytree(workdir.path / "work", workdir.path / "start")
    workdir.prepare(LONG[:1])
    unbroken = lasting_files(workdir.folder)
    for moment in count():
        shutil.rmtree(workdir.path / "work")
        shutil.copytree(workdir.path / "start", workdir.path / "work")
        if not (child := os.fork()):
            exit_before_change(moment)
            try:
                workdir.prepare(LONG[:1])
            finally:
                os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        workdir.prepare(LONG[:1])
        assert lasting_files(workdir.folder) == unbroken, moment
        if not was_killed:
            break
    assert moment > 30


def test_a_stopped_pass_goes_on_with_the_shards_that_are_left(workdir):
    workdir.data["task_bytes"] = 9000
    workdir.write("a", DOCUMENTS)

    def stopping(function, tasks, label):
        for task in tasks[:-1] if label == "writing shards" else tasks:
            function(task)
        if label == "writing shards":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        workdir.builder().run(stopping)
    assert training_documents(workdir.prepare()) == ended(DOCUMENTS)
    assert workdir.tasks["writing shards"] == 1 and len(workdir.parts()) > 3


def test_the_tables_and_hashes_of_many_parts_are_the_plain_ones(workdir, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCKS", 50)
    monkeypatch.setattr(column_files, "CHUNK_BYTES", 100)
    monkeypatch.setattr(assemble, "MAX_WRITE_TASKS", 40)
    documents = DOCUMENTS[:280] + DOCUMENTS[:20]
    rows = [{"id": f"doc{n}", "text": words(ids), "score": n * 7 % 10} for n, ids in enumerate(documents)]
    for first in range(0, len(rows), 4):
        write_jsonl(workdir.path / f"in/{first}.jsonl", rows[first : first + 4])
    workdir.source["steps"] = [{"upsample": {"score": "{score}", "factor": 1.5, "drop_low": 0.1}}]
    workdir.data |= {"holdout_tokens": 200, "dedup": "exact"}
    own = training_documents(workdir.prepare(work="own"))
    whole = workdir.prepare(LONG[::9], work="whole")
    workdir.data["task_bytes"] = 800
    dataset = workdir.prepare(LONG[::9])
    assert workdir.tasks["applying drops"] > 1 and workdir.tasks["writing shards"] < len(workdir.parts())

    hits = ended(DOCUMENTS[number] for number in LONG[::9])
    trained = [document for document in own if document not in hits]
    assert training_documents(dataset) == trained and dataset.manifest.copy_of
    hashes = [xxhash.xxh3_64_intdigest(np.array(document, np.uint16).tobytes()) for document in trained]
    assert dataset.manifest.content_hash == xxhash.xxh3_64_hexdigest(np.array(hashes, np.uint64).tobytes())
    is_trained = np.repeat([document not in hits for document in own], list(map(len, own)))
    assert dataset.kept.holds(np.arange(len(is_trained))).tolist() == is_trained.tolist()
    matches = Matches.load(dataset.folder / "matches.npz")
    own_tokens = [token for document in own for token in document]
    matched = [own_tokens[start:end] for start, end in zip(matches.starts, matches.ends, strict=True)]
    assert matched == [document for document in own if document in hits]
    assert matches.documents_by_label() == {"test": len(set(map(tuple, matched)))}

    layout = {"train", "train_documents", "copy_of", "heldout", "made_from", "definition"}
    assert dataset.manifest.model_dump(exclude=layout) == whole.manifest.model_dump(exclude=layout)
    tables = [load_arrays(each.folder / "blocks.npz") for each in (dataset, whole)]
    assert all(np.array_equal(tables[0][name], tables[1][name]) for name in tables[1])
    for first, *copies in ([dataset.open_shard(each) for each in shards] for shards in dataset.shards_by_part()):
        assert all(set(copy.name_lines()) <= set(first.name_lines()) for copy in copies)


def test_a_lineage_maps_what_it_read_only_when_the_build_changes(workdir, monkeypatch):
    first = workdir.write("a", DOCUMENTS).prepare(LONG[:20])
    second = workdir.prepare(LONG[10:30])
    reads = Counter()

    def stage(dataset, before, sequences):
        sampler = SourceSampler(dataset, 64, "concat", 0, before)
        for piece in (piece for index in range(sequences) for piece in sampler.sequence(index)):
            name = dataset.describe(piece.document)["id"]
            reads.update((name, offset) for offset in range(piece.offset, piece.offset + piece.length))
        return sampler.progress(sequences)

    with monkeypatch.context() as patch:
        patch.setattr(TokenizedDataset, "kept", property(lambda _: pytest.fail("the source positions were read")))
        state = SamplerState.merged([stage(first, stage(first, None, 20), 20)] * 2)
    state = stage(first, SamplerState.merged([state, stage(second, state, 30)]), 30)
    assert state.tokens == reads.total() == 100 * 64 and max(reads.values()) == 1


def test_clean_is_told_what_no_build_and_no_part_needs(workdir):
    earlier = workdir.write("a", DOCUMENTS).prepare(LONG[:1])
    current = workdir.prepare(LONG[-1:])
    documents = training_documents(current)
    part_folders = [part.output for part in workdir.parts()]
    assert not unneeded_files(workdir.folder, [earlier.folder, current.folder], part_folders)
    for kept_builds, kept_parts in (([current.folder], []), ([], part_folders)):
        unneeded = unneeded_files(workdir.folder, kept_builds, kept_parts)
        names = {f"../shards/{path.stem}" for path in unneeded if path.suffix == ".bin"}
        assert names == set(earlier.manifest.train) - set(current.manifest.train) != set()
    for path in unneeded_files(workdir.folder, [current.folder], part_folders):
        path.unlink()
    assert workdir.builder(LONG[-1:]).done and training_documents(TokenizedDataset(current.folder)) == documents


def test_a_pattern_finds_the_shards_of_one_build(workdir):
    earlier = workdir.write("a", DOCUMENTS).prepare(LONG[:1])
    current = workdir.prepare(LONG[-1:])
    patterns = {"*/train-*": current, "**/*": current, "shards/*": current, f"{earlier.folder.name}/train-*": earlier}
    for pattern, dataset in patterns.items():
        found = [Path(file.url).stem for file in find_inputs([f"{workdir.folder}/{pattern}.idx"])]
        assert sorted(found) == sorted(Path(prefix).name for prefix in dataset.manifest.train)


def test_a_book_is_held_out_whole_and_scored_by_its_start(workdir):
    rng = random.Random(0)
    books = [[100 * book + rng.randrange(20 * book, 20 * book + 20) for _ in range(3000)] for book in range(1, 5)]
    workdir.data["holdout_tokens"] = 600
    dataset = workdir.write("a", books).prepare()
    (held_out,) = dataset.held_out()
    (book,) = [book for book in books if book[:600] == held_out.tolist()]
    assert dataset.manifest.heldout_tokens == 600
    assert training_documents(dataset) == ended(other for other in books if other != book)
    (traced,) = trace.sample_kept(dataset.folder, 5, 0, held_out=True)
    assert traced.dedup_id == xxhash.xxh3_64_hexdigest(np.array([*book, EOD], np.uint16).tobytes())


@pytest.mark.parametrize("task_bytes", [None, 20_000])
def test_the_manifest_has_the_prefix_that_takes_up_most(workdir, monkeypatch, task_bytes):
    monkeypatch.setattr(prefixes, "SAMPLE_DOCUMENTS", 100)
    workdir.data["task_bytes"] = task_bytes
    # Both prompts start alike, and the commoner one is the smaller share.
    long_prompt, short_prompt = list(range(200, 400)), [*range(200, 210), *range(500, 510)]
    documents = [[long_prompt, short_prompt, short_prompt, [], []][n % 5] + ids for n, ids in enumerate(DOCUMENTS)]
    documents = [[*document[:-1], n] if n % 5 == 0 else document for n, document in enumerate(documents)]
    manifest = workdir.write("a", documents).prepare().manifest
    found = manifest.repeated_prefix
    # Each document goes on with its source's tag.
    assert (found.documents, found.tokens) == (60, 201) and found.text == words(long_prompt)[:200]
    assert found.share == pytest.approx(60 * 201 / manifest.train_tokens, abs=1e-4)


def test_dropped_copies_are_no_repeated_prefix(workdir):
    workdir.write("a", DOCUMENTS + [DOCUMENTS[LONG[0]]] * 50)
    assert workdir.prepare().manifest.repeated_prefix.documents == 51
    workdir.data["dedup"] = "exact"
    assert workdir.prepare().manifest.repeated_prefix is None


def test_kept_and_dropped_documents_are_traced(workdir):
    documents = [*DOCUMENTS, DOCUMENTS[LONG[1]]]
    workdir.source["steps"] = [{"length": {"min": 6}}]
    workdir.data |= {"holdout_tokens": 100, "dedup": "exact", "task_bytes": 20_000}
    dataset = workdir.write("a", documents).prepare(LONG[:1])
    build, parts = dataset.folder, workdir.parts()
    kept = trace.sample_kept(build, 1000, 0) + trace.sample_kept(build, 1000, 0, held_out=True)
    dropped = trace.sample_dropped(build, parts, 1000, 0)
    assert sorted(int(document.id[3:]) for document in kept + dropped) == list(range(len(documents)))
    assert all(each.tokens.tolist() == [*documents[int(each.id[3:])], EOD] for each in kept)
    assert all(each.text == words(documents[int(each.id[3:])]) for each in dropped)
    assert Counter(document.reason for document in dropped) == dataset.manifest.dropped and len(dropped) > 5
    (copy,) = trace.sample_dropped(build, parts, 5, 0, "duplicate")
    assert [document.id for document in trace.find(build, parts, copy.dedup_id)] == [f"doc{LONG[1]}", "doc300"]
    assert trace.find(build, (), f"doc{LONG[1]}")[0].dedup_id == copy.dedup_id
    assert [document.text for document in trace.find(build, (), "doc300")] == [None]


def test_a_skipped_document_of_an_indexed_source_is_traced_as_dropped(workdir):
    writer = ShardWriter(workdir.path / "theirs", np.dtype(np.int32))
    for document in ended(DOCUMENTS[:20] + DOCUMENTS[:5] + DOCUMENTS[20:30]):
        writer.add(document)
    writer.close()
    workdir.source = {"indexed": str(workdir.path / "theirs")}
    workdir.data["dedup"] = "exact"
    build = workdir.prepare().folder
    kept = trace.sample_kept(build, 100, 0)
    assert [document.tokens.tolist() for document in kept] == ended(DOCUMENTS[:30])
    dropped = trace.sample_dropped(build, workdir.parts(), 100, 0)
    assert [document.dedup_id for document in dropped] == [document.dedup_id for document in kept[:5]]
    assert [type(each) for each in trace.find(build, (), dropped[0].id)] == [trace.DroppedDocument]
