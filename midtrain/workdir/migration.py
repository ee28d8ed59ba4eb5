"""Reading a definition that was stored before some of today's keys existed."""

from typing import Any

from midtrain_common.files import Json

EARLIER_VALUES: Json = {}
"""For a new key whose default changes results: the value that does what was done before it."""


def with_new_keys(stored: Json, current: Json, changed: Json, earlier: Json = EARLIER_VALUES) -> Json:
    """The stored definition, with each key that it lacks at its earlier value, or else at its default.

    `current` is the recipe's definition, and `changed` holds those of its keys that are not at their default. Such a
    key stays missing, and so shows as a difference.
    """
    completed: dict[str, Any] = dict(stored)
    for key, value in current.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            completed[key] = with_new_keys(stored[key], value, changed.get(key) or {}, earlier.get(key, {}))
        elif key not in stored and key in earlier:
            completed[key] = earlier[key]
        elif key not in stored and key not in changed:
            completed[key] = value
    return completed
