"""Judging an experiment's arms against its control, and stages against their guards."""

from collections.abc import Iterator
from functools import cache

from data_prep.corpus import Corpus
from evals.readings import Reading
from evals.statistics import Gains, compare
from evals.verdicts import across_bases, as_forgetting, decide, evidence
from midtrain.definitions import exposure, is_finished, reconcile
from midtrain.evaluate import Evaluator, NotScored
from recipes.arms import Arm
from recipes.errors import MidtrainError
from recipes.experiments import Integration
from recipes.judging import own_sources, targets_of
from recipes.step_types import Experiment, Origin, Step, TrainStep
from recipes.storage import Json

OBJECTIVE = "the objective's"
"""No capability can have this name."""
Without = frozenset[str]
Runs = list[list[TrainStep]]


class Judge:
    def __init__(self, evaluator: Evaluator) -> None:
        """It only reads scores, and raises NotScored where one is missing or stale."""
        self.evaluator = Evaluator(evaluator.lineage, None)
        self.evaluator.suite = evaluator.suite
        self.workspace, self.recipe, self.steps = evaluator.workspace, evaluator.recipe, evaluator.lineage.steps
        self.summary, self.reading = cache(self._summary), cache(self._reading)

    def _summary(self, model: Origin) -> Json:
        if step := self.steps.get(model.name):
            if not (model.step or is_finished(self.workspace, step)):
                raise NotScored(f"'{model}' has not finished.")
            try:
                reconcile(self.evaluator.lineage, step, amend=False)
            except MidtrainError:
                raise NotScored(f"'{model}' ran with another definition than the recipe's.") from None
        return self.evaluator.evaluate(model)

    def _reading(self, model: Origin, capability: str, name: str, without: Without = frozenset()) -> Reading:
        self.summary(model)
        return self.evaluator.suite.clusters[capability].reading(name, self.evaluator.results(model), without)

    def readings(
        self, experiment: Experiment, runs: Runs, capability: str, name: str, without: Without = frozenset()
    ) -> list[list[Reading]]:
        for step in (step for seeds in runs for step in seeds):
            self.summary(Origin(step.name))

        def of(model: Origin) -> Reading:
            if capability != OBJECTIVE:
                return self.reading(model, capability, name, without)
            shares = getattr(experiment.settings.design, "objective", {})
            return Reading.blend([self.reading(model, one, name) for one in shares], list(shares.values()))

        return [[of(Origin(experiment.judged(step))) for step in seeds] for seeds in runs]

    def guarded(self, without: Without = frozenset()) -> Iterator[tuple[str, str, float]]:
        """Each guarded capability and reading, with its tolerance."""
        for name, capability in self.recipe.evals.items():
            if guard := capability.guard:
                yield from ((name, reading, guard.allows(reading)) for reading in capability.readings(without))

    def guards(self, step: Step) -> list[Json]:
        """Forgetting against what the step began from."""
        before, found = self.workspace.steps.began_from(step.name), []
        for capability, name, tolerance in self.guarded():
            then, now = (self.reading(model, capability, name) for model in (before, Origin(step.name)))
            forgetting = (then.value - now.value) * (1 if now.higher_is_better else -1)
            figures = {"forgetting": forgetting, "tolerance": tolerance, "holds": forgetting <= tolerance}
            found.append({"capability": capability, "reading": name, "against": str(before), **figures})
        return found

    def _contamination(self, step: TrainStep, control: TrainStep) -> Iterator[str]:
        """Of the sources that the arm has and the control lacks."""
        own, shared = (self.evaluator.lineage.feed_plan(one).shards for one in (step, control))
        for name in sorted(own.keys() - shared.keys()):
            if not self.recipe.sources[name].decontaminate:
                yield f"'{name}' was not scanned for benchmark items"
            for benchmark, count in Corpus(own[name]).manifest["benchmark_overlap"].items():
                yield f"'{name}' lost {count:,} documents that match '{benchmark}', and may hold rewordings too"

    def _targets(self, experiment: Experiment, arm: Arm) -> list[tuple[str, str]]:
        if isinstance(design := experiment.settings.design, Integration) and design.objective:
            return [(OBJECTIVE, design.by)]
        names, without = targets_of(self.recipe, experiment, arm), own_sources(self.recipe, experiment, arm)
        return [(name, reading) for name in names for reading in self.recipe.evals[name].readings(without)]

    def _verdicts_from(self, experiment: Experiment, runs: Runs) -> Iterator[Json]:
        recipe, arms = self.recipe, experiment.arms[1:]
        withouts = [own_sources(recipe, experiment, arm) for arm in arms]
        targets = [self._targets(experiment, arm) for arm in arms]

        scored_sources = {texts.source or "" for one in recipe.evals.values() for texts in one.texts}

        @cache
        def compared(capability: str, name: str, without: Without, count: int) -> tuple[list[list[Reading]], Gains]:
            return (found := self.readings(experiment, runs, capability, name, without)), compare(found, count)

        def of_arm(capability: str, name: str, count: int) -> Json:
            return {"capability": capability, "reading": name} | evidence(
                *compared(capability, name, without & scored_sources, count), number
            )

        for number, (without, own) in enumerate(zip(withouts, targets, strict=True), 1):
            gains = [of_arm(*target, sum(map(len, targets))) for target in own]
            guards = [
                as_forgetting(of_arm(name, reading, len(arms)), most) for name, reading, most in self.guarded(without)
            ]
            verdict, reasons = decide(gains, guards, getattr(experiment.settings.design, "min_gain", 0.0))
            seen = [remark for step in runs[number] for remark in exposure(self.workspace, step.name)]
            if seen and verdict == "keep":
                verdict, reasons = "unclear", ["it may have trained on what it is judged on"]
            flags = [*self._contamination(runs[number][0], runs[0][0]), *seen]
            yield {"verdict": verdict, "reasons": reasons, "targets": gains, "guards": guards, "contamination": flags}

    def verdicts(self, experiment: Experiment) -> dict[str, Json]:
        by_base = {base: list(self._verdicts_from(experiment, runs)) for base, runs in experiment.runs.items()}
        seeds = [step.seed for step in next(iter(experiment.runs.values()))[0]]
        common = {"seeds": seeds, "against": experiment.arms[0].label, "judged_after": experiment.settings.judge_after}
        return {
            arm.label: across_bases({base: found[number] for base, found in by_base.items()}) | arm.facts | common
            for number, arm in enumerate(experiment.arms[1:])
        }
