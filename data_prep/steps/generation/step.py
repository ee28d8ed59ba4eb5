"""The `generate` step: each document becomes the model's replies about it."""

import itertools
import json
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import xxhash

from data_prep.read.documents import Document, DocumentOrDrop, fill
from data_prep.steps.generation.store import Budget, Replies, locked
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.files import Json, digest
from recipes.schema.generation import Generate

FENCED = re.compile(r"```[\w+-]*\n(.*?)\n?```", re.DOTALL)
# Before the server has counted them, a prompt's tokens are taken to be at most this dense.
BYTES_TO_A_TOKEN = 2


def section_of(reply: str, name: str) -> str | None:
    """The last, since a model may first repeat the request."""
    before, closed, _ = reply.rpartition(f"</{name}>")
    _, opened, content = before.rpartition(f"<{name}>")
    if not (opened and closed):
        return None
    return fenced[1] if (fenced := FENCED.fullmatch(content.strip())) else content.strip()


def with_reply(document: Document, given: Json, reply: Json, rule: Generate) -> DocumentOrDrop:
    if reply["finish"] == "too_long":
        return document.dropped("prompt_too_long", f"no room for it and max_tokens: {reply['text']}")
    if reply["finish"] in ("length", "content_filter"):
        return document.dropped(
            "cut_off", f"by {reply['finish']}, with max_tokens {rule.max_tokens}, at {reply['text'][-80:]!r}"
        )
    if not reply["text"]:
        return document.dropped("empty_reply", "the model wrote nothing")
    made = {"reply": reply["text"].encode(errors="replace").decode()}
    for name, pattern in rule.template.sections.items():
        if (found := section_of(made["reply"], name)) is None or not re.fullmatch(pattern, found, re.DOTALL):
            return document.dropped("malformed_reply", f"no fitting <{name}> in {made['reply'][:200]!r}")
        made[name] = found
    if not (text := fill(rule.text or rule.template.text, given | made, document.place)):
        return document.dropped("empty_reply", "it gives an empty text")
    return replace(document.with_text(text), fields=document.fields | made | {"document": document.text})


class Generator:
    def __init__(self, rule: Generate) -> None:
        from data_prep.steps.generation.client import Client

        assert rule.cache
        self.rule, self.folder, self.client = rule, Path(rule.cache), Client(rule)
        self.replies = Replies(self.folder / "replies")
        self.budget = Budget(self.folder / f"spent-{digest([rule.model, rule.template.ask])}", rule.budget)
        self.own, self.places = threading.local(), itertools.count()

    def _paid_for(self, request: Json) -> Json:
        key = xxhash.xxh3_128_hexdigest(json.dumps(request, sort_keys=True).encode())
        if cached := self.replies.get(key):
            return cached
        self.own.place = getattr(self.own, "place", None) or f"{next(self.places)}"
        most = len(request["messages"][0]["content"].encode()) // BYTES_TO_A_TOKEN + self.rule.max_tokens
        # Each thread has a place of its own, which the same thread of every other worker shares.
        with locked(self.folder / "in-flight" / self.own.place):
            if self.client.stopped.is_set():
                raise InterruptedError
            self.budget.add(most, checked=True)
            cost = 0
            try:
                reply = self.client.complete(request)
                cost = most if reply["tokens"] is None else reply["tokens"]
                # A larger server may have room for that prompt, and asking again costs nothing.
                if reply["finish"] != "too_long":
                    self.replies.put(key, reply)
            finally:
                self.budget.add(cost - most)
        return reply

    def __call__(self, seed: Document, sample: int) -> DocumentOrDrop:
        rule, styles = self.rule, self.rule.template.styles or [""]
        document, turn = replace(seed, id=f"{seed.id}#{sample + 1}") if rule.samples > 1 else seed, seed.chance("style")
        given = seed.fields | seed.notes | {name: seed.fill(template) for name, template in rule.fields.items()}
        given |= {"document": seed.text, "style": styles[(turn.randrange(len(styles)) + sample) % len(styles)]}
        place = f"{seed.place}, in the prompt {rule.prompt or rule.file}"
        # A field that is missing is found before anything is paid for.
        fill(rule.text or rule.template.text, given | dict.fromkeys(["reply", *rule.template.sections], "?"), place)
        if not (message := fill(rule.template.ask, given, place)):
            return document.dropped("empty", "a field of the prompt is null")
        request = {"model": rule.model, "messages": [{"role": "user", "content": message}]}
        settings = {"max_tokens": rule.max_tokens, "temperature": rule.temperature, "seed": sample + 1}
        return with_reply(document, given, self._paid_for(request | settings | rule.options), rule)


def generate(items: Iterable[DocumentOrDrop], rule: Generate, _tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
    """In the order of its input, however the replies come."""
    generator, threads = Generator(rule), ThreadPoolExecutor(rule.concurrency)
    coming: deque[Future[DocumentOrDrop] | DocumentOrDrop] = deque()

    def ready(keep: int) -> Iterator[DocumentOrDrop]:
        while len(coming) > keep:
            yield first.result() if isinstance(first := coming.popleft(), Future) else first

    try:
        for item in items:
            coming += (
                [threads.submit(generator, item, n) for n in range(rule.samples)]
                if isinstance(item, Document)
                else [item]
            )
            yield from ready(8 * rule.concurrency)
        yield from ready(0)
    finally:
        # What is in flight is paid for, so it is waited for and kept.
        generator.client.stopped.set()
        threads.shutdown(cancel_futures=True)
        generator.client.close()
