"""What a workdir's jobs leave under `slurm/logs/`: logs, and the files through which they talk to supervise.sh."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from midtrain_common.files import digest, write_bytes

FileKind = Literal[
    "log", "starts", "progress", "stop", "paused", "later", "failure", "fatal", "diverged", "held", "outage", "done"
]
"""The suffixes of an attempt's files. supervise.sh says what each means."""
ATTEMPT_FILES = "[0-9]*.*"
OUTAGE_STATUS = 75
"""The exit status after a passing fault. It reaches supervise.sh also when no file can be written."""


@dataclass(frozen=True)
class Attempt:
    """One Slurm job id, through all of its restarts."""

    stem: Path
    """The path of its files without their suffix: `slurm/logs/JOB/ID`."""

    @staticmethod
    def current() -> "Attempt":
        """The attempt that this process runs in."""
        return Attempt(Path(os.environ["MIDTRAIN_JOURNAL"]))

    def file(self, kind: FileKind) -> Path:
        return self.stem.with_suffix(f".{kind}")

    @property
    def restarts(self) -> int:
        if not self.file("starts").is_file():
            return 0
        return max(len(self.file("starts").read_text().splitlines()) - 1, 0)

    @property
    def failure(self) -> str | None:
        """The cause with which its last start failed, if it did."""
        return self.file("failure").read_text().strip() if self.file("failure").is_file() else None

    def report_progress(self, progress: str) -> None:
        """Tells supervise.sh a word that differs from the earlier ones if the job has advanced since."""
        write_bytes(self.file("progress"), f"{progress}\n".encode())

    def come_back(self, seconds: int) -> None:
        """Asks supervise.sh to start the job again after so long, unless the job beside it has ended."""
        write_bytes(self.file("later"), f"{seconds}\n".encode())

    def fail(self, cause: str, fatal: bool) -> None:
        """Records why the job failed. After a fatal failure it is not requeued.

        The first cause stands unless a fatal one follows, since the other ranks fail only because the first did.
        """
        if fatal or not self.file("failure").exists():
            self.file("failure").write_text(cause + "\n")
        if fatal:
            self.file("fatal").touch()

    def fail_for_now(self, cause: str) -> None:
        """Records a passing fault, after which the job waits and is requeued, unless it follows from another cause."""
        if not self.file("failure").exists():
            self.file("outage").touch()
        self.fail(cause, fatal=False)


@dataclass(frozen=True)
class Journal:
    """The log folders and the queue names of one workdir's jobs."""

    workdir: Path

    @property
    def logs(self) -> Path:
        return self.workdir / "slurm" / "logs"

    @property
    def mark(self) -> str:
        """The suffix of this workdir's job names in the queue. No other workdir's jobs have it."""
        return f".midtrain-{digest(str(self.workdir.resolve()))[:10]}"

    def queue_name(self, job: str) -> str:
        return job + self.mark

    def folder_of(self, job: str) -> Path:
        return self.logs / job

    def latest(self, job: str) -> Attempt | None:
        """The job's attempt in the last submission. Of an array's elements, a failed one is preferred."""
        stems = {path.with_suffix("") for path in self.folder_of(job).glob(ATTEMPT_FILES)}
        attempts = [Attempt(stem) for stem in sorted(stems, key=lambda stem: int(stem.name), reverse=True)]
        failed = [attempt for attempt in attempts if attempt.failure]
        return next(iter(failed or attempts), None)

    def has_succeeded(self, job: str) -> bool:
        """Whether the job has succeeded, with all of its elements. Slurm forgets that within minutes."""
        folder = self.folder_of(job)
        # Unlike `glob`, this raises if the folder cannot be read.
        marks = [path for path in folder.iterdir() if path.suffix == ".done"] if folder.is_dir() else []
        return bool(marks) and len(marks) >= int(marks[0].read_text() or len(marks) + 1)

    def begin(self, job: str) -> None:
        """Makes the job's log folder, without which Slurm fails it, and moves older files into `earlier/`."""
        folder = self.folder_of(job)
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob(ATTEMPT_FILES):
            (folder / "earlier").mkdir(exist_ok=True)
            path.rename(folder / "earlier" / path.name)
