"""What `plan` says of a run's layout: its micro-batch, its measured cost, and a layout that would suit it better."""

from typing import TypedDict

from midtrain.graph.layout_advice import cheapest_layout, cost_order
from midtrain.graph.memory_budget import micro_batch_options
from midtrain.graph.scope import Scope
from midtrain.graph.setups import memory_budget
from midtrain_common.files import Json
from recipes.expand.runs import TrainRun
from recipes.schema.training import StageConfig


class Measured(TypedDict):
    """A training run's `measured` in `plan --json`: what its doctor job found, scaled to the stage's ranks."""

    device: str
    tokens_per_second: float
    gpu_hours: float | None
    memory_per_gpu: float


class LayoutEntry(TypedDict):
    """A training run's `layout` in `plan --json`."""

    stated: Json
    """The recipe's `parallel` and `recompute`, without their defaults."""
    micro_batch: int
    """Under `auto`, the size that a GPU of `gpu_memory` would take."""
    gpu_memory: float | None
    """The bytes of a GPU, by the doctor job or else by `slurm.gpu_memory`. None on CPUs."""
    fits: bool
    """Whether the run fits with a margin."""
    suggested: Json | None
    """Like `stated`: a layout that fits, if that one does not or costs more."""


def layout_keys(settings: StageConfig) -> Json:
    return settings.model_dump(mode="json", include={"parallel", "recompute"}, exclude_defaults=True)


class LayoutPlan:
    """One training run on the nodes that its Slurm settings ask for."""

    def __init__(self, scope: Scope, run: TrainRun) -> None:
        self.run = run
        self.slurm = scope.slurm(run.stage)
        self.ranks = max(self.slurm.ranks, run.settings.parallel.ranks)
        self.budget = memory_budget(scope, run)
        self.gpu_memory: float | None = None
        if self.slurm.gpus_per_node:
            trial = self.budget.trial
            self.gpu_memory = (trial and trial["device_memory"]) or self.slurm.gpu_memory * 1e9
        options = micro_batch_options(scope.layout, run, self.budget, self.ranks, self.ranks)
        self.micro_batch = options.choose(self.gpu_memory) if options else run.settings.micro_batch_size

    def measured(self) -> Measured | None:
        """The run's speed and memory, if a doctor job has tried its set-up."""
        if not (trial := self.budget.trial):
            return None
        speed_per_rank = trial["tokens_per_second_per_rank"]
        return Measured(
            device=trial["device"],
            tokens_per_second=speed_per_rank * self.slurm.ranks,
            gpu_hours=self.run.tokens / speed_per_rank / 3600 if self.slurm.gpus_per_node else None,
            memory_per_gpu=self.budget.expected(self.micro_batch, self.ranks),
        )

    def entry(self) -> LayoutEntry:
        fits = not self.gpu_memory or self.budget.with_margin(self.micro_batch, self.ranks) <= self.gpu_memory
        return LayoutEntry(
            stated=layout_keys(self.run.settings),
            micro_batch=self.micro_batch,
            gpu_memory=self.gpu_memory,
            fits=fits,
            suggested=self._suggestion(fits),
        )

    def _suggestion(self, fits: bool) -> Json | None:
        model = self.budget.model
        settings = self.run.settings
        if not self.gpu_memory or not (cheapest := cheapest_layout(model, settings, self.slurm, self.gpu_memory)):
            return None
        if fits and cost_order(model, settings, self.slurm) <= cost_order(model, cheapest, self.slurm):
            return None
        # The estimate may hold a layout to fit where the doctor job has measured that it does not.
        is_same = layout_keys(cheapest) == layout_keys(settings)
        return None if is_same else layout_keys(cheapest)
