"""Locks between processes, on any node that shares the workdir. The system lets go of one when its holder dies."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from midtrain_common.errors import MidtrainError


@contextmanager
def lock(path: Path, what: str, shared: bool, patience: float) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience
    with path.open("a+") as file:
        while True:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    holder = path.read_text() or "another process"
                    raise MidtrainError(f"{what} is in use by {holder}. Wait for it to end, or stop it.") from None
                time.sleep(0.2)
            except OSError as error:
                raise MidtrainError(
                    f"{path} cannot be locked ({error.strerror}). Put the workdir where flock works."
                ) from None
        job = f" (Slurm job {os.environ['SLURM_JOB_ID']})" if "SLURM_JOB_ID" in os.environ else ""
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}{job}", end="", file=file, flush=True)
        yield
