"""A DPO probe's batches, and its held-out pairs."""

import json
from typing import NamedTuple

import numpy as np

from data_prep.loader.data_loader import DataLoader
from data_prep.loader.responses import Response
from data_prep.shards.pairs import REJECTED_START
from midtrain_common.files import Json, digest


class Pair(NamedTuple):
    """Two responses to one prompt."""

    source: str
    id: str
    chosen: Response
    rejected: Response

    @staticmethod
    def of(source: str, tokens: np.ndarray, name: Json) -> "Pair":
        """Returns the pair that a document holds. `name` has its id and its notes."""
        chosen, rejected = (Response(half, name["prompt_tokens"]) for half in np.split(tokens, [name[REJECTED_START]]))
        return Pair(source, name["id"], chosen, rejected)


class BatchOutline(NamedTuple):
    """What is known of a step's batch without reading it."""

    digest: str
    """It differs wherever the pairs do."""
    tokens: int


class PairLoader(DataLoader):
    """The loader of a stage with `packing: whole`, so each of its sequences is one pair."""

    def pairs(self, step: int) -> list[Pair]:
        """Returns a step's global batch. It lacks any pair that is skipped for a benchmark which was added later."""
        pairs = []
        for source, index in self.draws(step):
            dataset = self.samplers[source].dataset
            for piece in self.pieces(source, index):
                tokens = dataset.read(piece.document, piece.start, piece.length)
                pairs.append(Pair.of(source, tokens, dataset.describe(piece.document)))
        return pairs

    def outline(self, step: int) -> BatchOutline:
        builds = {source: sampler.dataset.manifest.content_hash for source, sampler in self.samplers.items()}
        pieces = [(source, piece) for source, index in self.draws(step) for piece in self.pieces(source, index)]
        places = [(builds[source], piece.position) for source, piece in pieces]
        return BatchOutline(digest(places), sum(piece.length for _, piece in pieces))

    def held_out_pairs(self) -> list[Pair]:
        pairs = []
        for source, sampler in self.samplers.items():
            for shard in map(sampler.dataset.open_shard, sampler.dataset.manifest.heldout):
                documents = zip(shard.each_document(), map(json.loads, shard.name_lines()), strict=True)
                pairs += [Pair.of(source, tokens, name) for tokens, name in documents]
        return pairs
