"""The steps that a recipe's stages expand into, and their order."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from recipes.errors import MidtrainError, suggest
from recipes.schema import Recipe, SoupStage, TrainStage
from recipes.units import parse_percent

BASE = "base"


@dataclass(frozen=True)
class Origin:
    """A model that a step starts from: the base, the end of another step, or one of its checkpoints."""

    name: str
    step: int | None = None

    def __str__(self) -> str:
        return self.name if self.step is None else f"{self.name}@step-{self.step}"


@dataclass(frozen=True)
class TrainStep:
    name: str
    stage: str
    settings: TrainStage
    seed: int
    parent: Origin

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (self.parent,)

    @property
    def last_step(self) -> int:
        return self.settings.steps


@dataclass(frozen=True)
class SoupStep:
    name: str
    stage: str
    settings: SoupStage
    origins: tuple[Origin, ...]
    last_step = 0


Step = TrainStep | SoupStep


class Steps:
    """All steps by name, each after those that it starts from."""

    def __init__(self, recipe: Recipe) -> None:
        self.by_name: dict[str, Step] = {}
        for name in stage_order(recipe):
            stage = recipe.stages[name]
            for step in self._train(name, stage) if isinstance(stage, TrainStage) else [self._soup(name, stage)]:
                if step.name.lower() in map(str.lower, [BASE, *self.by_name]):
                    raise MidtrainError(f"stages.{name}: the name '{step.name}' is taken. Rename the stage.")
                self.by_name[step.name] = step

    def named(self, name: str, key: str = "stage") -> list[Step]:
        """One step, or every seed of a stage."""
        found = [step for step in self.by_name.values() if name in (step.name, step.stage)]
        if not found:
            known = dict.fromkeys(label for step in self.by_name.values() for label in (step.stage, step.name))
            raise MidtrainError(f"{key}: there is no stage '{name}'. {suggest(name, known)}")
        return found

    def needed_for(self, names: Sequence[str]) -> list[Step]:
        wanted = {step.name for name in names for step in self.named(name)} or set(self.by_name)
        for step in reversed(self.by_name.values()):
            if step.name in wanted:
                wanted.update(origin.name for origin in step.origins)
        return [step for step in self.by_name.values() if step.name in wanted]

    def with_descendants(self, names: Iterable[str]) -> list[Step]:
        found = {step.name for name in names for step in self.named(name)}
        for step in self.by_name.values():
            if any(origin.name in found for origin in step.origins):
                found.add(step.name)
        return [step for step in self.by_name.values() if step.name in found]

    def checkpoints_needed(self, name: str) -> set[int]:
        """The steps of `name` that later stages and soups start from."""
        origins = [origin for step in self.by_name.values() for origin in step.origins]
        return {origin.step for origin in origins if origin.name == name and origin.step}

    def _origins(self, reference: str, key: str) -> dict[int | None, Origin]:
        """What a reference stands for, by seed where it names a stage with seeds."""
        name, at, percent = reference.partition("@")
        if reference == BASE:
            return {None: Origin(BASE)}
        origins: dict[int | None, Origin] = {}
        for step in self.named(name, key):
            seed = step.seed if isinstance(step, TrainStep) and step.name != name else None
            origins[seed] = Origin(step.name, step_at(step, percent, key) if at else None)
        return origins

    def _train(self, name: str, stage: TrainStage) -> list[Step]:
        parents = self._origins(stage.parent, f"stages.{name}.from")
        if None in parents and not stage.seeds:
            inherited = self.by_name.get(parents[None].name)
            return [TrainStep(name, name, stage, getattr(inherited, "seed", 0), parents[None])]
        if stage.seeds and len(set(stage.seeds)) < len(stage.seeds):
            raise MidtrainError(f"stages.{name}.seeds: a seed stands twice.")
        seeds = stage.seeds or [seed for seed in parents if seed is not None]
        if None not in parents and (unpaired := set(seeds) - parents.keys()):
            raise MidtrainError(
                f"stages.{name}.seeds: '{stage.parent}' has no seed {min(unpaired)} to pair with. "
                f"Use its seeds, or start from one of them, such as '{next(iter(parents.values())).name}'."
            )
        return [
            TrainStep(f"{name}-seed{seed}", name, stage, seed, parents.get(None) or parents[seed]) for seed in seeds
        ]

    def _soup(self, name: str, stage: SoupStage) -> SoupStep:
        key = f"stages.{name}.soup"
        origins = [origin for reference in stage.soup for origin in self._origins(reference, key).values()]
        if stage.last:
            origins = [
                saved for origin in origins for saved in self._last_saves(origin, stage.last, f"stages.{name}.last")
            ]
        if stage.weights and len(stage.weights) != len(origins):
            raise MidtrainError(f"stages.{name}.weights: give one for each of {', '.join(map(str, origins))}.")
        if len(set(origins)) < max(len(origins), 2):
            raise MidtrainError(
                f"{key}: a soup takes two or more models, each once, not {', '.join(map(str, origins))}."
            )
        return SoupStep(name, name, stage, tuple(origins))

    def _last_saves(self, origin: Origin, count: int, key: str) -> list[Origin]:
        """Newest first, so that the soup passes on the newest moments."""
        step = self.by_name.get(origin.name)
        if not isinstance(step, TrainStep) or step.settings.save_every.unit == "seconds":
            raise MidtrainError(f"{key}: '{origin.name}' must be a training stage with save_every in tokens or steps.")
        every = step.settings.steps_in(step.settings.save_every)
        earlier = range(every, origin.step or step.settings.steps, every)[::-1][: count - 1]
        if len(earlier) < count - 1:
            raise MidtrainError(f"{key}: '{origin}' saves only {len(earlier) + 1} checkpoints. Lower its save_every.")
        return [origin, *(Origin(origin.name, number) for number in earlier)]


def step_at(step: Step, percent: str, key: str) -> int | None:
    if not isinstance(step, TrainStep):
        raise MidtrainError(f"{key}: '{step.name}' is a soup, which has no point along the way. Leave out @{percent}.")
    try:
        number = math.ceil(parse_percent(percent) * step.settings.steps)
    except ValueError as error:
        raise MidtrainError(f"{key}: {error}.") from None
    if number == 0:
        raise MidtrainError(f"{key}: at 0% nothing is trained yet. Start from '{step.settings.parent}' instead.")
    return None if number == step.settings.steps else number


def stage_order(recipe: Recipe) -> list[str]:
    """The recipe's own order, except where a stage stands before one that it needs."""

    def needs(stage: TrainStage | SoupStage) -> list[str]:
        names = [text.partition("@")[0] for text in (stage.soup if isinstance(stage, SoupStage) else [stage.parent])]
        names = [name if name in recipe.stages else name.rpartition("-seed")[0] for name in names if name != BASE]
        return [name for name in names if name in recipe.stages]

    graph = {name: needs(stage) for name, stage in recipe.stages.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        raise MidtrainError(f"stages: these start from each other in a circle: {' -> '.join(error.args[1])}.") from None
    order: list[str] = []
    while len(order) < len(graph):
        order.append(next(name for name in graph if name not in order and set(graph[name]) <= set(order)))
    return order
