"""The kernel's watch of opened files neither hangs a worker, nor breaks it without a word."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest

from data_prep.sandbox import bubblewrap
from data_prep.steps.custom import supervisor
from data_prep.steps.custom.kernel_watch import is_supported, kernel_watch
from midtrain_common.errors import MidtrainError

pytestmark = pytest.mark.skipif(not is_supported(), reason="this kernel does not report opened files")
LIMITS = bubblewrap.Limits(60, 1 << 30, 1 << 20)
SECONDS_UNTIL_HUNG = 40


def keep_opening_with_the_gil():
    def open_forever():
        libc = ctypes.PyDLL(None)
        while True:
            libc.open(b"/missing", os.O_RDONLY)

    sys.setswitchinterval(1e-6)
    threading.Thread(target=open_forever, daemon=True).start()


def starts_while_other_code_opens_files():
    # As a signal handler, a finalizer or another thread may do at any moment.
    libc = ctypes.PyDLL(None)
    sys.setprofile(lambda *_: libc.open(b"/missing", os.O_RDONLY))
    assert kernel_watch()


def gets_long_news_while_a_thread_opens_files():
    watch = kernel_watch()
    names = {f"/missing/{number}/{'x/' * 1000}" for number in range(500)}
    watch.start()
    for name in names:
        ctypes.CDLL(None).open(name.encode(), os.O_RDONLY)
    keep_opening_with_the_gil()
    assert names <= {opened.name for opened in watch.stop()}


def goes_unwatched_if_the_supervisor_does_not_start():
    supervisor.__file__ = "/missing.py"
    assert kernel_watch() is None
    assert Path(__file__).read_text()


def outlasts_signals_to_the_whole_job():
    watch = kernel_watch()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGQUIT, signal.SIGXCPU, signal.SIGALRM):
        watch.process.send_signal(number)
    watch.start()
    assert Path(__file__).read_text()
    assert __file__ in {opened.name for opened in watch.stop()}


def says_that_the_supervisor_was_killed():
    watch = kernel_watch()
    watch.process.kill()
    watch.process.wait()
    with pytest.raises(MidtrainError, match="was killed"):
        watch.stop()


def runs_sandboxed_code():
    assert kernel_watch()
    assert not shutil.which("bwrap") or bubblewrap.Sandbox(LIMITS).run("x = 1", "assert x == 1") is None


@pytest.mark.parametrize(
    "scenario",
    [
        starts_while_other_code_opens_files,
        gets_long_news_while_a_thread_opens_files,
        goes_unwatched_if_the_supervisor_does_not_start,
        outlasts_signals_to_the_whole_job,
        says_that_the_supervisor_was_killed,
        runs_sandboxed_code,
    ],
)
def test_a_watched_worker(scenario):
    worker = multiprocessing.get_context("spawn").Process(target=scenario)
    worker.start()
    worker.join(SECONDS_UNTIL_HUNG)
    status = worker.exitcode
    worker.kill()
    assert status == 0


def test_a_setuid_bwrap_that_fails_is_named_as_the_cause(tmp_path, monkeypatch):
    # The kernel ignores a script's setuid bit.
    (bwrap := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    bwrap.chmod(0o4700)
    monkeypatch.setattr(bubblewrap, "bwrap_command", lambda: [str(bwrap)])
    with pytest.raises(MidtrainError, match=r"No permissions\n.*is setuid.*user namespaces"):
        bubblewrap.Sandbox(LIMITS)
