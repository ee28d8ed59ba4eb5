"""Tokenizing a rendered conversation as a whole, with the control tokens that its messages only quote left as text."""

import json
import re
from collections.abc import Collection, Sequence
from itertools import accumulate, batched, pairwise
from typing import Any

import numpy as np
import tokenizers

from data_prep.tokenization.json_codec import HIDDEN, hide_from_model, without_garbage_collection
from data_prep.tokenization.tokenizer import Tokenizer
from data_prep.tokenization.tokenizer_settings import read_added_tokens

Span = tuple[int, int]
QUOTED = "\ufdd0"
"""A noncharacter. While a conversation is rendered, it stands inside each control token that a message quotes."""


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern that finds these strings, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def with_tokens_quoted(value: Any, tokens: re.Pattern[str]) -> Any:
    """Returns JSON data with `QUOTED` inside each of these tokens, in all of its strings."""
    if isinstance(value, dict):
        return {with_tokens_quoted(key, tokens): with_tokens_quoted(inner, tokens) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_tokens_quoted(inner, tokens) for inner in value]
    return tokens.sub(lambda token: QUOTED.join(token[0]), value) if isinstance(value, str) else value


class ChatEncoder:
    """The tokenizer as an export has it, except that a control token needs a mark to get its id."""

    @without_garbage_collection()
    def __init__(self, tokenizer: Tokenizer) -> None:
        served = tokenizers.Tokenizer.from_str(tokenizer.codec.export_files({})["tokenizer.json"].decode())
        listed = read_added_tokens(tokenizer.file.path.parent, tokenizer.settings)
        controls = tokenizer.codec.controls
        served.add_tokens([token for _, token in sorted(listed.items()) if served.token_to_id(token.content) is None])
        added = {token.content for token in served.get_added_tokens_decoder().values()}
        served.add_special_tokens(sorted(controls.keys() - added))
        # A post-processor would add tokens, and trim the offsets.
        definition = json.loads(served.to_str()) | {"post_processor": None}
        hide_from_model(definition, controls.keys() - {definition["model"].get("unk_token")})
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self._unknown = definition["model"].get("unk_token")
        self.controls = any_of(controls)
        self.flagged = {token.content for token in listed.values() if token.special}
        """The tokens that the tokenizer's files mark as special."""

    def _marked(self, text: str) -> str:
        marked = self.controls.sub(lambda token: token[0] + ("" if token[0] == self._unknown else HIDDEN), text)
        return marked.replace(QUOTED, "")

    def encode(self, text: str, spans: Sequence[Span] = ()) -> tuple[np.ndarray, list[Span]]:
        """Returns a text's ids, and for each span of its characters the span of the tokens that overlap it."""
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        pieces = [self._marked(text[start:end]) for start, end in pairwise(edges)]
        encoding = self._tokenizer.encode("".join(pieces), add_special_tokens=False)
        starts, ends = np.reshape(encoding.offsets, (-1, 2)).T
        token_spans = [
            (int(ends.searchsorted(start, "right")), int(starts.searchsorted(end)))
            for start, end in batched(accumulate(map(len, pieces[:-1])), 2)
        ]
        return np.array(encoding.ids, np.int32), token_spans
