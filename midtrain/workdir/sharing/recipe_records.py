"""A record of what each recipe file uses in the workdir, so that cleaning for one spares the others."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from midtrain.workdir.layout import Layout
from midtrain_common.files import digest, read_json, update_json
from recipes.loading.loader import SHIPPED
from recipes.schema.recipe import Recipe

WILDCARD = re.compile(r"[*?\[{]")
UNRECORDED_KEYS = ("workdir", "notify")
"""`notify` may hold a secret, which would pass for a path in the workdir if that is the current folder."""


class RecipeRecord(NamedTuple):
    """What a recipe file used when `prepare`, `run` or `submit` last read it. The fields are the file's keys."""

    file: str
    """Its path from the workdir, which stays the same if both are moved, or the name of a shipped recipe."""
    overrides: str
    """A digest of the `--set` options, which may hold secrets."""
    keys: dict[str, str]
    """The key of each source's build."""
    former_sources: list[str]
    """The sources that it has had, and has no longer."""
    named_paths: list[str]
    """What it names inside the workdir, such as a base or input files, relative to the workdir."""


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def named_paths(recipe: Recipe) -> list[str]:
    """Returns the paths inside the workdir that any value of the recipe names. A pattern names its fixed folder."""
    root = recipe.workdir.resolve()
    paths = set()
    for text in strings_in({key: value for key, value in recipe.written.items() if key not in UNRECORDED_KEYS}):
        fixed, *rest = WILDCARD.split(text, maxsplit=1)
        if "/" not in text or "\0" in text:
            continue
        path = Path(os.path.realpath(os.path.expanduser(fixed.rpartition("/")[0] if rest else fixed)))  # noqa: PTH111
        if path.is_relative_to(root) and path != root:
            paths.add(str(path.relative_to(root)))
    return sorted(paths)


def own_record_path(recipe: Recipe) -> Path | None:
    """Returns the path of the recipe's record, or None for a recipe that was read from no file."""
    if not recipe.file:
        return None
    return Layout(recipe.workdir).recipe_records / f"{digest(file_name(recipe.file, recipe.workdir))}.json"


def file_name(file: Path, workdir: Path) -> str:
    # A shipped recipe is the same wherever midtrain is installed.
    return file.stem if file.parent == SHIPPED.resolve() else os.path.relpath(file, workdir.resolve())


def read_recipe_records(layout: Layout) -> dict[Path, RecipeRecord]:
    return {path: RecipeRecord(**read_json(path)) for path in sorted(layout.recipe_records.glob("[!.]*.json"))}


def write_recipe_record(recipe: Recipe, keys: Mapping[str, str]) -> None:
    if not recipe.file or not (path := own_record_path(recipe)):
        return
    earlier = RecipeRecord(**read_json(path)) if path.is_file() else RecipeRecord("", "", {}, [], [])
    former_sources = sorted({*earlier.keys, *earlier.former_sources} - keys.keys())
    file = file_name(recipe.file, recipe.workdir)
    record = RecipeRecord(file, digest(recipe.overrides), dict(keys), former_sources, named_paths(recipe))
    update_json(path, record._asdict())
