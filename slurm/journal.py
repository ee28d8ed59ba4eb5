"""What a run's jobs leave under `slurm/logs/`: logs, and the files through which they talk to supervise.sh."""

import os
from dataclasses import dataclass
from pathlib import Path

from midtrain_common.files import digest


@dataclass(frozen=True)
class Attempt:
    """One Slurm job, through all of its restarts."""

    stem: Path

    @staticmethod
    def current() -> "Attempt":
        return Attempt(Path(os.environ["MIDTRAIN_JOURNAL"]))

    def file(self, kind: str) -> Path:
        return self.stem.with_suffix(f".{kind}")

    @property
    def restarts(self) -> int:
        return max(len(self.file("starts").read_text().splitlines()) - 1, 0) if self.file("starts").is_file() else 0

    @property
    def failure(self) -> str | None:
        return self.file("failure").read_text().strip() if self.file("failure").is_file() else None

    def fail(self, cause: str, fatal: bool) -> None:
        """The first cause stands: the other ranks only fail because that one did. A fatal one always counts."""
        if fatal or not self.file("failure").exists():
            self.file("failure").write_text(cause + "\n")
        if fatal:
            self.file("fatal").touch()


@dataclass(frozen=True)
class Journal:
    workdir: Path

    @property
    def logs(self) -> Path:
        return self.workdir / "slurm" / "logs"

    @property
    def mark(self) -> str:
        """Ends the name of each of this run's jobs, and of no other run's."""
        return f".midtrain-{digest(str(self.workdir.resolve()))[:10]}"

    def queue_name(self, job: str) -> str:
        return job + self.mark

    def folder_of(self, job: str) -> Path:
        return self.logs / job

    def latest(self, job: str) -> Attempt | None:
        """Of an array, an element that failed, if one of the last submission did."""
        folder = self.folder_of(job)
        stems = {path.with_suffix("") for path in folder.glob("[0-9]*.*")}
        attempts = [Attempt(stem) for stem in sorted(stems, key=lambda stem: int(stem.name), reverse=True)]
        return next((one for one in attempts if one.failure), attempts[0]) if attempts else None

    def begin(self, job: str) -> None:
        """Slurm fails a job whose log has no folder. Logs of earlier submissions move down a level."""
        folder = self.folder_of(job)
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("[0-9]*.*"):
            (folder / "earlier").mkdir(exist_ok=True)
            path.rename(folder / "earlier" / path.name)
