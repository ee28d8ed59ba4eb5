"""All that a recipe's models are measured on, and `evals.json`."""

import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from data_prep.shards.dataset import TokenizedDataset
from data_prep.tokenization.tokenizer import Tokenizer
from evals.harness.jobs import SampleMeasure, TaskMeasure
from evals.measures.base import Keyed, Measure, Results
from evals.measures.commands import CommandMeasure
from evals.measures.loss import LossByPosition, MeanLoss
from evals.measures.probes import ProbeSet
from evals.measures.problems import read_problems
from evals.measures.texts import Texts
from evals.measures.word_order import share_moved, with_words_shuffled
from evals.stats.metric import Metric
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json, digest
from recipes.schema.benchmarks import Task
from recipes.schema.evals import Capability, LossSet
from recipes.schema.recipe import Recipe

# What stays in a result's own file, and out of `evals.json`.
DETAILS = {"model", "settings", "items", "weights", "ids", "responses", "by_task"}
LEAST_MOVED = 0.25
"""A set in which shuffling moves fewer of the tokens, such as one of single words, has too little order to test."""


@dataclass
class CapabilityMeasures:
    """The measures of one capability."""

    settings: Capability
    losses: dict[str, MeanLoss] = field(default_factory=dict)
    long: dict[str, Measure] = field(default_factory=dict)
    tasks: dict[str, TaskMeasure] = field(default_factory=dict)
    sampled: SampleMeasure | None = None
    commands: dict[str, CommandMeasure] = field(default_factory=dict)

    def summary(self, results: Results) -> Json:
        def brief(measure: Keyed) -> Json:
            figures = {key: value for key, value in results[measure].items() if key not in DETAILS}
            return figures | {"file": f"{results.folder.name}/{results.path(measure).name}"}

        found: Json = {key: brief(one) for key, one in self.long.items()}
        if sets := {label: brief(one) for label, one in self.losses.items()}:
            # The first release's results hold a figure from other byte counts.
            for label, one in sets.items():
                one["bits_per_byte"] = self.losses[label].bits_per_byte(one["loss"], one["tokens"])
            found |= {key: statistics.fmean(one[key] for one in sets.values()) for key in ("loss", "bits_per_byte")}
            found |= {"loss_by_set": {label: one["loss"] for label, one in sets.items()}, "sets": sets}
        if tasks := {label: brief(one) for label, one in self.tasks.items()}:
            found |= {"score": statistics.fmean(one["score"] for one in tasks.values()), "tasks": tasks}
        if self.commands:
            found["commands"] = {name: brief(one) for name, one in self.commands.items()}
        return found | ({"pass_at_k": brief(self.sampled)} if self.sampled else {})

    @cached_property
    def _shuffled_losses(self) -> list[tuple[LossSet, MeanLoss, MeanLoss]]:
        found = []
        for item, measure in zip(self.settings.loss, self.losses.values(), strict=True):
            # Where the answers are too short to shuffle, the whole items are taken.
            for texts in (measure.texts, replace(measure.texts, prompts=[0] * len(measure.texts.prompts))):
                if share_moved(texts, shuffled := with_words_shuffled(texts, measure.tokenizer)) >= LEAST_MOVED:
                    found.append((item, replace(measure, texts=texts), replace(measure, texts=shuffled)))
                    break
        return found

    def contrasts(self, without: Collection[str]) -> list[tuple[MeanLoss, MeanLoss]]:
        """Each set's loss as written, and with its words shuffled. Only experiments score the latter."""
        return [(written, shuffled) for item, written, shuffled in self._shuffled_losses if item.source not in without]

    def reading(self, name: str, results: Results, without: Collection[str]) -> Metric:
        if name == "loss":
            pairs = zip(self.settings.loss, self.losses.values(), strict=True)
            return Metric.mean_of([results[one] for texts, one in pairs if texts.source not in without], name, False)
        if name == "score":
            return Metric.mean_of([results[one] for one in self.tasks.values()], name)
        if name == "long_loss":
            return Metric.mean_of([results[self.long["by_position"]]], name, False)
        if name in self.commands:
            return Metric.mean_of([results[self.commands[name]]], "score", self.commands[name].command.higher_is_better)
        return Metric.mean_of([results[self.long.get(name) or self.sampled or self.long[name]]], "score")


