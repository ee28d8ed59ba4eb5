"""A stopped build goes on from its scratch. Damage to that is named, with a remedy that gives the unbroken build."""

import shutil
from unittest import mock

import numpy as np
import pytest

from data_prep.build.source import SourceBuild
from data_prep.decontamination.benchmarks import Benchmarks, benchmark_coverage
from data_prep.decontamination.detector import Detector
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import BenchmarkItem
from data_prep.parts.part import TokenizedPart, prompted_texts
from data_prep.shards.dataset import load_arrays
from data_prep.shards.manifest import Manifest
from midtrain_common.errors import Damaged, Stopped
from midtrain_common.files import write_arrays
from recipes.schema.sources import DataConfig, Source
from tests.faults.user import follow_advice
from tests.support.corpus import tagged_documents, words, write_jsonl

DOCUMENTS = tagged_documents(0, 40)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture
def new_build(tmp_path, tokenizer):
    rows = [{"q": words(document[:2]) + " ", "a": words([*document[2:], 5])} for document in DOCUMENTS]
    source = Source(files=str(write_jsonl(tmp_path / "in.jsonl", rows)), prompt="{q}", text="{a}")
    items = ItemSet.of((BenchmarkItem("test", "0", words(max(DOCUMENTS, key=len))),))
    benchmarks = Benchmarks((items,), None, tmp_path / "benchmarks")
    return lambda: SourceBuild(tmp_path / "data", source, tokenizer, DataConfig(holdout_tokens=50), benchmarks)


@pytest.mark.parametrize(
    ("pattern", "not_yet_made"),
    [
        ("groups/*/totals.json", []),
        ("groups/*/later-drops.zst", []),
        ("groups/*/own_hash", ["joined"]),
        ("groups/*/0-content_hash", ["joined"]),
        ("joined/*/own_hash", []),
        ("joined/*/content_hash", []),
        ("joined/*/kept.npz", []),
        ("work/written/*", ["work/gathered"]),
        ("work/samples/*", ["work/gathered"]),
        ("work/gathered/*/gathered.json", []),
        ("work/gathered/*/0-blocks.npz", []),
    ],
)
def test_damage_to_assembly_is_named_and_its_remedy_works(new_build, tmp_path, pattern, not_yet_made):
    expected = Manifest.read(new_build().run())
    shutil.rmtree(tmp_path / "data")
    with mock.patch("data_prep.build.source.finish_build", side_effect=Stopped), pytest.raises(Stopped):
        new_build().run()
    (path,) = tmp_path.glob(f"data/parts/*/assembly/*/{pattern}")
    scratch = path.parents[pattern.count("/")]
    for name in not_yet_made:
        shutil.rmtree(scratch / name)
    flip_a_bit(path)
    with pytest.raises(Damaged, match=path.name) as caught:
        new_build().run()
    follow_advice(str(caught.value), tmp_path)
    assert Manifest.read(new_build().run()) == expected


def test_damaged_prompts_and_a_damaged_index_name_their_whole_folder(new_build, tmp_path, tokenizer):
    new_build().run()
    (spans,) = tmp_path.glob("data/parts/*/prompt_spans.npy")
    flip_a_bit(spans)
    with pytest.raises(Damaged, match=f"Delete {spans.parent} "):
        next(prompted_texts(TokenizedPart(spans.parent, tokenizer.file)))
    (summary,) = tmp_path.glob("benchmarks/*/index.json")
    flip_a_bit(summary)
    for read in (Detector, benchmark_coverage):
        with pytest.raises(Damaged, match=f"Delete {summary.parent} "):
            read(summary.parent)


def test_no_source_is_scanned_with_a_damaged_index(new_build, tmp_path):
    expected = Manifest.read(new_build().run())
    shutil.rmtree(tmp_path / "data")
    flip_a_bit(next(tmp_path.glob("benchmarks/index-*/typos.pieces")))
    with pytest.raises(Damaged) as caught:
        new_build().run()
    assert not list(tmp_path.glob("data/parts/pass-scan-*"))
    follow_advice(str(caught.value), tmp_path)
    assert Manifest.read(new_build().run()) == expected


def test_no_flipped_bit_in_a_header_or_the_directory_changes_arrays(tmp_path):
    # zipfile reads 4,096 bytes ahead, so only a longer array can be left half read.
    arrays = {"long": list(range(3000)), "short": [1, 2]}
    write_arrays(path := tmp_path / "a.npz", **{name: np.array(values) for name, values in arrays.items()})
    whole = path.read_bytes()
    for at in (*range(140), *range(len(whole) - 140, len(whole))):
        for bit in range(8):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            try:
                loaded = load_arrays(path)
            except Damaged:
                continue
            assert {name: array.tolist() for name, array in loaded.items()} == arrays
