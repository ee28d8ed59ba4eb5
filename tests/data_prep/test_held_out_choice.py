"""Which documents are held out."""

import numpy as np
import pytest

from data_prep.heldout.choice import MAX_OVERSHOOT, MIN_FILL, choose, may_be_chosen


def source(lengths, seed=0):
    return np.random.default_rng(seed).integers(0, 2**64, len(lengths), np.uint64), np.array(lengths)


def held_out_tokens(choice, hashes, lengths):
    length_of = dict(zip(hashes.tolist(), lengths.tolist(), strict=True)) | dict([choice.cut] if choice.cut else [])
    return sum(length_of[value] for value in choice.hashes.tolist())


@pytest.mark.parametrize("lengths", [[90_000] * 30, [90_000] * 30 + [20], [90_000] * 30 + [300] * 30, [1400] * 50])
@pytest.mark.parametrize("seed", range(5))
def test_about_the_amount_is_held_out_however_long_documents_are(lengths, seed):
    hashes, lengths = source(lengths, seed)
    choice = choose(hashes, lengths, lengths.sum(), 2000)
    assert MIN_FILL * 2000 <= held_out_tokens(choice, hashes, lengths) <= MAX_OVERSHOOT * 2000
    assert (choice.cut is None) == (300 in lengths)


def test_the_shortest_book_is_cut_and_the_release_holds_one_out_whole():
    hashes, lengths = source(range(50_000, 80_000, 1000))
    assert choose(hashes, lengths, lengths.sum(), 2000).cut == (hashes[0], 2000)
    released = choose(hashes, lengths, lengths.sum(), 2000, as_released=True)
    assert (released.hashes.tolist(), released.cut) == ([hashes.min()], None)


def test_ordinary_documents_are_the_lowest_hashes_that_make_up_the_amount():
    hashes, lengths = source(np.random.default_rng(0).integers(2, 2000, 5000))
    order = np.argsort(hashes)
    expected = hashes[order][np.cumsum(lengths[order]) - lengths[order] < lengths.sum() // 100]
    assert choose(hashes, lengths, lengths.sum(), None).hashes.tolist() == expected.tolist()


@pytest.mark.parametrize("as_released", [False, True])
def test_the_choice_among_each_parts_candidates_is_the_choice_among_all(as_released):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        hashes, lengths = source(rng.lognormal(rng.uniform(2, 11), 2, rng.integers(1, 300)).astype(int), seed)
        rows = rng.integers(0, len(hashes), len(hashes))
        amount = [None, 0, 1, 3000, 50_000][seed % 5]
        kept = rows[:0]
        for part in np.array_split(rows, 7):
            kept = np.append(kept, part[may_be_chosen(hashes[part], lengths[part], amount, lengths[part].sum())])
        kept = kept[may_be_chosen(hashes[kept], lengths[kept], amount, lengths[rows].sum())]
        whole, merged = (choose(hashes[r], lengths[r], lengths[rows].sum(), amount, as_released) for r in (rows, kept))
        assert (whole.hashes.tolist(), whole.cut) == (merged.hashes.tolist(), merged.cut)


def test_a_large_source_has_few_candidates():
    hashes, lengths = source(np.random.default_rng(0).lognormal(6.5, 1, 200_000).astype(int))
    assert may_be_chosen(hashes, lengths, None, lengths.sum()).sum() < 300
