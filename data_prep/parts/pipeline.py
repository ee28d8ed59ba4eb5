"""A source's steps, laid out as pure tasks. A step that needs the whole source costs one more pass over it."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.parts import regroup
from data_prep.read.documents import Document, DocumentOrDrop, to_document
from data_prep.read.tasks import InputSplit, RunPass
from data_prep.steps import tokens
from data_prep.steps.custom import step as custom
from data_prep.steps.filters import boilerplate, gzip_ratio, quality_buckets, scores
from data_prep.steps.filters import heuristics as filters
from data_prep.steps.generation.step import generate
from data_prep.steps.transforms import aggregation, chat, fim, private, render_qa, repository
from data_prep.steps.verifiers import run_code, verify_answers, verify_code
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, shared_tokenizer
from midtrain_common.files import new_folder
from recipes.schema import source_steps as rules
from recipes.schema.generation import Generate
from recipes.schema.source_steps import SourceStep
from recipes.schema.sources import Source

APPLY: dict[type[SourceStep], Callable[..., Iterator[DocumentOrDrop]]] = {
    rules.Length: tokens.select_by_length,
    rules.Sample: filters.select_sample,
    rules.Language: filters.select_language,
    rules.Repetition: filters.select_unrepetitive,
    rules.Reliability: filters.select_reliable,
    rules.MaskPrivate: private.mask_private,
    rules.Quality: scores.select_quality,
    rules.Unsafe: scores.select_safe,
    rules.VerifyMath: verify_answers.verify_math,
    rules.VerifyQa: verify_answers.verify_qa,
    rules.VerifyTrace: verify_answers.verify_trace,
    rules.VerifyCode: verify_code.verify_code,
    rules.JoinRepository: repository.join_repositories,
    rules.AggregationTasks: aggregation.insert_tasks,
    rules.Fim: fim.fill_in_the_middle,
    rules.FlattenChat: chat.flatten_chats,
    rules.RenderQa: render_qa.render_qa,
    Generate: generate,
    rules.Snippets: aggregation.find_snippets,
    rules.RunCode: run_code.run_code,
    rules.Python: custom.apply_function,
    gzip_ratio.RatioRange: gzip_ratio.select_by_ratio,
    boilerplate.CommonLines: boilerplate.remove_lines,
    boilerplate.CommonTemplates: boilerplate.thin_templates,
    quality_buckets.Buckets: quality_buckets.sample,
}
# What such a step counts in each document, and how the source's counts settle it into a step above.
SURVEYS: dict[type[SourceStep], tuple[Callable[..., Any], Callable[..., SourceStep]]] = {
    rules.GzipRatio: (gzip_ratio.survey, gzip_ratio.kept_range),
    rules.Boilerplate: (boilerplate.survey_lines, boilerplate.common_lines),
    rules.Templates: (boilerplate.survey_templates, boilerplate.common_templates),
    rules.SampleByQuality: (quality_buckets.survey, quality_buckets.buckets),
    rules.Upsample: (quality_buckets.survey, quality_buckets.buckets),
}
# Lines and templates are mostly unique, and only the common ones matter, so the source's tally stays this small.
COMMONEST = {rules.Boilerplate: 1_000_000, rules.Templates: 1_000_000}


@dataclass(frozen=True)
class Input:
    task: InputSplit
    template: str | None

    def items(self) -> Iterator[DocumentOrDrop]:
        return (to_document(record, self.template) for record in self.task.records())


@dataclass(frozen=True)
class Pipeline:
    origin: Input | regroup.Group
    steps: tuple[SourceStep, ...] = ()

    def items(self, tokenizer: Tokenizer) -> Iterator[DocumentOrDrop]:
        items = self.origin.items()
        for step in self.steps:
            items = APPLY[type(step)](items, step, tokenizer)
        return items


@dataclass(frozen=True)
class SpillTask:
    """A task's items, put down on disk before a step that needs the whole source, so that no step runs twice."""

    output: Path
    pipeline: Pipeline
    tokenizer: TokenizerFile
    before: SourceStep
    groups: int

    def do(self) -> None:
        counts, step = Counter[Any](), self.before

        def counted(items: Iterator[DocumentOrDrop]) -> Iterator[DocumentOrDrop]:
            for item in items:
                if isinstance(item, Document) and type(step) in SURVEYS:
                    counts.update(SURVEYS[type(step)][0](item, step))
                yield item

        key = (
            partial(repository.field_of, template=step.repo) if isinstance(step, rules.JoinRepository) else lambda _: ""
        )
        with new_folder(self.output) as draft:
            regroup.spill(counted(self.pipeline.items(shared_tokenizer(self.tokenizer))), key, self.groups, draft)
            (draft / "pass-counts").write_bytes(pickle.dumps(counts))


def needs_whole_source(step: SourceStep) -> bool:
    return type(step) in SURVEYS or isinstance(step, rules.JoinRepository)


def settled(step: SourceStep, halts: Sequence[Path]) -> SourceStep:
    counts, most = Counter[Any](), COMMONEST.get(type(step))
    for folder in halts:
        counts.update(pickle.loads((folder / "pass-counts").read_bytes()))
        if most and len(counts) > 2 * most:
            counts = Counter(dict(counts.most_common(most)))
    return SURVEYS[type(step)][1](counts, step)


def lay_out(
    source: Source, tasks: Sequence[InputSplit], tokenizer: TokenizerFile, scratch: Path, run_pass: RunPass
) -> list[Pipeline]:
    """Runs those passes, and returns the tasks that remain."""
    pipelines = [Pipeline(Input(task, source.template)) for task in tasks]
    for number, step in enumerate(source.steps):
        if needs_whole_source(step):
            halts = tuple(scratch / f"halt-{number}-{n:05d}" for n in range(len(pipelines)))
            groups = 1 if type(step) in SURVEYS else len(halts)
            works = [SpillTask(path, one, tokenizer, step, groups) for path, one in zip(halts, pipelines, strict=True)]
            run_pass(works, f"before {rules.step_name(step)}")
            if type(step) in SURVEYS:
                step, pipelines = settled(step, halts), [Pipeline(regroup.Group((path,), 0)) for path in halts]
            else:
                pipelines = [Pipeline(regroup.Group(halts, group)) for group in range(groups)]
        pipelines = [replace(one, steps=(*one.steps, step)) for one in pipelines]
    return pipelines
