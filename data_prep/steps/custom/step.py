"""The `python` step: a function of the user's keeps, drops or rewrites each document."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.base import Transform
from data_prep.steps.custom.observer import FileObserver
from data_prep.steps.custom.runner import StepRunner
from data_prep.steps.custom.source import StepCode
from data_prep.steps.records import InputChanged, InputRecords
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.steps.custom import Python


class PythonFunction(Transform[Python]):
    """Calls `function(text, fields, **options)` on each document, and records the files that it uses."""

    config_type = Python

    @cached_property
    def code(self) -> StepCode:
        return StepCode.of(self.config.file)

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        config = self.config
        records = self.input_records(config.records) if config.records else None
        runner = StepRunner(self.code, FileObserver(self.code, records))
        try:
            function = runner.load(config.options).get(config.function)
        except Exception as error:
            raise self._user_error(error, "") from None
        if not callable(function):
            raise MidtrainError(f"{config.file} has no function '{config.function}'.")
        yield from each_document(lambda document: self._process(document, runner, function), items)

    def _process(self, document: Document, runner: StepRunner, function: Callable) -> DocumentOrDrop:
        name = self.config.function
        runner.call_watcher.document = document
        try:
            result = runner.call(function, document.text, document.fields | document.notes, **self.config.options)
        except Exception as error:
            raise self._user_error(error, f"{document.place}: ") from None
        if isinstance(result, np.bool_):
            result = bool(result)
        # None is refused: it is what a function returns when its author forgot to.
        if not isinstance(result, str | bool):
            raise MidtrainError(f"{document.place}: {name} returned {result!r:.40}, not text, True or False.")
        if result is True:
            return document
        if result is False or not result.strip():
            return document.dropped(name, f"it returned {result!r:.20}")
        return document.with_text(result)

    def _user_error(self, error: Exception, prefix: str) -> MidtrainError:
        """The error to show for one that running the user's code raised, with the line of their file."""
        if isinstance(error, InputChanged):
            return error
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(self.code.file)]
        location = f"{self.config.file}, line {lines[-1]}" if lines else self.config.file
        return MidtrainError(f"{prefix}{location}: {type(error).__name__}: {error}")

    def input_folders(self) -> list[Path]:
        return [self.code.file.parent]

    def has_unstated_inputs(self) -> bool:
        return not self.code.is_self_contained()

    def input_records(self, folder: Path) -> InputRecords:
        return InputRecords(folder, self.code.file.parent, self.code.copies)

    def config_for_build(self, source_folder: Path, records: InputRecords) -> Python:
        return self.config.recording_in(records.folder)

    def submitted_settings(self, copies_folder: Path) -> Json:
        return {"file": str(self.code.freeze(copies_folder))}
