"""The results of a probe: how well each model takes the same short post-training."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from evals.stats.records import ProbeResult
from megatron_ext.rlvr.results import read_curves
from midtrain.experiments.base import Decision
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import FORMAT, Json
from midtrain_common.spares import read_json_or_spare
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.probes import ProbeDesign, Sft
from recipes.schema.rlvr import Rlvr


def mean_loss(loss_by_source: Mapping[str, float], sources: list[str]) -> float | None:
    """Returns the mean held-out loss of those sources, or None if none of them has held-out text."""
    losses = [loss for name, loss in loss_by_source.items() if name in sources]
    return statistics.fmean(losses) if losses else None


def target_loss(scores: ScoreStore, run: TrainRun) -> float | None:
    """Returns the mean held-out loss of the sources that a probe's run trained on, if they have one."""
    assert run.probe
    loss_by_source = scores.summary(CheckpointRef(run.name))["heldout_loss"]
    return mean_loss(loss_by_source, scores.recipe.members(list(run.probe.data)))


class ProbeDecision(Decision[dict[str, ProbeResult]]):
    """The losses before and after a probe, by the name of the model that was tuned."""

    def __init__(self, workspace: Workspace, name: str, design: ProbeDesign) -> None:
        super().__init__(workspace, name)
        self.design = design
        self.runs = workspace.runs.probe_runs(name)

    @property
    def path(self) -> Path:
        return self.workspace.layout.probe_results(self.name)

    def models(self) -> list[CheckpointRef]:
        return [*dict.fromkeys(run.parent for run in self.runs), *(CheckpointRef(run.name) for run in self.runs)]

    def decide(self, scores: ScoreStore) -> dict[str, ProbeResult]:
        return {
            f"{run.parent} ({run.control})" if run.control else str(run.parent): self._result(scores, run)
            for run in self.runs
        }

    def _result(self, scores: ScoreStore, run: TrainRun) -> ProbeResult:
        recipe = self.workspace.recipe
        before = scores.summary(run.parent)
        after = scores.summary(CheckpointRef(run.name))
        anchor = self.design.anchor_sources(recipe)
        layout = self.workspace.layout
        is_sft = isinstance(self.design, Sft)
        return ProbeResult(
            kind=self.design.LABEL,
            figures={} if is_sft else read_json_or_spare(layout.probe_figures(run.name)),
            curves=read_curves(layout.stage(run.name)) if isinstance(self.design, Rlvr) else {},
            control=run.control,
            target_loss=target_loss(scores, run),
            anchor_loss=mean_loss(after["heldout_loss"], anchor),
            anchor_loss_before=mean_loss(before["heldout_loss"], anchor),
            gradient_cosine=read_json_or_spare(layout.gradient_cosine(run.name))["cosine"] if is_sft else None,
            pass_at_k={
                name: dict(capability["pass_at_k"])
                for name, capability in after["capabilities"].items()
                if "pass_at_k" in capability
            },
        )

    def file_content(self, result: dict[str, ProbeResult]) -> Json:
        return {"format": FORMAT, "models": {model: probe.to_json() for model, probe in result.items()}}
