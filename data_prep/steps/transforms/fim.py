"""The `fim` step: rearranging a document's tokens for fill-in-the-middle training."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop
from data_prep.steps.base import Transform
from data_prep.steps.batches import each_batch
from data_prep.tokenization.tokenizer import Tokenizer, shared_tokenizer
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import Fim

CHARACTERS_AROUND_CUT = 24
MAX_DRAWS = 100


def encode_starts(texts: Sequence[str], tokenizer: Tokenizer) -> list[np.ndarray]:
    """The ids of each text as the start of a document, without BOS and EOD."""
    return [ids[len(tokenizer.opening) : -1] for ids in tokenizer.encode_corpus(texts)]


def are_clean_cuts(texts: Sequence[str], cuts: Sequence[int], tokenizer: Tokenizer) -> Iterator[bool]:
    """For each text, whether the tokens of its two sides, encoded apart, spell what they do when encoded as one.

    They do not where a normalizer would strip or merge spaces at the cut, or join a letter and its accent.
    """
    # The letters around a sample keep its own ends from being treated as a text's.
    pairs = list(zip(texts, cuts, strict=True))
    befores = [f"a {text[max(cut - CHARACTERS_AROUND_CUT, 0) : cut]}" if cut else "" for text, cut in pairs]
    afters = [f"{text[cut : cut + CHARACTERS_AROUND_CUT]} a" for text, cut in pairs]
    lefts = encode_starts(befores, tokenizer)
    rights = tokenizer.encode_corpus_continuations(afters)
    wholes = encode_starts([before + after for before, after in zip(befores, afters, strict=True)], tokenizer)
    decode = tokenizer.codec.decode
    for cut, left, right, whole in zip(cuts, lefts, rights, wholes, strict=True):
        if cut == 0:
            yield right.tolist() == whole.tolist()
        else:
            yield decode(left.tolist() + right.tolist()) == decode(whole.tolist())


def draw_cuts(texts: Sequence[str], rngs: Sequence[random.Random], tokenizer: Tokenizer) -> list[int]:
    """For each text a random clean cut, as an index into it. It is the text's end if many draws find none."""
    cuts = [len(text) for text in texts]
    pending = list(range(len(texts)))
    for _ in range(MAX_DRAWS):
        if not pending:
            break
        draws = [rngs[index].randint(0, len(texts[index])) for index in pending]
        verdicts = are_clean_cuts([texts[index] for index in pending], draws, tokenizer)
        unclean = []
        for index, draw, is_clean in zip(pending, draws, verdicts, strict=True):
            if is_clean:
                cuts[index] = draw
            else:
                unclean.append(index)
        pending = unclean
    return cuts


def sentinel_ids(config: Fim, tokenizer: Tokenizer) -> list[int]:
    """The token ids of the prefix, middle and suffix sentinels."""
    ids = []
    for token in config.tokens:
        if (token_id := tokenizer.codec.token_id(token)) is None:
            raise MidtrainError(
                f"fim: the tokenizer has no token {token!r}. "
                "Set 'tokens' to three that it has, for the prefix, the middle and the suffix."
            )
        ids.append(token_id)
    return ids


class FillInTheMiddle(Transform[Fim]):
    """Cuts a text into prefix, middle and suffix, and sets the document's tokens with the middle last.

    The text stays whole, for dedup and decontamination.
    """

    config_type = Fim

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        config = self.config
        sentinels = sentinel_ids(config, tokenizer)
        # Sentinels that the tokenizer takes for ordinary words. Where a text quotes one, it must not become that id.
        unreserved = [token for token in config.tokens if token not in tokenizer.codec.controls]
        if unreserved:
            tokenizer = shared_tokenizer(tokenizer.file, config.tokens)

        def process(documents: list[Document]) -> Iterator[Document]:
            rngs = [document.rng("fim") for document in documents]
            chosen = [index for index, rng in enumerate(rngs) if rng.random() < config.share]
            texts = [documents[index].text for index in chosen]
            rearranged = self._rearranged(texts, [rngs[index] for index in chosen], sentinels, tokenizer)
            new_ids = dict(zip(chosen, rearranged, strict=True))
            for index, document in enumerate(documents):
                if index in new_ids:
                    yield replace(document, ids=new_ids[index])
                elif any(token in document.text for token in unreserved):
                    yield replace(document, ids=tokenizer.encode_corpus([document.text])[0])
                else:
                    yield document

        return each_batch(process, items)

    def _rearranged(
        self, texts: list[str], rngs: list[random.Random], sentinels: list[int], tokenizer: Tokenizer
    ) -> Iterator[np.ndarray]:
        """Each text's ids, with the middle last."""
        cuts = map(sorted, zip(draw_cuts(texts, rngs, tokenizer), draw_cuts(texts, rngs, tokenizer), strict=True))
        pieces = [(text[:start], text[start:end], text[end:]) for text, (start, end) in zip(texts, cuts, strict=True)]
        # Only the prefix starts a text, so only it gets the space that some tokenizers put first.
        prefixes = encode_starts([prefix for prefix, _, _ in pieces], tokenizer)
        middles = tokenizer.encode_corpus_continuations([middle for _, middle, _ in pieces])
        suffixes = tokenizer.encode_corpus_continuations([suffix for _, _, suffix in pieces])
        opening = np.array(tokenizer.opening, np.int32)
        for rng, *piece_ids in zip(rngs, prefixes, middles, suffixes, strict=True):
            prefix, middle, suffix = ([[sentinel], ids] for sentinel, ids in zip(sentinels, piece_ids, strict=True))
            context = suffix + prefix if rng.random() < self.config.suffix_first else prefix + suffix
            yield np.concatenate([opening, *context, *middle, [tokenizer.eod]])
