"""Length-normalized DPO, as in Tulu 3, with no second model in memory.

Let m(y) be the mean over a response's tokens of log p - log p_ref. A pair's margin is beta * (m(chosen) - m(rejected)),
and its loss is -log sigmoid(margin). The reference is the model that the run starts from. Before the first step it
scores every batch, and its mean log-probabilities are stored.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.loader.pairs import Pair, PairLoader
from data_prep.loader.responses import PackedResponses
from data_prep.shards.dataset import load_arrays
from megatron_ext.checkpoint.stage_folder import StepMetrics
from megatron_ext.curves.preferences import REFERENCE, HeldOutPair, write_preferences
from megatron_ext.job_specs import DpoSpec, TrainJob
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.training.objective import Objective
from megatron_ext.training.trainer import Trainer
from megatron_ext.training.weighted_step import empty_step, response_log_probs, weighted_step
from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import digest, write_arrays
from midtrain_common.processes import Reporter

STEPS_PER_FILE = 16
"""The reference's scores of this many batches share a file. A kill loses at most that many forward passes."""
BatchReaders = dict[str, Callable[[], Sequence[Pair]]]
"""What reads each of some batches, by the name of that batch's array of scores."""


def pack(pairs: Sequence[Pair], seq_len: int) -> PackedResponses:
    return PackedResponses([response for pair in pairs for response in (pair.chosen, pair.rejected)], seq_len)


def mean_log_probs(trainer: Trainer, packed: PackedResponses) -> np.ndarray:
    """Returns the mean log-probability of the tokens of each chosen and rejected response, [pairs, 2]."""
    return np.reshape([tokens.mean(dtype=np.float64) for tokens in response_log_probs(trainer, packed)], (-1, 2))


def margins_of(policy: np.ndarray, reference: np.ndarray, beta: float) -> np.ndarray:
    """Returns each pair's margin from both models' `mean_log_probs`."""
    chosen, rejected = (policy - reference).T
    return beta * (chosen - rejected)


def dpo_losses(margins: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, -margins)


def token_weights(packed: PackedResponses, margins: np.ndarray, beta: float) -> list[np.ndarray]:
    """Returns -dLoss/dlogp for each token of each response, where the loss is the mean over the pairs."""
    # The exponential is sigmoid(-margin).
    by_pair = beta * np.exp(-np.logaddexp(0, margins)) / len(margins)
    by_response = zip(packed.responses, np.outer(by_pair, [1, -1]).ravel(), strict=True)
    return [np.full(response.length, weight / response.length) for response, weight in by_response]


class ReferenceFile(NamedTuple):
    """A file of the reference's `mean_log_probs`. Its name is a digest of the model and the pairs."""

    path: Path
    batches: BatchReaders


