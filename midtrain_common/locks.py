"""File locks between processes or threads, on any node that shares the workdir. A dead holder's lock is released.

They are `fcntl` locks of an open file description. `flock` holds only within one node on GPFS, and a classic `fcntl`
lock neither keeps out another thread nor survives the closing of another descriptor of its file.
"""

import errno
import fcntl
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from midtrain_common.errors import MidtrainError

POLL_SECONDS = 0.2
LOCK_REQUEST = struct.Struct("hhqqi0q")
"""Linux's `struct flock`: the type, whence, start, length (0 for all of the file) and process id (0 for this kind)."""


def lock_across_nodes(file: IO[bytes], shared: bool, wait: bool) -> None:
    request = LOCK_REQUEST.pack(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    fcntl.fcntl(file, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)


def lock_as_released(file: IO[bytes], shared: bool, wait: bool) -> None:
    fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))


@contextmanager
def locked_file(
    path: Path,
    *,
    shared: bool = False,
    wait: bool = True,
    lock: Callable[[IO[bytes], bool, bool], None] = lock_across_nodes,
) -> Iterator[IO[bytes]]:
    """Yields `path`, locked and open for reading and writing. The file is created if it is missing.

    Raises BlockingIOError if another process holds the lock and `wait` is false.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # No mode of open() creates a file, keeps its content and allows writing anywhere in it.
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        try:
            lock(file, shared, wait)
        except OSError as error:
            # POSIX lets a file system say either of these about a lock that is held.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise BlockingIOError(errno.EAGAIN, "The lock is held", str(path)) from None
            raise MidtrainError(
                f"{path} cannot be locked ({error.strerror}). Put the workdir where file locks work."
            ) from None
        yield file


@contextmanager
def locked_both_ways(path: Path, shared: bool) -> Iterator[IO[bytes]]:
    """Yields `path`, locked against other nodes and against a job of the first release, which knows only `flock`.

    Each kind has a file of its own, because on some file systems one holder's two kinds would keep each other out.
    """
    with (
        locked_file(path.with_name(f"{path.name}.fcntl"), shared=shared, wait=False),
        locked_file(path, shared=shared, wait=False, lock=lock_as_released) as file,
    ):
        yield file


@contextmanager
def hold_lock(path: Path, resource: str, *, shared: bool = False, timeout: float) -> Iterator[None]:
    """Holds the lock file `path`, and writes into it which process does.

    After waiting `timeout` seconds, it raises an error that names `resource` and the process that holds it.
    """
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        while True:
            try:
                file = stack.enter_context(locked_both_ways(path, shared))
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    holder = (path.is_file() and path.read_text()) or "another process"
                    raise MidtrainError(f"{resource} is in use by {holder}. Wait for it to end, or stop it.") from None
                time.sleep(POLL_SECONDS)
        file.truncate(0)
        file.write(describe_this_process().encode())
        file.flush()
        yield


class Holder(NamedTuple):
    """Who holds a lock, and since when, in seconds since the epoch."""

    description: str
    since: float


def holder_of(path: Path) -> Holder | None:
    """Returns the process that has `path` under `hold_lock` now, on any node. It takes no lock and writes nothing."""
    request = LOCK_REQUEST.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    with suppress(FileNotFoundError), path.with_name(f"{path.name}.fcntl").open("rb") as file:
        if LOCK_REQUEST.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, request))[0] != fcntl.F_UNLCK:
            return Holder(path.read_text() or "another process", path.stat().st_mtime)
    return None


def describe_this_process() -> str:
    description = f"process {os.getpid()} on {socket.gethostname()}"
    if job_id := os.environ.get("SLURM_JOB_ID"):
        description += f" (Slurm job {job_id})"
    return description


def gets_past_lock(path: Path, holds: bool, barrier: Callable[[], object]) -> bool:
    """A probe that processes on several nodes call together, one of them with `holds` set.

    That one holds the lock while the others try to take it. Returns True in those that could, which is a fault.
    """
    with ExitStack() as stack:
        if holds:
            stack.enter_context(locked_file(path))
        barrier()
        got_past = False
        if not holds:
            # Shared, so that the others do not keep each other out.
            with suppress(BlockingIOError), locked_file(path, shared=True, wait=False):
                got_past = True
        barrier()
    return got_past
