"""`AnswerJournal`, which keeps a model's answers to one measure's requests, and passes requests between workers.

Its files lie beside the score's, until that is complete. Each has one writer, so they need no locks. lm-eval's own
cache omits sampled answers, and is an SQLite file, which is unsafe on a shared file system.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from evals.backends.specs import Batch
from evals.score_files import JOURNAL_SUFFIX
from midtrain_common.files import write_bytes

REQUESTS_SUFFIX = ".requests"


@dataclass(frozen=True)
class AnswerJournal:
    """`SCORE.WORKER.answers` has a checksum and JSON for each batch that a worker has answered, in any attempt."""

    score_path: Path

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self.score_path.parent.glob(f"{self.score_path.stem}*{suffix}"))

    def read(self) -> dict[str, Any]:
        """Returns the answers of all workers, by their requests' keys."""
        answers = {}
        for path in self._files(JOURNAL_SUFFIX):
            for line in path.read_bytes().splitlines():
                checksum, _, batch = line.partition(b" ")
                # A line that a kill cut short, or that is damaged, is answered again.
                if checksum == xxhash.xxh3_64_hexdigest(batch).encode():
                    answers.update(json.loads(batch))
        return {key: tuple(answer) if isinstance(answer, list) else answer for key, answer in answers.items()}

    def add(self, worker: int, batch: Batch, answers: Sequence[Any]) -> None:
        line = json.dumps(dict(zip(batch.keys, answers, strict=True)))
        self.score_path.parent.mkdir(parents=True, exist_ok=True)
        with self.score_path.with_suffix(f".{worker}{JOURNAL_SUFFIX}").open("a", encoding="ascii") as file:
            # The line break comes first, to end a line that a kill cut short.
            file.write(f"\n{xxhash.xxh3_64_hexdigest(line.encode())} {line}")

    def remove(self) -> None:
        for path in self._files(JOURNAL_SUFFIX):
            path.unlink(missing_ok=True)


def remove_finished_journals(scores_folder: Path) -> None:
    """Deletes the journals that a kill has left beside complete scores."""
    for path in scores_folder.glob(f"*{JOURNAL_SUFFIX}"):
        if path.with_name(f"{path.name.partition('.')[0]}.json").is_file():
            path.unlink(missing_ok=True)


@dataclass(frozen=True)
class RequestFile:
    """`SCORE.CALL.WORKER.requests` has the batches that a worker is to answer, of one call of the model."""

    path: Path

    @staticmethod
    def call_name(journal: AnswerJournal, call: int) -> str:
        return f"{journal.score_path.stem}.{call}"

    @staticmethod
    def write(journal: AnswerJournal, call: int, worker: int, batches: Sequence[Batch]) -> None:
        path = journal.score_path.with_name(f"{RequestFile.call_name(journal, call)}.{worker}{REQUESTS_SUFFIX}")
        write_bytes(path, json.dumps(list(map(vars, batches))).encode())

    @staticmethod
    def in_folder(folder: Path, worker: int | str = "*") -> list["RequestFile"]:
        """Lists them. On NFS, listing a folder is also what makes other nodes' new files in it visible."""
        return [RequestFile(path) for path in sorted(folder.glob(f"*.{worker}{REQUESTS_SUFFIX}"))]

    @staticmethod
    def remove_all(folder: Path) -> None:
        for file in RequestFile.in_folder(folder):
            file.path.unlink(missing_ok=True)

    @property
    def call(self) -> str:
        """The `call_name`."""
        return self.path.stem.rpartition(".")[0]

    @property
    def journal(self) -> AnswerJournal:
        return AnswerJournal(self.path.with_name(f"{self.path.name.partition('.')[0]}.json"))

    def read(self) -> list[Batch]:
        """Returns its batches, or none if it was removed because another worker failed."""
        try:
            return [Batch(**fields) for fields in json.loads(self.path.read_bytes())]
        except FileNotFoundError:
            return []
