"""Scoring the model inside the training job, between two steps. It changes nothing that training reads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_ext.checkpoint.stage_folder import metrics_from_end
from megatron_ext.curves.eval_rows import EvalRow, read_eval_rows
from megatron_ext.curves.losses import has_losses
from megatron_ext.job_specs import LiveEvals, TrainJob
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.scoring import score_sequences
from megatron_ext.training.trainer import Trainer
from midtrain_common.processes import Reporter
from recipes.schema.training import RuntimeConfig


class ScoringAbandoned(Exception):
    """A stop was requested during scoring. Every rank raises it at the same point."""


def group_that_updates(parameter: torch.nn.Parameter) -> dist.ProcessGroup:
    """Returns the ranks that hold the same elements of a parameter, and divide its optimizer state among them."""
    if getattr(parameter, "allreduce", True):
        return parallel_state.get_data_parallel_group(with_context_parallel=True)
    return parallel_state.get_expert_data_parallel_group()


@torch.no_grad()
def copy_for_scoring(trainer: Trainer, runtime: RuntimeConfig) -> PackedGPTModel:
    """Returns a second model, with the fp32 main parameters rounded as they would be on loading a checkpoint."""
    model = PackedGPTModel(trainer.model.architecture, runtime, trainer.parallel)
    own_shards = {shard.param_shard.parameter: shard for shard in trainer.optimizer_shards}
    for name, parameter in trainer.model.named_parameters():
        # Each element is updated by one rank of the group, and the others add zeros.
        main_param = torch.zeros_like(parameter, dtype=torch.float32)
        if shard := own_shards.get(parameter):
            main_param.view(-1)[shard.start : shard.end] = shard.state["param"]
        dist.all_reduce(main_param, group=group_that_updates(parameter))
        model.get_parameter(name).copy_(main_param)
    return model


@contextmanager
def model_for_scoring(trainer: Trainer, stage: RuntimeConfig, scoring: RuntimeConfig) -> Iterator[PackedGPTModel]:
    """Yields the present weights as a model that computes in `scoring`'s precision, in the stage's layout."""
    # Layers with tp_comm_overlap take only micro-batches of the stage's length.
    if stage.for_scoring().precision != scoring.precision or stage.megatron.tp_comm_overlap:
        yield copy_for_scoring(trainer, scoring.model_copy(update={"parallel": stage.parallel})).eval()
        return
    model = trainer.model
    trainer.gather_params()
    # Transformer Engine goes by this in each forward pass. Under FP8 the weights themselves are bf16.
    fp8, model.config.fp8 = model.config.fp8, None
    try:
        # In this mode Megatron recomputes nothing, and the torch back end multiplies in bf16.
        yield model.eval()
    finally:
        model.config.fp8 = fp8
        model.train()


class LiveScorer:
    """Says which steps are scored, and scores them. Only rank 0's word on what is due counts."""

    def __init__(self, job: TrainJob, evals: LiveEvals, trainer: Trainer, reporter: Reporter) -> None:
        self.job = job
        self.config = job.loader_config.settings
        self.evals = evals
        self.trainer = trainer
        self.reporter = reporter
        self.last_scored_step = 0
        self.unscored_seconds = 0.0
        """How long the steps since then took."""

    def catch_up(self) -> None:
        """Reads where earlier jobs left off. Call it once the logs are cut back to the step that this one resumes."""
        rows = read_eval_rows(self.job.folder)
        self.last_scored_step = max((row["step"] for row in rows if has_losses(row)), default=0)
        if self.evals.interval.unit == "seconds":
            for metrics in metrics_from_end(self.job.folder):
                if metrics["step"] <= self.last_scored_step or self.unscored_seconds >= self.evals.interval.amount:
                    break
                self.unscored_seconds += self.config.batch_tokens / metrics["tokens_per_second"]

    def is_due(self, step: int) -> bool:
        interval = self.evals.interval
        if step <= self.last_scored_step:
            return False
        if step == self.config.steps:
            return True
        if interval.unit == "seconds":
            return self.unscored_seconds >= interval.amount
        return step % self.config.steps_in(interval) == 0

    def score(self, step: int, may_abandon: bool) -> EvalRow | None:
        """Scores the model after `step`, and returns its row on rank 0. All ranks must call it.

        With `may_abandon` it raises `ScoringAbandoned` soon after a request to stop, since the save must not wait.
        """
        parallel = self.trainer.parallel

        def abandon_if_stopping(_num_scored: int) -> None:
            if may_abandon and parallel.on_any_rank(self.reporter.stop_requested)[0]:
                raise ScoringAbandoned

        with model_for_scoring(self.trainer, self.config, self.evals.runtime) as model:
            scores = score_sequences(model, self.evals.suite.sequences, abandon_if_stopping)
        self.last_scored_step = step
        self.unscored_seconds = 0.0
        return self.evals.suite.eval_row(step, step * self.config.batch_tokens, scores) if parallel.rank == 0 else None
