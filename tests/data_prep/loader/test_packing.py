import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from data_prep.loader import packing
from data_prep.loader.batch import IGNORE_INDEX, PackedBatch, is_repetitive, make_batch
from recipes.schema.training import InstanceFilter

LENGTHS = st.lists(st.integers(1, 70), min_size=1, max_size=40).map(np.array)


def tokens_of(packed):
    return [
        (d, at + n)
        for d, at, size in zip(packed.document, packed.offset, packed.length, strict=True)
        for n in range(size)
    ]


@given(LENGTHS, st.integers(2, 32))
def test_concat_is_the_documents_end_to_end(lengths, seq_len):
    packed = packing.concat(lengths, seq_len)
    assert tokens_of(packed) == [(d, n) for d, size in enumerate(lengths) for n in range(size)]
    assert (np.bincount(packed.sequence, packed.length)[:-1] == seq_len).all()


def plain_best_fit(lengths, seq_len):
    rooms = []
    for size in sorted((min(seq_len, n - at) for n in lengths for at in range(0, n, seq_len)), reverse=True):
        fitting = [room for room in rooms if room >= size]
        if fitting:
            rooms.remove(min(fitting))
        rooms.append(min(fitting, default=seq_len) - size)
    return sorted(seq_len - room for room in rooms)


@given(LENGTHS, st.integers(2, 32))
def test_best_fit_loses_nothing_and_keeps_whole_what_fits(lengths, seq_len):
    packed = packing.best_fit(lengths, seq_len)
    assert sorted(tokens_of(packed)) == [(d, n) for d, size in enumerate(lengths) for n in range(size)]
    assert (np.bincount(packed.document) == -(-lengths // seq_len)).all()
    assert sorted(np.bincount(packed.sequence, packed.length)) == plain_best_fit(lengths, seq_len)


def test_real_end_tokens_count_and_padding_does_not():
    padded = make_batch([np.array([5, 0]), np.array([7])], 5, 0)
    full = make_batch([np.array([1, 2, 0, 3, 0])], 5, 1)
    row = PackedBatch.join([padded, full])
    assert row.labels.tolist() == [0, *[IGNORE_INDEX] * 4, 2, 0, 3, 0, IGNORE_INDEX]
    assert row.cu_seqlens.tolist() == [0, 2, 3, 5, 10]


@given(st.integers(1, 15), st.integers(30, 33), st.integers(0, 9), st.integers(0, 9))
def test_the_instance_filter_wants_32_repeats_of_up_to_13_tokens(period, repeats, before, after):
    tokens = np.array([*range(100, 100 + before), *list(range(period)) * repeats, *range(200, 200 + after)])
    assert is_repetitive(tokens, InstanceFilter()) == (period <= 13 and repeats >= 32)
    assert not is_repetitive(tokens[:5], InstanceFilter())
