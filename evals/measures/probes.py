"""`probes`: long-context tasks built to a length in tokens, and scored by greedy match and by likelihood."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from itertools import product
from typing import Self, TypedDict

import numpy as np

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch, make_batch
from data_prep.steps.tokens import shared_length
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.base import CROSS_ENTROPY, GREEDY_HIT, MeasureContext, ScoreFiles, StandInMaker, TrainerMeasure
from evals.measures.display import Table
from evals.measures.probe_tasks import FILLER, NOUNS, Probe, make_probe, place_among
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.measures import Probes

MIN_LIST_ENTRIES = 27
"""In a shorter list, the three common words of `common_words` might not stand out."""
MIN_STAND_IN_LENGTH = 384
"""Every task fits in this many tokens of a rehearsal's small tokenizer."""


class ProbeCell(TypedDict):
    """The means over the samples of one task, length and depth."""

    task: str
    length: int
    depth: float | None
    accuracy: float
    """The share of probes in which every token of the answer is the most likely one."""
    loss: float
    """In nats per answer token."""
    gain: float
    """How much higher that loss is in the control, whose context holds another answer."""


class ProbesResult(TypedDict):
    cells: list[ProbeCell]
    accuracy: float
    """The mean over the cells, as are `loss` and `gain`."""
    loss: float
    gain: float
    items: list[float]
    """For each probe, 1 if it was answered exactly, and else 0."""


