"""What runs inside the product's processes. At each moment they tell the harness, and wait until it lets them go on.

Nothing here causes a fault. The product is changed in one way: its workers are forked from the server, not spawned.
"""

import json
import multiprocessing
import os
import signal
import socket
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from typing import NamedTuple

CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate", "os.link", "os.symlink")
"""Python's audit events for changes to files, besides `open`."""


class Link(NamedTuple):
    """How a process reaches the harness, and what it reports on."""

    address: str
    workdir: str
    log: str


def kind_of(node):
    """The node's class, and the decision's if it makes one."""
    decision = getattr(node, "decision", None)
    return type(node).__name__ + (f" ({type(decision).__name__})" if decision else "")


def report_moments(link, role):
    """Reports each change to a file of the workdir, and each step of a job. Returns the function that reports."""
    from midtrain_common.processes import PipeReporter

    def tell(event, subject=""):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(link.address)
            connection.send(json.dumps([role, os.getpid(), event, subject]).encode())
            connection.recv(1)

    def tell_of_file(event, path):
        if isinstance(path, str | os.PathLike) and (path := os.fspath(path)).startswith(f"{link.workdir}/"):
            tell(event, path.removeprefix(f"{link.workdir}/"))

    def audit(event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            tell_of_file("write", arguments[0])
        elif event in CHANGES:
            tell_of_file(event.removeprefix("os."), arguments[0])

    def fsync(descriptor, real=os.fsync):
        tell_of_file("fsync", os.readlink(f"/proc/self/fd/{descriptor}"))
        real(descriptor)

    def progress(self, done, total, detail, real=PipeReporter.progress):
        tell("step", str(done))
        real(self, done, total, detail)

    log = os.open(link.log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    sys.addaudithook(audit)
    os.fsync = fsync
    PipeReporter.progress = progress
    tell("start")
    return tell


class WorkerProcess(ForkServerProcess):
    """A rank, a data worker or an lm-eval process. It gets the driver's environment, as a spawned one would."""

    def __init__(self, link, **keys):
        super().__init__(**keys)
        self.link = link
        self.environment = dict(os.environ)
        self.group = os.getpgid(0)

    def run(self):
        os.setpgid(0, self.group)
        os.environ.update(self.environment)
        worker = self._target.__self__
        report_moments(self.link, f"rank {worker.rank}" if hasattr(worker, "rank") else "worker")
        super().run()


def drive(link, arguments):
    """Runs `midtrain ARGUMENTS`, in a process group of its own."""
    from midtrain.__main__ import main
    from midtrain.runners.execution import Execution
    from midtrain_common.processes import STOP_SIGNALS

    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    tell = report_moments(link, "driver")
    context = ForkServerContext()
    context.Process = lambda **keys: WorkerProcess(link, **keys)
    multiprocessing.get_context = lambda _method=None: context
    # This would start a second server, since the first is not this process's child.
    forkserver._forkserver.ensure_running = lambda: None

    def run_if_missing(execution, node, real=Execution._run_if_missing):
        def run(context):
            tell("node", [node.name, kind_of(node)])
            tell("begin")
            type(node).run(node, context)
            tell("end")

        node.run = run
        try:
            real(execution, node)
        finally:
            del node.run

    Execution._run_if_missing = run_if_missing
    sys.argv = ["midtrain", *arguments]
    main()
