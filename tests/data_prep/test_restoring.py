"""Damage to lists is noticed, any build in use can be made again, and what the first release left is taken up."""

import fnmatch
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from data_prep.build.builds import sound_copy_of
from data_prep.build.integrity import known_damage
from data_prep.build.source import SourceBuild
from data_prep.decontamination.benchmarks import Benchmarks
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import BenchmarkItem
from data_prep.read import tasks
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.manifest import Manifest
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from midtrain_common.errors import Damaged
from recipes.schema.sources import DataConfig, Source
from tests.support.corpus import tagged_documents, training_documents, words, write_documents

DOCUMENTS = tagged_documents(0, 120)
LONG = [number for number, document in enumerate(DOCUMENTS) if len(document) > 40]
ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz"


@pytest.fixture
def source_build(tmp_path, tokenizer, monkeypatch):
    """Makes the builder of a source with several parts and three duplicates, for a benchmark of some documents."""
    monkeypatch.setattr(tasks, "TASK_BYTES", 8000)
    source = Source(files=str(write_documents(tmp_path / "in.jsonl", DOCUMENTS + DOCUMENTS[:3])))

    def make(benchmark, in_use=()):
        items = tuple(BenchmarkItem("test", str(number), words(DOCUMENTS[number])) for number in benchmark)
        benchmarks = Benchmarks((ItemSet.of(items),), None, tmp_path / "benchmarks")
        data = DataConfig(holdout_tokens=100, dedup="exact")
        return SourceBuild(tmp_path / "data", source, tokenizer, data, benchmarks, in_use=tuple(in_use))

    return make


def change_a_byte(path, keep_time=False):
    stat = path.stat()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns + (0 if keep_time else 1)))


def data_files(build):
    return {name: (build / name).read_bytes() for name in files_of(build, "*") if not name.endswith(".json")}


def files_of(build, pattern):
    return fnmatch.filter(json.loads((build / "files.json").read_text())["files"], pattern)


def test_a_changed_id_is_found_as_it_is_read(source_build):
    build = source_build(LONG[:1]).run()
    change_a_byte(build / files_of(build, "*/train-*.names.*")[0], keep_time=True)
    with pytest.raises(Damaged, match=r"names\.jsonl is damaged"):
        TokenizedDataset(build).describe(0)


@pytest.mark.parametrize(
    "pattern", ["*/train-*.bin", "*/train-*.sums", "*/train-*.names.*", "*/heldout-*.names.*", "dropped/00000.jsonl"]
)
def test_prepare_finds_a_changed_list_and_builds_again(source_build, pattern):
    builder = source_build(LONG[:1])
    build = builder.run()
    before = data_files(build)
    path = build / files_of(build, pattern)[0]
    path.touch()
    builder.verify()
    assert builder.done
    change_a_byte(path)
    builder.verify()
    assert list(builder.damaged_builds()) == [build]
    assert data_files(builder.run()) == before


@pytest.mark.parametrize("pattern", ["pass-scan-*", "whole-*/within-exact/pass-*", "whole-*/heldout-*/copies-*"])
@pytest.mark.parametrize("kept_lines", [slice(0), slice(1, None)])
def test_a_drop_list_that_lost_lines_is_refused_until_it_is_deleted(source_build, pattern, kept_lines):
    builder = source_build(LONG[:2])
    build = builder.run()
    before = data_files(build)
    shutil.rmtree(build)
    drop_list = max(builder.parts.store.folder.glob(pattern), key=lambda path: path.stat().st_size)
    drop_list.write_text("".join(drop_list.read_text().splitlines(keepends=True)[kept_lines]))
    with pytest.raises(Damaged, match=drop_list.name):
        builder.run()
    drop_list.unlink()
    assert data_files(builder.run()) == before


