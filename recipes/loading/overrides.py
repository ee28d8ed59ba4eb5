"""Merging one part of a recipe over another, as `extends` and `--set` do."""

import re
from difflib import get_close_matches
from typing import Any

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from midtrain_common.yaml_files import MAX_DEPTH, TOO_DEEP, parse_yaml
from recipes.loading import positions
from recipes.loading.positions import Position, is_at, is_known, is_template, keys_at


def merge(under: Json, over: Json, position: Position = ()) -> Json:
    """Returns `over` merged deeply onto `under`. A null removes its key. Both stand at `position` in the recipe."""
    merged = dict(under)
    for key, value in over.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and not is_at((*position, key), positions.REPLACED_WHOLE):
            inherited = merged.get(key)
            merged[key] = merge(inherited if isinstance(inherited, dict) else {}, value, (*position, key))
        else:
            merged[key] = value
    return merged


def with_names_as_text(value: Any, position: Position = ()) -> Any:
    """Returns `value` with every user-chosen name as a string.

    YAML reads a stage called 1.5 as a number, which `--set` and JSON would take for another name than "1.5".
    """
    if not isinstance(value, dict):
        return value
    keys = list(map(str, value)) if is_at(position, positions.KEYED_BY_NAME) else list(value)
    if len(set(keys)) < len(keys):
        raise MidtrainError(f"{'.'.join(position)}: a name stands twice, once in quotes and once without.")
    return {
        key: with_names_as_text(child, (*position, str(key))) for key, child in zip(keys, value.values(), strict=True)
    }


def apply_override(given: Json, override: str) -> Json:
    """Returns the recipe with one `--set key.path=value` applied."""
    path, equals, text = override.partition("=")
    if not equals or not path or not text.strip():
        raise MidtrainError(f"--set {override}: write it as key.path=value. The value null takes a key out.")
    if path.count(".") >= MAX_DEPTH:
        raise MidtrainError(f"--set: the key {TOO_DEEP}")
    return set_at(given, (), path.strip(), text)


def set_at(given: Json, position: Position, path: str, text: str) -> Json:
    """Returns `given`, which stands at `position`, with the dotted `path` set to the YAML value in `text`.

    Only that key changes, even inside a `mix` or `rope`, which a merge would replace whole.
    """
    key = first_key(given, position, path, text)
    child_position = (*position, key)
    if key == path:
        return merge(given, {key: parse_value(text, child_position)}, position)
    child = given.get(key, {})
    if isinstance(child, list):
        raise MidtrainError(f"--set: '{key}' is a list, and a list is replaced whole: {key}=[...].")
    if isinstance(child, str) and is_at(child_position, positions.PATH_SHORTHANDS):
        child = {"path": child}
    if not isinstance(child, dict):
        child = {}
    return {**given, key: set_at(child, child_position, path.removeprefix(f"{key}."), text)}


def parse_value(text: str, position: Position) -> Any:
    """Returns the value of a `--set` option for the key at `position`."""
    # A template starts with a brace, which YAML would read as a mapping.
    if text.startswith("{") and is_template(position):
        return text.replace("\\n", "\n")
    value = parse_yaml(text, f"--set {'.'.join(position)}: the value", position=position)
    return with_names_as_text(value, position)


def first_key(given: Json, position: Position, path: str, text: str) -> str:
    """Returns the key of `given` that a dotted path starts with.

    Names, and points such as 12.5%, may hold dots themselves. So a name ends where the rest of the path fits the
    schema, and a name that exists wins over a new one.
    """
    if is_at(position, positions.MIXES) and (point := re.match(r"[^%]*%", path)):
        return point[0]
    if is_at(position, [*positions.MIXES, *positions.MIX_POINTS, *positions.WEIGHTS]):
        return path
    parts = path.split(".")
    # From the shortest key to the longest, each with the parts that would follow it.
    splits = {".".join(parts[:length]): parts[length:] for length in range(1, len(parts) + 1)}
    existing = [key for key in splits if key in given]
    if is_at(position, [*positions.NAMED_SECTIONS, *positions.NAMED_MIXES]):
        names = [key for key, rest in splits.items() if can_follow((*position, key), rest, text)]
        if existing_names := [name for name in names if name in given]:
            return existing_names[-1]
        if names and not (existing and is_misspelt((*position, existing[-1]), splits[existing[-1]])):
            return names[0]
    return existing[-1] if existing else parts[0]


def is_misspelt(position: Position, rest: list[str]) -> bool:
    """Returns whether `rest`, after an existing name, is more likely a misspelt key than the end of a new name."""
    return bool(rest and get_close_matches(rest[0], keys_at(position), cutoff=0.8))


def can_follow(position: Position, rest: list[str], text: str) -> bool:
    """Returns whether the rest of the path, and then the value in `text`, fit the schema under this name."""
    sets_mapping = text.lstrip().startswith("{")
    if not rest:
        return sets_mapping or text.strip() == "null" or is_at(position, positions.PATH_SHORTHANDS)
    if is_at(position, positions.MIXES):
        return not sets_mapping or rest[-1].endswith("%")
    return is_known((*position, *rest))