class ProbeSet(TrainerMeasure[Probes, ProbesResult]):
    """The probes of one capability or gate. Each is scored with teacher forcing, so nothing is generated."""

    config_type = Probes
    section = "probes"

    def __init__(self, config: Probes, tokenizer: Tokenizer) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self._encode = cache(lambda text: tokenizer.codec.encode([text])[0])
        self.cells = [
            (task, length, depth)
            for task, length in product(config.tasks, config.lengths)
            for depth in ([None] if task == "common_words" else config.depths)
        ]
        # A probe that does not fit is refused now, and not after the training that it was to judge.
        for (task, length, depth), sample in product(self.cells, range(config.samples)):
            if length == min(config.lengths):
                self._probe_and_control(task, length, depth, sample)

    @classmethod
    def build(cls, config: Probes, context: MeasureContext) -> Self:
        return cls(config, context.tokenizer)

    @classmethod
    def check_lengths(cls, configs: Sequence[Probes], tokenizer: Tokenizer) -> None:
        for config in configs:
            cls(config, tokenizer)

    @cached_property
    def key(self) -> Json:
        key = {"tokenizer": self.tokenizer.fingerprint, **self.config.model_dump()}
        # Older results are for prompts whose lines were encoded one by one. They stay valid where the ids are equal.
        lines = [f"{line}\n" for line in (*FILLER, *NOUNS)]
        if self._encode("".join(lines)) != [token for line in lines for token in self._encode(line)]:
            key["encoded"] = "whole"
        return key

    def _probe_and_control(self, task: str, length: int, depth: float | None, sample: int) -> list[PackedBatch]:
        """Returns two rows that end in the same question and answer. The control's context holds another answer."""
        probe = make_probe(task, depth or 0.0, sample, variant=0)
        control = make_probe(task, depth or 0.0, sample, variant=1)
        ending = probe.question + probe.answer
        ending_ids = self._encode(ending)
        if self.tokenizer.count_unknown(ending_ids):
            raise MidtrainError("probes: the tokenizer has no tokens for their English, so they would measure nothing.")
        answer_length = len(ending_ids) - shared_length(self._encode(probe.question), ending_ids)
        rows = []
        for context in (probe, control):
            tokens = self._fill_to_length(task, context, ending, length)
            row = make_batch([tokens], length)
            row.labels[: len(tokens) - answer_length - 1] = IGNORE_INDEX
            rows.append(row)
        return rows

    def _line_length(self, line: str) -> int:
        """Returns the number of tokens that a line takes between other lines."""
        return len(self._encode(f"a\n{line}\na")) - len(self._encode("a\na"))

    def _fill_to_length(self, task: str, probe: Probe, ending: str, length: int) -> np.ndarray:
        """Returns at most `length` ids: the facts among as many filler lines as fit, and `ending`, as one text."""
        room = length - len(self._encode(ending)) - len(self.tokenizer.opening)
        room -= sum(self._line_length(line) for _, line in probe.facts)
        filler: list[str] = []
        for line in probe.filler:
            room -= self._line_length(line)
            if room < 0:
                break
            filler.append(line)
        while probe.facts or len(filler) >= MIN_LIST_ENTRIES:
            text = "".join(f"{line}\n" for line in place_among(filler, probe.facts)) + ending
            tokens = self.tokenizer.encode_corpus([text])[0][:-1]  # Without the end-of-document token.
            if len(tokens) <= length:
                return tokens
            if not filler:
                break
            # Lines may take more tokens next to each other than `_line_length` said.
            del filler[-math.ceil(len(filler) * (1 - length / len(tokens))) :]
        raise MidtrainError(f"probes: '{task}' does not fit in {length:,} tokens. Use a greater length.")

    @cached_property
    def _rows(self) -> list[PackedBatch]:
        samples = product(self.cells, range(self.config.samples))
        return [row for cell, sample in samples for row in self._probe_and_control(*cell, sample)]

    def rows(self) -> list[PackedBatch]:
        """Returns a probe and then its control, for each sample of each cell."""
        return self._rows

    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> ProbesResult:
        answers = [row_scores[:, row.labels != IGNORE_INDEX] for row, row_scores in zip(rows, scores, strict=True)]
        shape = (len(self.cells), self.config.samples, 2)  # The last axis is (probe, control).
        losses = np.array([answer[CROSS_ENTROPY].mean() for answer in answers], np.float64).reshape(shape)
        is_exact = np.array([answer[GREEDY_HIT].all() for answer in answers], np.float64).reshape(shape)[..., 0]
        cells = [
            ProbeCell(task=task, length=length, depth=depth, accuracy=accuracy, loss=loss, gain=control_loss - loss)
            for (task, length, depth), accuracy, (loss, control_loss) in zip(
                self.cells, is_exact.mean(1).tolist(), losses.mean(1).tolist(), strict=True
            )
        ]
        return {
            "cells": cells,
            "accuracy": statistics.fmean(cell["accuracy"] for cell in cells),
            "loss": statistics.fmean(cell["loss"] for cell in cells),
            "gain": statistics.fmean(cell["gain"] for cell in cells),
            "items": is_exact.ravel().tolist(),
        }

    @classmethod
    def curve_scores(cls, measures: Mapping[str, Self], results: ScoreFiles) -> dict[str, tuple[float, Self]]:
        return {label: (results[measure]["accuracy"], measure) for label, measure in measures.items()}

    @classmethod
    def columns(cls, summary: Json) -> dict[str, float]:
        return {"probes": summary["probes"]["accuracy"]}

    @classmethod
    def tables(cls, capability: str, entries: Mapping[str, Json]) -> list[Table]:
        all_cells = [cell for entry in entries.values() for cell in entry["cells"]]
        tasks = dict.fromkeys(cell["task"] for cell in all_cells)
        lengths = dict.fromkeys(cell["length"] for cell in all_cells)
        rows = [
            [model, f"{length:,}", *(format_over_depths(entry["cells"], task, length) for task in tasks)]
            for model, entry in entries.items()
            for length in lengths
        ]
        title = f"{capability}: probes answered exactly (and nats per answer token gained from the context)"
        return [Table(title, ["", "length", *tasks], rows)]

    @classmethod
    def stand_in(cls, configs: Sequence[Probes], capability: str, maker: StandInMaker) -> Json:
        (config,) = configs
        lengths = sorted({maker.scaled_length(length, MIN_STAND_IN_LENGTH) for length in config.lengths})
        return {"lengths": lengths, "tasks": config.tasks, "depths": [0.5], "samples": 1}


def format_over_depths(cells: list[ProbeCell], task: str, length: int) -> str:
    """Returns the mean accuracy and gain of one task and length, as in "75% (+1.20)"."""
    matching = [cell for cell in cells if (cell["task"], cell["length"]) == (task, length)]
    if not matching:
        return ""
    accuracy = statistics.fmean(cell["accuracy"] for cell in matching)
    gain = statistics.fmean(cell["gain"] for cell in matching)
    return f"{accuracy:.0%} ({gain:+.2f})"
