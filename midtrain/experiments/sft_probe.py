"""The results of an SFT probe: how well each model takes the same short fine-tuning."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from evals.stats.records import ProbeResult
from midtrain.experiments.base import Decision
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import FORMAT, Json
from midtrain_common.spares import read_json_or_spare
from recipes.expand.runs import CheckpointRef
from recipes.schema.experiments import Sft


def mean_loss(loss_by_source: Mapping[str, float], sources: list[str]) -> float | None:
    """Returns the mean held-out loss of those sources, or None if none of them has held-out text."""
    losses = [loss for name, loss in loss_by_source.items() if name in sources]
    return statistics.fmean(losses) if losses else None


class ProbeDecision(Decision[dict[str, ProbeResult]]):
    """The losses before and after an SFT stage, by the name of the model that was tuned."""

    def __init__(self, workspace: Workspace, name: str, design: Sft) -> None:
        super().__init__(workspace, name)
        self.design = design
        self.tuned_by_parent = {run.origins[0]: CheckpointRef(run.name) for run in workspace.runs.named(name)}

    @property
    def path(self) -> Path:
        return self.workspace.layout.sft_probe(self.name)

    def models(self) -> list[CheckpointRef]:
        return [*self.tuned_by_parent, *self.tuned_by_parent.values()]

    def decide(self, scores: ScoreStore) -> dict[str, ProbeResult]:
        return {str(parent): self._result(scores, parent, tuned) for parent, tuned in self.tuned_by_parent.items()}

    def _result(self, scores: ScoreStore, parent: CheckpointRef, tuned: CheckpointRef) -> ProbeResult:
        recipe = self.workspace.recipe
        before = scores.summary(parent)
        after = scores.summary(tuned)
        anchor = self.design.anchor_sources(recipe)
        return ProbeResult(
            target_loss=mean_loss(after["heldout_loss"], recipe.members(list(self.design.data))),
            anchor_loss=mean_loss(after["heldout_loss"], anchor),
            anchor_loss_before=mean_loss(before["heldout_loss"], anchor),
            gradient_cosine=read_json_or_spare(self.workspace.layout.gradient_cosine(tuned.name))["cosine"],
            pass_at_k={
                name: dict(capability["pass_at_k"])
                for name, capability in after["capabilities"].items()
                if "pass_at_k" in capability
            },
        )

    def file_content(self, result: dict[str, ProbeResult]) -> Json:
        return {"format": FORMAT, "models": {model: probe.to_json() for model, probe in result.items()}}
