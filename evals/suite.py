"""`Suite`, all the measures that a recipe's models are scored on. Nothing here writes a score."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_prep.shards.dataset import TokenizedDataset
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.base import (
    STAND_IN_ITEMS,
    Measure,
    MeasureContext,
    ScoreFiles,
    StandInMaker,
)
from evals.measures.kinds import configs_by_kind
from evals.measures.loss import MeanLoss
from evals.measures.texts import Texts
from evals.score_files import ModelScores, read_model_scores
from evals.stats.metric import Metric
from megatron_ext.curves.eval_rows import EvalRow
from megatron_ext.curves.losses import LossSuite
from midtrain_common.errors import error_context
from midtrain_common.files import Json, digest
from recipes.schema.evals import Capability
from recipes.schema.measures import MeasureConfig, TaskConfig
from recipes.schema.recipe import Recipe


class CapabilityMeasures:
    """The measures of one entry of the recipe's `evals`."""

    def __init__(self, capability: Capability, context: MeasureContext) -> None:
        self.by_kind: dict[type[Measure], dict[str, Measure]] = {}
        """By kind, and then by label."""
        self.with_configs: list[tuple[MeasureConfig, Measure]] = []
        for kind, configs in configs_by_kind(capability).items():
            by_label = self.by_kind.setdefault(kind, {})
            for number, (config, measure) in enumerate(zip(configs, kind.build_all(configs, context), strict=True), 1):
                label = f"{config.label}-{number}" if config.label in by_label else config.label
                by_label[label] = measure
                self.with_configs.append((config, measure))

    def _measures_of(self, metric_name: str, without: Collection[str]) -> list[Any]:
        return [
            measure
            for config, measure in self.with_configs
            if config.metric_name == metric_name and not config.scores_any_of(without)
        ]

    def metric(self, name: str, results: ScoreFiles, without: Collection[str] = ()) -> Metric:
        """Returns one of `Capability.metric_names(without)` for a model, ignoring those sources' held-out text."""
        measures = self._measures_of(name, without)
        return type(measures[0]).metric(measures, results)

    def contrasts(self, without: Collection[str]) -> list[tuple[MeanLoss, MeanLoss]]:
        """Returns the `word_order_contrast` of each loss set that has one. Only experiments score the shuffled side."""
        losses: list[MeanLoss] = self._measures_of("loss", without)
        return [loss.word_order_contrast for loss in losses if loss.word_order_contrast]

    def summary(self, results: ScoreFiles) -> Json:
        """Returns the capability's part of a model's `evals.json`."""
        entries: Json = {}
        for kind, by_label in self.by_kind.items():
            entries |= kind.summary(by_label, results)
        return entries