class Suite:
    """Every model is scored on the same text, in pieces of the same length."""

    def __init__(
        self,
        recipe: Recipe,
        shards: Mapping[str, Path],
        tokenizer: Tokenizer,
        length: int,
        describe: Callable[[Task], Json],
    ) -> None:
        self.tokenizer, self.length, self.describe = tokenizer, length, describe
        self.run_with = {"tokenizer": tokenizer.fingerprint, **recipe.lm_eval.model_dump()}
        # Under such a tokenizer, the first release's generated answers lost their first space.
        self.run_with |= {"answers": "continued"} if tokenizer.adds_space else {}
        found = {name: Texts.held_out(TokenizedDataset(folder)) for name, folder in shards.items()}
        self.held_out = {name: MeanLoss(texts, length, tokenizer) for name, texts in found.items() if texts.documents}
        self.clusters: dict[str, CapabilityMeasures] = {}
        for name, capability in recipe.evals.items():
            with error_context(f"evals.{name}"):
                self.clusters[name] = self._cluster(capability)

    def _texts(self, item: LossSet, limit: int | None) -> Texts:
        if not item.source:
            return Texts.read(item, limit, self.tokenizer)
        if item.source not in self.held_out:
            raise MidtrainError(f"source '{item.source}' has no held-out documents. Check data.holdout_tokens.")
        return self.held_out[item.source].texts.first(limit)

    def _cluster(self, capability: Capability) -> CapabilityMeasures:
        made, limit = (
            CapabilityMeasures(capability, commands={one.name: CommandMeasure(one) for one in capability.commands}),
            capability.limit,
        )
        for number, item in enumerate(capability.loss, 1):
            label = item.source or Path(item.files[0]).name.split(".")[0]
            measure = MeanLoss(self._texts(item, limit), self.length, self.tokenizer)
            made.losses[f"{label}-{number}" if label in made.losses else label] = measure
        if settings := capability.by_position:
            documents: list[np.ndarray] = [one for item in settings.text for one in self._texts(item, limit).documents]
            made.long["by_position"] = LossByPosition(documents, settings)
        if capability.probes:
            made.long["probes"] = ProbeSet(capability.probes, self.tokenizer)
        for task in capability.all_tasks:
            described = self.describe(task)
            made.tasks[task.label] = TaskMeasure(task, limit, described["content"], described["folders"], self.run_with)
        if sampling := capability.pass_at_k:
            problems = read_problems(sampling, limit)
            key = {"problems": digest(problems), **sampling.model_dump(exclude={"files"}), **self.run_with}
            made.sampled = SampleMeasure(sampling, problems, key)
        return made

    @property
    def for_trainer(self) -> list[Measure]:
        own = (one for cluster in self.clusters.values() for one in (*cluster.losses.values(), *cluster.long.values()))
        return [*self.held_out.values(), *own]

    @property
    def for_harness(self) -> list[TaskMeasure | SampleMeasure]:
        return [one for cluster in self.clusters.values() for one in (*cluster.tasks.values(), cluster.sampled) if one]

    @property
    def commands(self) -> list[CommandMeasure]:
        return [one for cluster in self.clusters.values() for one in cluster.commands.values()]

    def summary(self, results: Results) -> Json:
        held_out = {name: results[one] for name, one in self.held_out.items()}
        return {
            "heldout_loss": {name: one["loss"] for name, one in held_out.items()},
            "heldout_bits_per_byte": {
                name: self.held_out[name].bits_per_byte(one["loss"], one["tokens"]) for name, one in held_out.items()
            },
            "capabilities": {name: cluster.summary(results) for name, cluster in self.clusters.items()},
            "model": results.model,
        }
