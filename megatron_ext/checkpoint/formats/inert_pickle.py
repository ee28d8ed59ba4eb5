"""Reading pickles without running them. Every class or function that one names becomes a record of its arguments."""

import io
import pickle
from typing import Any, Self


class Inert(dict):
    """Stands for any object. `name` is what the pickle asked for."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any = None
    # Some of these objects are keys of dictionaries, and must stay distinct there.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return self is other

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *_: Any, **__: Any) -> None:
        """Keeps dict from taking the arguments for items."""

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: list[Any]) -> None:
        self.update(enumerate(items, len(self)))


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def load_inert(content: bytes) -> Any:
    return InertUnpickler(io.BytesIO(content)).load()
