"""`Orders`: what one doctor job is to check, as `submit` writes it into the submission's folder."""

from dataclasses import asdict, dataclass
from pathlib import Path

from midtrain_common.files import read_json, write_json


@dataclass(frozen=True)
class Orders:
    """A job reads neither the site file nor any pattern, so all that follows from those is settled here."""

    result: str
    """The path of the file to write once every check has passed."""
    lock: str
    """The path of the lock file that the nodes compete for."""
    files: dict[str, int]
    """The size of each file that must be readable."""
    folders: dict[str, bool]
    """The folders that must be there, and whether each must be writable."""
    in_container: bool
    packages: list[str]
    """The modules that must import."""
    needs_sandbox: bool
    run: str | None = None
    """The training run to try. A CPU job has none."""
    num_micro_batches: int = 0
    stage_ranks: int = 1
    """The ranks of the run itself, which decide the sizes that `micro_batch: auto` may take."""
    memory_note: str = ""
    """What to add to the message if the trial runs out of memory."""

    @property
    def all_folders(self) -> set[str]:
        return {*self.folders, *(file.rpartition("/")[0] for file in self.files)}

    def write(self, submission: Path, job_name: str) -> None:
        write_json(submission / f"{job_name}.json", asdict(self))

    @staticmethod
    def read(submission: Path, job_name: str) -> "Orders":
        return Orders(**read_json(submission / f"{job_name}.json"))