class Dpo(Objective[list[Pair]]):
    """Trains on preference pairs. Every rank holds the whole batch."""

    def __init__(self, job: TrainJob, trainer: Trainer, reporter: Reporter) -> None:
        super().__init__(job, trainer, reporter)
        assert isinstance(job.objective, DpoSpec)
        self.spec = job.objective
        self.loader = PairLoader(job.loader_config)
        self.held_out_batches = list(batched(self.loader.held_out_pairs(), self.config.batch_sequences))
        self.reference: dict[str, np.ndarray] = {}
        """The reference's scores of each batch, by the names in `ReferenceFile.batches`."""
        self.missing_files: list[ReferenceFile] = []
        self.outlines = [self.loader.outline(step) for step in range(1, self.config.steps + 1)]
        self.tokens_by_step = [0, *accumulate(outline.tokens for outline in self.outlines)]
        """The tokens of steps 1 to each step."""

    def _reference_files(self) -> Iterator[ReferenceFile]:
        def file_for(content: object, batches: BatchReaders) -> ReferenceFile:
            name = digest([self.job.record["ancestors"], list(batches), content])
            return ReferenceFile(self.job.folder / REFERENCE / f"{name}.npz", batches)

        for steps in batched(range(1, self.config.steps + 1), STEPS_PER_FILE):
            batches: BatchReaders = {f"step-{step}": partial(self.loader.pairs, step) for step in steps}
            yield file_for([self.outlines[step - 1].digest for step in steps], batches)
        held_out: BatchReaders = {
            f"heldout-{number}": partial(list, pairs) for number, pairs in enumerate(self.held_out_batches)
        }
        pairs = (pair for batch in self.held_out_batches for pair in batch)
        yield file_for([[pair.chosen.tokens.tolist(), pair.rejected.tokens.tolist()] for pair in pairs], held_out)

    def needs_parent(self) -> bool:
        files = list(self._reference_files())
        if self.parallel.rank == 0:
            for file in files:
                # A damaged file is made again like a missing one.
                with suppress_unless_passing(MidtrainError, FileNotFoundError):
                    self.reference |= load_arrays(file.path)
        # All ranks go by rank 0's reading, since a shared file system may show each node other files.
        self.reference = self.parallel.all_gather_object(self.reference)[0]
        self.missing_files = [file for file in files if file.batches.keys() - self.reference.keys()]
        return bool(self.missing_files)

    def measure_parent(self) -> None:
        """Scores the batches that the reference has not. They are packed as in training, so a margin starts at zero."""
        num_batches = self.config.steps + len(self.held_out_batches)
        for file in self.missing_files:
            for name, read_pairs in file.batches.items():
                if self.parallel.on_any_rank(self.reporter.stop_requested)[0]:
                    raise Stopped(
                        f"Stopped '{self.job.name}' while its reference scored the pairs. Run again to go on."
                    )
                self.reference[name] = self._score(read_pairs())
                self.reporter.progress(len(self.reference), num_batches, "scoring the pairs with the reference")
            if self.parallel.rank == 0:
                write_arrays(file.path, **{name: self.reference[name] for name in file.batches})

    def _score(self, pairs: Sequence[Pair]) -> np.ndarray:
        return mean_log_probs(self.trainer, pack(pairs, self.config.seq_len)) if pairs else np.empty((0, 2))

    def read(self, step: int) -> list[Pair]:
        return self.loader.pairs(step)

    def train_step(self, step: int, batch: list[Pair], lr: float, thresholds: SkipThresholds) -> StepMetrics:
        if not batch:
            return empty_step(lr)
        beta = self.spec.beta
        packed = pack(batch, self.config.seq_len)
        policy = mean_log_probs(self.trainer, packed)
        reference = self.reference[f"step-{step}"]
        margins = margins_of(policy, reference, beta)
        losses = dpo_losses(margins)
        weights = token_weights(packed, margins, beta)
        metrics = weighted_step(self.trainer, packed, weights, float(losses.mean()), lr, thresholds)
        sources = np.array([pair.source for pair in batch])
        metrics["loss_by_source"] = {
            name: float(losses[sources == name].mean()) for name in np.unique(sources).tolist()
        }
        chosen_reward, rejected_reward = (beta * (policy - reference).mean(0)).tolist()
        metrics["probe"] = {
            "accuracy": float((margins > 0).mean()),
            "margin": float(margins.mean()),
            "chosen_reward": chosen_reward,
            "rejected_reward": rejected_reward,
        }
        return metrics

    def counts(self, step: int) -> dict[str, int]:
        return self.loader.counts(step)

    def tokens(self, step: int) -> int:
        return self.tokens_by_step[step]

    def measure_result(self) -> None:
        """Writes each held-out pair's margin, and the figures that sum them up."""
        rows = []
        for number, pairs in enumerate(self.held_out_batches):
            policy = self._score(pairs)
            reference = self.reference[f"heldout-{number}"]
            margins = margins_of(policy, reference, self.spec.beta)
            rows += [
                HeldOutPair(source=pair.source, id=pair.id, margin=margin, policy=after, reference=before)
                for pair, margin, after, before in zip(
                    pairs, margins.tolist(), policy.tolist(), reference.tolist(), strict=True
                )
            ]
        if self.parallel.rank == 0:
            write_preferences(self.job.folder, self.spec.figures, rows)
