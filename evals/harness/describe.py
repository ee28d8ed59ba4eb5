"""Fetching a task, checking it, and listing its items for decontamination."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks._yaml_loader import load_yaml

from evals.harness.jobs import DescribeJob, LookUpJob
from evals.harness.loading import Loaded, explained, find_entry, load
from megatron_ext.jobs import Link
from recipes.benchmarks import Task
from recipes.errors import MidtrainError, suggest
from recipes.section import as_list
from recipes.storage import Json, file_stamps, write_json

SHIPPED = Path(lm_eval.tasks.__file__).parent
SHORTEST_FIELD = 15
SOLUTION_FIELDS = ("canonical_solution", "code", "solution")


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from texts_in(inner)


def right_choice(leaf: Any, doc: Json, choices: list[str]) -> str:
    """lm-eval only logs a label that names no choice, and scores the item as wrong."""
    target = leaf.doc_to_target(doc)
    for label in target if isinstance(target, list) else [target]:
        if not (label in range(len(choices)) or label in choices or leaf.config.process_results):
            raise MidtrainError(f"an item's answer is {label!r}, which is none of its {len(choices)} choices.")
    return choices[target] if target in range(len(choices)) else str(target)


def question_and_answer(leaf: Any, doc: Json) -> tuple[list[str], str]:
    """The item's own fields, as far as the prompt shows them. Other texts will not have lm-eval's wording around."""
    choices = leaf.doc_to_choice(doc) if leaf.config.doc_to_choice is not None else []
    if leaf.multiple_input:
        return [choices[leaf.doc_to_text(doc)]], str(leaf.doc_to_target(doc))
    prompt, answer = leaf.doc_to_text(doc), right_choice(leaf, doc, choices) if choices else leaf.doc_to_target(doc)
    answer = next((doc[key] for key in SOLUTION_FIELDS if isinstance(doc.get(key), str)), answer)
    answer = next(texts_in(answer), "")
    shown = {text.strip(): prompt.find(text.strip()) for text in texts_in(doc) if text.strip()}
    shown = dict(sorted(((text, at) for text, at in shown.items() if at >= 0), key=lambda pair: pair[1]))
    lettered = [text for text in shown if re.search(rf"(?m)^\W?[A-P][.):] ?{re.escape(text[:40])}", prompt)]
    own = [text for text in shown if text not in lettered and text in map(str.strip, filter(is_text, doc.values()))]
    parts = [text for text in own if len(text) >= SHORTEST_FIELD and not any(text in one != text for one in own)]
    if not prompt.strip():
        return [answer], ""
    return parts or [prompt], "\n".join(lettered) if len(lettered) > 1 else answer


def is_text(value: Any) -> bool:
    return isinstance(value, str)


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


def describe(job: DescribeJob, link: Link) -> None:
    for number, (path, task) in enumerate(job.tasks.items()):
        link.progress(number, len(job.tasks), task.label)
        with explained(task):
            loaded, items = load(task), []
            for name, leaf in loaded.leaves.items():
                chosen_metric(task, leaf)
                items += [[f"{name}:{n}", *question_and_answer(leaf, doc)] for n, doc in enumerate(leaf.eval_docs)]
            found = {"content": loaded.content(), "folders": folders_of(loaded), "items": items}
            write_json(path, found | {"files": file_stamps(map(str, local_files(loaded)))})


def look_up(job: LookUpJob, _link: Link) -> None:
    for task in job.tasks:
        with explained(task):
            find_entry(task, None)
