"""Prompts with their responses, packed for a loss that gives each token of a response its own weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_prep.loader.batch import PackedBatch, scoring_batches
from data_prep.shards.indexed_dataset import Ints


@dataclass(frozen=True)
class Response:
    """A response behind its prompt."""

    tokens: Ints
    """The ids of both."""
    prompt_length: int
    """At least 1, since nothing predicts a sequence's first token."""

    @property
    def length(self) -> int:
        """The number of the response's own tokens."""
        return len(self.tokens) - self.prompt_length


class PackedResponses:
    """A global batch of responses, packed whole into sequences of `seq_len` tokens. Only their own tokens have labels.

    The packing depends on no layout, so every rank makes the same one.
    """

    def __init__(self, responses: Sequence[Response], seq_len: int) -> None:
        assert all(0 < response.prompt_length < len(response.tokens) <= seq_len for response in responses)
        self.responses = responses
        self.seq_len = seq_len
        prompt_lengths = [response.prompt_length for response in responses]
        self.sequences = scoring_batches([response.tokens for response in responses], prompt_lengths, seq_len)
        self._label_ranges = [slice(0)] * len(responses)
        """Where each response's labels are, if the sequences are laid end to end."""
        for number, sequence in enumerate(self.sequences):
            ((_, end),) = sequence.unpadded
            for start in sequence.cu_seqlens[sequence.cu_seqlens < end].tolist():
                index = sequence.source_ids[start]
                first_label = number * seq_len + start + prompt_lengths[index] - 1
                self._label_ranges[index] = slice(first_label, first_label + responses[index].length)

    @property
    def num_labels(self) -> int:
        return sum(response.length for response in self.responses)

    def by_response(self, values: np.ndarray) -> list[np.ndarray]:
        """Takes a value for each position of the sequences, end to end. Returns those of each response's tokens."""
        return [values[labels] for labels in self._label_ranges]

    def weighted(self, weights: Sequence[np.ndarray]) -> list[PackedBatch]:
        """Returns the sequences with `loss_weights`. `weights` has an array for each response's own tokens."""
        by_position = np.zeros(len(self.sequences) * self.seq_len, np.float32)
        for labels, response_weights in zip(self._label_ranges, weights, strict=True):
            by_position[labels] = response_weights
        rows = zip(self.sequences, by_position.reshape(-1, self.seq_len), strict=True)
        return [replace(sequence, loss_weights=row) for sequence, row in rows]
