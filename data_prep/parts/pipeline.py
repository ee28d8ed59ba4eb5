"""A source's steps, laid out as tasks. A step that needs the whole source costs one more pass over it."""

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.parts.regroup import SPILL_FORMAT, SpilledGroup, spill
from data_prep.read.documents import Document, DocumentOrDrop, to_document
from data_prep.read.tasks import InputSplit
from data_prep.steps.base import Transform
from data_prep.steps.discovery import transform_for
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, shared_tokenizer
from midtrain_common.files import new_folder
from recipes.schema.base import SourceStep
from recipes.schema.sources import Source

SURVEY_COUNTS = "pass-counts"


@dataclass(frozen=True)
class InputDocuments:
    """The documents of one split of the input files, with their text made by the source's template."""

    split: InputSplit
    template: str | None

    def items(self) -> Iterator[DocumentOrDrop]:
        return (to_document(record, self.template) for record in self.split.records())


@dataclass(frozen=True)
class Pipeline:
    """One task's stream of documents: where they come from, and the transforms that they then go through."""

    origin: InputDocuments | SpilledGroup
    transforms: tuple[Transform, ...] = ()

    def items(self, tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        items = self.origin.items()
        for transform in self.transforms:
            items = transform.apply(items, tokenizer)
        return items


@dataclass(frozen=True)
class SpillTask:
    """Writes a pipeline's items to disk, with their survey, before a step that needs the whole source.

    The next pass reads them from there, so that no earlier step runs twice.
    """

    output: Path
    pipeline: Pipeline
    tokenizer: TokenizerFile
    next_transform: Transform
    group_count: int

    def do(self) -> None:
        counts = Counter[Any]()

        def surveyed_items() -> Iterator[DocumentOrDrop]:
            for item in self.pipeline.items(shared_tokenizer(self.tokenizer)):
                if isinstance(item, Document):
                    counts.update(self.next_transform.survey(item))
                yield item

        with new_folder(self.output) as tmp_dir:
            spill(surveyed_items(), self.next_transform.group_key, self.group_count, tmp_dir)
            (tmp_dir / SURVEY_COUNTS).write_bytes(pickle.dumps(counts))


def needs_whole_source(step: SourceStep) -> bool:
    """Whether the step adds a pass to its source's build."""
    return transform_for(step).needs_whole_source


def summed_survey(spills: Sequence[Path], max_keys: int | None) -> Counter[Any]:
    """The sum of the spills' counts, cut down to the `max_keys` commonest whenever it has twice as many."""
    counts = Counter[Any]()
    for folder in spills:
        counts.update(pickle.loads((folder / SURVEY_COUNTS).read_bytes()))
        if max_keys and len(counts) > 2 * max_keys:
            counts = Counter(dict(counts.most_common(max_keys)))
    return counts


def spill_folders(scratch: Path, step_index: int, task_count: int) -> tuple[Path, ...]:
    """Where each task spills its items before that step."""
    return tuple(scratch / f"spill{SPILL_FORMAT}-{step_index}-{task:05d}" for task in range(task_count))


def pipelines_before(source: Source, splits: Sequence[InputSplit], scratch: Path, step_index: int) -> list[Pipeline]:
    """One pipeline for each split, which gives the items that reach that step. All earlier spills must be written.

    They start from the spills before the last earlier step that needs the whole source, or else from the input files.
    """
    transforms = tuple(map(transform_for, source.steps[:step_index]))
    spilled = [index for index, transform in enumerate(transforms) if transform.needs_whole_source]
    if not spilled:
        return [Pipeline(InputDocuments(split, source.template), transforms) for split in splits]
    start = spilled[-1]
    first = transforms[start]
    spills = spill_folders(scratch, start, len(splits))
    if first.surveys:
        first.finish_survey(summed_survey(spills, first.max_survey_keys))
    if first.regroups:
        origins = [SpilledGroup(spills, group) for group in range(len(spills))]
    else:
        origins = [SpilledGroup((folder,), 0) for folder in spills]
    return [Pipeline(origin, transforms[start:]) for origin in origins]


def spill_tasks(
    source: Source, splits: Sequence[InputSplit], tokenizer: TokenizerFile, scratch: Path, step_index: int
) -> list[SpillTask]:
    """The tasks of the pass before a step that needs the whole source. All earlier spills must be written."""
    transform = transform_for(source.steps[step_index])
    group_count = len(splits) if transform.regroups else 1
    folders = spill_folders(scratch, step_index, len(splits))
    pipelines = pipelines_before(source, splits, scratch, step_index)
    return [
        SpillTask(folder, pipeline, tokenizer, transform, group_count)
        for folder, pipeline in zip(folders, pipelines, strict=True)
    ]


def final_pipelines(source: Source, splits: Sequence[InputSplit], scratch: Path) -> list[Pipeline]:
    """The pipelines of the source's last pass, which give its documents after all steps. All spills must be written."""
    return pipelines_before(source, splits, scratch, len(source.steps))
