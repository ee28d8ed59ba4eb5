"""Loaded into a test's Slurm tasks through PYTHONPATH. Files in $FAULTS switch faults on."""

import os
import signal
import threading
import time
from pathlib import Path

FAULTS = Path(os.environ["FAULTS"])
real_fsync = os.fsync
real_pread = os.pread


def take(name):
    try:
        (FAULTS / name).rename(FAULTS / f"{name}-taken")
    except FileNotFoundError:
        return False
    return True


def fsync(descriptor):
    if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".distcp") and take("slow-save"):
        time.sleep(45)
    real_fsync(descriptor)


def pread(*arguments):
    """Batches are read in a thread, so holding that back slows training and nothing else."""
    in_thread = threading.current_thread() is not threading.main_thread()
    if in_thread and os.readlink(f"/proc/self/fd/{arguments[0]}").endswith(".bin"):
        if (FAULTS / "slow-steps").exists():
            time.sleep(0.15)
        if os.environ["SLURM_PROCID"] == "1":
            if take("kill") or (FAULTS / "always-kill").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            if take("hang"):
                time.sleep(3600)
    return real_pread(*arguments)


os.fsync = fsync
os.pread = pread
