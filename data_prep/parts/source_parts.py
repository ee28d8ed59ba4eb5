"""A source's parts: its documents after its own steps, as text and tokens. They depend on no other source.

They are cached in `data/SOURCE/parts-DIGEST/`, so that a new benchmark or source repeats no step and no tokenizing.
"""

import shutil
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

from data_prep.parts.part import Part, PretokenizedPart, TokenizedPart, TokenizeTask, has_released_parts
from data_prep.parts.pipeline import final_pipelines, spill_tasks
from data_prep.parts.step_inputs import config_for_build, stated_definition, step_definition
from data_prep.read import tasks
from data_prep.read.inputs import InputFile, find_inputs
from data_prep.read.readers import reader_revision
from data_prep.read.splitting import SplitFileTask
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_json, update_json
from recipes.schema.sources import Source

TASKS = "tasks.json"
"""In a folder of parts: how many parts the source has."""
SCRATCH = "scratch"
"""In a folder of parts: the spills and the splits of large files, until all parts exist."""
RELEASED_SCRATCH = "halts"
"""The same folder of the first release. It holds pickles of classes that have since moved."""
PROMPT_REVISION = 2
"""The revision of the code that makes the documents of a source with a `prompt`."""


def inputs_of(source: Source) -> list[InputFile]:
    """Returns the source's input files. For an `indexed` source they are all .idx files, and then all .bin files."""
    if source.files:
        return find_inputs(source.files)
    prefixes = [prefix.removesuffix(".bin").removesuffix(".idx") for prefix in source.indexed]
    if remote := [prefix for prefix in prefixes if "://" in prefix]:
        raise MidtrainError(f"indexed files are read in place, so they must be on a file system: {remote[0]}")
    return find_inputs([prefix + suffix for suffix in (".idx", ".bin") for prefix in prefixes])


def estimate_tasks(source: Source, inputs: Sequence[InputFile]) -> int:
    """Returns about how many tasks each pass over these input files has, without reading them."""
    if source.indexed:
        return max(len(inputs) // 2, 1)
    return tasks.estimate_tasks(inputs)


@dataclass(frozen=True)
class SourceParts:
    """Names a source's folder of parts, and lists the tasks that fill it."""

    folder: Path
    """The source's folder."""
    source: Source
    tokenizer: Tokenizer

    @cached_property
    def inputs(self) -> list[InputFile]:
        return inputs_of(self.source)

    @cached_property
    def definition(self) -> str:
        """A digest of all that the user decides about the parts: input files, templates, steps and tokenizer."""
        return self._digest(self._step_definitions, self.inputs)

    @cached_property
    def settings(self) -> str:
        """The same digest without the input files."""
        return self._digest(self._step_definitions, [])

    @cached_property
    def released_definition(self) -> str:
        """The first release's `definition`, which left out what steps import and read."""
        return self.released_definition_for(self.inputs)

    def released_definition_for(self, inputs: Sequence[InputFile]) -> str:
        """Returns the `released_definition` that the source would have with other input files."""
        return self._digest([stated_definition(step) for step in self.source.steps], inputs)

    @cached_property
    def _step_definitions(self) -> list[list]:
        return [step_definition(step, self.folder) for step in self.source.steps]

    def _digest(self, steps: list[list], inputs: Sequence[InputFile]) -> str:
        tokenizer = [self.tokenizer.fingerprint, self.tokenizer.file.fast]
        return digest([self.source.template, self.source.prompt, steps, list(map(astuple, inputs)), tokenizer])

    @cached_property
    def revisions(self) -> list[int]:
        """The revisions of the code that makes these documents. All are 0 if it does what the first release did."""
        revisions = [step.REVISION for step in self.source.steps]
        if self.source.files:
            revisions += [*sorted(set(map(reader_revision, self.inputs))), self.tokenizer.revision]
        if self.source.prompt:
            revisions.append(PROMPT_REVISION)
        return revisions

    @cached_property
    def name(self) -> str:
        """The name of the folder of the parts that today's code makes. It is the first release's, if those will do."""
        released_name = f"parts-{self.definition}"
        if any(self.revisions) or self._was_left_unfinished(self.folder / released_name):
            return f"parts-{digest([self.definition, self.revisions])}"
        return released_name

    def _was_left_unfinished(self, cache: Path) -> bool:
        """Returns whether the first release was stopped while it made these parts.

        Its scratch files cannot be read, and its parts may cover other splits than today's, so none of it is used.
        """
        if self.source.indexed or are_made(cache):
            return False
        return (cache / RELEASED_SCRATCH).is_dir() or has_released_parts(cache)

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
            return self._pretokenized_parts(cache)
        pipelines = final_pipelines(self._runnable_source, self._input_splits(cache), cache / SCRATCH)
        update_json(cache / TASKS, {"tasks": len(pipelines)})
        return [
            TokenizeTask(folder, self.tokenizer.file, pipeline, self.source)
            for folder, pipeline in zip(part_folders(cache), pipelines, strict=True)
        ]

    def parts_in(self, cache: Path) -> list[Part]:
        """Returns the parts in a folder of parts, in the order of the input."""
        if self.source.indexed:
            return list(self._pretokenized_parts(cache))
        return [TokenizedPart(folder, self.tokenizer.file) for folder in part_folders(cache)]

    def _pretokenized_parts(self, cache: Path) -> list[PretokenizedPart]:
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
        return self.source.model_copy(
            update={"steps": [config_for_build(step, self.folder) for step in self.source.steps]}
        )


def part_folders(cache: Path) -> list[Path]:
    """Returns the folders of a `files` source's parts, finished or not. There are none until its input is split."""
    count = read_json(cache / TASKS)["tasks"] if (cache / TASKS).is_file() else 0
    return [cache / f"{index:05d}" for index in range(count)]


def are_made(cache: Path) -> bool:
    """Returns whether all parts of a `files` source exist."""
    folders = part_folders(cache)
    return bool(folders) and all(folder.is_dir() for folder in folders)


def remove_scratch(cache: Path) -> None:
    for name in (SCRATCH, RELEASED_SCRATCH):
        shutil.rmtree(cache / name, ignore_errors=True)
