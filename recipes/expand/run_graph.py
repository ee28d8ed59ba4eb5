"""Expanding a recipe's stages into steps, and finding one's way among those."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from midtrain_common.errors import MidtrainError, error_context, suggest
from recipes.expand.arms import Arm, arms_of, sweep_arms
from recipes.expand.runs import CheckpointRef, Experiment, Run, SoupRun, TrainRun, as_name, sft_name
from recipes.expand.targets import check_experiment, check_sft
from recipes.schema.experiments import Integration
from recipes.schema.mix import parse_point
from recipes.schema.recipe import Recipe
from recipes.schema.stages import (
    Branch,
    ExperimentStage,
    SftStage,
    SoupStage,
    Stage,
    SweepStage,
    TrainStage,
    references,
)
from recipes.schema.units import parse_percent

MOST_STEPS = 5000


class RunGraph:
    """All steps by name, each after those that it starts from."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.bases = recipe, list(recipe.all_bases)
        self.by_name: dict[str, Run] = {}
        self.experiments: dict[str, Experiment] = {}
        taken = {name.lower() for name in self.bases}
        for name in stage_order(recipe):
            for step in self._expand(name, recipe.stages[name]):
                if step.name.lower() in taken or (step.group != name and step.group in recipe.stages):
                    raise MidtrainError(f"stages.{name}: the name '{step.name}' is taken. Rename the stage.")
                self.by_name[step.name] = step
                taken.add(step.name.lower())
                if len(self.by_name) > MOST_STEPS:
                    raise MidtrainError(f"stages: they expand into over {MOST_STEPS:,} runs. Split the recipe.")

    @property
    def training(self) -> dict[str, TrainRun]:
        return {name: run for name, run in self.by_name.items() if isinstance(run, TrainRun)}

    def named(self, name: str, key: str = "stage") -> list[Run]:
        """One step, every seed of a stage or an arm, or a whole experiment."""
        found = [step for step in self.by_name.values() if name in (step.name, step.stage, step.group)]
        if not found:
            known = dict.fromkeys(label for step in self.by_name.values() for label in (step.stage, step.name))
            raise MidtrainError(f"{key}: there is no stage '{name}'. {suggest(name, known)}")
        return found

    def needed_for(self, names: Sequence[str]) -> list[Run]:
        """An experiment needs all that its decision does."""
        wanted = {step.name for name in names for step in self.named(name)} or set(self.by_name)
        for experiment in (self.experiments[name] for name in names if name in self.experiments):
            wanted.update(map(experiment.judged, experiment.steps))
            if screen := getattr(experiment.settings.design, "screened_by", None):
                wanted.update(step.name for step in self.needed_for([screen]))
        for step in reversed(self.by_name.values()):
            if step.name in wanted:
                wanted.update(origin.name for origin in step.origins)
        return [step for step in self.by_name.values() if step.name in wanted]

    def with_descendants(self, names: Iterable[str]) -> list[Run]:
        found = {step.name for name in names for step in self.named(name)}
        for step in self.by_name.values():
            if any(origin.name in found for origin in step.origins):
                found.add(step.name)
        return [step for step in self.by_name.values() if step.name in found]

    def checkpoints_needed(self, name: str) -> set[int]:
        """The steps of `name` that later stages and soups start from."""
        origins = [origin for step in self.by_name.values() for origin in step.origins]
        return {origin.step for origin in origins if origin.name == name and origin.step}

    def keeps_checkpoints(self, step: TrainRun) -> bool:
        """Once it is exported. An integration test's arms do, since its winner is known only when all have finished."""
        experiment = self.experiments.get(step.stage)
        if not step.is_arm or (experiment and isinstance(experiment.settings.design, Integration)):
            return True
        heirs = (one for one in self.by_name.values() if not starts_from_export(one))
        return any(origin.name == step.name for one in heirs for origin in one.origins)

    def began_from(self, name: str) -> CheckpointRef | None:
        """What a model is compared with. For a soup, that is what its first ingredient began from."""
        step = self.by_name.get(name)
        if isinstance(step, SoupRun):
            return self.began_from(step.origins[0].name) or step.origins[0]
        return step.parent if step else None

    def _expand(self, name: str, stage: Stage) -> Sequence[Run]:
        if isinstance(stage, SoupStage):
            return [self._soup(name, stage)]
        if isinstance(stage, TrainStage):
            return self._train(name, name, stage)
        if isinstance(stage, SftStage):
            check_sft(self.recipe, name, stage)
            return list(self._sft(name, stage))
        check_experiment(self.recipe, experiment := self._experiment(name, stage))
        return experiment.steps

    def _origins(self, reference: str, key: str) -> dict[int | None, CheckpointRef]:
        """What a reference stands for, by seed where it names a stage with seeds."""
        name, at, percent = reference.partition("@")
        if reference in self.bases:
            return {None: CheckpointRef(reference)}
        steps = self.named(name, key)
        if len({step.group for step in steps}) > 1:
            raise MidtrainError(f"{key}: '{name}' makes several models. Name one, such as '{steps[-1].group}'.")
        origins: dict[int | None, CheckpointRef] = {}
        for step in steps:
            seed = step.seed if isinstance(step, TrainRun) and step.name not in (name, step.group) else None
            origins[seed] = CheckpointRef(step.name, step_at(step, percent, key) if at else None)
        return origins

    def _train(self, name: str, group: str, stage: TrainStage) -> list[TrainRun]:
        parents = self._origins(stage.parent, f"stages.{name}.from")
        if None in parents and not stage.seeds:
            inherited = self.by_name.get(parents[None].name)
            return [TrainRun(group, name, stage, getattr(inherited, "seed", 0), parents[None], group)]
        seeds = stage.seeds or [seed for seed in parents if seed is not None]
        if None not in parents and (unpaired := set(seeds) - parents.keys()):
            raise MidtrainError(
                f"stages.{name}.seeds: '{stage.parent}' has no seed {min(unpaired)} to pair with. "
                f"Use its seeds, or start from one of them, such as '{next(iter(parents.values())).name}'."
            )
        return [
            TrainRun(f"{group}-seed{seed}", name, stage, seed, parents.get(None) or parents[seed], group)
            for seed in seeds
        ]

    def _experiment(self, name: str, stage: ExperimentStage | SweepStage) -> Experiment:
        runs: dict[str, list[list[TrainRun]]] = {}
        for parent in stage.parents:
            if isinstance(stage, SweepStage):
                planned = self._branches(name, stage, parent)
            else:
                planned = [(arm, TrainStage.like(stage, mix=arm.mix, parent=parent)) for arm in arms_of(stage.design)]
            # The first model's arms keep their names when another is added.
            prefix = name if parent == stage.parents[0] else f"{name}-{as_name(parent)}"
            runs[parent] = [
                [replace(step, is_arm=True) for step in self._train(name, f"{prefix}-{arm.label}", settings)]
                for arm, settings in planned
            ]
        return self.experiments.setdefault(name, Experiment(name, stage, [arm for arm, _ in planned], runs))

    def _branches(self, name: str, stage: SweepStage, parent: str) -> list[tuple[Arm, TrainStage]]:
        key = f"stages.{name}.from"
        if "@" in parent or parent in self.bases or not isinstance(trunk := self.named(parent, key)[0], TrainRun):
            raise MidtrainError(f"{key}: a sweep branches from a whole training stage, and '{parent}' is none.")
        settings, branches = trunk.settings, list[tuple[Arm, TrainStage]]()
        with error_context(f"stages.{name}"):
            arms = sweep_arms(stage.sweep, settings.mix)
            self.recipe.refuse_overlap(list(settings.mix[0].weights), stage.sweep.data)
        for arm in arms:
            if not (taken := step_at(trunk, arm.facts["start"], key)):
                raise MidtrainError(f"stages.{name}.sweep: at {arm.facts['start']}, '{parent}' has no step left.")
            own = {
                "followed": settings.schedule.model_copy(update={"taken": settings.schedule.taken + taken}),
                "tokens": (settings.steps - taken) * settings.batch_tokens,
                "optimizer": settings.optimizer.model_copy(update={"state": "keep"}),
                "parent": f"{parent}@{arm.facts['start']}",
            }
            branches.append((arm, Branch.like(settings, mix=arm.mix, seeds=stage.seeds, rope=None, gate=None, **own)))
        return branches

    def _sft(self, name: str, stage: SftStage) -> Iterator[TrainRun]:
        judged = [one.name for one in self.experiments.values() if one.settings.judge_after == name]
        parents: dict[CheckpointRef, bool] = {}
        for reference in [*stage.parents, *judged] or self.bases[:1]:
            if reference in self.experiments:
                parents |= {CheckpointRef(step.name): True for step in self.experiments[reference].steps}
            else:
                parents = dict.fromkeys(self._origins(reference, f"stages.{name}.from").values(), False) | parents
        for parent, is_arm in parents.items():
            settings = TrainStage.like(stage, mix=(parse_point(0, stage.sft.data),), parent=str(parent))
            yield TrainRun(own := sft_name(name, parent), name, settings, 0, parent, own, is_arm, stage.sft)

    def _soup(self, name: str, stage: SoupStage) -> SoupRun:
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
        return SoupRun(name, name, stage, tuple(origins))

    def _last_saves(self, origin: CheckpointRef, count: int, key: str) -> list[CheckpointRef]:
        """Newest first, so that the soup passes on the newest moments."""
        step = self.by_name.get(origin.name)
        if not isinstance(step, TrainRun) or step.settings.save_every.unit == "seconds":
            raise MidtrainError(f"{key}: '{origin.name}' must be a training stage with save_every in tokens or steps.")
        every = step.settings.steps_in(step.settings.save_every)
        earlier = range(every, origin.step or step.settings.steps, every)[::-1][: count - 1]
        if len(earlier) < count - 1:
            raise MidtrainError(f"{key}: '{origin}' saves only {len(earlier) + 1} checkpoints. Lower its save_every.")
        return [origin, *(CheckpointRef(origin.name, number) for number in earlier)]


