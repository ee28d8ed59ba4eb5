"""The decision on whether a run has forgotten more than the recipe's guards allow."""

from pathlib import Path

from evals.stats.records import GuardCheck
from midtrain.experiments.base import Decision
from midtrain.experiments.metrics import MetricReader, guarded_metrics
from midtrain.scoring.store import ScoreStore
from midtrain_common.files import FORMAT, Json
from recipes.expand.runs import CheckpointRef


class GuardsDecision(Decision[list[GuardCheck]]):
    """A run's forgetting in each guarded metric, against the model that it began from. With no guard, it is empty."""

    @property
    def path(self) -> Path:
        return self.workspace.layout.guards(self.name)

    def _reference(self) -> CheckpointRef:
        reference = self.workspace.runs.began_from(self.name)
        assert reference, "Only a base began from nothing, and a base is no run."
        return reference

    def models(self) -> list[CheckpointRef]:
        has_guards = any(guarded_metrics(self.workspace.recipe))
        return [self._reference(), CheckpointRef(self.name)] if has_guards else []

    def decide(self, scores: ScoreStore) -> list[GuardCheck]:
        reader = MetricReader(scores)
        reference = self._reference()
        checks = []
        for guarded, tolerance in guarded_metrics(self.workspace.recipe):
            before = reader.of_model(reference, guarded)
            after = reader.of_model(CheckpointRef(self.name), guarded)
            forgetting = before.value - after.value if after.higher_is_better else after.value - before.value
            checks.append(
                GuardCheck(
                    capability=guarded.name,
                    reading=guarded.metric,
                    against=str(reference),
                    forgetting=forgetting,
                    tolerance=tolerance,
                    holds=forgetting <= tolerance,
                )
            )
        return checks

    def file_content(self, result: list[GuardCheck]) -> Json | None:
        return {"format": FORMAT, "guards": [check.to_json() for check in result]} if result else None
