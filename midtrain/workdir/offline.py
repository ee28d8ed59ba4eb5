"""Checking a recipe on a machine that lacks its base or its data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from data_prep.parts.source_parts import inputs_of
from data_prep.read.inputs import find_inputs
from megatron_ext.checkpoint.identify import random_checkpoint
from midtrain.workdir.hub import is_hub_id, read_config
from midtrain.workdir.workspace import Workspace, base_key
from midtrain_common.errors import NotFound, error_context
from recipes.loading.loader import locate_shape


def absence(look: Callable[[], object]) -> str | None:
    try:
        look()
    except NotFound as error:
        return str(error)
    return None


def stand_in_for_bases(workspace: Workspace) -> tuple[bool, list[str]]:
    """An absent base's `shape` takes its place. Returns whether every base's shape is now known, and remarks."""
    known, remarks = True, []
    for name, base in workspace.recipe.all_bases.items():
        if not base.path:
            continue
        try:
            if not workspace.fetch(base.path).exists():
                raise NotFound(f"there is no folder {base.path}.")
        except NotFound as error:
            if base.shape:
                with error_context(f"{base_key(name)}.shape"):
                    stand_in = random_checkpoint(read_config(locate_shape(base.shape)))
                # A hub model never has Adam's moments. A folder is trusted to, until it can be looked at.
                workspace.stand_ins[name] = replace(stand_in, has_moments=not is_hub_id(base.path))
            known &= bool(base.shape)
            remarks.append(
                f"{base_key(name)}: {error} {'Its shape stands in.' if base.shape else 'The model is not checked.'}"
            )
    return known, remarks


def absent_data(workspace: Workspace) -> list[str]:
    recipe = workspace.recipe
    lacking = [name for name, source in recipe.sources.items() if absence(partial(inputs_of, source))]
    benchmarks = [one.files for one in recipe.data.decontaminate]
    benchmarks += [texts.files for capability in recipe.evals.values() for texts in capability.texts]
    others = [absence(partial(find_inputs, files)) for files in benchmarks]
    others += [absence(partial(workspace.fetch, recipe.tokenizer.path))] if recipe.tokenizer.path else []
    return [*[f"No files are here for {', '.join(lacking)}."] * bool(lacking), *filter(None, others)]
