"""Judging a run's final model against its `gate`. It goes by the stored scores, and by no saved decision."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from evals.measures.probes import ProbeSet
from evals.stats.metric import Metric
from evals.stats.records import Record
from midtrain.experiments.guards import GuardsDecision
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.stage_record import has_results
from midtrain.workdir.steering.amendments import can_change_course
from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.run_graph import RunGraph
from recipes.expand.runs import CheckpointRef, Run
from recipes.schema.evals import Gate, Threshold
from recipes.schema.measures import Probes


class GateCheck(Record):
    """One figure against one limit of a gate: an entry under `checks` in `gate.json`."""

    label: str
    value: float
    limit: str
    """Such as "at most 0.05"."""
    holds: bool

    @staticmethod
    def at_least(label: str, value: float, limit: float) -> "GateCheck":
        holds = math.isfinite(value) and value >= limit
        return GateCheck(label=label, value=value, limit=f"at least {limit:g}", holds=holds)

    @staticmethod
    def at_most(label: str, value: float, limit: float) -> "GateCheck":
        holds = math.isfinite(value) and value <= limit
        return GateCheck(label=label, value=value, limit=f"at most {limit:g}", holds=holds)


@dataclass(frozen=True)
class GateState:
    """Where a gate stands under the recipe as it is now."""

    state: Literal["passed", "failed", "waiting"]
    checks: list[GateCheck]
    """Empty while it waits for scores."""
    held_back: list[str]
    """The stages that cannot start or go on before it has passed."""
    message: str | None
    """What the user must know: that it failed, or that a stage has begun although it is not judged."""


def before_extension(runs: RunGraph, model: CheckpointRef) -> CheckpointRef:
    """The model itself, or its last ancestor before any change to RoPE.

    Comparing each stage of a context extension with its parent would let small losses add up.
    """
    while (ancestor := runs.training.get(model.name)) and ancestor.settings.rope:
        model = ancestor.parent
    return model


def reference_models(runs: RunGraph, run: Run) -> list[CheckpointRef]:
    """The models that a run's gate compares it with. They must be scored too."""
    if not (gate := run.gate):
        return []
    origin = run.baseline(runs.began_from)
    models = [origin] if gate.guards or any(threshold.is_relative for threshold in gate.scores) else []
    if gate.short_loss is not None:
        models.append(before_extension(runs, origin))
    return list(dict.fromkeys(models))


