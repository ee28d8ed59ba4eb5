"""The matcher for questions that were reworded, by the cosine similarity of embeddings.

A question buried in other text drowns in the embedding of the whole. So sentences are embedded one by one, and the
embedding of each run of them is estimated by their sum. The most promising runs are then embedded as they stand.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.decontamination.items import Hit
from data_prep.decontamination.storage import Records, append, append_records, map_array
from data_prep.text.classifier import embed

SENTENCE = re.compile(r"\S.{0,400}?(?:[.!?](?=\s)|[。！？]|$)|\S.{0,400}", re.MULTILINE)
NUMBER_WORDS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
MAX_RUN_SENTENCES = 7
MIN_QUESTION_BYTES = 40
MIN_RUN_CHARACTERS = MIN_QUESTION_BYTES / 3
"""As many as the shortest question has in Chinese, at three bytes each."""
MIN_ESTIMATED_COSINE = 0.6
"""A run is promising from this estimate of its similarity to any question."""
MAX_OVERLAPPING_RUNS = 2
"""A promising run is passed over if so many better ones overlap it."""
NEAREST_QUESTIONS = 5
"""For so many questions, a run's cosine gets the bonus for equal numbers."""
NUMBER_WEIGHT = 0.2
MIN_SCORE = 0.88
"""The cosine with its bonus from which a run is a hit."""
SENTENCES_AT_ONCE = 2048
Span = tuple[int, int]


def numbers_in(text: str) -> frozenset[str]:
    """The numbers that a text mentions, in digits or as small English words, each in plain digits."""
    in_digits = {number.replace(",", "").removesuffix(".00") for number in re.findall(r"\d+(?:[,.]\d+)*", text)}
    words = set(re.findall(r"[a-z]+", text.lower()))
    return frozenset(in_digits | {str(value) for value, word in enumerate(NUMBER_WORDS, 2) if word in words})


def prefix_sums(rows: np.ndarray) -> np.ndarray:
    """[rows + 1, columns]: row n is the sum of the first n of `rows` [rows, columns]."""
    return np.cumsum(np.pad(rows, ((1, 0), (0, 0))), axis=0)


class EmbeddedQuestions(NamedTuple):
    vectors: np.ndarray
    """[questions, hidden]"""
    records: list[tuple[int, list[str]]]
    """Each question's item index, and the numbers in it."""


def embed_questions(questions: dict[int, str], model: str) -> EmbeddedQuestions | None:
    """Embeds questions, given by item index, if any is long enough. `model` is a hub id or a folder."""
    questions = {index: text for index, text in questions.items() if len(text.encode()) >= MIN_QUESTION_BYTES}
    if not questions:
        return None
    records = [(index, sorted(numbers_in(text))) for index, text in questions.items()]
    return EmbeddedQuestions(embed(model, list(questions.values())), records)


def append_questions(folder: Path, questions: EmbeddedQuestions) -> None:
    append(folder / "paraphrases.vectors", questions.vectors)
    append_records(folder / "paraphrases.jsonl", questions.records)


class ParaphraseMatcher:
    """Finds runs of sentences that mean what one of the questions does."""

    def __init__(self, folder: Path, model: str) -> None:
        self.model = model
        self.questions = Records(folder / "paraphrases.jsonl", lambda item, numbers: (item, frozenset(numbers)))
        """Each question's item index, and the numbers in it."""
        vectors = map_array(folder / "paraphrases.vectors", np.float32)
        self.vectors = vectors.reshape(len(self.questions), -1) if len(vectors) else vectors
        """[questions, hidden]"""

    def _promising_runs(self, sentences: list[Span], vectors: np.ndarray) -> list[Span]:
        """The spans of the runs worth embedding, among consecutive sentences with `vectors` [sentences, hidden]."""
        lengths = np.array([end - start for start, end in sentences], np.float32)[:, None]
        vector_sums = prefix_sums(vectors * lengths)  # [sentences + 1, hidden]
        product_sums = prefix_sums((vectors @ self.vectors.T) * lengths)  # [sentences + 1, questions]
        runs = []
        for size in range(1, min(MAX_RUN_SENTENCES, len(sentences)) + 1):
            norms = np.linalg.norm(vector_sums[size:] - vector_sums[:-size], axis=1)
            best_cosines = (product_sums[size:] - product_sums[:-size]).max(1) / norms  # [runs of this size]
            for first in np.flatnonzero(best_cosines >= MIN_ESTIMATED_COSINE):
                runs.append((best_cosines[first], sentences[first][0], sentences[first + size - 1][1]))
        chosen: list[Span] = []
        for _, start, end in sorted(runs, reverse=True):
            overlaps = sum(start < other_end and other_start < end for other_start, other_end in chosen)
            if end - start >= MIN_RUN_CHARACTERS and overlaps < MAX_OVERLAPPING_RUNS:
                chosen.append((start, end))
        return chosen

    def _scored_runs(self, texts: Sequence[str]) -> Iterator[Hit]:
        """The best item for each promising run, whatever its score."""
        spans_by_text = [[match.span() for match in SENTENCE.finditer(text)] for text in texts]
        sentences = [text[start:end] for text, spans in zip(texts, spans_by_text, strict=True) for start, end in spans]
        text_ends = np.cumsum([len(spans) for spans in spans_by_text])
        vectors_by_text = np.split(embed(self.model, sentences), text_ends[:-1])
        runs: list[tuple[int, Span]] = []
        for text_index, (spans, vectors) in enumerate(zip(spans_by_text, vectors_by_text, strict=True)):
            # Windows overlap, so that every run lies whole in one of them.
            for first in range(0, len(spans), SENTENCES_AT_ONCE - MAX_RUN_SENTENCES):
                window = slice(first, first + SENTENCES_AT_ONCE)
                runs += [(text_index, span) for span in self._promising_runs(spans[window], vectors[window])]
        passages = [texts[text_index][start:end] for text_index, (start, end) in runs]
        for (text_index, span), passage, vector in zip(runs, passages, embed(self.model, passages), strict=True):
            cosines = self.vectors @ vector  # [questions]
            numbers = numbers_in(passage)
            nearest = np.argsort(-cosines)[:NEAREST_QUESTIONS]
            score, best = max((cosines[row] + self._number_bonus(row, numbers), row) for row in nearest)
            yield Hit(text_index, self.questions[best][0], "paraphrase", span, round(float(score), 3))

    def _number_bonus(self, row: int, numbers: frozenset[str]) -> float:
        """What a run with these numbers gains against one question: NUMBER_WEIGHT times their Jaccard similarity.

        Problems of one kind read alike, and differ in their numbers. A rewording keeps them.
        """
        _, question_numbers = self.questions[row]
        if not question_numbers:
            return NUMBER_WEIGHT * 0.25
        return NUMBER_WEIGHT * (len(question_numbers & numbers) / len(question_numbers | numbers))

    def find(self, texts: Sequence[str]) -> Iterator[Hit]:
        if self.questions and texts:
            yield from (hit for hit in self._scored_runs(texts) if hit.score >= MIN_SCORE)
