"""Building probes to an exact length, and scoring their answers by greedy match and by likelihood."""

import math
import statistics
from functools import cache, cached_property
from itertools import product

import numpy as np

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch, make_batch
from data_prep.steps.tokens import shared_length
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.probe_tasks import FILLER, NOUNS, Probe, make_probe
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.evals import Probes

# With fewer entries, the three common words might not stand out.
FEWEST_WORDS = 27


class ProbeSet:
    def __init__(self, settings: Probes, tokenizer: Tokenizer) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.key = {"tokenizer": tokenizer.fingerprint, **settings.model_dump()}
        self.encode = cache(lambda text: tokenizer.codec.encode([text])[0])
        lines = [f"{line}\n" for line in (*FILLER, *NOUNS)]
        if self.encode("".join(lines)) != [token for line in lines for token in self.encode(line)]:
            # Results that were stored for prompts put together from separately encoded lines do not apply.
            self.key["encoded"] = "whole"
        self.cells = [
            (task, length, depth)
            for task, length in product(settings.tasks, settings.lengths)
            for depth in ([None] if task == "common_words" else settings.depths)
        ]
        # What does not fit is refused now, not after the training that it was to judge.
        for (task, length, depth), sample in product(self.cells, range(settings.samples)):
            if length == min(settings.lengths):
                self._pair(task, length, depth, sample)

    def _pair(self, task: str, length: int, depth: float | None, sample: int) -> list[PackedBatch]:
        """The probe, and a control that asks for the same answer from a text that holds another."""
        probe, control = (make_probe(task, depth or 0.0, sample, variant) for variant in (0, 1))
        question, whole = self.encode(probe.question), self.encode(probe.question + probe.answer)
        if self.tokenizer.count_unknown(whole):
            raise MidtrainError("probes: the tokenizer has no tokens for their English, so they would measure nothing.")
        answer_length = len(whole) - shared_length(question, whole)
        rows = []
        for one in (probe, control):
            tokens = self._tokens(task, one, probe.question + probe.answer, length)
            row = make_batch([tokens], length, 0)
            row.labels[: len(tokens) - answer_length - 1] = IGNORE_INDEX
            rows.append(row)
        return rows

    def _line_length(self, line: str) -> int:
        """In tokens, between other lines."""
        return len(self.encode(f"a\n{line}\na")) - len(self.encode("a\na"))

    def _tokens(self, task: str, probe: Probe, ending: str, length: int) -> np.ndarray:
        """Whole lines, encoded as one text. Filler gives way to the facts and the ending, which are never cut."""
        room = length - len(self.encode(ending)) - len(self.tokenizer.opening)
        room -= sum(self._line_length(line) for _, line in probe.facts)
        filler: list[str] = []
        while (needed := self._line_length(line := next(probe.filler))) <= room:
            filler.append(line)
            room -= needed
        while probe.facts or len(filler) >= FEWEST_WORDS:
            placed = [
                *((number + 0.5, line) for number, line in enumerate(filler)),
                *((depth * len(filler), line) for depth, line in probe.facts),
            ]
            text = "".join(f"{line}\n" for _, line in sorted(placed, key=lambda one: one[0])) + ending
            tokens = self.tokenizer.encode_corpus([text])[0][:-1]
            if len(tokens) <= length:
                return tokens
            if not filler:
                break
            # Lines may take more tokens in their places than they did on trial.
            del filler[-math.ceil(len(filler) * (1 - length / len(tokens))) :]
        raise MidtrainError(f"probes: '{task}' does not fit in {length:,} tokens. Use a greater length.")

    @cached_property
    def _rows(self) -> list[PackedBatch]:
        return [
            row for cell in self.cells for sample in range(self.settings.samples) for row in self._pair(*cell, sample)
        ]

    def rows(self) -> list[PackedBatch]:
        return self._rows

    def summarize(self, rows: list[PackedBatch], scores: list[np.ndarray]) -> Json:
        answers = [scored[:, row.labels != IGNORE_INDEX] for row, scored in zip(rows, scores, strict=True)]
        figures = np.array([(answer[0].mean(), answer[2].all()) for answer in answers], dtype=np.float64)
        cells = [
            {
                "task": task,
                "length": length,
                "depth": depth,
                "accuracy": hits,
                "loss": loss,
                "gain": control_loss - loss,
            }
            for (task, length, depth), ((loss, hits), (control_loss, _)) in zip(
                self.cells, figures.reshape(len(self.cells), -1, 2, 2).mean(1).tolist(), strict=True
            )
        ]
        return {"cells": cells, **means(cells), "items": figures[::2, 1].tolist()}


def means(cells: list[Json]) -> dict[str, float]:
    return {key: statistics.fmean(cell[key] for cell in cells) for key in ("accuracy", "loss", "gain")}
