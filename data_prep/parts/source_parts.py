"""A source's parts: its documents after its own steps, as text and tokens. They depend on no other source."""

import shutil
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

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
PROMPT_REVISION = 1
"""Of how a prompt's tokens are counted."""


def inputs_of(source: Source) -> list[InputFile]:
    if source.files:
        return find_inputs(source.files)
    stems = [prefix.removesuffix(".bin").removesuffix(".idx") for prefix in source.indexed]
    if remote := [stem for stem in stems if "://" in stem]:
        raise MidtrainError(f"indexed files are read in place, so they must be on a file system: {remote[0]}")
    return find_inputs([stem + suffix for suffix in (".idx", ".bin") for stem in stems])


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

    def make(self, cache: Path, run_pass: tasks.RunPass) -> list[Part]:
        file = self.tokenizer.file
        if self.source.indexed:
            prefixes = [Path(found.url).with_suffix("") for found in self.inputs if found.suffix == ".idx"]
            adopted: list[Part] = [
                PretokenizedPart(cache / f"{n:05d}", file, prefix) for n, prefix in enumerate(prefixes)
            ]
            run_pass(adopted, "reading")
            return adopted
        if not are_made(cache):
            self._read(cache, run_pass)
        # Without their pipelines, parts are light enough to send to every later task.
        return [TextPart(path, file, None) for path in part_folders(cache)]

    def _read(self, cache: Path, run_pass: tasks.RunPass) -> None:
        file, scratch, large = self.tokenizer.file, cache / "halts", tasks.large_files(self.inputs)
        cuts = [SplitFileTask(scratch / f"pass-cut-{n:05d}", one, tasks.TASK_BYTES) for n, one in enumerate(large)]
        run_pass(cuts, "cutting")
        split = tasks.split(self.inputs, {one.file.url: one.pieces() for one in cuts})
        update_json(cache / TASKS, {"tasks": len(split)})
        source = self.source.model_copy(update={"steps": [with_workdir(one, self.folder) for one in self.source.steps]})
        pipelines = zip(part_folders(cache), lay_out(source, split, file, scratch, run_pass), strict=True)
        run_pass([TextPart(path, file, one, source.prompt, PromptFinder(source)) for path, one in pipelines], "reading")


def part_folders(cache: Path) -> list[Path]:
    count = read_json(cache / TASKS)["tasks"] if (cache / TASKS).is_file() else 0
    return [cache / f"{n:05d}" for n in range(count)]


def are_made(cache: Path) -> bool:
    return bool(folders := part_folders(cache)) and all(folder.is_dir() for folder in folders)


def remove_scratch(cache: Path) -> None:
    shutil.rmtree(cache / "halts", ignore_errors=True)
