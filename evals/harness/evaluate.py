"""Running tasks and sampling answers on one model."""

import math
import os
import statistics
from dataclasses import replace
from numbers import Real
from typing import Any
from unittest import mock

import torch
from lm_eval import evaluator
from lm_eval.api.instance import Instance

from data_prep.steps.verifiers.verify_answers import math_fault
from evals.harness.code_eval import pass_at_k, passing
from evals.harness.describe import chosen_metric
from evals.harness.fewshot import examples_of
from evals.harness.jobs import HarnessJob, SampleMeasure, TaskMeasure
from evals.harness.loading import Loaded, explained, load, manager
from evals.harness.models import load_model
from evals.measures.base import Results
from megatron_ext.job_specs import Reporter
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json
from recipes.schema.benchmarks import Task


def metrics_in(result: Json) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in result.items()
        if "," in key and "stderr" not in key and isinstance(value, Real)
    }


def reported_name(task: Task, leaf: Any, result: Json) -> str:
    """A metric that is a function may report under another name, as HumanEval's does."""
    name = chosen_metric(task, leaf)
    return name if name in result else next(key for key in metrics_in(result) if key.endswith(name[name.index(",") :]))


def item_weights(score: float, by_leaf: list[list[Any]]) -> list[float] | None:
    """With which the items add up to lm-eval's score, if any do: a corpus's BLEU is no mean of its items."""
    items = [item for own in by_leaf for item in own]
    for weights in ([1.0] * len(items), [1 / len(own) for own in by_leaf for _ in own]):
        if all(isinstance(one, Real) for one in items) and math.isclose(
            statistics.fmean(items, weights), score, abs_tol=1e-9
        ):
            return weights
    return None


def summarize(task: Task, loaded: Loaded, output: Json) -> Json:
    results, samples = output["results"], {}
    names = {name: reported_name(task, leaf, results[name]) for name, leaf in loaded.leaves.items()}
    for name, metric in names.items():
        own = [one for one in output["samples"][name] if one["filter"] == metric.partition(",")[2]]
        samples[name] = [
            (one["doc_id"], one[metric.partition(",")[0]], one["filtered_resps"], one["resps"]) for one in own
        ]
    metric, metrics = next(iter(names.values())), metrics_in(results.get(loaded.name, {}))
    sizes = [len(own) for own in samples.values()]
    score = metrics.get(metric, statistics.fmean([results[name][own] for name, own in names.items()], sizes))
    summary = {"score": score, "metric": metric, "metrics": metrics, "count": sum(sizes)}
    summary |= {"by_task": {name: metrics_in(results[name]) for name in names}}
    summary |= {"ids": [f"{name}:{one[0]}" for name, own in samples.items() for one in own]}
    summary |= {"responses": [[first[0] for first in one[3]] for own in samples.values() for one in own]}
    if weights := item_weights(score, [[one[1] for one in own] for own in samples.values()]):
        summary |= {"items": [float(one[1]) for own in samples.values() for one in own], "weights": weights}
    return summary


def run_task(model: Any, measure: TaskMeasure) -> Json:
    with explained(task := measure.task):
        if (loaded := load(task, measure.folders)).content() != measure.digest:
            raise MidtrainError(
                "it has changed since the data was decontaminated against it. Delete the workdir's tasks folder."
            )
        model.may_truncate, model.truncated = task.truncate, 0
        for examples in (guarded := examples_of(loaded.leaves)):
            examples.guard()
        # That survey of the machine takes seconds, and we keep none of it.
        with mock.patch.object(evaluator, "add_env_info"):
            output = evaluator.simple_evaluate(
                model,
                tasks=loaded.objects,
                limit=measure.limit,
                bootstrap_iters=0,
                task_manager=manager((), False),
                confirm_run_unsafe_code=True,
            )
        summary = summarize(task, loaded, output) | {"truncated": model.truncated}
        leaks = sum(examples.leaks for examples in guarded)
        return summary | ({"own_examples_removed": leaks} if leaks else {})


def right_answers(problem: Json, answers: list[str]) -> int:
    if "tests" in problem:
        return passing([problem["before"] + answer + problem["after"] for answer in answers], problem["tests"])
    return sum(not math_fault(answer, problem["reference"]) for answer in answers)


def draw_answers(model: Any, measure: SampleMeasure) -> list[list[str]]:
    """By problem."""
    settings, problems = measure.settings, measure.problems
    count, model.may_truncate = settings.samples or settings.k, False
    sampling = {"do_sample": True, "temperature": settings.temperature, "top_k": 0, "until": settings.until}
    sampling["max_gen_toks"] = settings.max_new_tokens
    requests = [Instance("generate_until", {}, (one["prompt"], sampling), 0) for one in problems for _ in range(count)]
    torch.manual_seed(0)
    drawn = model.generate_until(requests)
    return [drawn[start : start + count] for start in range(0, len(drawn), count)]


def stored_answers(measure: SampleMeasure, results: Results) -> list[list[str]] | None:
    """Those that earlier verifiers judged. They are judged again, and not drawn again."""
    earlier = (replace(measure, verifiers=revision) for revision in range(measure.verifiers))
    return next((results[one]["responses"] for one in earlier if results.path(one).is_file()), None)


def run_samples(model: Any, measure: SampleMeasure, answers: list[list[str]] | None = None) -> Json:
    settings = measure.settings
    count = settings.samples or settings.k
    with error_context("pass_at_k"):
        answers = answers or draw_answers(model, measure)
        right = [right_answers(problem, own) for problem, own in zip(measure.problems, answers, strict=True)]
    items = [pass_at_k(count, one, settings.k) for one in right]
    # Only where some answers are right and some wrong does a group of them give RL a gradient.
    figures = {"pass@1": statistics.fmean(right) / count, "mixed": statistics.fmean(0 < one < count for one in right)}
    return {"score": statistics.fmean(items), "k": settings.k, **figures, "items": items, "responses": answers}


def evaluate(job: HarnessJob, link: Reporter) -> None:
    number, count = map(int, os.environ["MIDTRAIN_WORKER"].split("/"))
    try:
        model, own = load_model(job), job.measures[number::count]
    except (ImportError, TypeError, ValueError) as error:
        raise MidtrainError(f"lm_eval: the '{job.harness.backend}' back end does not start: {error}") from None
    for done, measure in enumerate(own):
        link.progress(done, len(own), measure.task.label if isinstance(measure, TaskMeasure) else "pass@k")
        if isinstance(measure, TaskMeasure):
            job.results.put(measure, run_task(model, measure))
        else:
            job.results.put(measure, run_samples(model, measure, stored_answers(measure, job.results)))
