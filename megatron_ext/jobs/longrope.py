"""LongRoPE's evolutionary search for one scaling factor for each RoPE frequency. It needs no model, only a loss."""

import random
from collections.abc import Callable, Sequence

from recipes.schema.rope import LongRopeSearch

Factors = tuple[int, ...]
"""A candidate. Its factors are in hundredths, at least 100, and never fall from high frequencies to low ones."""
MUTATION_PROBABILITY = 0.3
HEADROOM = 1.25
"""A factor may be this many times the extension's."""


def to_hundredths(factors: Sequence[float]) -> Factors:
    return tuple(round(100 * factor) for factor in factors)


def from_hundredths(factors: Factors) -> list[float]:
    return [factor / 100 for factor in factors]


def mutate(parent: Factors, max_factor: int, rng: random.Random) -> Factors:
    """Returns a copy in which some factors are drawn anew, each between its two neighbours."""
    child = list(parent)
    for index in range(len(child)):
        if rng.random() < MUTATION_PROBABILITY:
            low = child[index - 1] if index > 0 else 100
            high = child[index + 1] if index + 1 < len(child) else max_factor
            child[index] = rng.randint(low, high)
    return tuple(child)


def crossover(parents: Sequence[Factors], rng: random.Random) -> Factors:
    """Returns a child that has each factor from one of two random parents, sorted to keep them rising."""
    return tuple(sorted(rng.choice(pair) for pair in zip(*rng.sample(parents, 2), strict=True)))


def max_candidates(search: LongRopeSearch) -> int:
    """Returns how many different candidates `evolve` scores at most."""
    return search.population + search.generations * 2 * (search.population // 4)


def evolve(
    starts: Sequence[Sequence[float]], factor: float, search: LongRopeSearch, loss: Callable[[Factors], float]
) -> Factors:
    """Returns the candidate with the lowest loss, for an extension by `factor`. `loss` should cache its results.

    The first generation is `starts` and mutations of the first of them. The better half of each generation survives,
    and breeds a quarter of mutations and a quarter of crossovers.
    """
    rng = random.Random(0)
    max_factor = round(100 * factor * HEADROOM)
    population = [to_hundredths(start) for start in starts]
    population += [mutate(population[0], max_factor, rng) for _ in range(search.population - len(starts))]
    for _ in range(search.generations):
        parents = sorted(dict.fromkeys(population), key=loss)[: search.population // 2]
        mutations = [mutate(rng.choice(parents), max_factor, rng) for _ in range(search.population // 4)]
        # Each parent is listed twice, so that two can be drawn even if only one distinct candidate is left.
        crossovers = [crossover(parents * 2, rng) for _ in range(search.population // 4)]
        population = [*parents, *mutations, *crossovers]
    return min(population, key=loss)
