import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from data_prep.shards.spans import ReadCounts, Spans

RANGES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=8)
POSITIONS = np.arange(55)


def spans_of(ranges):
    return Spans.of([start for start, _ in ranges], [start + size for start, size in ranges])


def members(spans):
    return [n for start, end in zip(spans.starts, spans.ends, strict=True) for n in range(start, end)]


@given(RANGES, RANGES)
def test_spans_do_what_sets_of_numbers_do(first, second):
    spans = spans_of(first)
    other = spans_of(second)
    expected = sorted({n for start, size in first for n in range(start, start + size)})
    assert members(spans) == expected and spans.tokens == len(expected)
    assert members(spans | other) == sorted({*expected, *members(other)})
    assert spans.holds(POSITIONS).tolist() == [n in expected for n in POSITIONS]
    assert spans.rank(POSITIONS).tolist() == [sum(m < n for m in expected) for n in POSITIONS]
    assert members(Spans.of(*spans.intersect(other.starts, other.ends)[1:])) == sorted({*expected} & {*members(other)})
    assert members(spans.select(other)) == [expected[rank] for rank in members(other) if rank < len(expected)]


@given(st.lists(RANGES, max_size=4), RANGES)
def test_counts_add_up_and_are_grouped_by_level(readings, kept):
    counts = sum((ReadCounts.of(spans_of(ranges)) for ranges in readings), ReadCounts())
    expected = [sum(n in members(spans_of(ranges)) for ranges in readings) for n in POSITIONS]
    assert counts.at(POSITIONS).tolist() == expected
    by_rank = [expected[n] for n in members(spans_of(kept))]
    levels = [[rank for rank, count in enumerate(by_rank) if count == level] for level in sorted(set(by_rank))]
    assert list(map(members, counts.levels(spans_of(kept)))) == levels
