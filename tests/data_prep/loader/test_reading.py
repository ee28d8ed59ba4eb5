import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.build.source import SourceBuild
from data_prep.decontamination.benchmarks import Benchmarks
from data_prep.decontamination.item_sets import ItemSet
from data_prep.decontamination.items import BenchmarkItem
from data_prep.loader import epoch
from data_prep.loader.sampler import SamplerState, SourceSampler
from data_prep.shards.dataset import TokenizedDataset
from recipes.schema.sources import DataConfig, Source
from tests.support.corpus import build_from, tagged_documents, training_documents, words, write_documents

PACKINGS = st.sampled_from(["concat", "best_fit"])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, tokenizer):
    return build_from(tmp_path_factory.mktemp("corpus"), tokenizer, tagged_documents(0, 150))


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(epoch, "WINDOW_BLOCKS", 8)
    monkeypatch.setattr(epoch, "WINDOW_SEQUENCES", 2)


def tokens_in(sampler, indices):
    return [
        (piece.document, piece.offset + n)
        for index in indices
        for piece in sampler.sequence(index)
        for n in range(piece.length)
    ]


def epoch_length(sampler, start=0):
    count = total = 0
    while total < sampler.dataset.tokens:
        total, count = total + len(tokens_in(sampler, [start + count])), count + 1
    return count


@given(PACKINGS, st.sampled_from([7, 32, 200]), st.integers(0, 3))
def test_each_epoch_reads_every_token_once_in_a_new_order(corpus, packing, seq_len, seed):
    sampler = SourceSampler(corpus, seq_len, packing, seed, None)
    count = epoch_length(sampler)
    first = tokens_in(sampler, range(count))
    second = tokens_in(sampler, range(count, count + epoch_length(sampler, count)))
    assert len(set(first)) == len(first) == corpus.tokens
    assert sorted(first) == sorted(second) and first != second
    assert packing == "best_fit" or count == -(-corpus.tokens // seq_len)


@given(PACKINGS, st.integers(1, 400))
def test_any_sequence_is_found_without_those_before_it(corpus, packing, count):
    in_order = SourceSampler(corpus, 32, packing, 0, None)
    pieces = [in_order.sequence(index) for index in range(count)]
    assert SourceSampler(corpus, 32, packing, 0, None).sequence(count - 1) == pieces[-1]
    by_position = Counter(piece.position + n for sequence in pieces for piece in sequence for n in range(piece.length))
    progress = SourceSampler(corpus, 32, packing, 0, None).progress(count)
    assert progress.counts.at(np.arange(corpus.tokens)).tolist() == [by_position[n] for n in range(corpus.tokens)]
    assert progress.tokens == by_position.total()


@pytest.fixture(scope="module")
def books(tmp_path_factory, tokenizer):
    """Two builds of thirty long documents, which are one window. A benchmark takes some out of the second."""
    folder = tmp_path_factory.mktemp("books")
    documents = [random.Random(number).choices(range(900), k=100 + 4 * number) for number in range(30)]
    source = Source(files=str(write_documents(folder / "in.jsonl", documents)))
    items = tuple(BenchmarkItem("test", str(n), words(documents[n][:9])) for n in (0, 7, 8, 29))
    builds = [
        SourceBuild(folder / "data", source, tokenizer, DataConfig(holdout_tokens=300), benchmarks)
        for benchmarks in (None, Benchmarks((ItemSet.of(items),), None, folder))
    ]
    return [TokenizedDataset(build.run()) for build in builds]


def named_tokens(sampler, indices):
    """By the document's own id, which holds in every build."""
    names = cache(lambda document: sampler.dataset.describe(document)["id"])
    return [(names(document), offset) for document, offset in tokens_in(sampler, indices)]


STAGES = st.tuples(PACKINGS, st.sampled_from([16, 50, 400]), st.integers(0, 2), st.floats(0, 0.8), st.integers(0, 1))


@settings(max_examples=25)
@given(st.lists(STAGES, min_size=2, max_size=4), st.booleans())
def test_no_token_is_read_again_along_a_lineage_while_another_is_unread(books, stages, released_first):
    assert books[1].tokens < books[0].tokens
    progress = None
    read = set()
    for number, (packing, seq_len, seed, share, build) in enumerate(stages):
        corpus = books[build]
        everything = set(named_tokens(SourceSampler(corpus, corpus.tokens, "concat", 0, None), [0]))
        sampler = SourceSampler(corpus, seq_len, packing, seed, progress, released_order=released_first and not number)
        count = int(share * corpus.tokens / seq_len)
        tokens = named_tokens(sampler, range(count))
        unread = everything - read
        first = tokens[: len(unread)]
        assert len(set(first)) == len(first) and set(first) <= unread
        progress, read = sampler.progress(count), read | set(tokens)


def test_after_a_soup_what_no_ingredient_read_comes_first(books):
    ingredients = [SourceSampler(books[0], 32, "concat", seed, None) for seed in (1, 2)]
    seen = {token for ingredient in ingredients for token in tokens_in(ingredient, range(60))}
    child = SourceSampler(
        books[0], 64, "concat", 0, SamplerState.merged([ingredient.progress(60) for ingredient in ingredients])
    )
    unread = books[0].tokens - len(seen)
    first = tokens_in(child, range(-(-unread // 64)))
    assert len(set(first)) == len(first) == unread and not seen & set(first)


def test_a_later_stage_reads_the_tokens_that_its_pieces_name(books):
    corpus = books[0]
    child = SourceSampler(corpus, 64, "best_fit", 0, SourceSampler(corpus, 32, "concat", 0, None).progress(60))
    documents = training_documents(corpus)
    for piece in (piece for index in range(40) for piece in child.sequence(index)):
        expected = documents[piece.document][piece.offset : piece.offset + piece.length]
        assert corpus.read(piece.document, piece.start, piece.length).tolist() == expected


def test_seeds_differ_in_order(corpus):
    assert len({tuple(SourceSampler(corpus, 32, "concat", seed, None).sequence(0)) for seed in range(5)}) == 5


def test_best_fit_packs_once(corpus, monkeypatch):
    SourceSampler(corpus, 48, "best_fit", 9, None).progress(100)
    built = []
    real = epoch.Epoch._build_window
    monkeypatch.setattr(epoch.Epoch, "_build_window", lambda self, index: built.append(index) or real(self, index))
    SourceSampler(corpus, 48, "best_fit", 9, None).sequence(99)
    assert len(built) == 1 and built[0] > 5
