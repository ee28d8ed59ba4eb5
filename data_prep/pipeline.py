"""A source's steps, laid out as pure tasks. A step that needs the whole source costs one more pass over it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from data_prep import regroup
from data_prep.documents import Item, to_document
from data_prep.steps import aggregation, gzip_ratio, repository, tokens
from data_prep.tasks import RunPass, Task
from data_prep.tokenizer import Tokenizer, TokenizerFile
from recipes.source_steps import AggregationTasks, GzipRatio, JoinRepository, Length, SourceStep
from recipes.sources import Source
from recipes.storage import read_json, write_json

APPLY: dict[type[SourceStep], Callable[..., Iterator[Item]]] = {
    Length: tokens.select_by_length,
    gzip_ratio.RatioRange: gzip_ratio.select_by_ratio,
    JoinRepository: repository.join_repositories,
    AggregationTasks: aggregation.insert_tasks,
}


@dataclass(frozen=True)
class Input:
    task: Task
    template: str

    def items(self) -> Iterator[Item]:
        return (to_document(record, self.template) for record in self.task.records())


@dataclass(frozen=True)
class Pipeline:
    origin: Input | regroup.Group
    steps: tuple[SourceStep, ...] = ()

    def items(self, tokenizer: Tokenizer) -> Iterator[Item]:
        items = self.origin.items()
        for step in self.steps:
            items = APPLY[type(step)](items, step, tokenizer)
        return items


@dataclass(frozen=True)
class Survey:
    output: Path
    pipeline: Pipeline
    tokenizer: TokenizerFile

    def do(self) -> None:
        ratios = gzip_ratio.survey(self.pipeline.items(Tokenizer(self.tokenizer)))
        write_json(self.output, {"ratios": list(ratios.items())})


@dataclass(frozen=True)
class Spill:
    output: Path
    pipeline: Pipeline
    tokenizer: TokenizerFile
    key: str
    groups: int

    def do(self) -> None:
        items = self.pipeline.items(Tokenizer(self.tokenizer))
        regroup.spill(items, partial(repository.field_of, template=self.key), self.groups, self.output)


def extra_passes(source: Source) -> int:
    return sum(isinstance(step, GzipRatio | JoinRepository) for step in source.steps)


def lay_out(
    source: Source, tasks: Sequence[Task], tokenizer: TokenizerFile, scratch: Path, run_pass: RunPass
) -> list[Pipeline]:
    """Runs those passes, and returns the tasks that remain."""
    pipelines = [Pipeline(Input(task, source.text)) for task in tasks]
    for number, step in enumerate(source.steps):
        outputs = {scratch / f"pass-{number}-{n:05d}": one for n, one in enumerate(pipelines)}
        if isinstance(step, GzipRatio):
            run_pass([Survey(path, one, tokenizer) for path, one in outputs.items()], "measuring")
            histograms = (Counter(dict(read_json(path)["ratios"])) for path in outputs)
            step = gzip_ratio.kept_range(sum(histograms, Counter[int]()), step)
        elif isinstance(step, JoinRepository):
            run_pass(
                [Spill(path, one, tokenizer, step.repo, len(outputs)) for path, one in outputs.items()], "grouping"
            )
            pipelines = [Pipeline(regroup.Group(tuple(outputs), group)) for group in range(len(outputs))]
        pipelines = [replace(one, steps=(*one.steps, step)) for one in pipelines]
    return pipelines
