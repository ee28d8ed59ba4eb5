"""Scoring a run's models, and holding long-context stages to their gates."""

import statistics
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from data_prep.batches import Row
from evals.measure import Measure, Score, take
from evals.probes import ProbeSet
from evals.suite import Suite, update
from megatron_ext.formats.checkpoint import Checkpoint, open_checkpoint
from megatron_ext.jobs import Blend, ScoreJob
from megatron_ext.ranks import Ranks
from midtrain.console import activity
from midtrain.definitions import identity_of
from midtrain.lineage import Lineage
from midtrain.pins import read_pin
from midtrain.workspace import Workspace
from recipes.errors import MidtrainError, about
from recipes.evals import Probes
from recipes.schema import TrainStage
from recipes.steps import BASE, Origin, Step, TrainStep
from recipes.storage import Json, digest, read_json
from recipes.training import Execution


class NotScored(MidtrainError):
    """A score that is missing, asked for where no ranks run."""


def before_growth(workspace: Workspace, step: TrainStep) -> Origin:
    """What a gate compares with. Comparing each stage with its parent would let small losses add up."""
    origin = step.parent
    while isinstance(parent := workspace.steps.by_name.get(origin.name), TrainStep) and parent.settings.rope:
        origin = parent.parent
    return origin


def scorer(ranks: Ranks | None, execution: Execution, label: str, model: Callable[[], Checkpoint | Blend]) -> Score:
    def score(rows: list[Row]) -> list[np.ndarray]:
        if not ranks:
            raise NotScored(f"'{label}' is not scored yet. Submit again.")
        with activity(f"{label}: scoring") as shown:
            return ranks.run(ScoreJob(model(), execution, rows), shown)

    return score


class Evaluator:
    def __init__(self, lineage: Lineage, ranks: Ranks | None) -> None:
        self.lineage, self.workspace, self.recipe, self.ranks = lineage, lineage.workspace, lineage.recipe, ranks
        self.execution = self.recipe.train.for_scoring()
        self.scored = False

    @cached_property
    def suite(self) -> Suite:
        lengths = [stage.seq_len for stage in self.recipe.stages.values() if isinstance(stage, TrainStage)]
        shards = {name: self.workspace.shards(name) for name in self.recipe.sources}
        length = min([self.workspace.base.architecture.max_length, *lengths])
        return Suite(shards, self.recipe.evals, self.workspace.tokenizer, length)

    def _model(self, origin: Origin) -> tuple[Json, Score]:
        """A finished stage is scored by its export, which is what will be served."""

        def model() -> Checkpoint:
            if origin.name == BASE or origin.step:
                return self.lineage.checkpoint(origin)
            return open_checkpoint(self.workspace.stage_folder(origin.name) / "hf")

        pin = read_pin(self.workspace, origin.name)
        weights = digest([identity_of(self.lineage, origin), origin.step, [*pin.mixes] if pin else []])
        key = {"weights": weights, "precision": self.execution.precision}
        return key, scorer(self.ranks, self.execution, str(origin), model)

    def evaluate(self, origin: Origin) -> Json:
        path: Path = self.workspace.evals_path(origin)
        self.scored |= self.suite.evaluate(path, *self._model(origin))
        return read_json(path)

    def blend_loss(self, label: str, blend: Blend) -> float:
        """The mean of the sources' held-out losses. The texts under `evals` play no part in choosing a model."""
        score, measures = scorer(self.ranks, self.execution, label, lambda: blend), self.suite.held_out.values()
        return statistics.fmean(found["loss"] for found in take(list(measures), score))

    def check_possible(self, steps: list[Step]) -> None:
        held_out = self.suite.held_out
        for step in steps:
            with about(f"stages.{step.stage}"):
                if isinstance(step, TrainStep):
                    self._needles(step)
                    needs_held_out = step.settings.gate and step.settings.gate.short_loss is not None
                else:
                    needs_held_out = step.settings.select == "greedy"
                if needs_held_out and not held_out:
                    raise MidtrainError(
                        "it is judged on held-out loss, and nothing is held out. Set data.holdout_tokens."
                    )

    def _needles(self, step: TrainStep) -> list[Measure]:
        if not step.settings.gate or step.settings.gate.retrieval is None:
            return []
        return [ProbeSet(Probes(lengths=[step.settings.seq_len], tasks=["needle"]), self.workspace.tokenizer)]

    def gate_failures(self, step: Step) -> list[str]:
        if not isinstance(step, TrainStep) or not (gate := step.settings.gate):
            return []
        failures = []
        if gate.short_loss is not None:
            reference = before_growth(self.workspace, step)
            before, after = (self.evaluate(origin)["heldout_loss"] for origin in (reference, Origin(step.name)))
            failures += [
                f"its short-context loss on '{name}' is {after[name] - loss:.3f} above that of '{reference}', and "
                f"gate.short_loss allows {gate.short_loss:g}"
                for name, loss in before.items()
                if not after[name] - loss <= gate.short_loss
            ]
        if gate.retrieval is not None:
            path, needles = self.workspace.stage_folder(step.name) / "gate.json", self._needles(step)
            key, score = self._model(Origin(step.name))
            self.scored |= update(
                path, key, needles, score, lambda result: {"retrieval": result(needles[0])["accuracy"]}
            )
            if (found := read_json(path)["retrieval"]) < gate.retrieval:
                failures.append(f"it finds {found:.0%} of needles, and gate.retrieval asks for {gate.retrieval:.0%}")
        return failures
