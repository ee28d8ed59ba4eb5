"""py3langid's model, with its walk over a text's bytes compiled. The probabilities are py3langid's own."""

import functools
import math
import unicodedata

import numpy as np


class LanguageIdentifier:
    """Naive Bayes on byte n-grams, which an automaton finds."""

    def __init__(self) -> None:
        from py3langid.langid import MODEL_DIR, MODEL_FILE
        from py3langid.modelio import load_model

        weights, self.priors, columns, next_states, state_rows, state_features = load_model(MODEL_DIR / MODEL_FILE)
        self.weights = weights.astype(np.float32)
        """[features, columns]. They are stored in 16 bits, and widening them for each text would take longest."""
        self.automaton = (np.asarray(next_states), np.asarray(state_rows), np.array(state_features, np.int32))
        self.codes: list[str] = columns
        """The language of each column. One that has two scripts has two columns."""
        self.second_columns = [
            (columns.index(code), column) for column, code in enumerate(columns) if columns.index(code) != column
        ]
        self.scratch = np.zeros(len(weights), np.float32)

    def probabilities(self, text: str) -> np.ndarray:
        """[columns] float32: the probability of each of `codes`. A language's first column has all of its share."""
        from data_prep.steps.scan_kernels import feature_counts

        encoded = unicodedata.normalize("NFC", text.lower() if text.isupper() else text).encode()
        features, counts = feature_counts(np.frombuffer(encoded, np.uint8), *self.automaton, self.scratch)
        if len(features):
            scores = np.log1p(counts) @ self.weights.take(features, axis=0) + self.priors
        else:
            scores = np.zeros(len(self.codes), np.float32)
        # This temperature keeps the probabilities calibrated for texts of any length.
        scores *= 1.0 / math.sqrt(len(encoded))
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
        for first, second in self.second_columns:
            scores[first] += scores[second]
            scores[second] = 0
        return scores


@functools.cache
def language_identifier() -> LanguageIdentifier:
    """The process's one identifier."""
    return LanguageIdentifier()
