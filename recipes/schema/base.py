"""What all parts of the schema share."""

import re
import string
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from midtrain_common.errors import suggest

BASE = "base"
"""The name by which stages refer to the recipe's `base`."""
FILE_KEYS = {"file", "words", "block_file"}


class ConfigModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    SHORTHAND_KEY: ClassVar[str | None] = None
    """If set, a bare string in place of this section is short for `{SHORTHAND_KEY: string}`."""

    @model_validator(mode="before")
    @classmethod
    def refuse_unknown_keys(cls, given: Any) -> Any:
        if cls.SHORTHAND_KEY and isinstance(given, str):
            given = {cls.SHORTHAND_KEY: given}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(given, dict | cls):
            raise ValueError(f"expected keys with values, such as {{{known[0]}: ...}}, and found {given!r}")
        for key, value in given.items() if isinstance(given, dict) else ():
            if key not in known:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), known)}")
            if isinstance(value, bool) and key in cls.model_fields and cls.model_fields[key].annotation in (int, float):
                raise ValueError(f"{key} is a number, not {str(value).lower()}")
        return given


class SourceStep(ConfigModel):
    """The settings of one step."""

    NOT_DEFINING: ClassVar[frozenset[str]] = frozenset()
    """Keys whose change alters no document."""
    LATER_KEYS: ClassVar[frozenset[str]] = frozenset()
    """Keys added since a release. At their defaults they stay out of the definition, so its builds are recognized."""
    REVISION: ClassVar[int] = 0
    """Raised when the same settings come to give other documents, so that sources with the step are built anew."""

    def definition(self) -> dict[str, Any]:
        """Without the paths of its files."""
        at_default = self.LATER_KEYS - self.model_dump(exclude_defaults=True).keys()
        return self.model_dump(mode="json", exclude=FILE_KEYS | self.NOT_DEFINING | at_default)

    def files(self) -> list[str]:
        """Those that it reads. Their content is part of the source's definition."""
        return []

    def models(self) -> list[str]:
        return []


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def expand_home(location: str) -> str:
    return str(Path(location).expanduser()) if location.startswith("~") else location


def check_template(template: str) -> str:
    fields = [part for part in string.Formatter().parse(template) if part[1] is not None]
    if not fields:
        raise ValueError(f"'{template}' names no field. Put a field's name in braces, as in \"{{text}}\"")
    if re.search(r"\\[nt](?![a-z])", template):
        raise ValueError(
            "it holds a backslash and a letter. For a line break or tab, write the template in double quotes"
        )
    if any(not name or spec or conversion for _, name, spec, conversion in fields):
        raise ValueError("braces must hold just a field's name. Write {{ and }} for literal braces")
    return template


def check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return pattern


def check_name(name: str) -> str:
    """Names become folders."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ValueError("a name has up to 100 letters, digits, '_', '-' and '.', and starts with a letter or digit")
    return name


Name = Annotated[str, AfterValidator(check_name)]
Template = Annotated[str, AfterValidator(check_template)]


Location = Annotated[str, AfterValidator(expand_home)]
Locations = Annotated[list[Location], BeforeValidator(as_list)]
Names = Annotated[list[str], BeforeValidator(as_list)]
