"""What all workers of a `generate` step share, on any node: its replies, its spending, and its places in flight."""

import fcntl
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json


@contextmanager
def locked(path: Path) -> Iterator[IO[bytes]]:
    """The system lets go of it if its holder is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


class Replies:
    """Lines of JSON in up to 4,096 files, by the request's hash. A file for each would exhaust a cluster's quota."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:3]}.jsonl"

    def get(self, key: str) -> Json | None:
        # A kill may have left a file empty, or a line cut short. That request is then made again.
        with (
            suppress(FileNotFoundError, ValueError),
            self._path(key).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines,
        ):
            if (start := lines.rfind(f'\n{{"key": "{key}"'.encode())) >= 0:
                lines.seek(start + 1)
                return json.loads(lines.readline())
        return None

    def put(self, key: str, reply: Json) -> None:
        with locked(self._path(key)) as file:
            file.seek(0, os.SEEK_END)
            file.write(b"\n" + json.dumps({"key": key, **reply}).encode())


class Budget:
    """A request's cost is set aside before it is sent, so requests in flight cannot overrun it."""

    def __init__(self, path: Path, tokens: int) -> None:
        self.path, self.tokens = path, tokens

    def add(self, tokens: int, checked: bool = False) -> None:
        with locked(self.path) as file:
            spent = int(file.read() or 0)
            if checked and spent + tokens > self.tokens:
                raise MidtrainError(
                    f"generate: its budget of {self.tokens:,} tokens has no room for a request that may cost "
                    f"{tokens:,}, after {spent:,} that are spent or held for those in flight. Raise it, or put a "
                    "'sample' step first. All replies so far are kept."
                )
            file.seek(0)
            file.write(f"{spent + tokens:020d}".encode())
