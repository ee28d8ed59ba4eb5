"""What a recipe needs of this machine, besides its bases and sources: files, tokens, the sandbox, vLLM and images.

A command stops at the first of these that is missing, perhaps in a job. `plan` lists them all at once.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from data_prep.read.inputs import find_inputs
from data_prep.sandbox.bubblewrap import sandbox_fault
from evals.harness.records import TOKEN_ADVICE
from evals.measures.tasks import gated_dataset
from evals.suite import capabilities_running_code
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import slurm_settings
from recipes.schema.recipe import Recipe
from recipes.schema.steps.verifiers import SandboxedStep, VerifyCode

FINDS_VLLM = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
IMAGE_FILE = re.compile(r"[./].*|[^:#]*\.(sqsh|squashfs|sif)")
"""An image that is a path, and no name in a registry."""


def missing_prerequisites(workspace: Workspace, unprepared: list[str]) -> list[str]:
    """Returns a remark on each thing that is missing. Of the sources, only the `unprepared` ones need anything."""
    recipe = workspace.recipe
    return [
        *missing_files(recipe, unprepared),
        *missing_tokens(workspace, unprepared),
        *missing_sandbox(recipe, unprepared),
        *missing_vllm(recipe),
        *missing_images(recipe),
    ]


def named_files(recipe: Recipe, sources: list[str]) -> Iterator[tuple[str, str]]:
    """Yields the paths and patterns that benchmarks and the sources' steps read, each with its recipe key."""
    for benchmark in recipe.data.decontaminate:
        yield from (("data.decontaminate", pattern) for pattern in benchmark.files)
    for name, capability in recipe.evals.items():
        patterns = [pattern for texts in capability.texts for pattern in texts.files]
        patterns += capability.item_files
        for task in capability.all_tasks:
            patterns += [*([task.task] if task.is_file else []), *task.files, *task.fewshot_files]
        yield from ((f"evals.{name}", pattern) for pattern in patterns)
    for name in sources:
        yield from ((f"sources.{name}", path) for step in recipe.sources[name].steps for path in step.files())


def missing_files(recipe: Recipe, sources: list[str]) -> Iterator[str]:
    for key, pattern in dict.fromkeys(named_files(recipe, sources)):
        try:
            find_inputs([pattern])
        except MidtrainError as error:
            yield f"{key}: {error}"


def missing_tokens(workspace: Workspace, sources: list[str]) -> Iterator[str]:
    recipe = workspace.recipe
    for capability, task in workspace.tasks.unfetched():
        if (dataset := gated_dataset(task)) and not has_hub_token():
            yield (
                f"evals.{capability}: task '{task.label}' reads the gated data set {dataset}, and there is no hub "
                f"token here. {TOKEN_ADVICE}"
            )
    variables = [("lm_eval", recipe.lm_eval.api_key_env)]
    for name in sources:
        variables += [(f"sources.{name}", getattr(step, "api_key_env", None)) for step in recipe.sources[name].steps]
    for key, variable in variables:
        if variable and not os.environ.get(variable, "").strip():
            yield f"{key}: the environment variable {variable} holds no key here."


def has_hub_token() -> bool:
    from huggingface_hub import get_token

    return bool(get_token())


def sources_running_code(recipe: Recipe, sources: list[str]) -> Iterator[str]:
    """Yields those of the sources that have a step which needs the sandbox."""
    for name in sources:
        sandboxed = [step for step in recipe.sources[name].steps if isinstance(step, SandboxedStep)]
        if any(step.tests if isinstance(step, VerifyCode) else True for step in sandboxed):
            yield name


def missing_sandbox(recipe: Recipe, sources: list[str]) -> Iterator[str]:
    keys = [f"evals.{name}" for name in capabilities_running_code(recipe)]
    keys += [f"sources.{name}" for name in sources_running_code(recipe, sources)]
    if keys and (fault := sandbox_fault()):
        yield f"{', '.join(keys)}: {' '.join(fault.split())} Under Slurm, only the jobs need it."


def missing_vllm(recipe: Recipe) -> Iterator[str]:
    python = recipe.lm_eval.python
    if recipe.lm_eval.backend != "vllm":
        return
    if not python:
        if not find_spec("vllm"):
            yield "lm_eval: vLLM is not installed. Install it in an environment of its own, and set lm_eval.python."
    elif not shutil.which(python):
        yield f"lm_eval.python: there is no program {python} here."
    elif subprocess.run([python, "-c", FINDS_VLLM], capture_output=True, check=False).returncode:
        yield f"lm_eval.python: {python} has no package vllm."


def missing_images(recipe: Recipe) -> Iterator[str]:
    """Yields a remark on each image file that is not here. That is no error, since nodes may have their own copies."""
    stages = [None, *recipe.stages] if recipe.stages else []
    containers = (slurm_settings(recipe, stage).container for stage in stages)
    for image in dict.fromkeys(container.image for container in containers if container):
        if IMAGE_FILE.fullmatch(image) and not Path(image).exists():
            yield f"slurm.container: there is no image {image} here. Unless the nodes have it, no job can start."
