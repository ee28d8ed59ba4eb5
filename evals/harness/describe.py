"""Fetching a task, checking it, and listing its items for decontamination."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks._yaml_loader import load_yaml

from evals.harness.fewshot import examples_of
from evals.harness.items import list_items, texts_in
from evals.harness.jobs import DESCRIPTION_VERSION, DescribeJob, LookUpJob, mark_leak
from evals.harness.loading import Loaded, explained, find_entry, load
from megatron_ext.job_specs import Reporter
from midtrain_common.errors import MidtrainError, suggest
from midtrain_common.files import Json, file_stamps, write_json
from recipes.schema.base import as_list
from recipes.schema.benchmarks import Task

SHIPPED = Path(lm_eval.tasks.__file__).parent


def chosen_metric(task: Task, leaf: Any) -> str:
    """As lm-eval names it in its results: the metric, a comma and the filter."""
    known = {
        f"{metric},{one.name}": better for metric, better in leaf.higher_is_better().items() for one in leaf._filters
    }
    chosen = next((name for name in known if task.metric in (None, name, name.partition(",")[0])), None)
    if not chosen:
        raise MidtrainError(f"it has no metric '{task.metric}'. {suggest(task.metric or '', known)}")
    if not known[chosen]:
        raise MidtrainError(f"'{chosen}' is better when lower, and a score is not. Set 'metric', or use 'loss'.")
    return chosen


def definitions_of(loaded: Loaded) -> list[Path]:
    sources = [loaded.entry.yaml_path, *(leaf.config.metadata.get("config_source") for leaf in loaded.leaves.values())]
    return [Path(source) for source in sources if source and source != "inline"]


def with_includes(path: Path) -> Iterator[Path]:
    """And the modules that it names."""
    yield path
    for module in re.findall(r"!function\s+([\w.]+)\.\w+", path.read_text(encoding="utf-8-sig")):
        yield path.parent / f"{module.replace('.', '/')}.py"
    for name in as_list(load_yaml(path, resolve_func=False, recursive=False).get("include", [])):
        yield from with_includes(path.parent / name)


def local_files(loaded: Loaded) -> Iterator[Path]:
    """Those whose change calls for a new description. lm-eval's own change only with its version."""
    for definition in definitions_of(loaded):
        yield from (path for path in with_includes(definition) if not path.is_relative_to(SHIPPED))
    for leaf in loaded.leaves.values():
        for pattern in texts_in((leaf.config.dataset_kwargs or {}).get("data_files")):
            yield from map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207 (it may be absolute)


def folders_of(loaded: Loaded) -> list[str]:
    def folder(file: Path) -> Path:
        return SHIPPED / file.relative_to(SHIPPED).parts[0] if file.is_relative_to(SHIPPED) else file.parent

    return sorted({str(folder(file)) for file in definitions_of(loaded)})


def description(task: Task) -> Json:
    loaded = load(task)
    # First, as in `run_task`: a task that shuffles its choices gives other items each time that it is read.
    content = loaded.content()
    listed: list[tuple[list, Json]] = []
    for name, leaf in loaded.leaves.items():
        chosen_metric(task, leaf)
        listed += list_items(name, leaf)
    leaks = [number for examples in examples_of(loaded.leaves) if (number := examples.first_leak()) is not None]
    return {
        "version": DESCRIPTION_VERSION,
        "content": mark_leak(content, min(leaks)) if leaks else content,
        "folders": folders_of(loaded),
        "items": [item for item, _ in listed],
        "details": {item[0]: details for item, details in listed if details},
        "files": file_stamps(map(str, local_files(loaded))),
    }


def describe(job: DescribeJob, link: Reporter) -> None:
    for number, (path, task) in enumerate(job.tasks.items()):
        link.progress(number, len(job.tasks), task.label)
        with explained(task):
            write_json(path, description(task))


def look_up(job: LookUpJob, _link: Reporter) -> None:
    for task in job.tasks:
        with explained(task):
            find_entry(task, None)