def step_at(step: Run, percent: str, key: str) -> int | None:
    if not isinstance(step, TrainRun):
        raise MidtrainError(f"{key}: '{step.name}' is a soup, which has no point along the way. Leave out @{percent}.")
    try:
        number = math.ceil(parse_percent(percent) * step.settings.steps)
    except ValueError as error:
        raise MidtrainError(f"{key}: {error}.") from None
    if number == 0:
        raise MidtrainError(f"{key}: at 0% nothing is trained yet. Start from '{step.settings.parent}' instead.")
    return None if number == step.settings.steps else number


def starts_from_export(step: Run) -> bool:
    return isinstance(step, TrainRun) and bool(step.sft) and not step.parent.step


def stage_order(recipe: Recipe) -> list[str]:
    """The recipe's own order, except where a stage stands before one that it needs."""

    def maker(reference: str) -> list[str]:
        """A step's name starts with its stage's."""
        name = reference.partition("@")[0]
        makers = [stage for stage in recipe.stages if f"{name}-".startswith(f"{stage}-")]
        return [max(makers, key=len)] if makers and name not in recipe.all_bases else []

    graph = {name: [one for text in references(stage) for one in maker(text)] for name, stage in recipe.stages.items()}
    for name, stage in recipe.stages.items():
        if judge := getattr(stage, "judge_after", None):
            graph[judge].append(name)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        raise MidtrainError(f"stages: these start from each other in a circle: {' -> '.join(error.args[1])}.") from None
    order: dict[str, None] = {}
    while len(order) < len(graph):
        order[next(name for name in graph if name not in order and all(one in order for one in graph[name]))] = None
    return list(order)
