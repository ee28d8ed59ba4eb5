"""Expands a recipe's stages into runs, and answers questions about how those runs depend on each other."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from midtrain_common.errors import MidtrainError, error_context, suggest
from recipes.expand.decay_merge import linear_decay_shares, refuse_changing_rate, refuse_several_runs
from recipes.expand.experiment_checks import check_experiment
from recipes.expand.probe_checks import check_mixed_sources, check_origins, check_probe
from recipes.expand.published import from_published
from recipes.expand.runs import CheckpointRef, Experiment, PickRun, Run, SoupRun, TrainRun, as_name, probe_run_name
from recipes.expand.stage_order import judging_chain, stage_order
from recipes.schema.experiments import Arm, step_number
from recipes.schema.mix import rest_of
from recipes.schema.published import PublishedStage
from recipes.schema.recipe import Recipe
from recipes.schema.soup_weights import LINEAR_DECAY
from recipes.schema.stages import (
    BaseStage,
    Branch,
    ExperimentStage,
    PickStage,
    ProbeStage,
    SoupStage,
    SweepStage,
    TrainStage,
)
from recipes.schema.units import parse_percent

MAX_RUNS = 5000

ParentAtStart = Callable[[str, TrainRun], TrainRun]
"""Gives a run with the length and learning rates that count for the named stage, which starts from it."""


class RunGraph:
    """All of a recipe's runs. In every list and dict, a run comes after the runs that it starts from."""

    def __init__(self, recipe: Recipe, parent_at_start: ParentAtStart = lambda _, parent: parent) -> None:
        self.recipe = recipe
        self.parent_at_start = parent_at_start
        self.bases = list(recipe.all_bases)
        self.by_name: dict[str, Run] = {}
        self.training: dict[str, TrainRun] = {}
        """The runs that read data and take optimizer steps, by name."""
        self.experiments: dict[str, Experiment] = {}
        self._readers: dict[str, list[tuple[CheckpointRef, Run]]] = {}
        """By the name of a base or a run: each of its models that a run starts from, with that run."""
        expanders: dict[type[BaseStage], Callable[[str, Any], Sequence[Run]]] = {
            TrainStage: self._expand_training,
            SoupStage: self._expand_soup,
            PickStage: self._expand_pick,
            ProbeStage: self._expand_probe,
            ExperimentStage: self._expand_experiment,
            SweepStage: self._expand_sweep,
            PublishedStage: self._expand_published,
        }
        # Names become folders, which some file systems do not tell apart by case.
        taken = {name.lower() for name in self.bases}
        for name in stage_order(recipe):
            stage = recipe.stages[name]
            if not isinstance(stage, ProbeStage):
                check_mixed_sources(recipe, name, stage)
            expand = next(expander for kind, expander in expanders.items() if isinstance(stage, kind))
            for run in expand(name, stage):
                check_origins(recipe, run, self.by_name)
                if run.name.lower() in taken or (run.group != name and run.group in recipe.stages):
                    raise MidtrainError(f"stages.{name}: the name '{run.name}' is taken. Rename the stage.")
                taken.add(run.name.lower())
                self._add(run)

    def _add(self, run: Run) -> None:
        self.by_name[run.name] = run
        for origin in run.origins:
            self._readers.setdefault(origin.name, []).append((origin, run))
        if isinstance(run, TrainRun):
            self.training[run.name] = run
        if len(self.by_name) > MAX_RUNS:
            raise MidtrainError(f"stages: they expand into over {MAX_RUNS:,} runs. Split the recipe.")

    def named(self, name: str, key: str = "stage") -> list[Run]:
        """The runs that a name stands for: one run, every seed of a stage or an arm, or a whole experiment."""
        runs = [run for run in self.by_name.values() if name in (run.name, run.stage, run.group)]
        if isinstance(stage := self.recipe.stages.get(name), PublishedStage):
            raise MidtrainError(
                f"{key}: '{name}' is a published run, which only a sweep starts from. Name that sweep, or one of the "
                f"run's checkpoints: {', '.join(stage.published)}."
            )
        if not runs:
            known = dict.fromkeys(label for run in self.by_name.values() for label in (run.stage, run.name))
            raise MidtrainError(f"{key}: there is no stage '{name}'. {suggest(name, known)}")
        return runs

    def training_run(self, name: str) -> TrainRun:
        """The one training run that a name on the command line stands for."""
        runs = self.named(name)
        if len(runs) > 1:
            raise MidtrainError(f"'{name}' has seeds. Name one: {', '.join(run.name for run in runs)}.")
        if not (run := self.training.get(runs[0].name)):
            raise MidtrainError(f"'{name}' is a {runs[0].label}, which reads no data.")
        return run

    def _asked_for(self, names: Sequence[str]) -> set[str]:
        """The named runs, or all if none is named. An experiment also stands for the runs that its decision reads."""
        wanted = {run.name for name in names for run in self.named(name)} or set(self.by_name)
        for name in names:
            if experiment := self.experiments.get(name):
                wanted.update(map(experiment.judged, experiment.all_runs))
                for prerequisite in experiment.settings.design.prerequisites():
                    wanted |= self._asked_for([prerequisite])
        return wanted

    def needed_for(self, names: Sequence[str]) -> list[Run]:
        """The named runs with their ancestors, or all runs if no name is given."""
        wanted = self._asked_for(names)
        for run in reversed(self.by_name.values()):
            if run.name in wanted:
                wanted.update(origin.name for origin in run.origins)
        return [run for run in self.by_name.values() if run.name in wanted]

    def stop_steps(self, names: Sequence[str], also_whole: Collection[str] = ()) -> dict[str, int]:
        """The ancestors that the named runs need only part of the way, each with the last step that is needed.

        The runs in `also_whole` count as needed to their end.
        """
        origins = [origin for run in self.needed_for(names) for origin in run.origins]
        whole = {*self._asked_for(names), *also_whole, *(origin.name for origin in origins if not origin.step)}
        steps: dict[str, int] = {}
        for origin in origins:
            if origin.step and origin.name not in whole:
                steps[origin.name] = max(origin.step, steps.get(origin.name, 0))
        return {name: step for name, step in steps.items() if step < self.by_name[name].last_step}

    def with_descendants(self, names: Iterable[str]) -> list[Run]:
        """The named runs, and all that start from them directly or indirectly."""
        wanted = {run.name for name in names for run in self.named(name)}
        for run in self.by_name.values():
            if any(origin.name in wanted for origin in run.origins):
                wanted.add(run.name)
        return [run for run in self.by_name.values() if run.name in wanted]

    def checkpoints_needed(self, name: str) -> set[int]:
        """The optimizer steps along the named run at which other runs start from it."""
        return {origin.step for origin, _ in self._readers.get(name, ()) if origin.step}

    def readers_of(self, name: str) -> list[tuple[int, Run]]:
        """The runs that load a checkpoint of the named run, each with that checkpoint's step."""
        last_step = self.by_name[name].last_step
        readers = self._readers.get(name, ())
        return [(origin.step or last_step, run) for origin, run in readers if not run.starts_from_export]

    def keeps_checkpoints(self, run: TrainRun) -> bool:
        """Whether the run keeps its checkpoints once it is exported. Most arms do only if another run needs them."""
        experiment = self.experiments.get(run.stage)
        if not run.is_arm or (experiment and experiment.settings.design.KEEPS_CHECKPOINTS):
            return True
        return bool(self.readers_of(run.name))

    def began_from(self, name: str) -> CheckpointRef | None:
        """The model that the named run's scores are compared with. None for a base."""
        run = self.by_name.get(name)
        return run.baseline(self.began_from) if run else None

    def is_arm(self, name: str) -> bool:
        """Whether the name is that of a run in an experiment."""
        return name in self.by_name and self.by_name[name].is_arm

    def resolve(self, reference: str, key: str = "model", stage: str | None = None) -> list[CheckpointRef]:
        """The models that a base's name, `STAGE`, `STAGE@50%` or `STAGE@step-N` stands for, one for each seed.

        `key` says in an error where the reference stood. Whether a checkpoint is on disk is not looked at. For a
        `stage` that has started, a run's end and its percentages are those of when the stage began.
        """
        return list(self._resolve(reference, key, stage).values())

    def _resolve(self, reference: str, key: str, stage: str | None) -> dict[int | None, CheckpointRef]:
        """The models that a reference such as `anneal@50%` stands for: one for each seed, or one under None."""
        if reference in self.bases:
            return {None: CheckpointRef(reference)}
        name, at_sign, point = reference.partition("@")
        if name in self.bases:
            raise MidtrainError(f"{key}: '{name}' is a base, which has no point along the way. Leave out @{point}.")
        runs = self.named(name, key)
        if len({run.group for run in runs}) > 1:
            raise MidtrainError(f"{key}: '{name}' makes several models. Name one, such as '{runs[-1].group}'.")
        models: dict[int | None, CheckpointRef] = {}
        for run in runs:
            seed = None if run.name in (name, run.group) else run.seed
            is_relative = step_number(point) is None
            found = self.parent_at_start(stage, run) if stage and is_relative and isinstance(run, TrainRun) else run
            step = self._step_at(found, point, key) if at_sign else None
            if found.last_step != run.last_step:
                step = step or found.last_step
            models[seed] = CheckpointRef(run.name, step)
        return models

    def _step_at(self, run: Run, point: str, key: str) -> int | None:
        """The optimizer step at a point of a run, such as `50%` or `step-60`. None stands for the run's end.

        A step that is given by its number stays that step, also if it is the last and the run is lengthened later.
        """
        number = step_number(point)
        if not isinstance(run, TrainRun):
            if number == run.last_step:
                return None
            raise MidtrainError(
                f"{key}: '{run.name}' is a {run.label}, which has no point along the way. Leave out @{point}."
            )
        try:
            step = math.ceil(parse_percent(point) * run.last_step) if number is None else number
        except ValueError as error:
            raise MidtrainError(f"{key}: {error}, nor a step such as step-60.") from None
        if step == 0:
            raise MidtrainError(f"{key}: at {point} nothing is trained yet. Start from '{run.parent}' instead.")
        if step > run.last_step:
            raise MidtrainError(f"{key}: '{run.name}' ends at step {run.last_step}, so it has no step {step}.")
        return None if number is None and step == run.last_step else step

    def _expand_training(self, name: str, stage: TrainStage) -> list[TrainRun]:
        return self._seeded_runs(name, name, stage)

    def _seeded_runs(self, name: str, group: str, stage: TrainStage) -> list[TrainRun]:
        """One run for each seed. If the parent has seeds too, each run starts from the parent's run of its seed."""
        parents = self._resolve(stage.parent, f"stages.{name}.from", name)
        only_parent = parents.get(None)
        if only_parent and not stage.seeds:
            parent_run = self.by_name.get(only_parent.name)
            seed = parent_run.seed if parent_run else 0
            return [TrainRun(name=group, stage=name, group=group, origins=(only_parent,), seed=seed, settings=stage)]
        seeds = stage.seeds or [seed for seed in parents if seed is not None]
        if not only_parent and (unpaired := set(seeds) - parents.keys()):
            raise MidtrainError(
                f"stages.{name}.seeds: '{stage.parent}' has no seed {min(unpaired)} to pair with. "
                f"Use its seeds, or start from one of them, such as '{next(iter(parents.values())).name}'."
            )
        return [
            TrainRun(
                name=f"{group}-seed{seed}",
                stage=name,
                group=group,
                origins=(only_parent or parents[seed],),
                seed=seed,
                settings=stage,
            )
            for seed in seeds
        ]

    def _expand_experiment(self, name: str, stage: ExperimentStage) -> list[TrainRun]:
        arms = stage.design.arms()
        plans = {
            parent: [(arm, TrainStage.like(stage, mix=arm.mix, parent=parent)) for arm in arms]
            for parent in stage.parents
        }
        return self._add_experiment(name, stage, plans)

    def _expand_published(self, name: str, stage: PublishedStage) -> list[TrainRun]:
        with error_context(f"stages.{name}.published"):
            stage.check_bases(self.recipe)
        return []

    def _expand_published_sweep(self, name: str, stage: SweepStage) -> list[TrainRun]:
        plans = {}
        for parent in stage.parents:
            published = self.recipe.stages.get(parent)
            if not isinstance(published, PublishedStage):
                raise MidtrainError(f"stages.{name}.from: name only published runs, or only training stages.")
            trunk = TrainRun(name=parent, stage=parent, group=parent, origins=(), settings=TrainStage.like(published))
            branches = self._branches(name, stage, parent, trunk)
            with error_context(f"stages.{name}.sweep"):
                plans[parent] = from_published(branches, parent, published)
        return self._add_experiment(name, stage, plans)

    def _expand_sweep(self, name: str, stage: SweepStage) -> list[TrainRun]:
        if any(isinstance(self.recipe.stages.get(parent), PublishedStage) for parent in stage.parents):
            return self._expand_published_sweep(name, stage)
        plans = {}
        settings_by_trunk: dict[tuple[str, str], TrainStage] = {}
        for parent in stage.parents:
            # Seeds may have been amended at different steps, so each has branches of its own.
            branches = {trunk.name: self._branches(name, stage, parent, trunk) for trunk in self._trunks(name, parent)}
            plans[parent] = next(iter(branches.values()))
            settings_by_trunk |= {(trunk, arm.label): each for trunk, plan in branches.items() for arm, each in plan}
        return self._add_experiment(name, stage, plans, settings_by_trunk)

    def _trunks(self, name: str, parent: str) -> list[TrainRun]:
        """The runs that a sweep branches from, one for each seed of `parent`."""
        key = f"stages.{name}.from"
        runs = self.named(parent, key) if "@" not in parent and parent not in self.bases else []
        if not (trunks := [self.parent_at_start(name, run) for run in runs if isinstance(run, TrainRun)]):
            raise MidtrainError(f"{key}: a sweep branches from a whole training stage, and '{parent}' is none.")
        return trunks

    def _add_experiment(
        self,
        name: str,
        stage: ExperimentStage | SweepStage,
        plans: dict[str, list[tuple[Arm, TrainStage]]],
        settings_by_trunk: Mapping[tuple[str, str], TrainStage] | None = None,
    ) -> list[TrainRun]:
        """Records an experiment and returns its runs. `plans` has each arm with its settings, by parent model.

        `settings_by_trunk` has other settings for an arm, by the name of the run that it starts from and its label.
        """
        own_settings = settings_by_trunk or {}

        def arm_runs(prefix: str, arm: Arm, settings: TrainStage) -> list[TrainRun]:
            return [
                replace(run, is_arm=True, settings=own_settings.get((run.parent.name, arm.label), settings))
                for run in self._seeded_runs(name, f"{prefix}-{arm.label}", settings)
            ]

        runs: dict[str, list[list[TrainRun]]] = {}
        for parent, plan in plans.items():
            # The first model's arms keep their names when another model is added.
            prefix = name if parent == stage.parents[0] else f"{name}-{as_name(parent)}"
            runs[parent] = [arm_runs(prefix, arm, settings) for arm, settings in plan]
        arms = [arm for arm, _ in plans[stage.parents[-1]]]
        experiment = Experiment(name, stage, arms, runs, judging_chain(self.recipe, name))
        self.experiments[name] = experiment
        check_experiment(self.recipe, experiment)
        return experiment.all_runs

    def _branches(self, name: str, stage: SweepStage, parent: str, trunk: TrainRun) -> list[tuple[Arm, TrainStage]]:
        """A sweep's arms, each with settings that finish the parent's schedule from the arm's starting point."""
        settings = trunk.settings
        branches: list[tuple[Arm, TrainStage]] = []
        for arm in stage.sweep.arms(settings.mix):
            assert arm.start
            steps_taken = self._step_at(trunk, arm.start, f"stages.{name}.sweep") or settings.steps
            if steps_taken == settings.steps:
                raise MidtrainError(f"stages.{name}.sweep: at {arm.start}, '{parent}' has no step left.")
            start = steps_taken / settings.steps
            anchor = {source for point in rest_of(settings.mix, start) for source in point.weights}
            if lost := anchor - {*self.recipe.sources, *self.recipe.buckets}:
                raise MidtrainError(
                    f"stages.{name}: '{parent}' read '{min(lost)}' after {arm.start}, so its branches do too. "
                    "Put that source back into the recipe."
                )
            with error_context(f"stages.{name}"):
                self.recipe.refuse_overlap(sorted(anchor), stage.sweep.data)
            branch = Branch.like(
                settings,
                parent=f"{parent}@{arm.start}",
                mix=rest_of(arm.mix, start),
                seeds=stage.seeds,
                tokens=(settings.steps - steps_taken) * settings.batch_tokens,
                followed=settings.schedule.model_copy(update={"taken": settings.schedule.taken + steps_taken}),
                optimizer=settings.optimizer.model_copy(update={"state": "keep"}),
                rope=None,
                gate=None,
                profile=None,
            )
            branches.append((arm, branch))
        return branches

    def _expand_probe(self, name: str, stage: ProbeStage) -> list[TrainRun]:
        """One run for each model under `from`, and for each arm that is judged after a chain that starts here."""
        check_probe(self.recipe, name, stage)
        judged = [experiment.name for experiment in self.experiments.values() if experiment.probes[:1] == (name,)]
        is_arm_by_parent: dict[CheckpointRef, bool] = {}
        named_after: dict[CheckpointRef, CheckpointRef] = {}
        for reference in [*stage.parents, *judged] or self.bases[:1]:
            if experiment := self.experiments.get(reference):
                is_arm_by_parent |= {CheckpointRef(run.name): True for run in experiment.all_runs}
            elif reference in self.recipe.probes:
                tuned = [run for run in self.probe_runs(reference) if not run.control]
                is_arm_by_parent |= {CheckpointRef(run.name): run.is_arm for run in tuned}
            else:
                models = self.resolve(reference, f"stages.{name}.from", name)
                # A probe of a run's end keeps its name when that run is lengthened.
                named_after |= {model: CheckpointRef(model.name) for model in models if "@" not in reference}
                is_arm_by_parent = dict.fromkeys(models, False) | is_arm_by_parent
        runs = []
        for parent, is_arm in is_arm_by_parent.items():
            for control, design in [(None, stage.design), *stage.design.controls().items()]:
                run_name = probe_run_name(f"{name}-{control}" if control else name, named_after.get(parent, parent))
                runs.append(
                    TrainRun(
                        name=run_name,
                        stage=name,
                        group=run_name,
                        origins=(parent,),
                        is_arm=is_arm,
                        settings=stage.run_settings(str(parent)),
                        probe=design,
                        control=control,
                    )
                )
        return runs

    def probe_runs(self, name: str) -> list[TrainRun]:
        """The runs of the named probe, with its controls."""
        return [run for run in self.training.values() if run.stage == name]

    def _expand_soup(self, name: str, stage: SoupStage) -> list[SoupRun]:
        key = f"stages.{name}.soup"
        origins = [model for reference in stage.soup for model in self.resolve(reference, key, name)]
        if stage.last:
            origins = [saved for origin in origins for saved in self._last_saves(origin, stage.last, name)]
        listed = ", ".join(map(str, origins))
        if isinstance(stage.weights, list) and stage.weights and len(stage.weights) != len(origins):
            raise MidtrainError(f"stages.{name}.weights: give one for each of {listed}.")
        ends = {name: run.last_step for name, run in self.training.items()}
        if len({(origin.name, origin.step or ends.get(origin.name)) for origin in origins}) < max(len(origins), 2):
            raise MidtrainError(f"{key}: a soup takes two or more models, each once, not {listed}.")
        if stage.weights == LINEAR_DECAY:
            with error_context(f"stages.{name}.weights"):
                shares = self._decay_shares(name, origins)
            origins, weights = list(shares), tuple(shares.values())
        else:
            weights = tuple(stage.weights or ())
        return [SoupRun(name=name, stage=name, group=name, origins=tuple(origins), settings=stage, weights=weights)]

    def _decay_shares(self, soup: str, origins: list[CheckpointRef]) -> dict[CheckpointRef, float]:
        """Each checkpoint's share under `linear_decay`. The newest comes first, so that the soup takes its moments."""
        # A base or a soup is only one model, so checkpoints of one name are those of a training run.
        refuse_several_runs([origin.name for origin in origins])
        run = self.training[origins[0].name]
        by_step = {origin.step or run.last_step: origin for origin in origins}
        steps = sorted(by_step, reverse=True)
        refuse_changing_rate(run.name, self.parent_at_start(soup, run).settings.schedule, steps)
        return {by_step[step]: share for step, share in zip(steps, linear_decay_shares(steps), strict=True)}

    def _expand_pick(self, name: str, stage: PickStage) -> list[PickRun]:
        key = f"stages.{name}.pick"
        pick = stage.pick
        origins = [model for reference in pick.best for model in self.resolve(reference, f"{key}.best", name)]
        if others := [origin for origin in origins if origin.name not in self.training]:
            raise MidtrainError(
                f"{key}.best: '{others[0]}' is no training stage, so it has no checkpoints to pick from."
            )
        if len({origin.name for origin in origins}) < len(origins):
            raise MidtrainError(f"{key}.best: name each run once.")
        for settings in (self.training[origin.name].settings for origin in origins):
            if pick.every and not 0 < settings.steps_in(pick.every) < settings.steps:
                raise MidtrainError(
                    f"{key}.every: it must be at least one step, and less than the {settings.steps} of a run."
                )
        if pick.by not in self.recipe.evals:
            raise MidtrainError(f"{key}.by: there is no capability '{pick.by}'. {suggest(pick.by, self.recipe.evals)}")
        metrics = self.recipe.evals[pick.by].metric_names()
        if pick.metric not in (None, *metrics):
            raise MidtrainError(f"{key}.metric: '{pick.by}' has no '{pick.metric}'. It has {', '.join(metrics)}.")
        metric = pick.metric or metrics[0]
        return [PickRun(name=name, stage=name, group=name, origins=tuple(origins), settings=stage, metric=metric)]

    def _last_saves(self, origin: CheckpointRef, count: int, soup: str) -> list[CheckpointRef]:
        """The last `count` checkpoints up to `origin`. The newest comes first, so that a soup takes its moments."""
        key = f"stages.{soup}.last"
        run = self.training.get(origin.name)
        if not run or run.settings.save_every.unit == "seconds":
            raise MidtrainError(f"{key}: '{origin.name}' must be a training stage with save_every in tokens or steps.")
        interval = self.parent_at_start(soup, run).settings.steps_in(run.settings.save_every)
        earlier = range(interval, origin.step or run.last_step, interval)[::-1][: count - 1]
        if len(earlier) < count - 1:
            raise MidtrainError(f"{key}: '{origin}' saves only {len(earlier) + 1} checkpoints. Lower its save_every.")
        return [origin, *(CheckpointRef(origin.name, step) for step in earlier)]
