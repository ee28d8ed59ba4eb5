"""Running an lm-eval task, and turning its output into a `TaskResult`."""

import math
import statistics
from numbers import Real
from typing import Any
from unittest import mock

import datasets
from lm_eval import evaluator

from evals.harness.code_eval import shared_sandbox, uses_sandbox
from evals.harness.fewshot import example_guards
from evals.harness.loading import LoadedTask, chosen_metric, load_task, task_error_context, task_manager
from evals.harness.records import TaskResult
from midtrain_common.errors import MidtrainError
from midtrain_common.faults import is_passing
from midtrain_common.files import Json
from recipes.schema.measures import TaskConfig


def metric_values(result: Json) -> dict[str, float]:
    """Returns the "METRIC,FILTER" entries of one of lm-eval's results, without their standard errors."""
    return {
        key: float(value)
        for key, value in result.items()
        if "," in key and "stderr" not in key and isinstance(value, Real)
    }


def reported_metric(task: TaskConfig, leaf: Any, result: Json) -> str:
    """Returns the key of the chosen metric in a leaf's result. A metric function may rename it, as HumanEval's does."""
    metric = chosen_metric(task, leaf)
    if metric in result:
        return metric
    filter_name = metric.partition(",")[2]
    return next(key for key in metric_values(result) if key.endswith(f",{filter_name}"))


def item_weights(score: float, items_by_leaf: list[list[Any]]) -> list[float] | None:
    """Returns weights under which `score` is the mean of the items, or None: a corpus's BLEU is no such mean."""
    items = [item for leaf_items in items_by_leaf for item in leaf_items]
    if not all(isinstance(item, Real) for item in items):
        return None
    micro_average = [1.0] * len(items)
    macro_average = [1 / len(leaf_items) for leaf_items in items_by_leaf for _ in leaf_items]
    for weights in (micro_average, macro_average):
        if math.isclose(statistics.fmean(items, weights), score, abs_tol=1e-9):
            return weights
    return None


def summarize(task: TaskConfig, loaded: LoadedTask, output: Json, truncated: int) -> TaskResult:
    """Returns the result of a task, given what `simple_evaluate` returned for it."""
    results = output["results"]
    metric_by_leaf = {name: reported_metric(task, leaf, results[name]) for name, leaf in loaded.leaves.items()}
    ids = []
    responses = []
    items_by_leaf = []
    for name, leaf_metric in metric_by_leaf.items():
        metric_name, _, filter_name = leaf_metric.partition(",")
        samples = [sample for sample in output["samples"][name] if sample["filter"] == filter_name]
        ids += [f"{name}:{sample['doc_id']}" for sample in samples]
        responses += [[repeats[0] for repeats in sample["resps"]] for sample in samples]
        items_by_leaf.append([sample[metric_name] for sample in samples])
    metric = next(iter(metric_by_leaf.values()))
    metrics = metric_values(results.get(loaded.name, {}))
    if metric in metrics:
        score = metrics[metric]
    else:
        # A tag, or a group that aggregates nothing, has no result of its own.
        leaf_scores = [results[name][leaf_metric] for name, leaf_metric in metric_by_leaf.items()]
        score = statistics.fmean(leaf_scores, [len(leaf_items) for leaf_items in items_by_leaf])
    result: TaskResult = {
        "score": score,
        "metric": metric,
        "metrics": metrics,
        "count": len(ids),
        "by_task": {name: metric_values(results[name]) for name in metric_by_leaf},
        "ids": ids,
        "responses": responses,
        "truncated": truncated,
    }
    if weights := item_weights(score, items_by_leaf):
        result["items"] = [float(item) for leaf_items in items_by_leaf for item in leaf_items]
        result["weights"] = weights
    return result


def load_as_described(task: TaskConfig, folders: list[str], expected_digest: str) -> LoadedTask:
    """Loads a task that has been loaded before, and refuses it unless it still has the same items."""
    advice = f"Its download may be damaged. Delete {datasets.config.HF_DATASETS_CACHE.parent} and run again."
    try:
        loaded = load_task(task, folders)
        content_digest = loaded.content_digest()
    except Exception as error:  # `datasets` raises errors of any type about a damaged file.
        if is_passing(error) or isinstance(error, MidtrainError):
            raise
        raise MidtrainError(f"it no longer loads. {advice} lm-eval says: {type(error).__name__}: {error}") from None
    if content_digest != expected_digest:
        raise MidtrainError(f"it has changed since the data was decontaminated against it. {advice}")
    return loaded


def run_task(model: Any, task: TaskConfig, folders: list[str], expected_digest: str, limit: int | None) -> TaskResult:
    """Scores the first `limit` items of a task. `folders` and `expected_digest` come from its description."""
    with task_error_context(task):
        loaded = load_as_described(task, folders, expected_digest)
        if any(map(uses_sandbox, loaded.leaves.values())):
            # If it cannot start, no answer is generated in vain.
            shared_sandbox()
        model.may_truncate = task.truncate
        model.truncated = 0
        guards = example_guards(loaded.leaves)
        for guard in guards:
            guard.install()
        # lm-eval's survey of the machine takes seconds, and none of it is kept.
        with mock.patch.object(evaluator, "add_env_info"):
            output = evaluator.simple_evaluate(
                model,
                tasks=loaded.top_level,
                limit=limit,
                bootstrap_iters=0,
                task_manager=task_manager((), include_defaults=False),
                confirm_run_unsafe_code=True,
            )
        result = summarize(task, loaded, output, model.truncated)
        if leaks := sum(guard.leaks for guard in guards):
            result["own_examples_removed"] = leaks
        return result
