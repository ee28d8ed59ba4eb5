"""The nodes of DPO probes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from data_prep.shards.manifest import Manifest
from megatron_ext.curves.preferences import REFERENCE
from megatron_ext.job_specs import DpoSpec, TrainJob
from midtrain.graph.node import Description, Node
from midtrain.graph.nodes.probe import ProbeNode, probe_nodes
from midtrain.graph.scope import Scope
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished
from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.runs import TrainRun
from recipes.schema.dpo import Dpo, DpoStage

COST_OF_A_TOKEN = 5 / 3
"""Compared with ordinary training's. The policy's and the reference's scores each take one more forward pass."""


class DpoNode(ProbeNode[Dpo]):
    """Trains one model on preference pairs, with that model as the reference."""

    def __init__(self, scope: Scope, run: TrainRun) -> None:
        super().__init__(scope, run)
        # The pairs are packed anew in each step, so their number need not divide among the ranks.
        self.resources = replace(self.resources, batch_sequences=None)

    @property
    def stage(self) -> DpoStage:
        return cast(DpoStage, self.scope.recipe.stages[self.spec.stage])

    def progress(self) -> list[int]:
        return [len(list((self.folder / REFERENCE).glob("*.npz"))), *super().progress()]

    def check(self) -> list[str]:
        notes = super().check()
        # They are on the length, for which one step stands in.
        return notes if self.stage.known_steps else []

    def check_data(self) -> None:
        super().check_data()
        if not is_finished(self.workspace, self.spec):
            self._check_pairs(self.scope.lineage)

    def _check_pairs(self, lineage: Lineage) -> None:
        run = self.spec
        manifests = [Manifest.read(folder) for folder in lineage.loader_config(run).shards.values()]
        sources = " and ".join(f"'{name}'" for name in self.scope.recipe.sources_in(run.settings))
        with error_context(f"stages.{run.stage}"):
            if not any(manifest.heldout for manifest in manifests):
                raise MidtrainError(f"no pair of {sources} is held out to measure it on. Raise data.holdout_tokens.")
            if self.stage.known_steps == 0:
                num_pairs = sum(sum(manifest.train_documents) for manifest in manifests)
                raise MidtrainError(
                    f"one epoch of {sources} ({num_pairs:,} pairs) fills no batch of {self.design.batch_pairs}. "
                    "Lower dpo.batch_pairs. `midtrain sources` says why pairs were dropped."
                )
            schedule = run.settings.schedule
            if not schedule.warmup_steps <= schedule.decay_after <= schedule.steps:
                raise MidtrainError(f"lr.warmup and the decay do not fit in its {schedule.steps} steps. Shorten them.")

    def describe(self) -> Description:
        if not self.stage.known_steps:
            note = f"The length and cost of '{self.spec.stage}' are known once its pairs are prepared."
            return Description(self.plan_entry(), [note])
        entry, notes = super().describe()
        if entry and (cost := entry.get("estimate")):
            # That estimate takes each pair for one whole sequence.
            factor = COST_OF_A_TOKEN * entry["tokens"] / self.spec.tokens
            cost |= {key: cost[key] * factor for key in ("flops", "gpu_hours") if cost[key]}
        return Description(entry, notes)

    def rank_job(self, job: TrainJob) -> TrainJob:
        return replace(job, objective=DpoSpec(self.design.beta, self.scope.layout.probe_figures(self.spec.name)))


def build_nodes(scope: Scope) -> Iterator[Node]:
    return probe_nodes(scope, Dpo, DpoNode)
