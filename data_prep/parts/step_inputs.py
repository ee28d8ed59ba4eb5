"""What a step's result depends on besides its documents, and where it keeps what outlives a build.

What a `python` step imports and reads is known only once it has run, and a key must not change by a build. So each
build records its inputs under the step's definition. While they are as recorded, the definition stands. Once they
differ, the differences are added to it, and that longer definition has records of its own.
"""

from pathlib import Path

from data_prep.steps.custom.records import Records
from data_prep.steps.custom.source import StepCode
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, file_digest, file_stamps
from recipes.schema.generation import Generate
from recipes.schema.source_steps import Python, SourceStep, step_name
from recipes.schema.sources import Source

RECORDS = "step-inputs"


def step_definition(step: SourceStep, source_folder: Path) -> list:
    """The step's share of the key of a source's parts, with the content of its files in place of their paths."""
    return definition_and_records(step, source_folder)[0]


def with_workdir(step: SourceStep, source_folder: Path) -> SourceStep:
    """The step as tasks run it. Replies and records are kept beside the builds, and so outlive them."""
    if isinstance(step, Generate) and not step.cache:
        return step.model_copy(update={"cache": str(source_folder / "generated")})
    if isinstance(step, Python):
        return step.recording_in(definition_and_records(step, source_folder)[1].folder)
    for folder in model_folders(step):
        records = definition_and_records(step, source_folder)[1]
        records.add(folder, "listed")
        for file in model_files(folder):
            records.add(file, "read")
    return step


def model_folders(step: SourceStep) -> list[Path]:
    return [Path(model) for model in step.models() if Path(model).is_dir()]


def model_files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if file.is_file()]


def models_newer_than_builds(step: SourceStep, source_folder: Path) -> dict:
    """For parts that were built without records: the models' files that have been written since."""
    builds = [path.stat().st_mtime_ns for path in source_folder.glob("parts-*/tasks.json")]
    stamps = file_stamps(str(file) for folder in model_folders(step) for file in model_files(folder))
    return {name: stamp for name, stamp in stamps.items() if builds and stamp[1] > min(builds)}


def stated_definition(step: SourceStep) -> list:
    """The step's settings, and the content of the files that they name."""
    for path in (path for path in step.files() if not Path(path).is_file()):
        raise MidtrainError(f"{step_name(step)}: there is no file {path}.")
    return [step_name(step), step.definition(), [file_digest(Path(path)) for path in step.files()]]


def definition_and_records(step: SourceStep, source_folder: Path) -> tuple[list, Records]:
    definition = stated_definition(step)
    code = StepCode.of(step.file) if isinstance(step, Python) else None

    def records() -> Records:
        folder = source_folder / RECORDS / digest(definition)
        return Records(folder, code.file.parent, code.copies) if code else Records(folder)

    if code and not code.is_self_contained():
        # Parts that were built without records cannot be told from stale ones.
        definition.append("recorded")
    elif step.models() and not records().folder.is_dir() and (newer := models_newer_than_builds(step, source_folder)):
        definition.append(digest(newer))
    while changes := records().changes():
        definition.append(digest(changes))
    return definition, records()


def steps_progress(source: Source, source_folder: Path) -> int:
    """A number that grows whenever one of the source's steps stores work inside a task. It writes nothing."""
    caches = {step.cache or source_folder / "generated" for step in source.generators}
    return sum(path.stat().st_size for cache in caches for path in Path(cache).glob("replies/*.jsonl"))
