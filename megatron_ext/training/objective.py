"""`Objective`: what makes a step's batch and its loss. `TrainLoop` does the rest alike for all of them."""

import pkgutil
from abc import ABC, abstractmethod

from data_prep.loader.batch import PackedBatch
from data_prep.loader.data_loader import DataLoader
from megatron_ext.checkpoint.stage_folder import StepMetrics
from megatron_ext.job_specs import TrainJob
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.training.step import train_step
from megatron_ext.training.trainer import Trainer
from midtrain_common.processes import Reporter


class Objective[Batch](ABC):
    """What a run trains for. It is made before the trainer has weights, and all ranks call its methods together.

    A checkpoint holds nothing of it, so a step must depend only on the job, the step's number and the model.
    """

    def __init__(self, job: TrainJob, trainer: Trainer, reporter: Reporter) -> None:
        self.job = job
        self.config = job.loader_config.settings
        self.trainer = trainer
        self.parallel = trainer.parallel
        self.reporter = reporter

    @abstractmethod
    def read(self, step: int) -> Batch:
        """Returns a step's data. A thread calls it during the step before, so it may use no model and no collective."""

    @abstractmethod
    def train_step(self, step: int, batch: Batch, lr: float, thresholds: SkipThresholds) -> StepMetrics:
        """Makes one update. Only the losses under `loss_by_source` are watched for spikes and divergence."""

    @abstractmethod
    def counts(self, step: int) -> dict[str, int]:
        """Returns how many sequences, or other examples, each source gives in steps 1 to `step`."""

    def tokens(self, step: int) -> int:
        """Returns how many tokens steps 1 to `step` train on."""
        return step * self.config.batch_tokens

    def needs_parent(self) -> bool:
        """Returns whether `measure_parent` has anything left to do. All ranks must give the same answer."""
        return False

    def measure_parent(self) -> None:  # noqa: B027
        """Called while the trainer holds the model that the run starts from, also on resuming. May raise `Stopped`."""

    def measure_result(self) -> None:  # noqa: B027
        """Called after the stage's last step and before its checkpoint, which thus never exists without the result."""

    def close(self) -> None:  # noqa: B027
        """Called once, when the job ends for any reason."""


class NextToken(Objective[list[PackedBatch]]):
    """The mean cross-entropy of the stage's mix. A batch is this rank's micro-batches."""

    def __init__(self, job: TrainJob, trainer: Trainer, reporter: Reporter) -> None:
        super().__init__(job, trainer, reporter)
        self.data_loader = DataLoader(job.loader_config)

    def read(self, step: int) -> list[PackedBatch]:
        return self.data_loader.micro_batches(step, self.parallel.dp_rank, self.parallel.dp_size)

    def train_step(self, step: int, batch: list[PackedBatch], lr: float, thresholds: SkipThresholds) -> StepMetrics:
        return train_step(self.trainer, batch, self.data_loader.sources, self.config.z_loss, lr, thresholds)

    def counts(self, step: int) -> dict[str, int]:
        return self.data_loader.counts(step)


def make_objective(job: TrainJob, trainer: Trainer, reporter: Reporter) -> Objective:
    objective_class = pkgutil.resolve_name(job.objective.objective_class) if job.objective else NextToken
    return objective_class(job, trainer, reporter)
