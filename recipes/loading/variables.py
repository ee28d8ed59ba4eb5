"""Replacing `${NAME}` in a recipe by the environment variable of that name."""

import os
import re
from collections.abc import Mapping
from typing import Any

from midtrain_common.errors import MidtrainError
from recipes.loading.positions import NOT_EXPANDED, Position, is_at, is_template

VARIABLE = re.compile(r"\$\{(\w+)\}")


def expand_variables(value: Any, position: Position = (), fallbacks: Mapping[str, str] | None = None) -> Any:
    """Returns `value`, which stands at `position`, with the variables in all of its strings replaced.

    `fallbacks` has values for variables that the environment lacks. Any other unset variable is an error.
    """

    def look_up(match: re.Match[str]) -> str:
        name = match[1]
        replacement = os.environ.get(name, (fallbacks or {}).get(name))
        if replacement is None:
            raise MidtrainError(f"{'.'.join(position)}: the environment variable {name} is not set.")
        return replacement

    if isinstance(value, dict):
        expanded = {}
        for key, child in value.items():
            child_position = (*position, str(key))
            if is_at(child_position, NOT_EXPANDED):
                expanded[key] = child
            else:
                expanded[key] = expand_variables(child, child_position, fallbacks)
        return expanded
    if isinstance(value, list):
        return [expand_variables(item, position, fallbacks) for item in value]
    # In a template, "${price}" is a dollar sign and a field.
    if isinstance(value, str) and VARIABLE.search(value) and not is_template(position):
        return VARIABLE.sub(look_up, value)
    return value
