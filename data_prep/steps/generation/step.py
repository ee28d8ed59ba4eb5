"""The `generate` step: each document is replaced by the replies of a language model about it."""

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
from data_prep.steps.base import Transform
from data_prep.steps.generation.client import ChatClient
from data_prep.steps.generation.store import Reply, ReplyStore, TokenBudget
from data_prep.steps.records import InputRecords
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.files import Json, digest
from midtrain_common.locks import locked_file
from recipes.schema.steps.generation import Generate

REPLIES_FOLDER = "replies"
CODE_FENCE = re.compile(r"```[\w+-]*\n(.*?)\n?```", re.DOTALL)
MIN_BYTES_PER_TOKEN = 2
"""Bounds a prompt's cost before the server has counted its tokens."""
QUEUED_PER_THREAD = 8
"""Requests wait ahead of the threads, so that one slow reply does not leave the others idle."""


def section_of(reply: str, name: str) -> str | None:
    """What the reply's last `<name>…</name>` holds, without a code fence. A model may first repeat the request."""
    before, closed, _ = reply.rpartition(f"</{name}>")
    _, opened, content = before.rpartition(f"<{name}>")
    if not (opened and closed):
        return None
    fenced = CODE_FENCE.fullmatch(content.strip())
    return fenced[1] if fenced else content.strip()


def with_reply(document: Document, prompt_fields: Json, reply: Reply, config: Generate) -> DocumentOrDrop:
    """The document with its text made from the reply, and the reply's sections as fields. A useless reply drops it."""
    if reply.finish == "too_long":
        return document.dropped("prompt_too_long", f"no room for it and max_tokens: {reply.text}")
    if reply.finish in ("length", "content_filter"):
        evidence = f"by {reply.finish}, with max_tokens {config.max_tokens}, at {reply.text[-80:]!r}"
        return document.dropped("cut_off", evidence)
    if not reply.text:
        return document.dropped("empty_reply", "the model wrote nothing")
    # JSON can hold half a surrogate pair, which no tokenizer takes.
    reply_fields = {"reply": reply.text.encode(errors="replace").decode()}
    for name, pattern in config.template.sections.items():
        section = section_of(reply_fields["reply"], name)
        if section is None or not re.fullmatch(pattern, section, re.DOTALL):
            return document.dropped("malformed_reply", f"no fitting <{name}> in {reply_fields['reply'][:200]!r}")
        reply_fields[name] = section
    text = fill(config.text or config.template.text, prompt_fields | reply_fields, document.place)
    if not text:
        return document.dropped("empty_reply", "it gives an empty text")
    return replace(document.with_text(text), fields=document.fields | reply_fields | {"document": document.text})


class RequestPool:
    """One task's threads, which turn seed documents into new ones, from stored replies or else from the server."""

    def __init__(self, config: Generate) -> None:
        assert config.cache, "config_for_build sets it"
        self.config = config
        self.folder = Path(config.cache)
        self.client = ChatClient(config)
        self.replies = ReplyStore(self.folder / REPLIES_FOLDER)
        self.budget = TokenBudget(self.folder / f"spent-{digest([config.model, config.template.ask])}", config.budget)
        self.thread_state = threading.local()
        self.free_slots = itertools.count()
        self.threads = ThreadPoolExecutor(config.concurrency, initializer=self._take_slot)

    def submit(self, seed: Document, sample: int) -> Future[DocumentOrDrop]:
        return self.threads.submit(self._generate, seed, sample)

    def close(self) -> None:
        """Cancels what is queued. What is in flight is paid for, so it is waited for and stored."""
        self.client.stopped.set()
        self.threads.shutdown(cancel_futures=True)
        self.client.close()

    def _take_slot(self) -> None:
        """Gives the thread a lock file. Thread N of every worker shares it, which bounds the requests in flight."""
        self.thread_state.slot = self.folder / "in-flight" / str(next(self.free_slots))

    def _generate(self, seed: Document, sample: int) -> DocumentOrDrop:
        """The document that the seed's sample of that number gives."""
        config = self.config
        prompt = config.template
        document = replace(seed, id=f"{seed.id}#{sample + 1}") if config.samples > 1 else seed
        styles = prompt.styles or [""]
        first_style = seed.rng("style").randrange(len(styles))
        fields = seed.fields | seed.notes | {name: seed.fill(template) for name, template in config.fields.items()}
        fields |= {"document": seed.text, "style": styles[(first_style + sample) % len(styles)]}
        place = f"{seed.place}, in the prompt {config.prompt or config.file}"
        # This raises for a missing field, before anything is paid for.
        fill(config.text or prompt.text, fields | dict.fromkeys(["reply", *prompt.sections], "?"), place)
        message = fill(prompt.ask, fields, place)
        if not message:
            return document.dropped("empty", "a field of the prompt is null")
        request = {
            "model": config.model,
            "messages": [{"role": "user", "content": message}],
            "max_tokens": config.max_tokens,
            "temperature": config.temperature,
            "seed": sample + 1,
            **config.options,
        }
        return with_reply(document, fields, self._reply_to(request), config)

    def _reply_to(self, request: Json) -> Reply:
        """The stored reply to the request, or else the server's, which is paid for and stored."""
        key = xxhash.xxh3_128_hexdigest(json.dumps(request, sort_keys=True).encode())
        if stored := self.replies.get(key):
            return stored
        max_cost = len(request["messages"][0]["content"].encode()) // MIN_BYTES_PER_TOKEN + self.config.max_tokens
        with locked_file(self.thread_state.slot):
            if self.client.stopped.is_set():
                raise InterruptedError
            self.budget.reserve(max_cost)
            cost = 0
            try:
                reply = self.client.complete(request)
                cost = max_cost if reply.tokens is None else reply.tokens
                # A larger server may have room for that prompt, and asking again costs nothing.
                if reply.finish != "too_long":
                    self.replies.put(key, reply)
            finally:
                self.budget.settle(max_cost, cost)
        return reply


class TextGenerator(Transform[Generate]):
    """Replaces each document by `samples` new ones. They come in the input's order, however the replies arrive."""

    config_type = Generate

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        pool = RequestPool(self.config)
        pending: deque[Future[DocumentOrDrop] | DocumentOrDrop] = deque()

        def drain_to(length: int) -> Iterator[DocumentOrDrop]:
            while len(pending) > length:
                oldest = pending.popleft()
                yield oldest.result() if isinstance(oldest, Future) else oldest

        try:
            for item in items:
                if isinstance(item, Document):
                    pending.extend(pool.submit(item, sample) for sample in range(self.config.samples))
                else:
                    pending.append(item)
                yield from drain_to(QUEUED_PER_THREAD * self.config.concurrency)
            yield from drain_to(0)
        finally:
            pool.close()

    def cache_folder(self, source_folder: Path) -> Path:
        """Where replies and spending are kept: by default beside the source's builds, so that they outlive them."""
        return Path(self.config.cache) if self.config.cache else source_folder / "generated"

    def config_for_build(self, source_folder: Path, records: InputRecords) -> Generate:
        return self.config.model_copy(update={"cache": str(self.cache_folder(source_folder))})

    def progress(self, source_folder: Path) -> int:
        return ReplyStore(self.cache_folder(source_folder) / REPLIES_FOLDER).stored_bytes()
