"""Questions that were reworded, by the similarity of embeddings.

A question buried in other text drowns in the embedding of the whole. So sentences are embedded one by one, and runs of
them are compared by their sum. The most promising runs are then embedded as they stand.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from data_prep.decontamination.items import Hit
from data_prep.text.classifier import embed

SENTENCE = re.compile(r"\S.{0,400}?(?:[.!?](?=\s)|[。！？]|$)|\S.{0,400}", re.MULTILINE)
NUMBER_WORDS = "two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
LONGEST_RUN = 7
SHORTEST_CHARACTERS = 40
PROMISING = 0.6
RUNS_TRIED = 2
NUMBER_WEIGHT = 0.2
LEAST_SCORE = 0.88
SENTENCES_AT_ONCE = 2048


def numbers_in(text: str) -> frozenset[str]:
    digits = {number.replace(",", "").removesuffix(".00") for number in re.findall(r"\d+(?:[,.]\d+)*", text)}
    words = set(re.findall(r"[a-z]+", text.lower()))
    return frozenset(digits | {str(value) for value, word in enumerate(NUMBER_WORDS, 2) if word in words})


class ParaphraseMatcher:
    def __init__(self, questions: dict[int, str], model: str) -> None:
        """`questions` is by the item's number."""
        self.model = model
        self.items = [number for number, text in questions.items() if len(text.encode()) >= SHORTEST_CHARACTERS]
        self.numbers = [numbers_in(questions[number]) for number in self.items]
        self.vectors = embed(model, [questions[number] for number in self.items])

    def _runs(self, spans: list[tuple[int, int]], vectors: np.ndarray) -> Iterator[tuple[int, int]]:
        """The most promising runs of one stretch of sentences."""
        sizes = np.array([end - start for start, end in spans], np.float32)[:, None]
        sums, likeness = (
            np.cumsum(np.pad(one * sizes, ((1, 0), (0, 0))), 0) for one in (vectors, vectors @ self.vectors.T)
        )
        runs = []
        for count in range(1, min(LONGEST_RUN, len(spans)) + 1):
            best = (likeness[count:] - likeness[:-count]).max(1) / np.linalg.norm(sums[count:] - sums[:-count], axis=1)
            runs += [(best[at], spans[at][0], spans[at + count - 1][1]) for at in np.flatnonzero(best >= PROMISING)]
        tried: list[tuple[int, int]] = []
        for _, start, end in sorted(runs, reverse=True):
            if end - start >= SHORTEST_CHARACTERS / 3 and sum(start < b and a < end for a, b in tried) < RUNS_TRIED:
                tried.append((start, end))
        yield from tried

    def scores(self, texts: Sequence[str]) -> Iterator[Hit]:
        """The best item for each run that was tried, whatever its score."""
        spans = [[found.span() for found in SENTENCE.finditer(text)] for text in texts]
        sentences = [text[start:end] for text, own in zip(texts, spans, strict=True) for start, end in own]
        vectors = np.split(embed(self.model, sentences), np.cumsum([len(own) for own in spans])[:-1])
        runs = [
            (number, run)
            for number, own in enumerate(spans)
            for at in range(0, len(own), SENTENCES_AT_ONCE - LONGEST_RUN)
            for run in self._runs(own[at : at + SENTENCES_AT_ONCE], vectors[number][at : at + SENTENCES_AT_ONCE])
        ]
        passages = [texts[number][start:end] for number, (start, end) in runs]
        for (number, span), passage, vector in zip(runs, passages, embed(self.model, passages), strict=True):
            cosines, numbers = self.vectors @ vector, numbers_in(passage)
            score, best = max((cosines[at] + self._number_bonus(at, numbers), at) for at in np.argsort(-cosines)[:5])
            yield Hit(number, self.items[best], "paraphrase", span, round(float(score), 3))

    def _number_bonus(self, item: int, numbers: frozenset[str]) -> float:
        """Problems of one kind read alike, and differ in their numbers. A rewording keeps them."""
        own = self.numbers[item]
        return NUMBER_WEIGHT * (len(own & numbers) / len(own | numbers) if own else 0.25)

    def find(self, texts: Sequence[str]) -> Iterator[Hit]:
        return (hit for hit in self.scores(texts) if hit.score >= LEAST_SCORE) if self.items and texts else iter(())
