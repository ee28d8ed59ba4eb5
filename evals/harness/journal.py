"""`AnswerJournal`, which keeps a model's answers to lm-eval's requests, so that an interrupted task can resume.

lm-eval's own cache omits sampled answers, and is an SQLite file, which is unsafe on a shared file system.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from midtrain_common.files import digest


def request_key(kind: str, args: Sequence[Any]) -> str:
    """Returns the journal's name for a request. It omits generation settings, which vLLM reports in another form."""
    return digest([kind, *(argument for argument in args if isinstance(argument, str))])


class AnswerJournal:
    """An append-only file with a JSON line for each answer, of one measure on one model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unused: dict[str, deque[Any]] = defaultdict(deque)
        """The answers of earlier attempts, by request key. A sampled prompt has several."""
        if path.is_file():
            for line in path.read_bytes().splitlines():
                # A kill may have cut a line short.
                with suppress(ValueError):
                    key, answer = json.loads(line)
                    self.unused[key].append(tuple(answer) if isinstance(answer, list) else answer)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file = path.open("a", encoding="ascii")

    def close(self) -> None:
        self.file.close()

    def add_partial(self, kind: str, args: Sequence[Any], answer: Any) -> None:
        """Records an answer. This is lm-eval's `CacheHook` interface, which its back ends call after each batch."""
        # The line break comes first, to end a line that a kill cut short.
        self.file.write("\n" + json.dumps([request_key(kind, args), answer]))
        self.file.flush()

    def answer[Request](
        self, requests: Sequence[Request], keys: Sequence[str | None], run: Callable[[list[Request]], list[Any]]
    ) -> list[Any]:
        """Returns an answer to each request: a recorded one if its key has any left, and else one from `run`."""
        recorded = {}
        for index, key in enumerate(keys):
            if key and self.unused.get(key):
                recorded[index] = self.unused[key].popleft()
        remaining = [request for index, request in enumerate(requests) if index not in recorded]
        new_answers = iter(run(remaining) if remaining else ())
        return [recorded[index] if index in recorded else next(new_answers) for index in range(len(requests))]
