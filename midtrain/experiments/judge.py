"""Judging the arms that an experiment trained from one base model against its control."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from data_prep.parts.drop_list import held_out_label
from data_prep.shards.dataset import TokenizedDataset
from evals.stats.intervals import Gains, compare
from evals.stats.metric import Metric
from evals.stats.records import BaseVerdict, TargetGain
from evals.stats.verdicts import Ruling, as_forgetting, decide, gain_of_arm, is_shown_above
from midtrain.experiments.base import LossesByModel
from midtrain.experiments.metrics import ArmRuns, MetricReader, Sources, guarded_metrics, judged_model
from midtrain.experiments.word_salad import SaladSources, WordOrderTest
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.exposure import exposure
from recipes.expand.runs import Experiment
from recipes.expand.targets import targets_of
from recipes.schema.experiments import Arm, Target, VerdictDesign
from recipes.schema.mix import MixPoint

ORDER_UNSCORED = "it has yet to be scored on shuffled words, which `run` and `submit` do"


def peak_share(mix: list[MixPoint], source: str) -> float:
    """Returns the largest share of the tokens that a source has at any point of a mix."""
    return max(point.weights.get(source, 0.0) for point in mix)


@dataclass(frozen=True)
class ScopedTarget:
    """One target, with the held-out text that does not count in it. Arms that share both are compared together."""

    target: Target
    excluded: Sources


class ArmJudge:
    """Gives verdicts on the arms of one base. Arms are numbered as in `experiment.arms`, so the control is 0.

    It goes in two rounds. The first uses the recipe's own scores and the sources. Its winners then take the word order
    test, for which they and the control are scored once more.
    """

    def __init__(
        self,
        scores: ScoreStore,
        experiment: Experiment,
        design: VerdictDesign,
        runs: ArmRuns,
        salad_sources: SaladSources,
        all_tested: list[Arm],
    ) -> None:
        """The intervals hold for `all_tested` together: these arms, and those that have another control."""
        self.scores = scores
        self.experiment = experiment
        self.design = design
        self.runs = runs
        self.salad_sources = salad_sources
        self._compare = cache(self._compare_uncached)
        self.workspace = self.scores.workspace
        self.recipe = self.workspace.recipe
        self.reader = MetricReader(self.scores)
        self.scored_sources = {texts.source for capability in self.recipe.evals.values() for texts in capability.texts}
        self.targets = {
            number: targets_of(self.recipe, experiment, arm)
            for number, arm in enumerate(self.experiment.arms[1:], start=1)
        }
        self.arm_count = len(all_tested)
        self.target_count = sum(len(targets_of(self.recipe, experiment, arm)) for arm in all_tested)

    def verdicts(self) -> list[BaseVerdict]:
        """Returns a verdict for each arm after the control. A winner is `unclear` until its second round is scored."""
        verdicts = dict(self._first_round)
        winners = [arm for arm, verdict in verdicts.items() if verdict.verdict == "keep"]
        if self.missing_measures():
            for arm in winners:
                reasons = [*verdicts[arm].reasons, ORDER_UNSCORED]
                verdicts[arm] = verdicts[arm].model_copy(update={"verdict": "unclear", "reasons": reasons})
            return list(verdicts.values())

        word_order = {}
        for scoped, arms in self._winners_by_target().items():
            for arm, gain in zip(arms, self._word_order_test(scoped, arms).gains(), strict=True):
                word_order[arm, scoped.target] = gain
        for arm in winners:
            gains = [
                gain.model_copy(update={"word_order": word_order.get((arm, target))})
                for target, gain in zip(self.targets[arm], verdicts[arm].targets, strict=True)
            ]
            ruling = decide(gains, verdicts[arm].guards, self.design.min_gain)
            verdicts[arm] = verdicts[arm].model_copy(update={"targets": gains, **ruling._asdict()})
        return list(verdicts.values())

    def missing_measures(self) -> LossesByModel:
        """Returns the losses on shuffled words that the second round still lacks."""
        missing: LossesByModel = {}
        for scoped, arms in self._winners_by_target().items():
            for model, losses in self._word_order_test(scoped, arms).missing_measures().items():
                missing.setdefault(model, []).extend(losses)
        return missing

    @cached_property
    def _first_round(self) -> dict[int, BaseVerdict]:
        return {arm: self._first_verdict(arm) for arm in self.targets}

    def _first_verdict(self, arm: int) -> BaseVerdict:
        excluded = self._excluded_sources(arm)
        gains = [self._gain(arm, ScopedTarget(target, excluded), self.target_count) for target in self.targets[arm]]
        guards = [
            as_forgetting(self._gain(arm, ScopedTarget(guarded, excluded), self.arm_count), tolerance)
            for guarded, tolerance in guarded_metrics(self.recipe, excluded)
        ]
        ruling = decide(gains, guards, self.design.min_gain)
        scored_text_read = self._scored_text_read(arm)
        if ruling.verdict == "keep":
            doubts = [f"'{name}' is word salad: its words stand in no order" for name in self._salad_added(arm)]
            if scored_text_read:
                doubts.append("it may have trained on what it is judged on")
            if doubts:
                ruling = Ruling("unclear", doubts)
        return BaseVerdict(
            verdict=ruling.verdict,
            reasons=ruling.reasons,
            targets=gains,
            guards=guards,
            contamination=[*self._contamination_of_sources(arm), *scored_text_read],
        )

    def _excluded_sources(self, arm: int) -> Sources:
        """Returns the design's excluded sources, but only scored ones, so that more arms share a comparison."""
        return self.design.excluded_sources(self.experiment.arms[arm], self.recipe) & self.scored_sources

    def _compare_uncached(self, scoped: ScopedTarget, comparisons: int) -> tuple[list[list[Metric]], Gains]:
        """Returns all runs' metrics, [arms][seeds], and all arms' gains. Seed noise is pooled across the arms."""
        metrics = self.reader.of_arms(self.experiment, self.runs, scoped.target, scoped.excluded)
        return metrics, compare(metrics, comparisons)

    def _gain(self, arm: int, scoped: ScopedTarget, comparisons: int) -> TargetGain:
        """Returns an arm's gain over the control, with an interval that holds for that many comparisons together."""
        metrics, gains = self._compare(scoped, comparisons)
        gain = gain_of_arm(metrics, gains, arm)
        return TargetGain(capability=scoped.target.name, reading=scoped.target.metric, **dict(gain))

    def _salad_added(self, arm: int) -> list[str]:
        """Returns the sources of word salad that reach a larger share in the arm than in the control."""
        arm_mix = self.scores.lineage.recipe_mix(self.runs[arm][0])
        control_mix = self.scores.lineage.recipe_mix(self.runs[0][0])
        sources = sorted({name for point in arm_mix for name in point.weights})
        added = [name for name in sources if peak_share(arm_mix, name) > peak_share(control_mix, name) + 1e-9]
        return self.salad_sources.among(added, control_mix)

    def _scored_text_read(self, arm: int) -> list[str]:
        """Returns sentences on text under `evals` that the arm's runs trained on before it came to be scored."""
        unscored = {held_out_label(name) for name in self.recipe.sources if name not in self.scored_sources}
        return [sentence for run in self.runs[arm] for sentence in exposure(self.workspace, run.name, unscored)]

    def _contamination_of_sources(self, arm: int) -> Iterator[str]:
        """Yields sentences on benchmark items in the sources that the arm has and the control lacks."""
        arm_shards = self.scores.lineage.loader_config(self.runs[arm][0]).shards
        control_shards = self.scores.lineage.loader_config(self.runs[0][0]).shards
        for name in sorted(arm_shards.keys() - control_shards.keys()):
            if not self.recipe.sources[name].decontaminate:
                yield f"'{name}' was not scanned for benchmark items"
            for benchmark, count in TokenizedDataset(arm_shards[name]).manifest.benchmark_overlap.items():
                yield f"'{name}' lost {count:,} documents that match '{benchmark}', and may hold rewordings too"

    def _winners_by_target(self) -> dict[ScopedTarget, list[int]]:
        """Returns the first round's winners, by each loss in which they are shown to gain."""
        winners: dict[ScopedTarget, list[int]] = {}
        for arm, verdict in self._first_round.items():
            if verdict.verdict != "keep":
                continue
            for target, gain in zip(self.targets[arm], verdict.targets, strict=True):
                if target.loss_weights and is_shown_above(gain, self.design.min_gain):
                    winners.setdefault(ScopedTarget(target, self._excluded_sources(arm)), []).append(arm)
        return winners

    def _word_order_test(self, scoped: ScopedTarget, arms: list[int]) -> WordOrderTest:
        models = [[judged_model(self.experiment, run) for run in self.runs[arm]] for arm in (0, *arms)]
        return WordOrderTest(self.scores, scoped.target.loss_weights, scoped.excluded, models)
