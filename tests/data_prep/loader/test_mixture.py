from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.loader.mixture import Mixture, by_source
from recipes.schema.mix import parse_mix

WEIGHTS = st.dictionaries(st.sampled_from("abcdef"), st.sampled_from([1e-5, 0.1, 1, 1, 3, 7, 50]), min_size=1)
POINTS = st.dictionaries(
    st.integers(0, 100).map("{}%".format),
    st.builds(lambda weights, hold: weights | {"hold": hold}, WEIGHTS, st.booleans()),
    min_size=1,
    max_size=5,
)


def weight_at(points, name, time):
    if time <= points[0].at:
        return points[0].weights.get(name, 0)
    for a, b in pairwise(points):
        if time < b.at:
            x = 0 if a.hold else (time - a.at) / (b.at - a.at)
            return (1 - x) * a.weights.get(name, 0) + x * b.weights.get(name, 0)
    return points[-1].weights.get(name, 0)


def all_counts(mixture, total):
    return np.array([list(mixture.counts(position).values()) for position in range(total + 1)])


@given(POINTS, st.sampled_from([1, 7, 50, 130]))
def test_counts_follow_the_integrated_curve(written, total):
    points = parse_mix(written)
    mixture = Mixture({0: points}, total)
    counts = all_counts(mixture, total)
    # Midpoints of a grid that holds every point: exact for straight lines.
    times = (np.arange(total * 100) + 0.5) / (total * 100)
    weights = np.array([[weight_at(points, name, time) for name in mixture.sources] for time in times])
    by_position = weights.reshape(total, 100, -1).mean(1)
    drawn = np.diff(counts, axis=0)
    assert (drawn >= 0).all() and (drawn.sum(1) == 1).all()
    assert not drawn[by_position == 0].any()
    largest = max(weight for point in points for weight in point.weights.values())
    assert np.abs(counts[1:] - by_position.cumsum(0)).max() <= 1 + len(mixture.sources) * largest / 2


def test_a_ramp_from_zero_stays_within_one_sequence():
    mixture = Mixture({0: parse_mix({"0%": {"a": 1}, "100%": {"a": 0.6, "b": 0.4}})}, 10_000)
    assert max(abs(mixture.counts(n)["b"] - 0.2 * n * n / 10_000) for n in range(0, 10_001, 7)) <= 1


@given(WEIGHTS)
def test_a_longer_run_starts_the_same(weights):
    short, long = (Mixture({0: parse_mix(weights)}, total) for total in (100, 300))
    assert np.array_equal(all_counts(short, 100), all_counts(long, 100))


def test_the_end_of_a_trillion_tokens_is_found_directly():
    weights = {f"s{n:02}": 1e-5 * 1.45**n for n in range(30)}
    points = parse_mix({"0%": {"s29": 1}, "100%": weights})
    total = 10**12 // 8192
    counts = Mixture({0: points}, total).counts(total)
    expected = {name: total * (weight + (name == "s29")) / 2 for name, weight in points[1].weights.items()}
    assert sum(counts.values()) == total and counts == pytest.approx(expected, abs=16)


def test_an_amendment_leaves_the_past_and_starts_from_it():
    first = parse_mix({"a": 1, "b": 1})
    amended = Mixture({0: first, 50: parse_mix({"a": 3, "b": 1, "c": 1})}, 100)
    assert np.array_equal(all_counts(amended, 50)[:, :2], all_counts(Mixture({0: first}, 100), 50))
    assert amended.counts(100) == {"a": 55, "b": 35, "c": 10}


def test_a_bucket_is_split_by_tokens():
    (point,) = by_source(parse_mix({"anchor": 8, "a": 1, "c": 1, "d": 0}), {"anchor": ["a", "b"]}, {"a": 300, "b": 100})
    assert point.weights == pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1})
