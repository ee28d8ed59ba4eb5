"""`tool_calls`, which judges the calls that a model writes, and `tool_call_loss`, its loss on the right ones."""

import json
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict

import numpy as np

from data_prep.loader.batch import PackedBatch, scoring_batches
from data_prep.read.tool_call_items import ToolCallItem, read_tool_call_items
from data_prep.tokenization.chat_template import template_digest
from data_prep.tokenization.tokenizer import Tokenizer, refuse_unknown
from evals.measures.base import (
    ABSENT_BENCHMARKS,
    STAND_IN_ITEMS,
    HarnessMeasure,
    MeasureContext,
    ScoreFiles,
    StandInMaker,
    TrainerMeasure,
)
from evals.measures.display import Table
from evals.measures.tool_call_prompts import ChatPrompts, PlainPrompts
from evals.measures.tool_call_rules import Outcome, judge
from evals.measures.tool_call_syntax import find_calls
from megatron_ext.curves.losses import set_loss
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json, digest
from recipes.schema.tool_calls import ToolCallItems, ToolCallLoss, ToolCalls

REVISION = 1
"""Raise it when the same items come to give other prompts or scores."""
FAULTS: dict[Outcome, str] = {"no_call": "no call", "wrong_tools": "wrong tools", "wrong_arguments": "wrong arguments"}


@dataclass(frozen=True)
class PromptedItems:
    """The items that are scored, and how a model is prompted with them."""

    items: list[ToolCallItem]
    prompts: PlainPrompts | ChatPrompts
    key: Json

    @classmethod
    def read(cls, config: ToolCallItems, context: MeasureContext) -> Self:
        """Reads the first `limit` items of each category."""
        all_items = read_tool_call_items(config.files, config.answers)
        counts: Counter[str] = Counter()
        items = []
        for item in all_items:
            counts[item.category] += 1
            if context.limit is None or counts[item.category] <= context.limit:
                items.append(item)
        # Without sorting, since the order of a tool's keys is that of its prompt.
        content = digest(json.dumps([vars(item) for item in all_items], default=str))
        key = {"items": content, "limit": context.limit, "examples": config.num_examples, "revision": REVISION}
        prompts: PlainPrompts | ChatPrompts
        if config.chat:
            prompts = ChatPrompts()
            key["template"] = template_digest(context.tokenizer.file)
        else:
            prompts = PlainPrompts(all_items, config.num_examples)
            prompts.refuse_too_few_examples(items)
        ids = prompts.prompt_ids(items[0], context.tokenizer)
        refuse_unknown(context.tokenizer.count_unknown(ids), len(ids))
        return cls(items, prompts, key)


