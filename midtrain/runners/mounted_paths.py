"""The paths that a recipe's jobs read or write, which a container must mount."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

from pydantic import AfterValidator, BaseModel

from data_prep.parts.step_inputs import model_folders, step_folders
from data_prep.remote.settings import downloads_folder, mirrors
from midtrain.workdir.sharing.prepared_sources import folders_read
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.schema.base import expand_home
from recipes.schema.rlvr import Rlvr
from slurm.mounts import folders_holding, with_link_targets

PATH_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NETRC",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "NUMBA_CACHE_DIR",
    "WANDB_DIR",
)
"""Variables that jobs inherit, and that name certificates, credentials or a folder to write to."""
LINK_DEPTH = 3
"""How far links are looked for in the downloads, a model's folder and the workdir: to `stages/NAME/checkpoints`."""


def holds_location(annotation: object) -> bool:
    """Whether a field's type is `Location`, or is made of it."""
    if isinstance(annotation, AfterValidator):
        return annotation.func is expand_home
    return any(map(holds_location, get_args(annotation)))


def locations_in(value: object, is_location: bool = False) -> Iterator[str]:
    """The values of all `Location` keys in a part of a recipe. A new key of that type needs no change here."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            yield from locations_in(getattr(value, name), any(map(holds_location, [field.annotation, *field.metadata])))
    elif isinstance(value, dict):
        yield from locations_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from locations_in(item, is_location)
    elif is_location and isinstance(value, str):
        yield value


def existing_part(location: str) -> Path:
    """The longest start of a path that exists: a pattern's folder, or the one in which a job will make a cache."""
    path = Path(os.path.abspath(location.removeprefix("file://")))  # noqa: PTH100, since it also takes `..` out.
    return next(part for part in (path, *path.parents) if os.path.exists(part))  # noqa: PTH110, which never raises.


def links_in(folder: Path, depth: int) -> Iterator[Path]:
    """The links in a folder, and in those below it down to `depth` levels."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                yield Path(entry.path)
            if depth > 1 and entry.is_dir():
                yield from links_in(Path(entry.path), depth - 1)


def model_paths(workspace: Workspace) -> Iterator[Path]:
    """The folders of the bases, the tokenizer and the source steps' local models, as far as they are here."""
    recipe = workspace.recipe
    for name, base in recipe.all_bases.items():
        with suppress(MidtrainError):
            if base.path:
                yield workspace.base_named(name).path
    with suppress(MidtrainError):
        if recipe.tokenizer.path:
            yield workspace.fetch(recipe.tokenizer.path)
    for source in recipe.sources.values():
        yield from (folder for step in source.steps for folder in model_folders(step))


def source_paths(workspace: Workspace) -> Iterator[Path]:
    """The sources' local files, the shards of other workdirs, and the code of custom steps."""
    for source in workspace.recipe.sources.values():
        if source.prepared_build:
            yield from folders_read(source.prepared_build)
        elif not all("://" in pattern for pattern in [*source.files, *source.indexed]):
            with suppress(MidtrainError):
                yield from (Path(file.url) for file in workspace.list_inputs(source) if file.url.startswith("/"))
        for folder in (folder for step in source.steps for folder in step_folders(step)):
            yield folder
            yield from links_in(folder, 1)


def task_paths(workspace: Workspace) -> Iterator[Path]:
    """The files that lm-eval's tasks read, such as those that a custom task includes."""
    for capability in workspace.recipe.evals.values():
        for task in capability.all_tasks:
            with suppress(MidtrainError):
                yield from map(Path, workspace.tasks.describe(task)["files"])


def interpreter_paths(python: str | None) -> set[Path]:
    """The environment of a Python, and those that it links to. One that is not here is taken to be the image's."""
    if not python or not Path(python).is_file():
        return set()
    return {name.parent.parent for name in with_link_targets([Path(python).absolute()])}


def mounted_paths(workspace: Workspace) -> tuple[Path, ...]:
    """The folders and single files to mount, with the targets of their links."""
    from huggingface_hub import constants

    recipe = workspace.recipe
    # `lm_eval.python` is left to `interpreter_paths`.
    named = [*locations_in(recipe.model_copy(update={"lm_eval": None})), *mirrors().values()]
    samplers = [probe.design.sampler for probe in recipe.probes.values() if isinstance(probe.design, Rlvr)]
    scanned = [workspace.root, downloads_folder(), *(path.absolute() for path in model_paths(workspace))]
    paths = {
        Path.cwd(),
        *scanned,
        *(link for folder in scanned for link in links_in(folder, LINK_DEPTH)),
        *(existing_part(location) for location in named if "://" not in location.removeprefix("file://")),
        *source_paths(workspace),
        *task_paths(workspace),
        *workspace.fetched,
        *interpreter_paths(recipe.lm_eval.python),
        *(path for sampler in samplers for path in interpreter_paths(sampler.python)),
        Path(constants.HF_HOME),
        # The whole cache, since a large file is a link out of its repository's folder into `blobs/`.
        Path(constants.HF_HUB_CACHE),
    }
    folders = folders_holding(with_link_targets(path.absolute() for path in paths if path.exists()))
    # Such a file is mounted alone, since its folder may hold other secrets, or the image's own certificates.
    of_variables = (Path(value) for name in PATH_VARIABLES if (value := os.environ.get(name)))
    alone = with_link_targets(
        path.absolute() for path in (*of_variables, Path(constants.HF_TOKEN_PATH)) if path.exists()
    )
    return tuple(sorted(folders | alone))
