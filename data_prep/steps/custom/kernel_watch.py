"""Learning from the kernel which files this process opens, whichever code opens them, and however briefly.

A seccomp filter reports each `open` to a `supervisor` process. It needs no privilege, but it cannot be taken off again,
and child processes inherit it. So only a data worker installs it, and never the driver, which also starts the ranks.
"""

import ctypes
import functools
import marshal
import mmap
import multiprocessing
import os
import platform
import re
import socket
import struct
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from data_prep.sandbox import seccomp
from data_prep.steps.custom import supervisor

OLDEST_LINUX = (5, 9)
"""An older kernel does not tell the supervisor when its worker is gone."""
SECCOMP_CALLS = {"x86_64": 317, "aarch64": 277}
# From linux/seccomp.h and linux/prctl.h.
SET_MODE_FILTER = 1
ALL_THREADS = 1 | 16
KEEP_SPECULATION = 4
NEW_LISTENER = 8
NOTIFY = 0x7FC00000
PR_SET_NO_NEW_PRIVS = 38
PR_SET_PTRACER = 0x59616D61


class OpenedPath(NamedTuple):
    """A path that was opened or made, or that some code tried to open."""

    name: str
    """As that code gave it."""
    path: Path
    """The absolute path."""
    flags: int
    """Those of `os.open`."""
    before: tuple[int, int] | None
    """Its size and modification time just before, or None if it did not exist."""

    def has_changed(self) -> bool:
        return supervisor.size_and_time(bytes(self.path)) != self.before


class KernelWatch:
    """The worker's side of its supervisor. It tells what was opened between `start` and `stop`."""

    def __init__(self, process: subprocess.Popen, connection: Connection, shared: mmap.mmap) -> None:
        self.process = process
        self.connection = connection
        self.shared = shared

    def start(self) -> None:
        self.shared[supervisor.IS_WATCHING] = 1

    def stop(self) -> list[OpenedPath]:
        """What was opened since `start`. If nothing was, this makes no system call."""
        self.shared[supervisor.IS_WATCHING] = 0
        if not self.shared[supervisor.HAS_NEWS]:
            return []
        self.connection.send_bytes(b"")
        news = marshal.loads(self.connection.recv_bytes())
        return [
            OpenedPath(os.fsdecode(name), Path(os.fsdecode(path)), flags, before)
            for (name, path, flags), before in news.items()
        ]


def filter_program() -> bytes:
    """The BPF program that reports the supervisor's calls, and allows all others."""
    _, architecture = seccomp.MACHINES[platform.machine()]
    instruction = seccomp.instruction
    reports = (
        instruction(seccomp.IF_EQUAL, number, skip_if_false=1) + instruction(seccomp.RETURN, NOTIFY)
        for number in supervisor.SYSTEM_CALLS[platform.machine()]
    )
    return b"".join(
        [
            instruction(seccomp.LOAD, seccomp.ARCHITECTURE),
            instruction(seccomp.IF_EQUAL, architecture, skip_if_true=1),
            instruction(seccomp.RETURN, seccomp.ALLOW),
            instruction(seccomp.LOAD, seccomp.CALL),
            *reports,
            instruction(seccomp.RETURN, seccomp.ALLOW),
        ]
    )


def install_filter(supervisor_id: int) -> int | None:
    """Installs the filter in all threads. Returns the descriptor that gets its reports, or None if it is refused."""
    # PyDLL keeps the GIL, so that no other thread waits in an `open` with it before the supervisor can answer.
    libc = ctypes.PyDLL(None)
    word = ctypes.c_ulong
    # The supervisor reads each path from our memory, which Yama allows a child only if we name it.
    libc.prctl(PR_SET_PTRACER, word(supervisor_id), word(0), word(0), word(0))
    libc.prctl(PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
    program = filter_program()
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // len(seccomp.instruction(0, 0)), ctypes.addressof(instructions))
    flags = ALL_THREADS | KEEP_SPECULATION | NEW_LISTENER
    listener = libc.syscall(word(SECCOMP_CALLS[platform.machine()]), word(SET_MODE_FILTER), word(flags), header)
    return listener if listener >= 0 else None


def is_supported() -> bool:
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return sys.platform == "linux" and platform.machine() in SECCOMP_CALLS and version >= OLDEST_LINUX


@functools.cache
def kernel_watch() -> KernelWatch | None:
    """The process's one watch, started at the first call. None outside of a worker, and where the kernel refuses."""
    if not (multiprocessing.parent_process() and is_supported()):
        return None
    ours, theirs = socket.socketpair()
    with ours, theirs, os.fdopen(os.memfd_create("kernel-watch"), "r+b") as memory:
        memory.truncate(supervisor.SHARED_BYTES)
        descriptors = (theirs.fileno(), memory.fileno())
        process = subprocess.Popen(
            [sys.executable, "-IS", supervisor.__file__, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
        )
        listener = install_filter(process.pid)
        socket.send_fds(ours, [b"."], [] if listener is None else [listener])
        if listener is None:
            process.wait()
            return None
        # With no copy of it here, the supervisor's death makes an `open` fail, and not hang.
        os.close(listener)
        return KernelWatch(process, Connection(ours.detach()), mmap.mmap(memory.fileno(), supervisor.SHARED_BYTES))