class Suite:
    """Each source's held-out loss, and the measures of each capability. Every model gets the same ones."""

    def __init__(
        self,
        recipe: Recipe,
        shards: Mapping[str, Path],
        tokenizer: Tokenizer,
        seq_len: int,
        describe_task: Callable[[TaskConfig], Mapping[str, Any]],
    ) -> None:
        """`shards` is each source's folder of shards. `MeasureContext` explains the last two arguments."""
        texts_by_source = {name: Texts.held_out(TokenizedDataset(folder)) for name, folder in shards.items()}
        held_out_texts = {name: texts for name, texts in texts_by_source.items() if texts.documents}
        self.held_out = {name: MeanLoss(texts, seq_len, tokenizer) for name, texts in held_out_texts.items()}
        """By source, for those that have held-out documents."""
        context = MeasureContext(
            tokenizer, seq_len, None, held_out_texts, describe_task, harness_key(recipe, tokenizer)
        )
        self.capabilities: dict[str, CapabilityMeasures] = {}
        for name, capability in recipe.evals.items():
            with error_context(f"evals.{name}"):
                self.capabilities[name] = CapabilityMeasures(capability, replace(context, limit=capability.limit))

    @property
    def measures(self) -> list[Measure]:
        of_capabilities = (measure for entry in self.capabilities.values() for _, measure in entry.with_configs)
        return [*self.held_out.values(), *of_capabilities]

    def missing(self, results: ScoreFiles) -> list[Measure]:
        """Returns the measures that a model has no result for."""
        return results.missing(self.measures)

    def model_scores(self, results: ScoreFiles) -> ModelScores:
        """Returns what a model's `evals.json` should hold. No measure may be missing."""
        held_out = {name: measure.brief(results) for name, measure in self.held_out.items()}
        return {
            "heldout_loss": {name: brief["loss"] for name, brief in held_out.items()},
            "heldout_bits_per_byte": {name: brief["bits_per_byte"] for name, brief in held_out.items()},
            "capabilities": {name: measures.summary(results) for name, measures in self.capabilities.items()},
            "model": results.model,
        }

    def losses(self, precision: str) -> LossSuite:
        """Returns the held-out and capability losses, for the training job to score in this precision."""
        measure_by_key: dict[str, MeanLoss] = {}

        def keys_of(measures: Mapping[str, Any]) -> dict[str, str]:
            keys = {label: digest([measure.key, precision]) for label, measure in measures.items()}
            for label, key in keys.items():
                measure_by_key.setdefault(key, measures[label])
            return keys

        capabilities = {
            name: keys_of(entry.by_kind[MeanLoss])
            for name, entry in self.capabilities.items()
            if MeanLoss in entry.by_kind
        }
        held_out = keys_of(self.held_out)
        return LossSuite({key: measure.packed() for key, measure in measure_by_key.items()}, held_out, capabilities)

    def task_row(self, results: ScoreFiles, step: int, tokens: int) -> EvalRow:
        """Returns a checkpoint's row of `evals.jsonl` for those of its stored results that have a `score`."""
        row = EvalRow(step=step, tokens=tokens, heldout_loss={}, capabilities={}, keys={})
        for name, entry in self.capabilities.items():
            for kind, by_label in entry.by_kind.items():
                for label, (score, measure) in kind.curve_scores(by_label, results).items():
                    row["capabilities"].setdefault(name, {}).setdefault(kind.section, {})[label] = score
                    key = digest([measure.key, results.model["precision"]])
                    row["keys"][f"capabilities/{name}/{kind.section}/{label}"] = key
        return row

    def is_scored(self, results: ScoreFiles, evals_path: Path) -> bool:
        """Whether a model has every result, and its `evals.json` sums up exactly those."""
        if self.missing(results) or not evals_path.is_file():
            return False
        return read_model_scores(evals_path) == json.loads(json.dumps(self.model_scores(results)))


def harness_key(recipe: Recipe, tokenizer: Tokenizer) -> Json:
    """Returns what every score from lm-eval's model depends on, apart from the weights and the measure."""
    key = {"tokenizer": tokenizer.fingerprint, **recipe.lm_eval.score_settings}
    if tokenizer.adds_space:
        # Under such a tokenizer, the answers that the first release stored had lost their leading space.
        key["answers"] = "continued"
    return key


def check_lengths(recipe: Recipe, tokenizer: Tokenizer) -> None:
    """Refuses a measurement whose length is too short for its prompts. Unlike a `Suite`, it needs no shards."""
    for name, capability in recipe.evals.items():
        with error_context(f"evals.{name}"):
            for kind, configs in configs_by_kind(capability).items():
                kind.check_lengths(configs, tokenizer)


def plan_remarks(recipe: Recipe) -> list[str]:
    """Returns remarks on what the recipe's measurements will need, and this machine lacks. It reads no data."""
    return [
        f"evals.{name}: {remark}"
        for name, capability in recipe.evals.items()
        for kind, configs in configs_by_kind(capability).items()
        for config in configs
        for remark in kind.plan_remarks(config)
    ]


def capabilities_running_code(recipe: Recipe) -> list[str]:
    """Returns the entries of `evals` whose scoring needs the sandbox. It loads no task."""
    return [
        name
        for name, capability in recipe.evals.items()
        if any(kind.runs_code(config) for kind, configs in configs_by_kind(capability).items() for config in configs)
    ]


def stand_in_capability(name: str, capability: Capability, maker: StandInMaker) -> Json:
    """Returns the capability as a rehearsal's recipe writes it: the same kinds of measurement, on a few items."""
    stand_in: Json = {"limit": STAND_IN_ITEMS}
    for kind, configs in configs_by_kind(capability).items():
        stand_in[kind.section] = kind.stand_in(configs, name, maker)
    if capability.guard:
        stand_in["guard"] = capability.guard.model_dump(exclude_unset=True)
    return stand_in
