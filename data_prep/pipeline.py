"""A source's steps, laid out as pure tasks. A step that needs the whole source costs one more pass over it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from data_prep import regroup
from data_prep.documents import Item, to_document
from data_prep.steps import aggregation, gzip_ratio, repository, tokens
from data_prep.tasks import Map, Task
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
class Pass:
    """One task of a pass over the whole source. What it finds is kept at `path`."""

    pipeline: Pipeline
    tokenizer: TokenizerFile
    path: Path

    def items(self) -> Iterator[Item]:
        return self.pipeline.items(Tokenizer(self.tokenizer))


def survey_ratios(one: Pass) -> None:
    write_json(one.path, {"ratios": list(gzip_ratio.survey(one.items()).items())})


def spill_by_repository(rule: JoinRepository, groups: int, one: Pass) -> None:
    regroup.spill(one.items(), partial(repository.field_of, template=rule.repo), groups, one.path)


def lay_out(
    source: Source, tasks: Sequence[Task], tokenizer: TokenizerFile, scratch: Path, map_tasks: Map
) -> list[Pipeline]:
    """Runs the passes that are missing, and returns the tasks that remain."""
    pipelines = [Pipeline(Input(task, source.text)) for task in tasks]

    def run_pass(function: Callable[[Pass], None], label: str) -> list[Path]:
        passes = [Pass(one, tokenizer, scratch / f"step-{number}" / f"{n:05d}") for n, one in enumerate(pipelines)]
        map_tasks(function, [one for one in passes if not one.path.exists()], label)
        return [one.path for one in passes]

    for number, step in enumerate(source.steps):  # noqa: B007 (run_pass reads it)
        if isinstance(step, GzipRatio):
            histograms = (Counter(dict(read_json(path)["ratios"])) for path in run_pass(survey_ratios, "measuring"))
            step = gzip_ratio.kept_range(sum(histograms, Counter[int]()), step)
        elif isinstance(step, JoinRepository):
            spills = tuple(run_pass(partial(spill_by_repository, step, len(pipelines)), "grouping"))
            pipelines = [Pipeline(regroup.Group(spills, group)) for group in range(len(spills))]
        pipelines = [replace(one, steps=(*one.steps, step)) for one in pipelines]
    return pipelines
