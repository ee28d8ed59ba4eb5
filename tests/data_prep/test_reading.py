from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep import epoch
from data_prep.reading import Reading
from tests.support.corpus import build_from, tagged_documents

PACKINGS = st.sampled_from(["concat", "best_fit"])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, tokenizer):
    return build_from(tmp_path_factory.mktemp("corpus"), tokenizer, tagged_documents(0, 150))


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(epoch, "WINDOW_BLOCKS", 8)
    monkeypatch.setattr(epoch, "WINDOW_SEQUENCES", 2)


def tokens_in(reading, indices):
    return [
        (piece.document, piece.offset + n)
        for index in indices
        for piece in reading.sequence(index)
        for n in range(piece.length)
    ]


def epoch_length(reading, start=0):
    count = total = 0
    while total < reading.corpus.tokens:
        total, count = total + len(tokens_in(reading, [start + count])), count + 1
    return count


@given(PACKINGS, st.sampled_from([7, 32, 200]), st.integers(0, 3))
def test_each_epoch_reads_every_token_once_in_a_new_order(corpus, packing, seq_len, seed):
    reading = Reading(corpus, seq_len, packing, seed, None)
    count = epoch_length(reading)
    first, second = (
        tokens_in(reading, range(count)),
        tokens_in(reading, range(count, count + epoch_length(reading, count))),
    )
    assert len(set(first)) == len(first) == corpus.tokens
    assert sorted(first) == sorted(second) and first != second
    assert packing == "best_fit" or count == -(-corpus.tokens // seq_len)


@given(PACKINGS, st.integers(1, 400))
def test_any_sequence_is_found_without_those_before_it(corpus, packing, count):
    in_order = Reading(corpus, 32, packing, 0, None)
    pieces = [in_order.sequence(index) for index in range(count)]
    assert Reading(corpus, 32, packing, 0, None).sequence(count - 1) == pieces[-1]
    by_block = Counter()
    for piece in (piece for sequence in pieces for piece in sequence):
        by_block[piece.block] += piece.length
    progress = Reading(corpus, 32, packing, 0, None).progress(count)
    assert (progress.epochs * corpus.block_tokens).round().tolist() == [
        by_block[block] for block in range(len(corpus.block_tokens))
    ]
    assert progress.tokens == by_block.total()


@given(PACKINGS, PACKINGS, st.integers(1, 250))
def test_a_later_stage_reads_all_that_is_unread_first(corpus, first_packing, packing, count):
    parent = Reading(corpus, 16, first_packing, 0, None)
    touched = {document for document, _ in tokens_in(parent, range(count))}
    child = Reading(corpus, 128, packing, 0, parent.progress(count))
    order = [document for document, _ in tokens_in(child, range(epoch_length(child)))]
    seen_before = np.isin(order, list(touched))
    assert (np.diff(seen_before.astype(int)) >= 0).all()
    assert child.progress(epoch_length(child)).tokens == parent.progress(count).tokens + corpus.tokens


def test_seeds_differ_in_order(corpus):
    assert len({tuple(Reading(corpus, 32, "concat", seed, None).sequence(0)) for seed in range(5)}) == 5


def test_best_fit_packs_once(corpus, monkeypatch):
    Reading(corpus, 48, "best_fit", 9, None).progress(100)
    built, real = [], epoch.Epoch._build
    monkeypatch.setattr(epoch.Epoch, "_build", lambda self, index: built.append(index) or real(self, index))
    Reading(corpus, 48, "best_fit", 9, None).sequence(99)
    assert len(built) == 1 and built[0] > 5
