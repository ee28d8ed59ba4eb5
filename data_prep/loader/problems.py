"""An RLVR probe's problems: those of each step, and the held-out ones."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.problems import PROBLEM
from midtrain_common.files import Json, digest


@dataclass(frozen=True)
class Problem:
    source: str
    id: str
    place: str
    prompt_ids: np.ndarray = field(compare=False)
    prompt: str
    reference: str
    """The right answer, or the tests."""
    has_tests: bool

    @staticmethod
    def of(source: str, tokens: np.ndarray, name: Json) -> "Problem":
        """Returns the problem that a document holds. `name` has its id, its place and its notes."""
        return Problem(source, name["id"], name["place"], tokens[: name["prompt_tokens"]], **name[PROBLEM])

    def with_prompt_cut(self, max_tokens: int | None) -> "Problem":
        """Returns the problem with only the last tokens of its prompt."""
        return replace(self, prompt_ids=self.prompt_ids[-max_tokens:]) if max_tokens else self


def problems_in(source: str, dataset: TokenizedDataset, shards: list[str]) -> Iterator[Problem]:
    """Yields the problems of those of a build's shards."""
    for shard in map(dataset.open_shard, shards):
        for tokens, line in zip(shard.each_document(), shard.name_lines(), strict=True):
            yield Problem.of(source, tokens, json.loads(line))


class ProblemLoader:
    """The problems of a run with `packing: whole`. They depend on the recipe and the step, and on no model.

    Each round of a step's sampling reads the sources in an order of its own. So however many problems a model needs
    replaced, its next step begins with the same ones as any other model's.
    """

    def __init__(self, config: DataLoaderConfig, rounds: int) -> None:
        seeds = [config.seed, *(int(digest([config.seed, number])[:7], 16) for number in range(1, rounds))]
        self.loaders = [DataLoader(replace(config, seed=seed)) for seed in seeds]

    def rounds(self, step: int) -> list[list[Problem]]:
        """Returns a whole batch for each round. One lacks any problem that matches a benchmark added later."""
        return [list(self._batch(loader, step)) for loader in self.loaders]

    def _batch(self, loader: DataLoader, step: int) -> Iterator[Problem]:
        draws = loader.draws(step)
        # They come source by source, and a later round takes only the first few.
        for draw in np.random.default_rng(step).permutation(len(draws)):
            source, index = draws[draw]
            dataset = loader.samplers[source].dataset
            for piece in loader.pieces(source, index):
                tokens = dataset.read(piece.document, piece.start, piece.length)
                yield Problem.of(source, tokens, dataset.describe(piece.document))

    def held_out(self, most: int) -> list[Problem]:
        """Returns up to `most` problems of each source, chosen by a hash of their prompts."""
        chosen = []
        for source, sampler in self.loaders[0].samplers.items():
            problems = problems_in(source, sampler.dataset, sampler.dataset.manifest.heldout)
            chosen += sorted(problems, key=lambda problem: digest(problem.prompt))[:most]
        return chosen
