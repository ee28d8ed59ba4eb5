"""A source's parts: its documents after its own steps, as text and tokens. They depend on no other source."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from data_prep.parts.part import Part, PretokenizedPart, TextPart
from data_prep.parts.pipeline import lay_out, needs_whole_source
from data_prep.parts.prompts import PromptFinder
from data_prep.parts.step_inputs import stated_definition, step_definition, with_workdir
from data_prep.read import tasks
from data_prep.read.inputs import InputFile, find_inputs
from data_prep.read.readers import reader_revision
from data_prep.read.splitting import SplitFileTask
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_json, update_json
from recipes.schema.sources import Source

TASKS = "tasks.json"
SCRATCH = "halts"
PROMPT_REVISION = 1
"""Of how a prompt's tokens are counted."""


def inputs_of(source: Source) -> list[InputFile]:
    if source.files:
        return find_inputs(source.files)
    stems = [prefix.removesuffix(".bin").removesuffix(".idx") for prefix in source.indexed]
    if remote := [stem for stem in stems if "://" in stem]:
        raise MidtrainError(f"indexed files are read in place, so they must be on a file system: {remote[0]}")
    return find_inputs([stem + suffix for suffix in (".idx", ".bin") for stem in stems])


def estimate_tasks(source: Source, inputs: Sequence[InputFile]) -> int:
    """Returns about how many tasks each pass over these input files has, without reading them."""
    if source.indexed:
        return max(len(inputs) // 2, 1)
    return tasks.estimate_tasks(inputs)


# TRANSITION: replaced by `read_passes` and `estimate_tasks`.
def passes_and_tasks(source: Source, is_here: bool) -> tuple[int, int]:
    """How many passes build and scan the source's parts, and about how many tasks each has."""
    inputs = inputs_of(source) if is_here else []
    if source.indexed:
        return 2, max(len(inputs) // 2, 1)
    passes = bool(tasks.large_files(inputs)) + sum(map(needs_whole_source, source.steps)) + 2
    return passes, tasks.estimate_tasks(inputs)


@dataclass(frozen=True)
class SourceParts:
    """Makes them in a folder beside the source's builds, and keeps them: a new benchmark repeats no step."""

    folder: Path
    source: Source
    tokenizer: Tokenizer

    @cached_property
    def inputs(self) -> list[InputFile]:
        return inputs_of(self.source)

    @cached_property
    def definition(self) -> str:
        """A digest of all that the user decides."""
        return self._digest(self._steps, self.inputs)

    @cached_property
    def settings(self) -> str:
        """The same without the input files."""
        return self._digest(self._steps, [])

    @cached_property
    def _steps(self) -> list[list]:
        return [step_definition(step, self.folder) for step in self.source.steps]

    @cached_property
    def released_definition(self) -> str:
        """As the first release took it, without what steps import and read."""
        return self._digest([stated_definition(step) for step in self.source.steps], self.inputs)

    def _digest(self, steps: list[list], inputs: list[InputFile]) -> str:
        tokenizer = [self.tokenizer.fingerprint, self.tokenizer.file.fast]
        return digest([self.source.template, self.source.prompt, steps, list(map(astuple, inputs)), tokenizer])

    @property
    def name(self) -> str:
        """Of the folder, which also depends on the revisions of the code that makes these documents."""
        revisions = [step.REVISION for step in self.source.steps]
        if self.source.files:
            revisions += [*sorted(set(map(reader_revision, self.inputs))), self.tokenizer.revision]
            revisions += [PROMPT_REVISION] if self.source.prompt else []
        return f"parts-{digest([self.definition, revisions]) if any(revisions) else self.definition}"

    def split_file_tasks(self, cache: Path) -> list[SplitFileTask]:
        """Returns the tasks that find where to split each large file."""
        return [
            SplitFileTask(cache / SCRATCH / f"split-{index:05d}", file, tasks.TASK_BYTES)
            for index, file in enumerate(tasks.large_files(self.inputs))
        ]

    def spill_tasks(self, cache: Path, step_index: int) -> Sequence[tasks.Task]:
        """Returns the tasks that take all documents as far as a step that needs the whole source."""
        splits = self._input_splits(cache)
        return spill_tasks(self._runnable_source, splits, self.tokenizer.file, cache / SCRATCH, step_index)

    def tokenize_tasks(self, cache: Path) -> Sequence[tasks.Task]:
        """Returns the tasks that run the remaining steps and write the parts, and records how many there are."""
        if self.source.indexed:
            return self.parts_in(cache)
        source = self._runnable_source
        pipelines = final_pipelines(source, self._input_splits(cache), self.tokenizer.file, cache / SCRATCH)
        update_json(cache / TASKS, {"tasks": len(pipelines)})
        return [
            TextPart(folder, self.tokenizer.file, pipeline, source.prompt, PromptFinder(source))
            for folder, pipeline in zip(part_folders(cache), pipelines, strict=True)
        ]

    def parts_in(self, cache: Path) -> list[Part]:
        """Returns the parts in a folder of parts, in the order of the input."""
        if self.source.files:
            return [TextPart(folder, self.tokenizer.file, None) for folder in part_folders(cache)]
        prefixes = [Path(file.url).with_suffix("") for file in self.inputs if file.suffix == ".idx"]
        return [
            PretokenizedPart(cache / f"{index:05d}", self.tokenizer.file, prefix)
            for index, prefix in enumerate(prefixes)
        ]

    def _input_splits(self, cache: Path) -> list[tasks.InputSplit]:
        return tasks.split(self.inputs, {task.file.url: task.pieces() for task in self.split_file_tasks(cache)})

    @cached_property
    def _runnable_source(self) -> Source:
        """The source with steps that know where to keep their replies and records."""
        return self.source.model_copy(update={"steps": [with_workdir(step, self.folder) for step in self.source.steps]})


# TRANSITION: these two come from parts/pipeline.py once it offers them.
def spill_tasks(source: Source, splits: Any, tokenizer: Any, scratch: Path, step_index: int) -> Sequence[tasks.Task]:
    passes: list[Sequence[tasks.Task]] = []
    head = source.model_copy(update={"steps": source.steps[: step_index + 1]})
    with contextlib.suppress(FileNotFoundError):
        lay_out(head, splits, tokenizer, scratch, lambda listed, _: passes.append(listed))
    return passes[-1]


def final_pipelines(source: Source, splits: Any, tokenizer: Any, scratch: Path) -> list[Any]:
    return lay_out(source, splits, tokenizer, scratch, lambda *_: None)


def part_folders(cache: Path) -> list[Path]:
    count = read_json(cache / TASKS)["tasks"] if (cache / TASKS).is_file() else 0
    return [cache / f"{n:05d}" for n in range(count)]


def are_made(cache: Path) -> bool:
    return bool(folders := part_folders(cache)) and all(folder.is_dir() for folder in folders)


def remove_scratch(cache: Path) -> None:
    shutil.rmtree(cache / SCRATCH, ignore_errors=True)
