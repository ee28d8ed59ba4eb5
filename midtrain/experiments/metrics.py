"""Reading the metrics that decisions go by from the stored scores."""

from collections.abc import Iterator
from functools import cache

from evals.stats.metric import Metric
from midtrain.experiments.probe_metrics import probe_metric
from midtrain.scoring.store import NotScored, ScoreStore
from recipes.expand.runs import CheckpointRef, Experiment, TrainRun
from recipes.expand.targets import ProbeTarget
from recipes.schema.experiments import Target
from recipes.schema.recipe import Recipe

Sources = frozenset[str]
ArmRuns = list[list[TrainRun]]
"""An experiment's runs from one base model, as [arms][seeds] with the control first."""


def guarded_metrics(recipe: Recipe, excluded: Sources = frozenset()) -> Iterator[tuple[Target, float]]:
    """Yields each metric of each capability that has a guard, with the forgetting that the guard tolerates."""
    for name, capability in recipe.evals.items():
        for metric, tolerance in capability.tolerances(excluded).items():
            yield Target.single(name, metric), tolerance


def judged_model(experiment: Experiment, run: TrainRun) -> CheckpointRef:
    """Returns the model whose scores stand for a run of an arm: its own, or the one after `judge_after`'s probes."""
    return CheckpointRef(experiment.judged(run))


def experiment_models(experiment: Experiment) -> list[CheckpointRef]:
    """Returns the models of all arms, and after them those that `judge_after` makes of them."""
    trained = [CheckpointRef(run.name) for run in experiment.all_runs]
    judged = [judged_model(experiment, run) for run in experiment.all_runs]
    return list(dict.fromkeys(trained + judged))


class MetricReader:
    """Reads per-item metrics, and raises NotScored for a model that is unfinished, changed or not scored.

    It caches what it reads, so one reader serves one computation of a decision.
    """

    def __init__(self, scores: ScoreStore) -> None:
        self.scores = scores
        self._require_scored = cache(self._raise_if_unscored)
        self._read = cache(self._read_uncached)

    def _raise_if_unscored(self, model: CheckpointRef) -> None:
        if reason := self.scores.why_unscored(model):
            raise NotScored(reason)

    def _read_uncached(self, model: CheckpointRef, capability: str, metric: str, excluded: Sources) -> Metric:
        self._require_scored(model)
        return self.scores.suite.capabilities[capability].metric(metric, self.scores.results(model), excluded)

    def of_model(self, model: CheckpointRef, target: Target, excluded: Sources = frozenset()) -> Metric:
        """Returns a model's value of the target, leaving out the held-out text of the `excluded` sources."""
        if isinstance(target, ProbeTarget):
            self._require_scored(model)
            return probe_metric(self.scores.workspace.layout.stage(model.name), target.metric)
        metrics = [self._read(model, part.name, part.metric, excluded) for part in target.parts]
        return Metric.blend(metrics, list(target.weights.values()))

    def of_arms(
        self, experiment: Experiment, runs: ArmRuns, target: Target, excluded: Sources = frozenset()
    ) -> list[list[Metric]]:
        """Returns the target's value for each of the runs, as [arms][seeds]."""
        for seeds in runs:
            for run in seeds:
                self._require_scored(CheckpointRef(run.name))
        return [[self.of_model(judged_model(experiment, run), target, excluded) for run in seeds] for seeds in runs]
