"""The config of the source step that calls a function of the user's."""

from pathlib import Path
from typing import Any, Self

from pydantic import (
    PrivateAttr,
)

from recipes.schema.base import Location, SourceStep


class Python(SourceStep):
    """Calls a function of the user's on each document, which keeps, drops or rewrites it."""

    FILE_KEYS = ("file",)
    READS_TEXT = False

    file: Location
    """The path of the Python file that defines `function`. When the file changes, the source is built again."""
    function: str
    """The name of the function, which is called with a document's text and fields. It returns True to keep the
    document, False to drop it, or its new text."""
    options: dict[str, Any] = {}
    """Further keyword arguments of the function, which is called as `function(text, fields, **options)`."""
    _records: Path | None = PrivateAttr(None)

    @property
    def records(self) -> Path | None:
        """The folder in which a build records what the function imports and reads. It is no key of the recipe."""
        return self._records

    def recording_in(self, folder: Path) -> Self:
        """A copy of the config whose `records` is the folder."""
        config = self.model_copy()
        config._records = folder
        return config
