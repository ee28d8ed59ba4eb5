"""lm-eval tasks as a workdir knows them: fetched and described once, where there is a network."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from data_prep.decontamination.items import BenchmarkItem
from data_prep.read.inputs import find_inputs
from evals.harness.jobs import DESCRIPTION_VERSION, DescribeJob, HarnessProcesses, LookUpJob
from midtrain.console import activity
from midtrain_common.errors import MidtrainError, NotBuiltYet, error_context
from midtrain_common.files import Json, digest, file_stamps, read_json
from midtrain_common.yaml_files import read_yaml
from recipes.schema.benchmarks import Task
from recipes.schema.recipe import Recipe


class Tasks:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.folder = recipe, recipe.workdir / "tasks"
        self.datasets = self.folder / "datasets"
        self.known: dict[Path, Json] = {}
        self.running: HarnessProcesses | None = None

    def processes(self, count: int = 1) -> HarnessProcesses:
        """They serve one model after another, since lm-eval takes seconds to import."""
        if self.running and self.running.count != count:
            self.close()
        self.running = self.running or HarnessProcesses(count, self.datasets, self.folder / "lm-eval.log")
        return self.running

    def close(self) -> None:
        if self.running:
            self.running.close()
        self.running = None

    def check_names(self, tasks: list[Task]) -> None:
        """Without fetching any items."""
        if named := [task for task in tasks if not task.is_file]:
            with activity("looking tasks up") as shown, error_context("evals"):
                self.processes().run(LookUpJob(named), shown)

    @cached_property
    def _listed(self) -> list[tuple[str, Task, Path]]:
        listed = []
        for name, capability in self.recipe.evals.items():
            with error_context(f"evals.{name}"):
                listed += [(name, task, self._path(task)) for task in capability.all_tasks]
        return listed

    def _path(self, task: Task) -> Path:
        if task.is_file and not Path(task.task).is_file():
            raise MidtrainError(f"there is no file {task.task}.")
        if task.is_file:
            read_yaml(Path(task.task), task.task, construct=False)
        inputs = [astuple(file) for file in find_inputs([*task.files, *task.fewshot_files])]
        return (
            self.folder / f"{digest([task.model_dump(exclude={'name', 'truncate'}), inputs, version('lm-eval')])}.json"
        )

    def _current(self, path: Path) -> Json | None:
        if (
            path not in self.known
            and path.is_file()
            and file_stamps((saved := read_json(path))["files"]) == saved["files"]
        ):
            self.known[path] = saved
        return self.known.get(path)

    def fetch(self) -> None:
        versions = {path: (self._current(path) or {}).get("version") for _, _, path in self._listed}
        if missing := {path: task for _, task, path in self._listed if versions[path] != DESCRIPTION_VERSION}:
            self.known = {path: known for path, known in self.known.items() if path not in missing}
            with activity("fetching tasks") as shown, error_context("evals"):
                self.processes().run(DescribeJob(missing), shown)

    def describe(self, task: Task) -> Json:
        if not (found := self._current(self._path(task))):
            raise NotBuiltYet(f"task '{task.label}' is not fetched yet. Run `midtrain prepare` first.")
        return found

    def items(self) -> Iterator[BenchmarkItem]:
        for capability, task, _ in self._listed:
            described, label = self.describe(task), f"{capability}/{task.label}"
            for name, parts, answer in described["items"]:
                details = described.get("details", {}).get(name, {})
                yield BenchmarkItem(
                    label,
                    name,
                    "\n\n".join(parts),
                    answer,
                    tuple(parts) if len(parts) > 1 else (),
                    tuple(details.get("variants", ())),
                    tuple(details.get("other_answers", ())),
                    details.get("has_choices", False),
                )
