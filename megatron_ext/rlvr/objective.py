"""`PolicyObjective`: the steps of an RLVR probe, and its held-out pass rates before and after them."""

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from data_prep.loader.problems import Problem, ProblemLoader
from data_prep.rewards import Judge
from data_prep.tokenization.tokenizer import shared_tokenizer
from megatron_ext.checkpoint.export import DTYPES
from megatron_ext.checkpoint.stage_folder import StepMetrics, last_metrics
from megatron_ext.job_specs import TrainJob
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.rlvr.results import HeldOutProblem, HeldOutSamples, Moment, held_out_path, summarize
from megatron_ext.rlvr.rollouts import Group, describe_groups, sample_groups
from megatron_ext.rlvr.sampler import Sampler, SamplerSetup, Stops, without_padding
from megatron_ext.rlvr.spec import RlvrSpec
from megatron_ext.rlvr.update import RewardedGroup, update_policy
from megatron_ext.rlvr.weights import current_weights
from megatron_ext.training.objective import Objective
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError
from midtrain_common.processes import Reporter
from midtrain_common.spares import write_json_with_spare


class PolicyObjective(Objective[list[list[Problem]]]):
    """A batch is the problems of each round of sampling."""

    def __init__(self, job: TrainJob, trainer: Trainer, reporter: Reporter) -> None:
        super().__init__(job, trainer, reporter)
        assert isinstance(job.objective, RlvrSpec) and job.tokenizer
        self.spec = job.objective
        self.design = self.spec.design
        self.seed = job.loader_config.seed
        self.loader = ProblemLoader(job.loader_config, self.design.rounds)
        self.held_out = self.loader.held_out(self.design.heldout_problems)
        self.judge = Judge(self.design, runs_tests=any(problem.has_tests for problem in self.held_out))
        tokenizer = shared_tokenizer(self.spec.tokenizer)
        setup = SamplerSetup(
            architecture=without_padding(job.architecture, tokenizer.size),
            dtype=DTYPES[self.config.precision],
            stops=Stops.of(job.architecture, tokenizer, self.spec.stop_ids, self.design.until),
            design=self.design,
            seq_len=self.config.seq_len,
            tokenizer_folder=job.tokenizer,
            scratch=job.folder / "sampler",
        )
        self.sampler: Sampler = pkgutil.resolve_name(self.spec.sampler_class)(setup)
        self.tokens_by_step: dict[int, int] = {}

    def read(self, step: int) -> list[list[Problem]]:
        return self.loader.rounds(step)

    def counts(self, step: int) -> dict[str, int]:
        return self.loader.loaders[0].counts(step)

    def tokens(self, step: int) -> int:
        """Counts the prompts and responses of all sampled groups. Only rank 0, which logs them, has the sum right."""
        return self.tokens_by_step[step]

    def train_step(self, step: int, batch: list[list[Problem]], lr: float, thresholds: SkipThresholds) -> StepMetrics:
        sampled, kept = self._sample_step(step, batch)
        metrics = update_policy(self.trainer, kept, self.config.seq_len, self.design.updates, lr, thresholds)
        self._count_tokens(step, sampled)
        counts = {"groups": len(sampled), "groups_kept": len(kept)}
        return metrics | {"probe": describe_groups(sampled) | counts | metrics.get("probe", {})}

    def _sample_step(self, step: int, rounds: list[list[Problem]]) -> tuple[list[Group], list[RewardedGroup]]:
        """Returns all groups that were sampled, and those among them whose rewards differ and so give a gradient."""
        sampled: list[Group] = []
        kept: list[RewardedGroup] = []
        with self._sampling():
            for number, problems in enumerate(rounds):
                if not (num_missing := self.design.prompts - len(kept)):
                    break
                for group in self._sample(problems[:num_missing], [step, number], self.design.samples):
                    sampled.append(group)
                    rewards = group.random_rewards() if self.design.HAS_RANDOM_REWARDS else group.rewards
                    if len(set(rewards)) > 1:
                        kept.append(RewardedGroup(group.problem.prompt_ids, group.samples, rewards))
        if not sampled:
            raise MidtrainError(
                f"All problems of step {step} match text that is now scored. Restart '{self.job.name}'."
            )
        return sampled, kept

    def _count_tokens(self, step: int, groups: Sequence[Group]) -> None:
        if not self.tokens_by_step:
            # The loop has cut the log back to the step that it resumes from.
            resumed = last_metrics(self.job.folder) if self.parallel.rank == 0 else None
            self.tokens_by_step[step - 1] = resumed["tokens"] if resumed else 0
        count = sum(len(group.problem.prompt_ids) + len(sample.tokens) for group in groups for sample in group.samples)
        self.tokens_by_step[step] = self.tokens_by_step[step - 1] + count

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        """Inside this block the sampler holds the trainer's present weights."""
        setup = self.sampler.setup
        try:
            self.sampler.load(current_weights(self.trainer, setup.dtype, setup.architecture.vocab_size))
        except torch.OutOfMemoryError:
            raise MidtrainError("The sampler's copy of the model does not fit beside the trainer. Add GPUs.") from None
        yield
        self.sampler.release()

    def _sample(self, problems: Sequence[Problem], key: object, size: int) -> list[Group]:
        cut = [problem.with_prompt_cut(self.design.max_prompt_tokens) for problem in problems]
        return sample_groups(self.sampler, self.judge, self.parallel, cut, [self.seed, key], size)

    def needs_parent(self) -> bool:
        is_missing = self.parallel.rank == 0 and not held_out_path(self.job.folder, "before").is_file()
        return self.parallel.on_any_rank(is_missing)[0]

    def measure_parent(self) -> None:
        self._measure("before")

    def measure_result(self) -> None:
        self._measure("after")
        if self.parallel.rank == 0:
            write_json_with_spare(self.spec.figures, summarize(self.job.folder))

    def _measure(self, moment: Moment) -> None:
        """Saves `k` responses to each held-out problem. Both moments take the same draws."""
        with self._sampling():
            groups = self._sample(self.held_out, "held out", self.design.k)
        if self.parallel.rank == 0:
            means = describe_groups(groups)
            problems = [
                HeldOutProblem(
                    id=each.problem.id, source=each.problem.source, rewards=each.rewards, responses=each.texts
                )
                for each in groups
            ]
            samples = HeldOutSamples(length=means["length"], entropy=means["entropy"], problems=problems)
            write_json_with_spare(held_out_path(self.job.folder, moment), dict(samples))

    def close(self) -> None:
        self.sampler.close()
