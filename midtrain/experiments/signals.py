"""Each metric's signal and noise in each experiment, from the stored scores. Nothing here writes a file."""

import math
import statistics
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from evals.measures.base import Measure
from evals.stats.signal_to_noise import ExperimentSignals, MetricSignal, signal_to_noise
from midtrain.experiments.metrics import ArmRuns, experiment_models, judged_model
from midtrain.experiments.probe_metrics import probe_metric
from midtrain.experiments.probes import target_loss
from midtrain.scoring.store import ScoreStore
from recipes.expand.runs import CheckpointRef, Experiment, TrainRun
from recipes.schema.measures import MeasureConfig
from recipes.schema.probes import Sft


class SignalReader:
    """Reads the figures of the arms that an experiment trained from one model. All of them must be scored."""

    def __init__(self, scores: ScoreStore, experiment: Experiment, runs: ArmRuns) -> None:
        self.scores = scores
        self.models = [[judged_model(experiment, run) for run in seeds] for seeds in runs]
        """[arms][seeds]"""
        self.probes = experiment.probes
        self.excluded = [experiment.settings.design.excluded_sources(arm, scores.recipe) for arm in experiment.arms]
        """For each arm, the sources whose held-out text it is not judged on, because it trains on them."""
        self._results = cache(scores.results)
        self._value = cache(self._value_uncached)
        self._measures = {id(measure): measure for measure in scores.suite.measures}

    def metrics(self) -> list[MetricSignal]:
        """Returns the figures of each metric and of each measure that one averages, from the highest ratio."""
        signals = [each for name in self.scores.recipe.evals for each in self._of_capability(name) if each]
        signals += self._of_probes()
        return sorted(signals, key=lambda each: -each.ratio if each.ratio is not None else math.inf)

    def _of_probes(self) -> Iterator[MetricSignal]:
        """Yields the figures of what each probe of the chain measures itself, from the last probe to the first."""
        training = self.scores.workspace.runs.training
        names = [[model.name for model in seeds] for seeds in self.models]
        for probe in reversed(self.probes):
            runs = [[training[name] for name in seeds] for seeds in names]
            figures = [[self._probe_figures(run) for run in seeds] for seeds in runs]
            for metric in figures[0][0]:
                values = np.array([[each[metric] for each in seeds] for seeds in figures], float)
                values = values[np.isfinite(values).all(1)]
                if len(values) > 1:
                    yield MetricSignal(capability=probe, reading=metric, **dict(signal_to_noise(values)))
            names = [[run.parent.name for run in seeds] for seeds in runs]

    def _probe_figures(self, run: TrainRun) -> dict[str, float | None]:
        assert run.probe
        if isinstance(run.probe, Sft):
            # Only the chain's last model is sure to be scored.
            is_unscored = self.scores.why_unscored(CheckpointRef(run.name))
            return {"target loss": None if is_unscored else target_loss(self.scores, run)}
        folder = self.scores.workspace.layout.stage(run.name)
        return {metric: probe_metric(folder, metric).value for metric in run.probe.TARGETS}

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
        for models, excluded in zip(self.models, self.excluded, strict=True):
            by_seed = [statistics.fmean(self._value(model, id(measure)) for _, measure in parts) for model in models]
            if np.isfinite(by_seed).all() and not any(config.scores_any_of(excluded) for config, _ in parts):
                values.append(by_seed)
        if len(values) < 2:
            return None
        figures = signal_to_noise(np.array(values))
        return MetricSignal(capability=capability, reading=metric, measure=label, **dict(figures))

    def _value_uncached(self, model: CheckpointRef, measure_id: int) -> float:
        measure = self._measures[measure_id]
        return measure.metric([measure], self._results(model)).value


def experiment_signals(scores: ScoreStore) -> list[ExperimentSignals]:
    """Returns the figures of each experiment whose arms are all scored, for each model that it starts from.

    Arms that have different controls are never compared, so what sets them apart is no signal.
    """
    experiments = scores.workspace.runs.experiments
    if not experiments or not scores.is_readable():
        return []
    return [
        ExperimentSignals(
            experiment=name,
            parent=parent,
            start=comparison.arms[0].start if comparison is not experiment else None,
            seeds=len(runs[0]),
            metrics=metrics,
        )
        for name, experiment in experiments.items()
        if not any(map(scores.why_unscored, experiment_models(experiment)))
        for comparison in experiment.comparisons
        for parent, runs in comparison.runs.items()
        if (metrics := SignalReader(scores, comparison, runs).metrics())
    ]
