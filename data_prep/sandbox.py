"""Running untrusted Python under bubblewrap: no network, none of the user's files, and one small scratch folder."""

import functools
import json
import resource
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from recipes.errors import MidtrainError

SCRATCH_BYTES = 64 << 20
PROCESSES = 64
SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
# The word is printed only after the last test, so code that exits early with status 0 does not pass.
RUNNER = """
import json, os, resource, sys
def main():
    job = json.loads(sys.stdin.readline())
    for kind, limit in job["limits"]:
        resource.setrlimit(kind, (limit, limit))
    scope = sys.modules["solution"] = type(sys)(job["name"])
    exec(compile(job["code"], "solution.py", "exec"), vars(scope))
    before = dict(vars(scope))
    exec(compile(job["tests"], "tests.py", "exec"), vars(scope))
    def call(test):
        if hasattr(result := test(), "__await__"):
            import asyncio
            asyncio.run(result)
    for name, test in list(vars(scope).items()):
        if before.get(name) is test or getattr(test, "__module__", None) != "solution":
            continue
        if isinstance(test, type) and any(base.__module__.startswith("unittest") for base in test.__mro__):
            import unittest
            assert unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(test)).wasSuccessful()
        elif isinstance(test, type) and name.startswith("Test"):
            for method in [method for method in dir(test) if method.startswith("test")]:
                call(getattr(test(), method))
        elif name.startswith("test") and hasattr(test, "__code__") and not test.__code__.co_argcount:
            call(test)
    sys.stdout.flush()
    os.write(1, job["word"].encode())
    os._exit(0)
main()
"""


@dataclass(frozen=True)
class Limits:
    seconds: int
    memory: int
    output: int


@functools.cache
def isolation() -> list[str]:
    if not (bwrap := shutil.which("bwrap")):
        raise MidtrainError("running tests needs bubblewrap (bwrap) for isolation. Install it, or leave 'tests' out.")
    command = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    command += ["--die-with-parent", "--new-session", "--clearenv", "--proc", "/proc", "--dev", "/dev"]
    command += ["--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in dict.fromkeys((*SYSTEM, sys.base_prefix, sys.prefix)):
        command += ["--ro-bind-try", path, path]
    for path in ("/", "/dev", "/proc"):
        command += ["--remount-ro", path]
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONHASHSEED"):
        command += ["--setenv", name, "1"]
    return [*command, sys.executable, "-B", "-s", "-c", RUNNER]


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        if failure := self.run("", "", seconds=60):
            raise MidtrainError(f"code cannot be isolated within its limits here, so none is run: {failure}")

    def run(self, code: str, tests: str, seconds: int | None = None) -> str | None:
        """Why it failed, or None."""
        return self.run_for_output(code, tests, seconds)[0]

    def run_for_output(
        self, code: str, tests: str, seconds: int | None = None, as_main: bool = False
    ) -> tuple[str | None, str]:
        """The same, and the end of what it printed."""
        limits, word = self.limits, secrets.token_hex(16)
        caps = {
            resource.RLIMIT_AS: limits.memory,
            resource.RLIMIT_FSIZE: limits.output,
            resource.RLIMIT_NPROC: PROCESSES,
        }
        job = json.dumps(
            {
                "name": "__main__" if as_main else "solution",
                "code": code,
                "tests": tests,
                "word": word,
                "limits": [*caps.items(), (resource.RLIMIT_CORE, 0)],
            }
        )
        # A file and not a pipe, so that the limit on file size bounds the output too.
        with tempfile.TemporaryFile() as output:
            try:
                status = subprocess.run(
                    isolation(),
                    input=job.encode(),
                    stdout=output,
                    stderr=output,
                    timeout=seconds or limits.seconds,
                    check=False,
                ).returncode
            except subprocess.TimeoutExpired:
                return f"it ran for over {limits.seconds} seconds", ""
            size = output.seek(0, 2)
            output.seek(max(size - 400, 0))
            ending = output.read().decode(errors="replace")
        if status == 0 and ending.endswith(word):
            return None, ending.removesuffix(word).strip()
        if size >= limits.output:
            return f"it wrote over {limits.output:,} bytes of output", ""
        last_line = ending.strip().rpartition("\n")[2]
        return last_line if status and last_line else f"it exited early, with status {status}", ""
