"""A source step's definition: everything besides its documents that decides its output, and so names a build.

What a `python` step imports and reads is known only once it has run, and a build must not change its own name. So each
build records the step's inputs in a folder named by the definition. While they are as recorded, the definition stands.
Once they differ, a digest of the differences is appended, and that longer definition has records of its own. A local
model's files are tracked in the same way.
"""

from pathlib import Path

from data_prep.steps.discovery import transform_for
from data_prep.steps.records import InputRecords
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, file_digest, file_stamps
from recipes.schema.base import SourceStep
from recipes.schema.sources import Source
from recipes.schema.steps.source_steps import step_name

RECORDS_FOLDER = "step-inputs"


def stated_definition(step: SourceStep) -> list:
    """The part of the definition that the recipe states: the step's name, its settings, and its files' digests."""
    for path in step.files():
        if not Path(path).is_file():
            raise MidtrainError(f"{step_name(step)}: there is no file {path}.")
    return [step_name(step), step.definition(), [file_digest(Path(path)) for path in step.files()]]


def step_definition(step: SourceStep, source_folder: Path) -> list:
    """The step's whole definition, as a list of JSON values. It writes nothing."""
    definition = stated_definition(step)
    if transform_for(step).has_unstated_inputs():
        # Parts that were built without records cannot be told from stale ones, so they get another name.
        definition.append("recorded")
    elif step.models() and not records_of(step, definition, source_folder).folder.is_dir():
        newer_files = model_files_newer_than_builds(step, source_folder)
        if newer_files:
            definition.append(digest(newer_files))
    while changes := records_of(step, definition, source_folder).changes():
        definition.append(digest(changes))
    return definition


def records_of(step: SourceStep, definition: list, source_folder: Path) -> InputRecords:
    """The records of the inputs that builds with this definition have used."""
    return transform_for(step).input_records(source_folder / RECORDS_FOLDER / digest(definition))


def config_for_build(step: SourceStep, source_folder: Path) -> SourceStep:
    """Records the files of the step's local models, and returns the config that a build's tasks run with."""
    records = records_of(step, step_definition(step, source_folder), source_folder)
    for folder in model_folders(step):
        records.add(folder, "listed")
        for file in files_in(folder):
            records.add(file, "read")
    return transform_for(step).config_for_build(source_folder, records)


def model_folders(step: SourceStep) -> list[Path]:
    """Those of the step's models that are local folders."""
    return transform_for(step).model_folders()


def files_in(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if file.is_file()]


def model_files_newer_than_builds(step: SourceStep, source_folder: Path) -> Json:
    """The size and mtime of each model file written since the oldest build, for parts built without records."""
    build_times = [path.stat().st_mtime_ns for path in source_folder.glob("parts-*/tasks.json")]
    stamps = file_stamps(str(file) for folder in model_folders(step) for file in files_in(folder))
    return {name: [size, mtime] for name, (size, mtime) in stamps.items() if build_times and mtime > min(build_times)}


def step_folders(step: SourceStep) -> list[Path]:
    """The absolute folders that the step reads in place, which a container must mount."""
    return transform_for(step).input_folders()


def submitted_settings(step: SourceStep, copies_folder: Path) -> Json:
    """Copies the step's files and code into the folder, and returns the settings that name the copies."""
    return transform_for(step).submitted_settings(copies_folder)


def steps_progress(source: Source, source_folder: Path) -> int:
    """A number that grows whenever one of the source's steps stores work inside a task. It writes nothing."""
    return sum(transform_for(step).progress(source_folder) for step in source.steps)
