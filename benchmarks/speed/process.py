"""Runs one side of a benchmark row in a process of its own, and measures its time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEERS = Path(__file__).parents[2] / ".peers" / "bin"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
# In a small process of its own, since a child's peak memory starts from its parent's size.
WATCHER = """
import json, resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
with open(sys.argv[1], "w") as file:
    json.dump({"cpu_seconds": used.ru_utime + used.ru_stime, "peak_mb": used.ru_maxrss * 1024 / 1e6}, file)
sys.exit(status)
"""


def run(*command: object, one_thread: bool = False) -> dict:
    """Runs a command, and returns its `cpu_seconds`, `peak_mb`, wall-clock `seconds` and standard `output`.

    CPU time is of the command and all its children, imports included. The peak is of its largest process.
    """
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.NamedTemporaryFile("r") as usage:
        start = time.perf_counter()
        completed = subprocess.run(
            [sys.executable, "-S", "-c", WATCHER, usage.name, *map(str, command)],
            env=environment | (ONE_THREAD if one_thread else {}),
            capture_output=True,
            text=True,
            timeout=3600,
        )
        if completed.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{completed.stderr[-3000:]}")
        return json.load(usage) | {"seconds": time.perf_counter() - start, "output": completed.stdout}


def cost(*command: object, one_thread: bool = False) -> dict:
    """The figures of `run`, without the output."""
    return {key: value for key, value in run(*command, one_thread=one_thread).items() if key != "output"}


def midtrain(*arguments: object, one_thread: bool = False) -> dict:
    return cost(sys.executable, "-m", "midtrain", *arguments, one_thread=one_thread)


def printed(module: str, *arguments: object, one_thread: bool = False) -> dict:
    """The JSON that one of the benchmarks' own modules prints last."""
    output = run(sys.executable, "-m", f"benchmarks.speed.{module}", *arguments, one_thread=one_thread)["output"]
    return json.loads(output.splitlines()[-1])
