"""Running untrusted Python under bubblewrap: no network, no environment, and no files but Python's own."""

import functools
import importlib.util
import json
import marshal
import os
import resource
import secrets
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from data_prep.sandbox import sandbox_runner
from data_prep.sandbox.instrumented_tests import UNREADABLE, InstrumentedTests, instrument
from data_prep.sandbox.seccomp import filter_program
from midtrain_common.errors import MidtrainError

SCRATCH_BYTES = 64 << 20
PROCESSES = 64
NOBODY = 65534
# Not all of /usr, nor of Python's prefix, where people keep projects, pip.conf and activation scripts.
SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share/zoneinfo", "/etc/ld.so.cache")
LOAD_RUNNER = "import marshal, os, sys; exec(marshal.loads(os.read(int(sys.argv[2]), 1 << 20)))"
SELF_CHECK = """
import os, resource, sys
for folder in filter(os.path.exists, sys.path):
    if not os.access(folder, os.R_OK | os.X_OK):
        raise SystemExit(f"as root, code is run as the user nobody, who cannot read {folder}")
resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
try:
    os.fork() or os._exit(0)
except OSError:
    pass
else:
    raise SystemExit("the limit on processes has no effect for this user")
"""


@dataclass(frozen=True)
class Limits:
    seconds: int
    memory: int
    output: int


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    printed: str = ""
    checks: int = 0
    """How many assertions the tests made."""
    not_run: tuple[str, ...] = ()
    """The test functions that were skipped or never called."""


def package_folders() -> list[str]:
    return [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]


