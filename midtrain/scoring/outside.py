"""Models from outside a recipe, which `eval` and `compare` are given as a folder, a hub id or a URL.

Each is added to a copy of the recipe as one more base. So it is fetched, identified by its content, mounted in
containers and scored as any base is, under `stages/outside-DIGEST`.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.checkpoint.identify import open_checkpoint
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json, digest
from recipes.loading.loader import parse_recipe

OUTSIDE_NAME = re.compile(r"outside-[0-9a-f]{16}")


def outside_name(location: str) -> str:
    return f"outside-{digest(location)[:16]}"


def is_outside(name: str) -> bool:
    """Whether a base of this name was added by a command, and is not the recipe's own."""
    return bool(OUTSIDE_NAME.fullmatch(name))


def with_outside_models(workspace: Workspace, locations: Mapping[str, str], architecture: str | None) -> Workspace:
    """The workspace with a further base at each of the `locations`, which are keyed by what the user wrote."""
    if not locations:
        return workspace
    recipe = workspace.recipe
    if not recipe.base:
        raise MidtrainError("base: required to score a folder, since its sequence length says how text is cut.")
    bases: Json = {}
    for given, location in locations.items():
        base = {"path": location}
        if Path(location).is_dir():
            # Only a Megatron-LM checkpoint takes an architecture, and other models may be named beside it.
            try:
                open_checkpoint(Path(location))
            except MidtrainError as error:
                if not architecture:
                    raise MidtrainError(f"'{given}': {error}") from error
                base["architecture"] = (
                    str(Path(architecture).absolute()) if Path(architecture).exists() else architecture
                )
        bases[outside_name(location)] = base
    written = recipe.written | {"workdir": str(workspace.root), "bases": (recipe.written.get("bases") or {}) | bases}
    return Workspace(parse_recipe(written, expand=False))


def check_outside_model(workspace: Workspace, name: str, given: str, seq_len: int) -> str | None:
    """Refuses a model that the recipe's tokens would mean something else to. Returns a note if that cannot be told."""
    tokenizer = workspace.tokenizer
    remedy = "Make it the `base` of a recipe of its own. `midtrain compare` takes that recipe's scores too."
    with error_context(f"'{given}'"):
        model = workspace.base_named(name)
        if model.architecture.max_length < seq_len:
            raise MidtrainError(
                f"its context of {model.architecture.max_length:,} tokens is shorter than the {seq_len:,} that this "
                f"recipe scores text in. {remedy}"
            )
        path = find_tokenizer(model.tokenizer_folder)
        own = Tokenizer(TokenizerFile(path, model_eod=model.architecture.eod or tokenizer.eod)) if path else tokenizer
        has_rows = tokenizer.size <= model.architecture.vocab_size
        # A recipe may choose another end of document than its base's own files name.
        eods = {tokenizer.eod, workspace.base.architecture.eod}
        if not (has_rows and tokenizer.agrees_with(own) and own.opening == tokenizer.opening and own.eod in eods):
            raise MidtrainError(f"its tokenizer is not the recipe's, so its scores here would mean nothing. {remedy}")
    return None if path else f"'{given}' holds no tokenizer, so it is taken to have the recipe's."
