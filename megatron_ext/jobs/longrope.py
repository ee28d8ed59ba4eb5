"""LongRoPE's evolutionary search for one factor for each frequency."""

import random
from collections.abc import Callable, Sequence

from recipes.schema.rope import Search

Factors = tuple[int, ...]
"""In hundredths, at least 100, and never falling from fast frequencies to slow ones."""
MUTATION = 0.3
HEADROOM = 1.25
"""A factor may exceed the extension by this much."""


def mutant(parent: Factors, limit: int, chance: random.Random) -> Factors:
    child = list(parent)
    for at in range(len(child)):
        if chance.random() < MUTATION:
            child[at] = chance.randint(child[at - 1] if at else 100, child[at + 1] if at + 1 < len(child) else limit)
    return tuple(child)


def crossover(parents: Sequence[Factors], chance: random.Random) -> Factors:
    return tuple(sorted(chance.choice(pair) for pair in zip(*chance.sample(parents, 2), strict=True)))


def evolve(
    starts: Sequence[Sequence[float]], factor: float, search: Search, loss: Callable[[Factors], float]
) -> Factors:
    """Half of each generation survives, and breeds a quarter of mutants and a quarter of crossovers."""
    chance, limit = random.Random(0), round(100 * factor * HEADROOM)
    seeds = [tuple(round(100 * value) for value in start) for start in starts]
    population = [*seeds, *(mutant(seeds[0], limit, chance) for _ in range(search.population - len(seeds)))]
    for _ in range(search.generations):
        parents = sorted(dict.fromkeys(population), key=loss)[: search.population // 2]
        children = range(search.population // 4)
        population = [*parents, *(mutant(chance.choice(parents), limit, chance) for _ in children)]
        population += [crossover(parents * 2, chance) for _ in children]
    return min(population, key=loss)
