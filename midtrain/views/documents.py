"""Printing documents. Their text is data, so none of it is read as markup, and no control character gets through."""

import json
import re
from collections.abc import Iterator
from itertools import groupby, repeat
from typing import NotRequired, TypedDict

import numpy as np
from rich.text import Text

from data_prep.parts.prompts import PROMPT_END
from data_prep.read.documents import EXCHANGES
from data_prep.shards.pairs import REJECTED_START
from data_prep.shards.turns import TRAINED_SPANS, TokenSpans, trained_mask
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain.console import console
from midtrain_common.files import Json

OPEN, CLOSE = "⟦", "⟧"
"""The brackets around a control token. In a document's own text they are escaped."""
UNPRINTABLE = re.compile(
    rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff{OPEN}{CLOSE}]"
)
"""Control characters but for tab and line feed, and what reorders or breaks a line."""
POSITIONS = (EXCHANGES, TRAINED_SPANS, PROMPT_END, REJECTED_START)
"""The notes that only a program has a use for."""
SHOWN_CHARACTERS = 2000
"""How much of a long stretch of text is printed, unless all of it is asked for."""


class Segment(TypedDict):
    """A control token, or the text between two."""

    text: str
    is_control: bool
    is_prompt: bool
    """Whether it is only read: a prompt, or in a conversation all but the turns that are trained on."""


class ShownDocument(TypedDict):
    """One entry of `show --json`."""

    id: str
    place: str
    source: str
    license: str | None
    status: str
    """`train`, `heldout` or `dropped`."""
    dedup_id: str | None
    text: str | None
    """Of a kept document, all of its tokens decoded. It is None for a dropped one whose text was not stored."""
    tokens: NotRequired[int]
    prompt_tokens: NotRequired[int]
    quality: NotRequired[float | None]
    notes: NotRequired[Json]
    segments: NotRequired[list[Segment]]
    token_ids: NotRequired[list[int]]
    reason: NotRequired[str]
    evidence: NotRequired[str | list[Json]]


def segments_of(
    tokens: np.ndarray, prompt_length: int, tokenizer: Tokenizer, spans: TokenSpans | None = None
) -> list[Segment]:
    """Returns a document's tokens decoded, divided at each control token and where the loss mask changes."""
    is_trained = trained_mask(len(tokens), prompt_length, spans).tolist()
    codec = tokenizer.codec
    controls = {tokenizer.eod, *tokenizer.opening, *codec.controls.values()}
    # Some tokenizers drop the space before a text's first word, so later text is decoded behind another word.
    lead = codec.encode(["a"])[0]
    lead_length = len(codec.decode(lead))
    segments = []
    kinds = groupby(enumerate(tokens.tolist()), lambda pair: (pair[1] in controls, not is_trained[pair[0]]))
    for (is_control, is_prompt), pairs in kinds:
        positions, ids = zip(*pairs, strict=True)
        if is_control:
            texts = [codec.token(token_id) or "" for token_id in ids]
        elif positions[0] <= len(tokenizer.opening):
            texts = [codec.decode(ids)]
        else:
            texts = [codec.decode([*lead, *ids])[lead_length:]]
        segments += [Segment(text=text, is_control=is_control, is_prompt=is_prompt) for text in texts]
    return segments


def printable(text: str) -> str:
    """Returns the text with each character that a terminal would act on as its escape, such as `\\x1b`."""
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(text).replace("\n", r"\n")


def shortened(text: str, whole: bool) -> Text:
    """Returns printable text. Of a long one, only the start and the end are kept unless it is wanted `whole`."""
    if whole or len(text) <= SHOWN_CHARACTERS:
        return Text(printable(text))
    half = SHOWN_CHARACTERS // 2
    gap = (f"{OPEN}{len(text) - 2 * half:,} more characters{CLOSE}", "dim")
    return Text.assemble(printable(text[:half]), gap, printable(text[-half:]))


def in_margin(label: str, text: Text) -> Iterator[Text]:
    """Yields the lines of a text behind a margin, so that none can pass for a line of the command's own."""
    for line in text.split("\n", allow_blank=True):
        yield Text.assemble((f"{label:>6} │ ", "dim"), line)


def heading(document: ShownDocument) -> Iterator[str]:
    yield f"{one_line(document['id'])}  ({one_line(document['place'])})"
    facts: Json = {"source": document["source"], "licence": document["license"] or "not stated"}
    facts |= {key: document.get(key) for key in ("status", "reason", "tokens", "quality", "dedup_id")}
    facts |= {key: value for key, value in document.get("notes", {}).items() if key not in (*facts, *POSITIONS)}
    yield ", ".join(f"{one_line(key)}: {one_line(value)}" for key, value in facts.items() if value is not None)
    evidence = document.get("evidence", [])
    for item in [evidence] if isinstance(evidence, str) else evidence:
        yield f"evidence: {one_line(item)}"


def body(document: ShownDocument, whole: bool) -> Iterator[Text]:
    if document["text"] is None:
        yield Text("Its text is not stored. It is at that place in the input.")
    elif "segments" not in document:
        yield from in_margin("", shortened(document["text"], whole))
    notes = document.get("notes", {})
    trained_labels = (
        iter(["chosen", "reject"]) if REJECTED_START in notes else repeat("loss" if TRAINED_SPANS in notes else "")
    )
    for is_prompt, segments in groupby(document.get("segments", []), lambda segment: segment["is_prompt"]):
        pieces = [
            Text(f"{OPEN}{one_line(segment['text'])}{CLOSE}", "reverse")
            if segment["is_control"]
            else shortened(segment["text"], whole)
            for segment in segments
        ]
        yield from in_margin("prompt" if is_prompt else next(trained_labels), Text.assemble(*pieces))


def show_documents(documents: list[ShownDocument], whole: bool) -> None:
    terminal = console()
    if not documents:
        terminal.print("The source has no such documents.")
    for document in documents:
        for line in heading(document):
            terminal.print(Text(line, "bold"), soft_wrap=True)
        for text_line in body(document, whole):
            terminal.print(text_line, soft_wrap=True)
        terminal.print()
