"""Each metric's signal and noise in each experiment, from the stored scores. Nothing here writes a file."""

import math
import statistics
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from evals.measures.base import Measure
from evals.stats.signal_to_noise import (
    LAST_EVALUATIONS,
    MIN_EVALUATIONS,
    ExperimentSignals,
    MetricSignal,
    noise_along_runs,
    signal_to_noise,
)
from megatron_ext.curves.eval_rows import read_eval_rows, scores_by_path
from midtrain.experiments.metrics import ArmRuns, experiment_models, judged_model
from midtrain.scoring.store import ScoreStore
from midtrain_common.files import digest
from recipes.expand.runs import CheckpointRef, Experiment
from recipes.schema.measures import MeasureConfig


class SignalReader:
    """Reads the figures of the arms that an experiment trained from one model. All of them must be scored."""

    def __init__(self, scores: ScoreStore, experiment: Experiment, runs: ArmRuns) -> None:
        self.scores = scores
        self.models = [[judged_model(experiment, run) for run in seeds] for seeds in runs]
        """[arms][seeds]"""
        self.excluded = [experiment.settings.design.excluded_sources(arm, scores.recipe) for arm in experiment.arms]
        """For each arm, the sources whose held-out text it is not judged on, because it trains on them."""
        self._results = cache(scores.results)
        self._value = cache(self._value_uncached)
        self._scores_by_step = cache(self._scores_by_step_uncached)
        self._measures = {id(measure): measure for measure in scores.suite.measures}

    def metrics(self) -> list[MetricSignal]:
        """Returns the figures of each metric and of each measure that one averages, from the highest ratio."""
        signals = [each for name in self.scores.recipe.evals for each in self._of_capability(name) if each]
        return sorted(signals, key=lambda each: -each.ratio if each.ratio is not None else math.inf)

    def _of_capability(self, name: str) -> Iterator[MetricSignal | None]:
        with_configs = self.scores.suite.capabilities[name].with_configs
        for metric in self.scores.recipe.evals[name].metric_names():
            parts = [(config, measure) for config, measure in with_configs if config.metric_name == metric]
            if len(parts) == 1:
                yield self._signal(name, metric, None, parts)
                continue
            if for_all := [part for part in parts if not any(map(part[0].scores_any_of, self.excluded))]:
                yield self._signal(name, metric, None, for_all)
            for config, measure in parts:
                yield self._signal(name, metric, config.label, [(config, measure)])

    def _signal(
        self, capability: str, metric: str, label: str | None, parts: Sequence[tuple[MeasureConfig, Measure]]
    ) -> MetricSignal | None:
        """Returns the figures of the measures' mean, or None if fewer than two arms have a fair and finite one."""
        values = []
        first_seeds = []
        for models, excluded in zip(self.models, self.excluded, strict=True):
            by_seed = [statistics.fmean(self._value(model, id(measure)) for _, measure in parts) for model in models]
            if np.isfinite(by_seed).all() and not any(config.scores_any_of(excluded) for config, _ in parts):
                values.append(by_seed)
                first_seeds.append(models[0])
        if len(values) < 2:
            return None
        has_one_seed = len(values[0]) == 1
        noise = self._noise_along_runs(first_seeds, [measure for _, measure in parts]) if has_one_seed else None
        figures = signal_to_noise(np.array(values), noise)
        return MetricSignal(capability=capability, reading=metric, measure=label, **dict(figures))

    def _value_uncached(self, model: CheckpointRef, measure_id: int) -> float:
        measure = self._measures[measure_id]
        return measure.metric([measure], self._results(model)).value

    def _scores_by_step_uncached(self, model: CheckpointRef) -> dict[int, dict[str, float]]:
        """Returns each evaluation along a run, with its scores under the digests of what was measured."""
        by_step = {}
        for row in read_eval_rows(self.scores.workspace.layout.stage(model.name)):
            keys = row.get("keys", {})
            by_step[row["step"]] = {keys[path]: score for path, score in scores_by_path(row).items() if path in keys}
        return by_step

    def _curve(self, model: CheckpointRef, measures: Sequence[Measure]) -> dict[int, float]:
        """Returns the measures' mean by step, wherever the run was scored on all of them as they are now."""
        run = self.scores.workspace.runs.by_name[model.name]
        # The training job scores losses in its own precision.
        precisions = dict.fromkeys([self._results(model).model["precision"], run.precision])
        for precision in precisions:
            keys = [digest([measure.key, precision]) for measure in measures]
            rows = {step: row for step, row in self._scores_by_step(model).items() if row.keys() >= {*keys}}
            if rows:
                return {step: statistics.fmean(row[key] for key in keys) for step, row in rows.items()}
        return {}

    def _noise_along_runs(self, models: Sequence[CheckpointRef], measures: Sequence[Measure]) -> float | None:
        """Returns the noise among the last evaluations that the runs share, or None if they have too few."""
        curves = [self._curve(model, measures) for model in models]
        steps = sorted(set.intersection(*map(set, curves)))[-LAST_EVALUATIONS:]
        evaluations = np.array([[curve[step] for step in steps] for curve in curves])
        if len(steps) < MIN_EVALUATIONS or not np.isfinite(evaluations).all():
            return None
        return noise_along_runs(np.array(steps, float), evaluations)


def experiment_signals(scores: ScoreStore) -> list[ExperimentSignals]:
    """Returns the figures of each experiment whose arms are all scored, for each model that it starts from."""
    experiments = scores.workspace.runs.experiments
    if not experiments or not scores.is_readable():
        return []
    return [
        ExperimentSignals(experiment=name, parent=parent, seeds=len(runs[0]), metrics=metrics)
        for name, experiment in experiments.items()
        if not any(map(scores.why_unscored, experiment_models(experiment)))
        for parent, runs in experiment.runs.items()
        if (metrics := SignalReader(scores, experiment, runs).metrics())
    ]
