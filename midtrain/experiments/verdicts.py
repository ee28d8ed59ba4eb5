"""The decision of a microanneal, an integration test or a sweep: a verdict on each arm."""

from pathlib import Path

from evals.stats.records import BaseVerdict, Verdict
from evals.stats.verdicts import across_bases
from midtrain.experiments.base import Decision, LossesByModel
from midtrain.experiments.judge import ArmJudge
from midtrain.experiments.metrics import experiment_models
from midtrain.experiments.word_salad import SaladSources
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import FORMAT, Json
from recipes.expand.runs import CheckpointRef, Experiment
from recipes.schema.experiments import Arm, VerdictDesign


class VerdictsDecision(Decision[dict[str, Verdict]]):
    """The verdicts on an experiment's arms, by label. A control has none."""

    def __init__(self, workspace: Workspace, name: str, design: VerdictDesign, salad_sources: SaladSources) -> None:
        super().__init__(workspace, name)
        self.experiment = workspace.runs.experiments[name]
        self.design = design
        self.salad_sources = salad_sources

    @property
    def path(self) -> Path:
        return self.workspace.layout.verdicts(self.name)

    def _judges(self, scores: ScoreStore, comparison: Experiment) -> dict[str, ArmJudge]:
        """Returns a judge of one control's arms for each base model."""
        return {
            base: ArmJudge(scores, comparison, self.design, runs, self.salad_sources, self.experiment.tested_arms)
            for base, runs in comparison.runs.items()
        }

    def models(self) -> list[CheckpointRef]:
        return experiment_models(self.experiment)

    def missing_measures(self, scores: ScoreStore) -> LossesByModel:
        """Returns the winners' and the controls' losses on shuffled words that are not scored yet."""
        missing: LossesByModel = {}
        if not self.waiting_for(scores):
            for comparison in self.experiment.comparisons:
                for judge in self._judges(scores, comparison).values():
                    missing |= judge.missing_measures()
        return missing

    def decide(self, scores: ScoreStore) -> dict[str, Verdict]:
        by_label = {}
        for comparison in self.experiment.comparisons:
            by_base = {base: judge.verdicts() for base, judge in self._judges(scores, comparison).items()}
            for index, arm in enumerate(comparison.arms[1:]):
                of_arm = {base: verdicts[index] for base, verdicts in by_base.items()}
                by_label[arm.label] = self._over_bases(arm, of_arm)
        return {arm.label: by_label[arm.label] for arm in self.experiment.tested_arms}

    def _over_bases(self, arm: Arm, by_base: dict[str, BaseVerdict]) -> Verdict:
        """Returns the first base's evidence under the ruling of all bases, with the facts that describe the arm."""
        first_base = next(iter(by_base))
        first = by_base[first_base]
        ruling = across_bases(by_base)
        has_several_bases = len(by_base) > 1
        outcomes = {verdict.verdict for verdict in by_base.values()}
        control_runs = self.experiment.runs[first_base][0]
        return Verdict(
            verdict=ruling.verdict,
            reasons=ruling.reasons,
            targets=first.targets,
            guards=first.guards,
            contamination=first.contamination,
            bases_agree=len(outcomes) == 1 if has_several_bases else None,
            by_base=by_base if has_several_bases else {},
            data=arm.data,
            start=arm.start,
            share=arm.share,
            seeds=[run.seed for run in control_runs],
            against=arm.control or self.experiment.arms[0].label,
            judged_after=self.experiment.settings.judge_after,
        )

    def file_content(self, result: dict[str, Verdict]) -> Json:
        # Each entry carries the format, because "format" could be a candidate's name.
        return {label: {"format": FORMAT, **verdict.to_json()} for label, verdict in result.items()}