def unprivileged_user() -> int | None:
    """The user that root's code runs as, since the kernel exempts root from the limit on processes.

    A rootless container has no such user, and its root is an ordinary user to the kernel.
    """
    ranges = [list(map(int, line.split())) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return NOBODY if os.getuid() == 0 and any(first <= NOBODY < first + count for first, _, count in ranges) else None


@functools.cache
def isolation() -> list[str]:
    """bubblewrap's command, up to the options for one run. There is no /proc, which would show the user's own."""
    if not (bwrap := shutil.which("bwrap")):
        raise MidtrainError("running code needs bubblewrap (bwrap) for isolation. Install it, in any container too.")
    python, libraries = Path(sys.executable).resolve(), Path(sys.base_prefix, "lib")
    command = [bwrap, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    command += ["--hostname", "sandbox", "--dev", "/dev", "--chdir", "/tmp"]
    for scratch in ("/tmp", "/dev/shm"):
        command += ["--perms", "1777", "--size", str(SCRATCH_BYTES), "--tmpfs", scratch]
    own: list[str | Path] = [
        *SYSTEM,
        python,
        libraries,
        libraries.resolve(),
        sysconfig.get_path("stdlib"),
        *package_folders(),
    ]
    for path in dict.fromkeys(map(Path, own)):
        # Left to bubblewrap, the folders above would be closed to any other user.
        command += [part for parent in reversed(path.parents[:-1]) for part in ("--dir", str(parent))]
        command += ["--ro-bind-try", str(path), str(path)]
    command += ["--remount-ro", "/", "--remount-ro", "/dev"]
    environment = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONHASHSEED", "PYTHONUTF8"), "1")
    # Without /proc, the dynamic loader needs to be told where the program is.
    environment |= {"LD_ORIGIN_PATH": str(python.parent), "HOME": "/tmp", "MALLOC_ARENA_MAX": "1"}
    return command + [part for name, value in environment.items() for part in ("--setenv", name, value)]


@functools.cache
def compiled_runner() -> bytes:
    source = importlib.util.decode_source(Path(sandbox_runner.__file__).read_bytes())
    return marshal.dumps(compile(source, "<sandbox>", "exec", dont_inherit=True))


def pipe(stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return stack.enter_context(os.fdopen(reading, "rb", 0)), stack.enter_context(os.fdopen(writing, "wb", 0))


def file_holding(content: bytes, stack: ExitStack) -> IO[bytes]:
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def start(command: list[str], options: list[str], descriptors: list[int], output: IO, errors: IO) -> subprocess.Popen:
    # bubblewrap stays on as the sandbox's first process, so it gets no environment either.
    return subprocess.Popen(
        [*isolation(), *options, *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=errors,
        pass_fds=descriptors,
        env={},
    )


def start_for_user(
    user: int, command: list[str], options: list[str], descriptors: list[int], output: IO, errors: IO
) -> subprocess.Popen:
    """bubblewrap maps only the calling user into the sandbox, so here it waits until we have mapped the other too."""
    with ExitStack() as stack:
        (information, informing), (waiting, release) = pipe(stack), pipe(stack)
        options = [*options, "--info-fd", str(informing.fileno()), "--userns-block-fd", str(waiting.fileno())]
        options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        process = start(command, options, [*descriptors, informing.fileno(), waiting.fileno()], output, errors)
        informing.close()
        # If there is none, bubblewrap has failed, and says why.
        if report := information.read():
            try:
                for name, own in (("uid_map", os.getuid()), ("gid_map", os.getgid())):
                    Path(f"/proc/{json.loads(report)['child-pid']}/{name}").write_text(
                        f"{own} {own} 1\n{user} {user} 1"
                    )
            except OSError as error:
                process.kill()
                process.communicate()
                raise MidtrainError(f"as root, code is run as the user nobody, which fails here: {error}") from None
            release.write(b"\n")
        return process


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.user = limits, unprivileged_user()
        if failure := self.run(SELF_CHECK, "", seconds=60):
            raise MidtrainError(f"code cannot be isolated within its limits here, so none is run: {failure}")

    def run(self, code: str, tests: str, seconds: int | None = None) -> str | None:
        """Why it failed, or None."""
        return self.outcome(code, tests, seconds).failure

    def run_for_output(
        self, code: str, tests: str, seconds: int | None = None, as_main: bool = False
    ) -> tuple[str | None, str]:
        """The same, and what it printed."""
        outcome = self.outcome(code, tests, seconds, as_main)
        return outcome.failure, outcome.printed

    def outcome(self, code: str, tests: str, seconds: int | None = None, as_main: bool = False) -> Outcome:
        try:
            instrumented = instrument(tests) if tests else None
        except UNREADABLE as error:
            return Outcome(f"its tests do not compile: {error}")
        word, seconds = secrets.token_hex(sandbox_runner.WORD_BYTES // 2).encode(), seconds or self.limits.seconds
        try:
            status, (printed, errors, report) = self._execute(word + self._job(code, instrumented, as_main), seconds)
        except subprocess.TimeoutExpired:
            return Outcome(f"it ran for over {seconds} seconds")
        if len(printed) + len(errors) >= self.limits.output:
            return Outcome(f"it wrote over {self.limits.output:,} bytes of output")
        if status or not report.startswith(word):
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2][:400]
            return Outcome(last_line if status and last_line else f"it exited early, with status {status}")
        numbers = [int(number) for number in report.split() if number.isdigit() and number != word]
        must_run = instrumented.must_run if instrumented else {}
        not_run = tuple(name for line, name in must_run.items() if line not in numbers[1:])
        return Outcome(None, printed.decode(errors="replace").strip(), sum(numbers[:1]), not_run)

    def _job(self, code: str, tests: InstrumentedTests | None, as_main: bool) -> bytes:
        limits = {
            resource.RLIMIT_AS: self.limits.memory,
            resource.RLIMIT_FSIZE: self.limits.output,
            resource.RLIMIT_NPROC: PROCESSES,
            resource.RLIMIT_NOFILE: 256,
            resource.RLIMIT_CORE: 0,
        }
        job: dict = {"code": code, "name": "__main__" if as_main else "solution", "tests": tests and tests.code}
        if tests:
            job |= {"imports": tests.imports, "names": tests.names, "needs_pytest": tests.needs_pytest}
            job["exit_lines"] = tests.exit_lines
        return marshal.dumps(job | {"user": self.user, "limits": list(limits.items()), "packages": package_folders()})

    def _execute(self, job: bytes, seconds: int) -> tuple[int, list[bytes]]:
        """The exit status, with the output, the errors and the runner's report."""
        with ExitStack() as stack:
            # Files and not pipes, so that the limit on file size bounds them too.
            output, errors, report = results = [file_holding(b"", stack) for _ in range(3)]
            seccomp, runner = (
                file_holding(content, stack).fileno() for content in (filter_program(), compiled_runner())
            )
            command = [
                str(Path(sys.executable).resolve()),
                "-BSP",
                "-c",
                LOAD_RUNNER,
                str(report.fileno()),
                str(runner),
            ]
            launch = functools.partial(start_for_user, self.user) if self.user else start
            with launch(
                command, ["--seccomp", str(seccomp)], [seccomp, runner, report.fileno()], output, errors
            ) as process:
                try:
                    process.communicate(job, seconds)
                finally:
                    process.kill()
            return process.returncode, [
                os.pread(file.fileno(), min(file.seek(0, 2), self.limits.output + 4096), 0) for file in results
            ]
