"""From a recipe's task to lm-eval's objects."""

import functools
import inspect
import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval import utils
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml
from tqdm import tqdm

from data_prep.read.inputs import find_inputs
from data_prep.read.readers import Record, read_records
from evals.harness.code_eval import is_isolated, isolate_code_eval
from midtrain_common.errors import MidtrainError, suggest
from midtrain_common.files import digest
from recipes.schema.benchmarks import Task

# Keys of a task that say where things lie, and not what is measured.
PLACES = {"dataset_path", "dataset_kwargs", "custom_dataset", "metadata", "task", "task_alias", "tag"}


@contextmanager
def explained(task: Task) -> Iterator[None]:
    """A task is a program, and can raise anything."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, MidtrainError) else f"lm-eval failed: {type(error).__name__}: {error}"
        raise MidtrainError(f"task '{task.label}': {cause.strip()[:600]}") from None


@functools.cache
def manager(folders: tuple[str, ...], everything: bool) -> TaskManager:
    # tqdm's own lock is a semaphore, of which Python warns when this process is ended.
    tqdm.set_lock(threading.RLock())
    return TaskManager(include_path=list(folders), include_defaults=everything)


@functools.cache
def compile_templates_once() -> None:
    """lm-eval compiles a template each time that it fills it in, which is most of the time that listing items takes."""
    utils.env.from_string = functools.cache(utils.env.from_string)


def local_items(patterns: list[str]) -> datasets.Dataset:
    entries = (entry for file in find_inputs(patterns) for entry in read_records(file))
    if not (rows := [entry.fields() for entry in entries if isinstance(entry, Record)]):
        raise MidtrainError(f"{', '.join(patterns)} holds no items.")
    return datasets.Dataset.from_list(rows)


def overrides_of(task: Task) -> dict[str, Any]:
    overrides = dict(task.settings) | ({} if task.num_fewshot is None else {"num_fewshot": task.num_fewshot})
    if task.files:
        splits = {"test": local_items(task.files)}
        splits |= {"examples": local_items(task.fewshot_files)} if task.fewshot_files else {}
        overrides |= {
            "custom_dataset": lambda **_: splits,
            "test_split": "test",
            "fewshot_split": "examples" if task.fewshot_files else None,
            **dict.fromkeys(("training_split", "validation_split", "dataset_kwargs")),
        }
    return overrides


def as_text(value: Any) -> str:
    """For what JSON cannot hold. A function counts by its source."""
    return inspect.getsource(value) if inspect.isfunction(value) else type(value).__name__


@dataclass(frozen=True)
class Loaded:
    name: str
    entry: Any
    objects: list[Any]
    leaves: dict[str, Any]

    def content(self) -> str:
        """A digest of its definition, its items and its examples."""
        parts = []
        for name, leaf in sorted(self.leaves.items()):
            settings = {key: value for key, value in vars(leaf.config).items() if key not in PLACES}
            examples = leaf.fewshot_docs() if leaf.config.num_fewshot else ()
            settings["fewshot_config"] = vars(leaf.fewshot_cfg)
            parts.append(digest(json.dumps([name, settings, list(leaf.eval_docs), list(examples)], default=as_text)))
        return digest(parts)


def adjust(leaf: Any, task: Task) -> None:
    if leaf.config.unsafe_code and not is_isolated(leaf):
        raise MidtrainError("it runs generated code by its own means, outside the isolation. Use pass_at_k instead.")
    has_examples = task.fewshot_files or leaf.fewshot_cfg.samples
    if task.files and leaf.config.num_fewshot and not has_examples:
        raise MidtrainError(
            f"it shows {leaf.config.num_fewshot} examples. Give 'fewshot_files' for them, or set num_fewshot: 0."
        )
    if task.max_new_tokens and leaf.config.generation_kwargs:
        leaf.config.generation_kwargs = leaf.config.generation_kwargs | {"max_gen_toks": task.max_new_tokens}


def find_entry(task: Task, folders: list[str] | None) -> tuple[Any, TaskManager]:
    if not task.is_file:
        found = manager(tuple(folders or ()), folders is None)
        if task.task not in found.task_index:
            close = suggest(task.task, found.all_tasks)
            raise MidtrainError(f"lm-eval has no such task. {close * close.startswith('Did')}".strip())
        return found.task_index[task.task], found
    if not (entry := TaskIndex.entry_from_path(Path(task.task))):
        raise MidtrainError(f"{task.task} is missing, or has no key 'task' or 'group'.")
    if is_group := entry.kind.name == "GROUP":
        # lm-eval takes a group file's list of tasks for its name.
        entry = replace(entry, name=load_yaml(entry.yaml_path, resolve_func=False)["group"])
    return entry, manager(tuple(folders or [str(entry.yaml_path.parent)] * is_group), is_group and folders is None)


def load(task: Task, folders: list[str] | None = None) -> Loaded:
    """Without `folders`, it is looked for among all of lm-eval's tasks."""
    isolate_code_eval()
    compile_templates_once()
    entry, found = find_entry(task, folders)
    # Some tasks shuffle their choices as they load, and `datasets` would keep the result of an edited function.
    random.seed(0)
    np.random.seed(1234)
    datasets.disable_caching()
    built = TaskFactory().build(entry, overrides=overrides_of(task), registry=dict(found.task_index))
    objects = built if isinstance(built, list) else [built]
    if len(leaves := found.load(objects)["tasks"]) > 1 and task.files:
        raise MidtrainError(f"it is a group, and 'files' needs one task, such as '{next(iter(leaves))}'.")
    for leaf in leaves.values():
        adjust(leaf, task)
    return Loaded(entry.name, entry, objects, leaves)
