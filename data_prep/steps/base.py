"""`Transform`, the base class of every source step."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from data_prep.read.documents import Document, DocumentOrDrop, each_document
from data_prep.steps.records import InputRecords
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.files import Json, file_digest, write_bytes
from recipes.schema.base import SourceStep


class Transform[Config: SourceStep](ABC):
    """What one source step does to a stream of documents, given its config from the recipe.

    A subclass sets `config_type` and defines `apply`. Everything else is optional. An instance is pickled to the
    workers, so what is costly or cannot be pickled, such as a model or a sandbox, is made in `apply`.
    """

    config_type: ClassVar[type[SourceStep]]
    """The class in `recipes/schema` that holds the step's settings."""
    surveys: ClassVar[bool] = False
    """Whether it needs counts over the whole source first, through `survey` and `finish_survey`."""
    regroups: ClassVar[bool] = False
    """Whether all documents with the same `group_key` must reach the same call of `apply`."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        """The items of one task after this step. Earlier drops are passed on, and no document vanishes undropped."""

    # For a step that needs the whole source. That costs one more pass, and a copy of the source on disk.

    @property
    def needs_whole_source(self) -> bool:
        return self.surveys or self.regroups

    @property
    def min_survey_count(self) -> int:
        """A key whose count over the whole source is below this does not matter, and may be left out of the sum."""
        return 1

    def survey(self, document: Document) -> Mapping[Hashable, int]:
        """The counts that one document adds to the survey."""
        return {}

    def finish_survey(self, counts: Counter[Any]) -> None:
        """Stores what `apply` needs of the summed counts. It is called once, before any `apply`."""
        raise NotImplementedError(f"{type(self).__name__} sets `surveys`, and must define finish_survey")

    def group_key(self, document: Document) -> str:
        """The key by which documents are brought together."""
        return ""

    # For a step that reads more than its documents and the files of its config's FILE_KEYS, or that stores work.

    def model_folders(self) -> list[Path]:
        """Those of the step's models that are local folders, and not hub ids."""
        return [Path(model) for model in self.config.models() if Path(model).is_dir()]

    def input_folders(self) -> list[Path]:
        """The absolute folders that the step reads in place, which a container must mount."""
        return [folder.absolute() for folder in self.model_folders()]

    def has_unstated_inputs(self) -> bool:
        """Whether it may read files that its config does not name, and that only a run reveals."""
        return False

    def input_records(self, folder: Path) -> InputRecords:
        """The records of the step's inputs that are kept in the folder."""
        return InputRecords(folder)

    def config_for_build(self, source_folder: Path, records: InputRecords) -> Config:
        """The config that tasks run with, told of any place in the workdir that the step writes to."""
        return self.config

    def progress(self, source_folder: Path) -> int:
        """A number that grows as the step stores work in the middle of a task. It is cheap, and writes nothing."""
        return 0

    def submitted_settings(self, copies_folder: Path) -> Json:
        """Copies the step's files into the folder, and returns the settings that name the copies.

        A queued job runs with those, so that a later edit does not reach it.
        """
        settings = {}
        for key, location in self.config.model_dump(include={*self.config.FILE_KEYS}, exclude_none=True).items():
            path = Path(location)
            copy = copies_folder / file_digest(path) / path.name
            write_bytes(copy, path.read_bytes())
            settings[key] = str(copy)
        return settings


class DocumentTransform[Config: SourceStep](Transform[Config]):
    """A step that takes one document at a time, and needs no tokenizer. A subclass defines `process`."""

    @abstractmethod
    def process(self, document: Document) -> DocumentOrDrop:
        """The document, changed or not, or `document.dropped(reason, evidence)`."""

    def apply(self, items: Iterable[DocumentOrDrop], tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        return each_document(self.process, items)
