"""The nodes of RLVR probes."""

import functools
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from data_prep.loader.problems import Problem, problems_in
from data_prep.sandbox.bubblewrap import sandbox_fault
from data_prep.shards.dataset import TokenizedDataset
from data_prep.tokenization.chat_format import chat_format
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.rope_config import ORIGINAL
from megatron_ext.job_specs import TrainJob
from megatron_ext.rlvr.spec import RlvrSpec
from midtrain.graph.estimates import sampler_memory
from midtrain.graph.node import Description, Node
from midtrain.graph.nodes.probe import ProbeNode, probe_nodes
from midtrain.graph.scope import Scope
from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.runs import TrainRun
from recipes.schema.rlvr import Rlvr
from recipes.schema.sources import Source

SAMPLERS = {
    "transformers": "megatron_ext.rlvr.transformers_sampler:TransformersSampler",
    "vllm": "evals.backends.vllm_sampler:VllmSampler",
}


class ProblemSurvey(NamedTuple):
    """What the checks need to know of all of a build's problems."""

    longest: Problem | None
    """The one with the longest prompt."""
    without_answer: Problem | None
    """The first whose reference has no final answer for the math verifier."""
    num_held_out: int


@functools.lru_cache(maxsize=16)
def survey_problems(source: str, build: Path) -> ProblemSurvey:
    """A build never changes, and every run of a probe asks."""
    from data_prep.answers.finding import final_answer

    dataset = TokenizedDataset(build)
    longest = None
    without_answer = None
    for problem in problems_in(source, dataset, [*dataset.manifest.train, *dataset.manifest.heldout]):
        if not longest or len(problem.prompt_ids) > len(longest.prompt_ids):
            longest = problem
        if not (without_answer or problem.has_tests or final_answer(problem.reference, every_box=True)):
            without_answer = problem
    num_held_out = sum(dataset.open_shard(prefix).documents for prefix in dataset.manifest.heldout)
    return ProblemSurvey(longest, without_answer, num_held_out)


def check_sampling(architecture: Architecture, seq_len: int) -> None:
    """Refuses a model that no key-value cache computes as the trainer does."""
    for rope in architecture.ropes.values():
        if rope["rope_type"] == "longrope" and seq_len > rope[ORIGINAL]:
            raise MidtrainError(
                f"LongRoPE changes its factors when a text passes {rope[ORIGINAL]:,} tokens, so a response would be "
                f"sampled with other factors than it is trained with. Set seq_len to {rope[ORIGINAL]:,} or less."
            )


class RlvrNode(ProbeNode[Rlvr]):
    """Trains one model on the rewards of its own responses."""

    def __init__(self, scope: Scope, run: TrainRun) -> None:
        super().__init__(scope, run)
        # The responses are packed anew in each step, so their number need not divide among the ranks.
        self.resources = replace(self.resources, batch_sequences=None)

    @property
    def sources(self) -> list[Source]:
        recipe = self.scope.recipe
        return [recipe.sources[name] for name in recipe.members(list(self.design.data))]

    def check(self) -> list[str]:
        notes = super().check()
        with error_context(f"stages.{self.spec.stage}"):
            check_sampling(self.scope.lineage.architecture(self.spec.name), self.spec.settings.seq_len)
            if self.design.reward:
                # Imported here, since it brings the verifiers with it.
                from data_prep.rewards import UserFunction

                with error_context("rlvr.reward"):
                    UserFunction(self.design.reward)
        python = self.design.sampler.python
        if python and not shutil.which(python):
            notes.append(f"'{self.spec.stage}' samples with the vLLM of {python}, and there is no such program here.")
        if not self.design.reward and any(source.tests for source in self.sources) and (fault := sandbox_fault()):
            notes.append(f"'{self.spec.stage}' runs tests, and the sandbox does not start here: {fault}")
        return notes

    def check_data(self) -> None:
        super().check_data()
        design = self.design
        room = self.spec.settings.seq_len - design.max_new_tokens
        with error_context(f"stages.{self.spec.stage}"):
            for source in self.scope.recipe.members(list(design.data)):
                longest, without_answer, num_held_out = survey_problems(source, self.workspace.shards(source))
                if not num_held_out:
                    raise MidtrainError(f"'{source}' holds no problem out, for pass@1. Raise data.holdout_tokens.")
                if longest and not design.max_prompt_tokens and len(longest.prompt_ids) > room:
                    raise MidtrainError(
                        f"{longest.place}: its prompt has {len(longest.prompt_ids):,} tokens, and max_new_tokens "
                        f"leaves {room:,} of seq_len. Raise seq_len, or set rlvr.max_prompt_tokens."
                    )
                if without_answer and not design.reward:
                    raise MidtrainError(
                        f"{without_answer.place}: its reference has no final answer, so no response can be right. "
                        "A verify_math step whose solution and reference are both that template drops such problems."
                    )

    def describe(self) -> Description:
        """Its estimate is for one round of sampling in which every response fills `seq_len`."""
        entry, notes = super().describe()
        assert entry
        if estimate := entry.get("estimate"):
            # Sampling and the log-probabilities each take a forward pass, which is a third of an update.
            factor = self.design.samples * (1 + 4 * self.design.updates) / 3
            architecture = self.scope.lineage.architecture(self.spec.name)
            estimate["flops"] *= factor
            estimate["gpu_hours"] = estimate["gpu_hours"] and estimate["gpu_hours"] * factor
            estimate["memory_per_gpu"] += sampler_memory(
                architecture, self.spec.settings, self.design.sampler.batch_size
            )
        return Description(entry, notes)

    def rank_job(self, job: TrainJob) -> TrainJob:
        tokenizer = self.workspace.tokenizer
        spec = RlvrSpec(
            design=self.design,
            sampler_class=SAMPLERS[self.design.sampler.backend],
            tokenizer=tokenizer.file,
            stop_ids=tuple(chat_format(tokenizer).stop_ids if any(source.is_chat for source in self.sources) else ()),
            figures=self.scope.layout.probe_figures(self.spec.name),
        )
        return replace(job, objective=spec)


def build_nodes(scope: Scope) -> Iterator[Node]:
    return probe_nodes(scope, Rlvr, RlvrNode)