def stand_in_items(config: ToolCallItems, name: str, maker: StandInMaker) -> Json:
    """Returns the settings for a rehearsal: the real items if they are here, and else generated ones."""
    settings = config.model_dump(exclude_unset=True) | {"num_fewshot": min(config.num_examples, 1)}
    if not maker.is_absent(config.item_files):
        return settings
    maker.note(f"Generated text stands in for {ABSENT_BENCHMARKS}", name)
    parameters = {"type": "dict", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
    records = [
        {
            "id": f"stand_in_{number}",
            "question": row["text"],
            "function": [{"name": f"tool_{number}", "description": "A stand-in.", "parameters": parameters}],
            "ground_truth": [{f"tool_{number}": {"number": [number]}}],
        }
        for number, row in enumerate(maker.generated_rows(name, STAND_IN_ITEMS, sentences=2))
    ]
    path = maker.write_file(f"generated-{name}.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    return settings | {"files": path, "answers": []}


class ToolCallsResult(TypedDict):
    score: float
    """The share of the items whose calls are right."""
    by_category: dict[str, float]
    faults: dict[str, float]
    """The share of the items with each of `FAULTS`."""
    ids: list[str]
    items: list[float]
    responses: list[str]


@dataclass(frozen=True)
class ToolCallsMeasure(HarnessMeasure[ToolCalls, ToolCallsResult]):
    """The calls in the greedy replies to one set of items."""

    config_type = ToolCalls
    section = "tool_calls"

    config: ToolCalls
    prompted: PromptedItems
    harness_key: Json

    @classmethod
    def build(cls, config: ToolCalls, context: MeasureContext) -> Self:
        with error_context(cls.section):
            return cls(config, PromptedItems.read(config, context), context.harness_key)

    @property
    def key(self) -> Json:
        return {**self.prompted.key, "max_new_tokens": self.config.max_new_tokens, **self.harness_key}

    def _replies(self, model: Any) -> list[str]:
        from lm_eval.api.instance import Instance

        tokenizer = model.runner.training_tokenizer
        prompts = [self.prompted.prompts.prompt_ids(item, tokenizer) for item in self.prompted.items]
        new_tokens = self.config.max_new_tokens
        if too_long := [len(ids) for ids in prompts if len(ids) + new_tokens > model.max_length]:
            raise MidtrainError(
                f"{len(too_long):,} of {len(prompts):,} prompts do not fit in the model's {model.max_length:,} tokens "
                f"with their answers; the longest needs {max(too_long) + new_tokens:,}. Lower num_fewshot or "
                "max_new_tokens."
            )
        gen_kwargs = {"do_sample": False, "max_gen_toks": new_tokens, **self.prompted.prompts.stop_settings(tokenizer)}
        return model.generate_until([Instance("generate_until", {}, (ids, gen_kwargs), 0) for ids in prompts])

    def run(self, model: Any, results: ScoreFiles) -> ToolCallsResult:
        with error_context(self.section):
            replies = self._replies(model)
        outcomes = []
        by_category: dict[str, list[bool]] = {}
        for item, reply in zip(self.prompted.items, replies, strict=True):
            calls = find_calls(reply, [tool["name"] for tool in item.tools], runs_on=not self.config.chat)
            outcomes.append(judge(calls, item))
            by_category.setdefault(item.category, []).append(outcomes[-1] == "right")
        return {
            "score": outcomes.count("right") / len(outcomes),
            "by_category": {category: statistics.fmean(is_right) for category, is_right in by_category.items()},
            "faults": {fault: outcomes.count(fault) / len(outcomes) for fault in FAULTS},
            "ids": [item.id for item in self.prompted.items],
            "items": [float(outcome == "right") for outcome in outcomes],
            "responses": replies,
        }

    @classmethod
    def tables(cls, capability: str, entries: Mapping[str, Json]) -> list[Table]:
        categories = list(dict.fromkeys(category for entry in entries.values() for category in entry["by_category"]))
        rows = []
        for model, entry in entries.items():
            shares = [*map(entry["by_category"].get, categories), *map(entry["faults"].get, FAULTS)]
            rows.append([model, *("" if share is None else f"{share:.1%}" for share in shares)])
        title = f"{capability}: right tool calls by category, and the faults among all items"
        return [Table(title, ["", *categories, *FAULTS.values()], rows)]

    @classmethod
    def stand_in(cls, configs: Sequence[ToolCalls], capability: str, maker: StandInMaker) -> Json:
        (config,) = configs
        return stand_in_items(config, f"{capability}.{cls.section}", maker) | {"max_new_tokens": 8}


class ToolCallLossResult(TypedDict):
    score: float
    """In nats per token of the right calls."""
    ids: list[str]
    items: list[float]
    weights: list[float]


@dataclass(frozen=True)
class ToolCallLossMeasure(TrainerMeasure[ToolCallLoss, ToolCallLossResult]):
    """The loss on each item's right calls, after the prompt that `tool_calls` gives it."""

    config_type = ToolCallLoss
    section = "tool_call_loss"

    prompted: PromptedItems
    tokenizer: Tokenizer

    @classmethod
    def build(cls, config: ToolCallLoss, context: MeasureContext) -> Self:
        with error_context(cls.section):
            measure = cls(PromptedItems.read(config, context), context.tokenizer)
            if not measure.items:
                raise MidtrainError("no item has a call to measure the loss on.")
        return measure

    @property
    def key(self) -> Json:
        return {**self.prompted.key, "tokenizer": self.tokenizer.fingerprint}

    @property
    def items(self) -> list[ToolCallItem]:
        return [item for item in self.prompted.items if item.expected]

    def rows(self) -> list[PackedBatch]:
        answered = (self.prompted.prompts.answered_ids(item, self.tokenizer) for item in self.items)
        documents, prompt_lengths = zip(*answered, strict=True)
        return scoring_batches(list(map(np.array, documents)), prompt_lengths, max(map(len, documents)))

    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> ToolCallLossResult:
        result = set_loss(rows, scores, len(self.items))
        ids = [item.id for item in self.items]
        return {"score": result["loss"], "ids": ids, "items": result["items"], "weights": result["weights"]}

    @classmethod
    def stand_in(cls, configs: Sequence[ToolCallLoss], capability: str, maker: StandInMaker) -> Json:
        (config,) = configs
        return stand_in_items(config, f"{capability}.{cls.section}", maker)