DAMAGES = {
    "shard": lambda build: [(build / name).unlink() for name in files_of(build, "*.bin")],
    "drops": lambda build: shutil.rmtree(build / "dropped"),
    "folder": shutil.rmtree,
    "folder and parts": lambda build: [shutil.rmtree(path) for path in (build, *build.parent.glob("parts*"))],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_build_from_before_a_benchmark_is_made_again(source_build, damage):
    earlier = source_build([LONG[0], LONG[-1]]).run()
    files = data_files(earlier)
    manifest = Manifest.read(earlier)
    builder = source_build(LONG[:6], in_use=[earlier])
    current = builder.run()
    assert Manifest.read(current).content_hash != manifest.content_hash
    DAMAGES[damage](earlier)
    assert not builder.done and earlier in builder.damaged_builds()
    assert builder.run() == current and builder.done
    assert data_files(sound_copy_of(earlier)) == files
    assert Manifest.read(sound_copy_of(earlier)) == manifest


def test_a_build_with_no_record_of_its_drops_is_tried_once_and_not_replaced(source_build):
    earlier = source_build(LONG[:1]).run()
    builder = source_build(LONG[:6], in_use=[earlier])
    builder.run()
    shutil.rmtree(earlier / "dropped")
    (earlier.parent / "backups" / f"{earlier.name}.drops" / "0").write_text("")
    builder.run()
    assert builder.done and sound_copy_of(earlier) == earlier and known_damage(earlier)


class ReleasedMath:
    """The source `math` in the first release's workdir. Its step was mended since. It had a benchmark item."""

    def __init__(self, folder):
        self.recipe = json.loads((folder / "recipe.yaml").read_text())
        self.tokenizer = Tokenizer(TokenizerFile(folder / "base/tokenizer.json"))
        self.folder = folder / "work/data/math"
        self.build = (self.folder / "dropped").resolve().parent
        (self.parts,) = self.folder.glob("parts-*")

    def builder(self, may_write=True, **keys):
        source = Source(**self.recipe["sources"]["math"] | keys)
        data = DataConfig(**self.recipe["data"])
        return SourceBuild(self.folder, source, self.tokenizer, data, in_use=(self.build,), may_write=may_write)


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(tmp_path, filter="tar")
    # Its recipe finds the inputs through the current folder.
    monkeypatch.chdir(tmp_path)
    return ReleasedMath(tmp_path)


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copy])
@pytest.mark.parametrize("name", ["math.jsonl", "renamed.jsonl"])
def test_inputs_that_moved_before_the_upgrade_keep_their_documents(released, tmp_path, transfer, name):
    (tmp_path / "elsewhere").mkdir()
    files = str(transfer("math.jsonl", tmp_path / "elsewhere" / name))
    builder = released.builder(files=files)
    assert Manifest.read(builder.run()).is_of_same_source(Manifest.read(released.build))
    assert list(released.folder.glob("parts-*")) == [released.parts]
    assert released.builder(may_write=False, files=files).done


@pytest.mark.parametrize("change", ["bytes of a copy", "bytes after a move", "steps"])
def test_moved_inputs_are_not_taken_for_the_same_if_anything_changed(released, tmp_path, change):
    moved = tmp_path / "moved.jsonl"
    transfer = shutil.copy if change == "bytes of a copy" else shutil.move
    transfer("math.jsonl", moved)
    keys = {"files": str(moved)}
    if change == "steps":
        keys["steps"] = ["mask_private", {"length": {"min": 1}}]
    else:
        moved.write_text(moved.read_text().replace("w100", "w101"))
    assert released.builder(**keys).history.made_from(released.build) is None


@pytest.mark.parametrize("when", ["before the upgrade", "after the upgrade and a move"])
def test_a_damaged_released_build_is_made_again_with_its_own_drops(released, tmp_path, when):
    documents = training_documents(TokenizedDataset(released.build))
    builder = released.builder()
    if when != "before the upgrade":
        builder = released.builder(files=str(shutil.move("math.jsonl", tmp_path / "moved.jsonl")))
        builder.run()
        shutil.rmtree(released.build / "dropped")
    shard = released.build / "train-00000.bin"
    shard.write_bytes(bytes(shard.stat().st_size))
    assert training_documents(TokenizedDataset(builder.run())) != documents
    restored = TokenizedDataset(sound_copy_of(released.build))
    assert training_documents(restored) == documents and restored.manifest.dropped == {"contaminated": 1}


def test_parts_that_the_release_left_unfinished_are_not_mixed_with_new_ones(released):
    """Its splits need not be today's. Here its only part stands for the first of two."""
    folder = released.folder.with_name("web")
    source = Source(**released.recipe["sources"]["web"])
    builder = SourceBuild(folder, source, released.tokenizer, DataConfig(holdout_tokens=0))
    (parts,) = folder.glob("parts-*")
    assert builder.cache == parts
    (parts / "tasks.json").write_text(json.dumps({"format": 1, "tasks": 2}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "TASK_BYTES", Path("web.jsonl").stat().st_size * 2 // 3)
        build = SourceBuild(folder, source, released.tokenizer, DataConfig(holdout_tokens=0)).run()
    assert Manifest.read(build).documents_in == len(Path("web.jsonl").read_text().splitlines())
