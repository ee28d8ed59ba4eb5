"""Outside benchmarks and post-training probes: programs that are given an export, and print JSON."""

import json
import math
import os
import signal
import subprocess
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, file_digest
from recipes.schema.benchmarks import MODEL, Command


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def last_object(output: str) -> Json | None:
    """Programs log before they print their result, which may take several lines."""
    lines = output.strip().splitlines()
    for start in reversed([number for number, line in enumerate(lines) if line.startswith("{")]):
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode("\n".join(lines[start:]))[0]
    return None


class CommandMeasure:
    def __init__(self, command: Command) -> None:
        self.command = command

    @cached_property
    def key(self) -> Json:
        """With the content of the files that it names, such as its script."""
        named = (word.rpartition("=")[2] for word in self.command.run)
        files = {name: file_digest(Path(name)) for name in named if os.path.isfile(name)}  # noqa: PTH113 (any length)
        return {"run": self.command.run, "metric": self.command.metric, "files": files}

    def _output(self, export: Path, log: Path) -> str:
        words = [word.replace(MODEL, str(export)) for word in self.command.run]
        with log.open("a") as file:
            try:
                process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=file, start_new_session=True
                )
            except OSError as error:
                raise MidtrainError(f"'{words[0]}' cannot be started: {error.strerror}.") from None
            try:
                output = process.communicate(timeout=self.command.timeout)[0].decode("utf-8-sig", "replace")
            except subprocess.TimeoutExpired:
                raise MidtrainError(f"it ran for over its timeout, {self.command.timeout} seconds.") from None
            finally:
                # With whatever it started, such as a model server.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            file.write(output)
        if process.returncode:
            last = " ".join(log.read_text(errors="replace").strip().splitlines()[-2:])[-300:]
            raise MidtrainError(f"it ended with status {process.returncode}. Its output is in {log}, and ends: {last}")
        return output

    def run(self, export: Path, log: Path) -> Json:
        printed, metric = last_object(self._output(export, log)), self.command.metric
        if not printed or not is_number(printed.get(metric)):
            keys = f" It has: {', '.join(printed)}." if printed else ""
            raise MidtrainError(f"it should print a JSON object with a number under '{metric}'.{keys} See {log}.")
        items = printed.pop("items", [])
        if not isinstance(items, list) or not all(map(is_number, items)):
            raise MidtrainError("its 'items' should be a list of numbers, one for each item.")
        if items and not math.isclose(math.fsum(items) / len(items), printed[metric], rel_tol=1e-3, abs_tol=1e-3):
            raise MidtrainError(f"its '{metric}' is not the mean of its 'items'. Print one of the two that agrees.")
        return {"score": float(printed[metric]), "items": list(map(float, items)), "printed": printed}
