"""The machine that the faults happen on: a small disk of its own, and commands that it can hold at any moment."""

import errno
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from tests.faults.inside import Link, drive

SECONDS_TO_HANG = 120
"""A command that is silent for so long has hung."""
PAGE = 4096


class Moment(NamedTuple):
    """What one of the command's processes is about to do."""

    role: str
    pid: int
    event: str
    subject: object


class Enough(Exception):
    """Raised by a command's watcher to end the command where it stands."""


class Ending(NamedTuple):
    """How a command ended. The status is None if its watcher had seen enough."""

    status: int | None
    output: str


class Machine:
    """It needs a mount namespace of its own, and there can be one in a process."""

    def __init__(self, folder):
        self.disk = folder / "disk"
        self.disk.mkdir(parents=True, exist_ok=True)
        # Access times show which files a node has read, whatever library read them.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,strictatime", "tmpfs", self.disk], check=True)
        self.workdir = self.disk / "work"
        self.ballast = self.disk / "ballast"
        self.scratch = tempfile.TemporaryDirectory(prefix="faults-")
        self.link = Link(f"{self.scratch.name}/socket", str(self.workdir), f"{self.scratch.name}/log")
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(self.link.address)
        self.listener.listen(64)
        self.context = multiprocessing.get_context("forkserver")
        self.driver = None
        self._start_server()

    def _start_server(self):
        from evals.harness.pool import DOWNLOAD_FOLDERS

        # The number of data workers is that of the cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        # The server imports `datasets`, which reads its variables then.
        os.environ |= {name: str(self.workdir / "tasks" / child) for name, child in DOWNLOAD_FOLDERS.items()}
        os.environ |= {"MIDTRAIN_RETRY_SECONDS": "0", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TMPDIR": self.scratch.name}
        os.environ["COLUMNS"] = "1000"
        self.context.set_forkserver_preload(["tests.faults.preload"])
        multiprocessing.resource_tracker.ensure_running()
        # A worker inherits these as blocked, as it does from the driver.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
        forkserver.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self):
        """Waits for the server to end, so that its CPU time counts as this command's."""
        forkserver._forkserver._stop()
        self.scratch.cleanup()

    def cpu_seconds(self):
        """Of this process, the server, and all of its children that have ended."""
        fields = Path(f"/proc/{forkserver._forkserver._forkserver_pid}/stat").read_text().rpartition(")")[2].split()
        return time.process_time() + sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def fill_disk(self, free_pages=0):
        with self.ballast.open("ab", buffering=0) as ballast:
            if (spare := (os.statvfs(self.disk).f_bavail - free_pages) * PAGE) > 0:
                try:
                    os.posix_fallocate(ballast.fileno(), ballast.tell(), spare)
                except OSError as error:
                    # Another process has written meanwhile.
                    assert error.errno == errno.ENOSPC
                    self.fill_disk()

    def free_disk(self):
        self.ballast.unlink(missing_ok=True)

    def signal_all(self, signum):
        with suppress(ProcessLookupError):
            os.killpg(self.driver.pid, signum)

    def run(self, arguments, watch):
        """Runs `midtrain ARGUMENTS`, and calls `watch` with each `Moment` while its process waits."""
        log = Path(self.link.log)
        log.write_text("")
        self.driver = self.context.Process(target=drive, args=(self.link, [str(word) for word in arguments]))
        self.driver.start()
        # Each of these becomes readable when its process has ended.
        running = {os.pidfd_open(self.driver.pid)}
        status = None
        try:
            self._serve(running, watch)
            self.driver.join()
            status = self.driver.exitcode
        except Enough:
            pass
        finally:
            self.signal_all(signal.SIGKILL)
            self._serve(running, lambda _: None)
            self.driver.join()
        return Ending(status, log.read_text(errors="replace"))

    def _serve(self, running, watch):
        """Returns when all processes have ended. Nothing here ends those that outlive their driver."""
        while running:
            if not (ready := wait([self.listener, *running], SECONDS_TO_HANG)):
                raise TimeoutError(f"The command hangs. It said:\n{Path(self.link.log).read_text()}")
            if self.listener not in ready:
                running.difference_update(ready)
                for descriptor in ready:
                    os.close(descriptor)
                continue
            connection, _ = self.listener.accept()
            with connection:
                if not (message := connection.recv(PAGE)):
                    continue
                moment = Moment(*json.loads(message))
                if moment.event == "start":
                    with suppress(ProcessLookupError):
                        running.add(os.pidfd_open(moment.pid))
                    continue
                try:
                    watch(moment)
                except Enough:
                    self.signal_all(signal.SIGKILL)
                    raise
