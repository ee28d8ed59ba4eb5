"""Judging an experiment's arms against its control, and stages against their guards."""

from collections.abc import Iterator
from functools import cache

from data_prep.build.matches import held_out_label
from data_prep.shards.dataset import TokenizedDataset
from evals.stats.intervals import Gains, compare
from evals.stats.metric import Metric
from evals.stats.verdicts import ORDER_UNSCORED, across_bases, as_forgetting, decide, evidence, is_gain_shown
from midtrain.experiments.word_salad import SaladTests
from midtrain.graph.evaluate import Evaluator, NotScored
from midtrain.workdir.changes import check_or_amend, is_finished
from midtrain.workdir.exposure import exposure
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.expand.arms import Arm
from recipes.expand.runs import CheckpointRef, Experiment, Run, TrainRun
from recipes.expand.targets import own_sources, targets_of
from recipes.schema.experiments import Integration

OBJECTIVE = "the objective's"
"""No capability can have this name."""
Without = frozenset[str]
Runs = list[list[TrainRun]]


def min_gain_of(experiment: Experiment) -> float:
    return getattr(experiment.settings.design, "min_gain", 0.0)


def objective_of(experiment: Experiment) -> dict[str, float]:
    return getattr(experiment.settings.design, "objective", {})


class Judge:
    def __init__(self, evaluator: Evaluator) -> None:
        """It reads scores, and raises NotScored where one is missing or stale.

        All that it scores itself, if the evaluator has ranks, is shuffled words: only the verdicts say who needs that.
        """
        self.salad = SaladTests(evaluator)
        self.evaluator = Evaluator(evaluator.lineage, None)
        self.evaluator.suite = evaluator.suite
        self.workspace, self.recipe, self.steps = evaluator.workspace, evaluator.recipe, evaluator.lineage.steps
        self.summary, self.reading = cache(self._summary), cache(self._reading)

    def _summary(self, model: CheckpointRef) -> Json:
        if step := self.steps.get(model.name):
            if not (model.step or is_finished(self.workspace, step)):
                raise NotScored(f"'{model}' has not finished.")
            try:
                check_or_amend(self.evaluator.lineage, step, amend=False)
            except MidtrainError:
                raise NotScored(f"'{model}' ran with another definition than the recipe's.") from None
        return self.evaluator.evaluate(model)

    def _reading(self, model: CheckpointRef, capability: str, name: str, without: Without = frozenset()) -> Metric:
        self.summary(model)
        return self.evaluator.suite.clusters[capability].reading(name, self.evaluator.results(model), without)

    def readings(
        self, experiment: Experiment, runs: Runs, capability: str, name: str, without: Without = frozenset()
    ) -> list[list[Metric]]:
        for step in (step for seeds in runs for step in seeds):
            self.summary(CheckpointRef(step.name))

        def of(model: CheckpointRef) -> Metric:
            if capability != OBJECTIVE:
                return self.reading(model, capability, name, without)
            shares = objective_of(experiment)
            return Metric.blend([self.reading(model, one, name) for one in shares], list(shares.values()))

        return [[of(CheckpointRef(experiment.judged(step))) for step in seeds] for seeds in runs]

    def guarded(self, without: Without = frozenset()) -> Iterator[tuple[str, str, float]]:
        """Each guarded capability and reading, with its tolerance."""
        for name, capability in self.recipe.evals.items():
            if guard := capability.guard:
                yield from ((name, reading, guard.allows(reading)) for reading in capability.readings(without))

    def guards(self, step: Run) -> list[Json]:
        """Forgetting against what the step began from."""
        before, found = self.workspace.steps.began_from(step.name), []
        for capability, name, tolerance in self.guarded():
            then, now = (self.reading(model, capability, name) for model in (before, CheckpointRef(step.name)))
            forgetting = (then.value - now.value) * (1 if now.higher_is_better else -1)
            figures = {"forgetting": forgetting, "tolerance": tolerance, "holds": forgetting <= tolerance}
            found.append({"capability": capability, "reading": name, "against": str(before), **figures})
        return found

    def _contamination(self, step: TrainRun, control: TrainRun) -> Iterator[str]:
        """Of the sources that the arm has and the control lacks."""
        own, shared = (self.evaluator.lineage.feed_plan(one).shards for one in (step, control))
        for name in sorted(own.keys() - shared.keys()):
            if not self.recipe.sources[name].decontaminate:
                yield f"'{name}' was not scanned for benchmark items"
            for benchmark, count in TokenizedDataset(own[name]).manifest["benchmark_overlap"].items():
                yield f"'{name}' lost {count:,} documents that match '{benchmark}', and may hold rewordings too"

    def _targets(self, experiment: Experiment, arm: Arm) -> list[tuple[str, str]]:
        if isinstance(design := experiment.settings.design, Integration) and design.objective:
            return [(OBJECTIVE, design.by)]
        names, without = targets_of(self.recipe, experiment, arm), own_sources(self.recipe, experiment, arm)
        return [(name, reading) for name in names for reading in self.recipe.evals[name].readings(without)]

    def _add_word_order(self, experiment: Experiment, runs: Runs, winners: dict[int, Json]) -> None:
        """To each loss in which one of those arms, given by number, is shown to gain."""
        by_items: dict[tuple[str, Without], dict[int, Json]] = {}
        for number, found in winners.items():
            without = self._scored_own_sources(experiment, experiment.arms[number])
            for target in found["targets"]:
                if target["reading"] == "loss" and is_gain_shown(target, min_gain_of(experiment)):
                    by_items.setdefault((target["capability"], without), {})[number] = target
        for (capability, without), targets in by_items.items():
            shares = objective_of(experiment) if capability == OBJECTIVE else {capability: 1.0}
            models = [[CheckpointRef(experiment.judged(step)) for step in runs[number]] for number in (0, *targets)]
            for target, contrast in zip(targets.values(), self.salad.contrast(models, shares, without), strict=False):
                target["word_order"] = contrast

    def _scored_own_sources(self, experiment: Experiment, arm: Arm) -> Without:
        scored = {texts.source for one in self.recipe.evals.values() for texts in one.texts}
        return own_sources(self.recipe, experiment, arm) & scored

    def _evidence(self, experiment: Experiment, runs: Runs) -> Iterator[Json]:
        """For each arm after the control, its gains and its forgetting."""
        arms = experiment.arms[1:]
        targets = [self._targets(experiment, arm) for arm in arms]

        @cache
        def compared(capability: str, name: str, without: Without, count: int) -> tuple[list[list[Metric]], Gains]:
            return (found := self.readings(experiment, runs, capability, name, without)), compare(found, count)

        def of_arm(capability: str, name: str, count: int) -> Json:
            readings, gains = compared(capability, name, without, count)
            return {"capability": capability, "reading": name} | evidence(readings, gains, number)

        for number, own in enumerate(targets, 1):
            without = self._scored_own_sources(experiment, experiment.arms[number])
            gains = [of_arm(*target, sum(map(len, targets))) for target in own]
            guards = [
                as_forgetting(of_arm(name, reading, len(arms)), most) for name, reading, most in self.guarded(without)
            ]
            yield {"targets": gains, "guards": guards}

    def _verdicts_from(self, experiment: Experiment, runs: Runs) -> list[Json]:
        def decided(figures: Json) -> Json:
            verdict, reasons = decide(figures["targets"], figures["guards"], min_gain_of(experiment))
            return {"verdict": verdict, "reasons": reasons}

        judged = {texts.source for capability in self.recipe.evals.values() for texts in capability.texts}
        found, unjudged = {}, {held_out_label(name) for name in self.recipe.sources if name not in judged}
        for number, figures in enumerate(self._evidence(experiment, runs), 1):
            step, control, outcome = runs[number][0], runs[0][0], decided(figures)
            seen = [remark for one in runs[number] for remark in exposure(self.workspace, one.name, unjudged)]
            if outcome["verdict"] == "keep":
                salad = self.salad.salad_added(step, control)
                doubts = [f"'{name}' is word salad: its words stand in no order" for name in salad]
                doubts += ["it may have trained on what it is judged on"] if seen else []
                outcome = {"verdict": "unclear", "reasons": doubts} if doubts else outcome
            found[number] = outcome | figures | {"contamination": [*self._contamination(step, control), *seen]}
        winners = {number: one for number, one in found.items() if one["verdict"] == "keep"}
        is_scored = True
        try:
            self._add_word_order(experiment, runs, winners)
        except NotScored:
            is_scored = False
        for one in winners.values():
            one |= decided(one)
            if not is_scored:
                one |= {"verdict": "unclear", "reasons": [*one["reasons"], ORDER_UNSCORED]}
        return list(found.values())

    def awaits_shuffled_scores(self, experiment: Experiment) -> bool:
        """Whether every run is scored, and a winner still lacks the scores for the second test of word salad."""
        try:
            found = [one for runs in experiment.runs.values() for one in self._verdicts_from(experiment, runs)]
        except NotScored:
            return False
        return any(ORDER_UNSCORED in one["reasons"] for one in found)

    def verdicts(self, experiment: Experiment) -> dict[str, Json]:
        by_base = {base: self._verdicts_from(experiment, runs) for base, runs in experiment.runs.items()}
        seeds = [step.seed for step in next(iter(experiment.runs.values()))[0]]
        common = {"seeds": seeds, "against": experiment.arms[0].label, "judged_after": experiment.settings.judge_after}
        return {
            arm.label: across_bases({base: found[number] for base, found in by_base.items()}) | arm.facts | common
            for number, arm in enumerate(experiment.arms[1:])
        }
