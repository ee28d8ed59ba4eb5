"""File locks (`flock`) between processes, on any node that shares the workdir. A dead holder's lock is released."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from midtrain_common.errors import MidtrainError

POLL_SECONDS = 0.2


@contextmanager
def locked_file(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[IO[bytes]]:
    """Yields `path`, locked and open for reading and writing. The file is created if it is missing.

    Raises BlockingIOError if another process holds the lock and `wait` is false.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    # No mode of open() creates a file, keeps its content and allows writing anywhere in it.
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        try:
            fcntl.flock(file, operation)
        except BlockingIOError:
            raise
        except OSError as error:
            raise MidtrainError(
                f"{path} cannot be locked ({error.strerror}). Put the workdir where flock works."
            ) from None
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
                file = stack.enter_context(locked_file(path, shared=shared, wait=False))
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    holder = path.read_text() or "another process"
                    raise MidtrainError(f"{resource} is in use by {holder}. Wait for it to end, or stop it.") from None
                time.sleep(POLL_SECONDS)
        file.truncate(0)
        file.write(describe_this_process().encode())
        file.flush()
        yield


def describe_this_process() -> str:
    description = f"process {os.getpid()} on {socket.gethostname()}"
    if job_id := os.environ.get("SLURM_JOB_ID"):
        description += f" (Slurm job {job_id})"
    return description
