"""Reading a pickle without running it. Every class or function that it names becomes a record of its arguments."""

import io
import pickle
from typing import Any, Self


class Inert(dict):
    """What stands in for any pickled object. Its items, if it was a dict or a list, are this dict's items."""

    name = ""
    """The `module.name` that the pickle asked for."""
    arguments: tuple[Any, ...]
    """What that class or function would have been called with."""
    state: Any = None
    """What `__setstate__` would have been given, which is usually the object's `__dict__`."""
    # Some of these objects are keys of dictionaries, and must stay distinct there.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return self is other

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __init__(self, *_: Any, **__: Any) -> None:
        """Does nothing, so that dict does not take the arguments for items."""

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: list[Any]) -> None:
        self.update(enumerate(items, len(self)))


class InertUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing."""

    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def load_inert(content: bytes) -> Any:
    """Returns a pickle's content, with an `Inert` in place of every object that is not a builtin value."""
    return InertUnpickler(io.BytesIO(content)).load()
