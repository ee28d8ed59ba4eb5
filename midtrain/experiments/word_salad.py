"""The two tests that keep word salad from winning an experiment: one of the sources, and one of the arms' gains.

A model that has not seen a kind of text gains on it from word frequencies alone, and word salad has those.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from data_prep.shards.dataset import TokenizedDataset
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.loss import MeanLoss
from evals.stats.intervals import compare
from evals.stats.metric import Metric
from evals.stats.records import Gain
from evals.stats.seams import is_shuffled_phrases
from evals.stats.verdicts import gain_of_arm
from evals.stats.word_salad import is_out_of_order, is_salad, one_way_pairs
from midtrain.experiments.base import LossesByModel
from midtrain.experiments.metrics import Sources
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import CheckpointRef
from recipes.schema.mix import MixPoint

SAMPLE_BYTES = 500_000
MAX_SAMPLED_DOCUMENTS = 20_000
DOCUMENTS_PER_BLOCK = 64
TOKENS_PER_DOCUMENT = 2048


def sample_texts(dataset: TokenizedDataset, tokenizer: Tokenizer, skip_prompts: bool) -> Iterator[str]:
    """Yields about SAMPLE_BYTES of text: the middles of random training documents from all over the source."""
    rng = np.random.default_rng(0)
    block_count = len(dataset.block_tokens)
    # A source of few documents gives more of each. A token is about four bytes.
    max_tokens = max(TOKENS_PER_DOCUMENT, SAMPLE_BYTES // 4 // max(block_count, 1))
    sampled_bytes = 0
    sampled_documents = 0
    for block in rng.permutation(block_count):
        documents = dataset.documents_in(np.array([block]))
        for row in rng.permutation(len(documents.number))[:DOCUMENTS_PER_BLOCK]:
            number = int(documents.number[row])
            skipped = dataset.prompt_length(number) if skip_prompts else 0
            # The last token ends the document, and is no text.
            length = max(int(documents.length[row]) - skipped - 1, 0)
            size = min(length, max_tokens)
            start = int(documents.start[row]) + skipped + (length - size) // 2
            text = tokenizer.codec.decode(dataset.read(number, start, size).tolist()) if size else ""
            yield text
            sampled_bytes += len(text.encode())
            sampled_documents += 1
            if sampled_bytes >= SAMPLE_BYTES or sampled_documents >= MAX_SAMPLED_DOCUMENTS:
                return


def is_salad_source(dataset: TokenizedDataset, tokenizer: Tokenizer) -> bool:
    """Whether a source's documents are word salad, or what follows their prompts is, however long the prompts are."""
    for skip_prompts in {False, dataset.manifest.has_prompts}:
        texts = list(sample_texts(dataset, tokenizer, skip_prompts))
        if is_salad(texts) or is_shuffled_phrases(texts):
            return True
    return False


def is_out_of_order_source(dataset: TokenizedDataset, tokenizer: Tokenizer, one_way: set[tuple[str, str]]) -> bool:
    """Whether a source's documents go against real text's `one_way_pairs`, or what follows their prompts does."""
    if dataset.manifest.has_prompts and is_out_of_order(sample_texts(dataset, tokenizer, skip_prompts=True), one_way):
        return True
    return is_out_of_order(sample_texts(dataset, tokenizer, skip_prompts=False), one_way)


class SaladSources:
    """Tells which of a recipe's sources are word salad. It tests each build once."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._is_salad = cache(self._is_salad_uncached)
        self._one_way_pairs = cache(self._one_way_pairs_uncached)
        self._is_out_of_order = cache(self._is_out_of_order_uncached)

    def _is_salad_uncached(self, build: Path) -> bool:
        return is_salad_source(TokenizedDataset(build), self.workspace.tokenizer)

    def _one_way_pairs_uncached(self, anchor: Path) -> set[tuple[str, str]]:
        """Returns the anchor's one-way pairs, or none if it is salad itself, and so has them by chance."""
        pairs = one_way_pairs(sample_texts(TokenizedDataset(anchor), self.workspace.tokenizer, skip_prompts=False))
        return pairs if pairs and not self._is_salad(anchor) else set()

    def _is_out_of_order_uncached(self, build: Path, anchor: Path) -> bool:
        return is_out_of_order_source(TokenizedDataset(build), self.workspace.tokenizer, self._one_way_pairs(anchor))

    def among(self, sources: Iterable[str], control_mix: list[MixPoint]) -> list[str]:
        """Returns those of the sources that are word salad. The control's largest source stands for real text."""
        weights = control_mix[-1].weights
        anchor = self.workspace.shards(max(weights, key=weights.__getitem__))
        builds = {name: self.workspace.shards(name) for name in sources}
        return [name for name, build in builds.items() if self._is_salad(build) or self._is_out_of_order(build, anchor)]


@dataclass(frozen=True)
class WordOrderTest:
    """A comparison of arms with the control in how much their loss rises when the items' words are shuffled."""

    scores: ScoreStore
    weights: dict[str, float]
    """The capabilities whose losses make up the target, with their weights."""
    excluded: Sources
    """The sources whose held-out text does not count."""
    models: list[list[CheckpointRef]]
    """[arms][seeds], with the control first."""

    def _loss_pairs(self) -> dict[str, list[tuple[MeanLoss, MeanLoss]]]:
        """Returns each loss set as written and shuffled, for the capabilities whose items have words to shuffle."""
        pairs = {name: self.scores.suite.capabilities[name].contrasts(self.excluded) for name in self.weights}
        return {name: sets for name, sets in pairs.items() if sets}

    def missing_measures(self) -> LossesByModel:
        """Returns the losses that must be scored before `gains` can be called."""
        losses = [loss for sets in self._loss_pairs().values() for pair in sets for loss in pair]
        missing = {model: self.scores.results(model).missing(losses) for seeds in self.models for model in seeds}
        return {model: losses for model, losses in missing.items() if losses}

    def _cost_of_shuffling(self, model: CheckpointRef) -> Metric:
        results = self.scores.results(model)
        loss_pairs = self._loss_pairs()
        costs = []
        for sets in loss_pairs.values():
            as_written = Metric.mean_of([results[written] for written, _ in sets], "loss")
            shuffled = Metric.mean_of([results[shuffled] for _, shuffled in sets], "loss")
            costs.append(shuffled.rise_over(as_written))
        return Metric.blend(costs, [self.weights[name] for name in loss_pairs])

    def gains(self) -> list[Gain | None]:
        """Returns, for each arm after the control, how much more it gains on the items as written than shuffled.

        All are None if the items have no words to shuffle.
        """
        arms = range(1, len(self.models))
        if not self._loss_pairs():
            return [None for _ in arms]
        costs = [[self._cost_of_shuffling(model) for model in seeds] for seeds in self.models]
        # A winner must pass this test besides the others, so it adds no false winners and needs no widening.
        gains = compare(costs, comparisons=1)
        return [gain_of_arm(costs, gains, arm) for arm in arms]
