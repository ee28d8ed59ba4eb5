"""`commands`: external programs that are given a model's export, and print its score as JSON."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict

from evals.measures.base import ExportMeasure, MeasureContext, ScoreFiles, StandInMaker
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, file_digest
from recipes.schema.measures import MODEL_PLACEHOLDER, CommandConfig


class CommandResult(TypedDict):
    score: float
    items: list[float]
    """Each item's score, if the program printed them."""
    printed: Json
    """The object that the program printed, without its `items`."""


def is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def last_json_object(output: str) -> Json | None:
    """Returns the last JSON object that starts a line. It may span several lines, and follow any amount of logging."""
    lines = output.strip().splitlines()
    for start in reversed([index for index, line in enumerate(lines) if line.startswith("{")]):
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode("\n".join(lines[start:]))[0]
    return None


class CommandMeasure(ExportMeasure[CommandConfig, CommandResult]):
    """One external program. It runs as the user, with no sandbox."""

    config_type = CommandConfig
    section = "commands"

    def __init__(self, command: CommandConfig) -> None:
        self.command = command

    @classmethod
    def build(cls, config: CommandConfig, context: MeasureContext) -> Self:
        return cls(config)

    @cached_property
    def key(self) -> Json:
        """The command line, and the content of the files that it names, such as its script."""
        values = (word.rpartition("=")[2] for word in self.command.run)
        # Unlike Path.is_file, os.path.isfile accepts a word that is too long for a path.
        files = {value: file_digest(Path(value)) for value in values if os.path.isfile(value)}  # noqa: PTH113
        return {"run": self.command.run, "metric": self.command.metric, "files": files}

    @property
    def label(self) -> str:
        return self.command.name

    @property
    def error_prefix(self) -> str:
        return f"command '{self.command.name}'"

    @property
    def higher_is_better(self) -> bool:
        return self.command.higher_is_better

    def _run_program(self, export: Path, log: Path) -> str:
        """Runs the program and returns its stdout. Its stderr and then its stdout are appended to `log`."""
        argv = [word.replace(MODEL_PLACEHOLDER, str(export)) for word in self.command.run]
        with log.open("a") as log_file:
            try:
                process = subprocess.Popen(
                    argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log_file, start_new_session=True
                )
            except OSError as error:
                raise MidtrainError(f"'{argv[0]}' cannot be started: {error.strerror}.") from None
            try:
                output = process.communicate(timeout=self.command.timeout)[0].decode("utf-8-sig", "replace")
            except subprocess.TimeoutExpired:
                raise MidtrainError(f"it ran for over its timeout, {self.command.timeout} seconds.") from None
            finally:
                # The whole process group, since the program may have started a model server.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log_file.write(output)
        if process.returncode:
            tail = " ".join(log.read_text(errors="replace").strip().splitlines()[-2:])[-300:]
            raise MidtrainError(f"it ended with status {process.returncode}. Its output is in {log}, and ends: {tail}")
        return output

    def run(self, export: Path, log: Path) -> CommandResult:
        printed = last_json_object(self._run_program(export, log))
        metric = self.command.metric
        if not printed or not is_finite_number(printed.get(metric)):
            keys = f" It has: {', '.join(printed)}." if printed else ""
            raise MidtrainError(f"it should print a JSON object with a number under '{metric}'.{keys} See {log}.")
        items = printed.pop("items", [])
        if not isinstance(items, list) or not all(map(is_finite_number, items)):
            raise MidtrainError("its 'items' should be a list of numbers, one for each item.")
        if items and not math.isclose(math.fsum(items) / len(items), printed[metric], rel_tol=1e-3, abs_tol=1e-3):
            raise MidtrainError(f"its '{metric}' is not the mean of its 'items'. Print one of the two that agrees.")
        return {"score": float(printed[metric]), "items": list(map(float, items)), "printed": printed}

    @classmethod
    def summary(cls, measures: Mapping[str, Self], results: ScoreFiles) -> Json:
        return {"commands": {name: measure.brief(results) for name, measure in measures.items()}}

    @classmethod
    def columns(cls, summary: Json) -> dict[str, float]:
        return {name: brief["score"] for name, brief in summary["commands"].items()}

    @classmethod
    def plan_remarks(cls, config: CommandConfig) -> list[str]:
        program = config.run[0]
        return [] if shutil.which(program) else [f"the program '{program}' is not found here."]

    @classmethod
    def stand_in(cls, configs: Sequence[CommandConfig], capability: str, maker: StandInMaker) -> list[Json]:
        for config in configs:
            maker.note("These commands are not run, and score zero", config.name)
        prints_zero = [sys.executable, "-c", "print('{\"score\": 0}')", MODEL_PLACEHOLDER]
        return [{"name": config.name, "run": prints_zero} for config in configs]