class GateJudge:
    """Judges one run's gate. It scores nothing and writes nothing."""

    def __init__(self, scores: ScoreStore, run: Run, gate: Gate) -> None:
        self.scores = scores
        self.workspace = scores.workspace
        self.run = run
        self.gate = gate
        self.model = CheckpointRef(run.name)
        self.origin = run.baseline(self.workspace.runs.began_from)

    @cached_property
    def needles(self) -> ProbeSet | None:
        """The needle probes at the run's sequence length, or a soup's context length, if the gate asks for them."""
        if self.gate.retrieval is None:
            return None
        training = self.workspace.runs.training.get(self.run.name)
        length = training.settings.seq_len if training else self.scores.lineage.architecture(self.run.name).max_length
        with error_context(f"stages.{self.run.stage}"):
            return ProbeSet(Probes(lengths=[length], tasks=["needle"]), self.workspace.tokenizer)

    def waiting_for(self) -> str | None:
        """A sentence on the first score that is missing or stale, or None if the gate can be judged."""
        if not is_finished(self.workspace, self.run):
            return f"'{self.model}' has not finished."
        if not self.scores.can_look_up():
            return "The sources are not prepared as the recipe has them."
        for model in (self.model, *reference_models(self.workspace.runs, self.run)):
            if reason := self.scores.why_unscored(model):
                return reason
        if self.needles and self.scores.results(self.model).missing([self.needles]):
            return f"'{self.model}' is not scored on needles yet."
        return None

    def state(self) -> GateState:
        if reason := self.waiting_for():
            return self.waiting(reason)
        checks = list(self._checks())
        failures = [
            f"{check.label} is {check.value:.4g}, and must be {check.limit}" for check in checks if not check.holds
        ]
        if not failures:
            return GateState("passed", checks, [], None)
        message = f"'{self.model}' did not pass its gate, so nothing starts from it: {'; '.join(failures)}."
        followers = self._followers()
        if followers:
            message += f" That holds back {stage_list(followers)}."
        if begun := self._begun(followers):
            message += f" {begun} had already begun. What exists of that is kept, and goes no further."
        lengthen = "Give it more tokens with --amend, change it" if can_change_course(self.run) else "Change the stage"
        message += f" {lengthen} with --restart {self.run.stage}, or relax the gate."
        return GateState("failed", checks, stages_of(followers), message)

    def waiting(self, reason: str) -> GateState:
        followers = self._followers()
        message = None
        if is_finished(self.workspace, self.run) and (begun := self._begun(followers)):
            message = (
                f"The gate of '{self.model}' is not judged as it is now, and {begun} has already begun from it. "
                f"{reason} `run` or `submit` judges it."
            )
        return GateState("waiting", [], stages_of(followers), message)

    def _followers(self) -> list[Run]:
        return [run for run in self.workspace.runs.with_descendants([self.run.name]) if run.name != self.run.name]

    def _begun(self, followers: list[Run]) -> str:
        return stage_list([run for run in followers if has_results(self.workspace.layout, run.name)])

    def _checks(self) -> Iterator[GateCheck]:
        gate = self.gate
        if guarded := gate.guarded(self.scores.recipe.evals):
            for guard in GuardsDecision(self.workspace, self.run.name).decide(self.scores):
                if guard.capability in guarded:
                    label = f"the forgetting in {guard.label} against '{guard.against}'"
                    yield GateCheck.at_most(label, guard.forgetting, guard.tolerance)
        for threshold in gate.scores:
            yield from self._threshold_checks(threshold)
        if gate.short_loss is not None:
            reference = before_extension(self.workspace.runs, self.origin)
            after = self.scores.summary(self.model)["heldout_loss"]
            for source, loss in self.scores.summary(reference)["heldout_loss"].items():
                label = f"the rise of its short-context loss on '{source}' above that of '{reference}'"
                yield GateCheck.at_most(label, after[source] - loss, gate.short_loss)
        if self.needles and gate.retrieval is not None:
            yield GateCheck.at_least("the share of needles that it finds", self.retrieval(), gate.retrieval)

    def retrieval(self) -> float:
        assert self.needles, "The gate does not ask for retrieval."
        return self.scores.results(self.model)[self.needles]["accuracy"]

    def _threshold_checks(self, threshold: Threshold) -> Iterator[GateCheck]:
        before = self._metrics(threshold, self.origin) if threshold.is_relative else {}
        for label, metric in self._metrics(threshold, self.model).items():
            if threshold.min is not None:
                yield GateCheck.at_least(label, metric.value, threshold.min)
            if threshold.max is not None:
                yield GateCheck.at_most(label, metric.value, threshold.max)
            if not threshold.is_relative:
                continue
            rise = metric.value - before[label].value
            gain = rise if metric.higher_is_better else -rise
            if threshold.min_gain is not None:
                yield GateCheck.at_least(f"the gain in {label} over '{self.origin}'", gain, threshold.min_gain)
            if threshold.tolerance is not None:
                yield GateCheck.at_most(
                    f"the forgetting in {label} against '{self.origin}'", -gain, threshold.tolerance
                )

    def _metrics(self, threshold: Threshold, model: CheckpointRef) -> dict[str, Metric]:
        """A model's figures that the threshold applies to, by label. Only a bucket has several."""
        suite = self.scores.suite
        results = self.scores.results(model)
        if not threshold.capability:
            losses = {name: suite.held_out[name] for name in self.held_out_sources(threshold)}
            return {f"the held-out loss on '{name}'": loss.metric([loss], results) for name, loss in losses.items()}
        configs = threshold.configs(self.scores.recipe.evals)
        measures = [
            measure for config, measure in suite.capabilities[threshold.capability].with_configs if config in configs
        ]
        label = " ".join(filter(None, [threshold.capability, configs[0].metric_name, threshold.measure]))
        return {label: measures[0].metric(measures, results)}

    def held_out_sources(self, threshold: Threshold) -> list[str]:
        """The sources whose held-out loss a threshold applies to. Refuses one that has no held-out documents."""
        sources = self.scores.recipe.members([threshold.heldout]) if threshold.heldout else []
        for name in sources:
            if name not in self.scores.suite.held_out:
                raise MidtrainError(
                    f"stages.{self.run.stage}.gate: source '{name}' has no held-out documents. "
                    "Check data.holdout_tokens."
                )
        return sources


def stages_of(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(run.stage for run in runs))


def stage_list(runs: list[Run]) -> str:
    return ", ".join(f"'{stage}'" for stage in stages_of(runs))


def gate_states(scores: ScoreStore) -> dict[str, GateState]:
    """The state of each run's gate, for display. One whose inputs are out of reach is waiting."""
    states = {}
    for name, run in scores.workspace.runs.by_name.items():
        if run.gate:
            judge = GateJudge(scores, run, run.gate)
            try:
                states[name] = judge.state()
            except MidtrainError as error:
                states[name] = judge.waiting(str(error))
    return states
