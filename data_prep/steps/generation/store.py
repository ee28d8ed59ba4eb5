"""What all workers of a `generate` step share through files, on any node: its replies and its spending."""

import json
import mmap
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from midtrain_common.errors import MidtrainError
from midtrain_common.locks import locked_file


@dataclass(frozen=True)
class Reply:
    """A server's answer to one request. The field names are the keys of a stored reply."""

    text: str
    finish: str | None
    """The server's `finish_reason`, or "too_long" if it had no room for the prompt."""
    tokens: int | None
    """What the prompt and the reply cost together, if the server says."""


class ReplyStore:
    """Replies by their request's hash, as JSON lines in up to 4,096 files. A file for each would exhaust a quota."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:3]}.jsonl"

    def get(self, key: str) -> Reply | None:
        """The latest reply stored under the key, or None."""
        # A kill may have left a file empty, or a line cut short. That request is then made again.
        with (
            suppress(FileNotFoundError, ValueError),
            self._path(key).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines,
        ):
            if (start := lines.rfind(f'\n{{"key": "{key}"'.encode())) >= 0:
                lines.seek(start + 1)
                stored = json.loads(lines.readline())
                return Reply(stored["text"], stored["finish"], stored["tokens"])
        return None

    def put(self, key: str, reply: Reply) -> None:
        with locked_file(self._path(key)) as file:
            file.seek(0, os.SEEK_END)
            # The line break comes first, so that a line that was cut short cannot spoil this one.
            file.write(b"\n" + json.dumps({"key": key, **asdict(reply)}).encode())

    def stored_bytes(self) -> int:
        """The size of all replies. It takes no lock and reads no file."""
        return sum(path.stat().st_size for path in self.folder.glob("*.jsonl"))


class TokenBudget:
    """A cap on the tokens spent over all runs, with the sum so far in a file.

    A request's largest cost is reserved before it is sent, so requests in flight cannot overrun the cap.
    """

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.limit = limit

    def reserve(self, tokens: int) -> None:
        """Counts the tokens as spent, or raises if they do not fit."""
        self._add(tokens, must_fit=True)

    def settle(self, reserved: int, cost: int) -> None:
        """Replaces a reservation by the request's real cost."""
        self._add(cost - reserved, must_fit=False)

    def _add(self, tokens: int, must_fit: bool) -> None:
        with locked_file(self.path) as file:
            spent = int(file.read() or 0)
            if must_fit and spent + tokens > self.limit:
                raise MidtrainError(
                    f"generate: its budget of {self.limit:,} tokens has no room for a request that may cost "
                    f"{tokens:,}, after {spent:,} that are spent or held for those in flight. Raise it, or put a "
                    "'sample' step first. All replies so far are kept."
                )
            file.seek(0)
            file.write(f"{spent + tokens:020d}".encode())
