"""The base classes and field types that all sections of the recipe share."""

import os
import re
import reprlib
import string
from collections.abc import Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, WithJsonSchema, model_validator

from midtrain_common.errors import suggest

BASE = "base"
"""The name by which stages refer to the recipe's `base`."""
TYPE_NAME = "x-type-name"
"""The keyword in a type's JSON Schema that says what docs/keys.md calls the type, such as `count` or `template`."""
DESCRIPTIONS_VARIABLE = "MIDTRAIN_FIELD_DESCRIPTIONS"
"""If this environment variable is set at import, each field's docstring becomes its description.

Only `recipes.reference` sets it. Pydantic parses each class's source for this, which would add about 0.1 s to the start
of every command, worker and rank.
"""


class UnknownKey(ValueError):
    """A key that its section does not have."""

    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"unknown key '{key}'. {suggest(key, known)}")
        self.key = key


def holds_only_numbers(annotation: Any) -> bool:
    """Returns whether a field's type is a number, or an optional number, or a list or tuple of numbers."""
    if get_origin(annotation) is Annotated:
        return holds_only_numbers(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType, list, tuple):
        return all(holds_only_numbers(member) for member in get_args(annotation) if member not in (NoneType, ...))
    return annotation in (int, float)


class ConfigModel(BaseModel):
    """A section of the recipe: immutable, and with no unknown keys. A field's docstring is its row in docs/keys.md."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=DESCRIPTIONS_VARIABLE in os.environ,
    )

    SHORTHAND_KEY: ClassVar[str | None] = None
    """If set, a bare string in place of this section is short for `{SHORTHAND_KEY: string}`."""
    EXAMPLE_KEY: ClassVar[str | None] = None
    """The key that an error shows as an example of the section's keys. Default: the first."""

    @classmethod
    def recipe_keys(cls) -> list[str]:
        """Returns the section's keys as a recipe spells them."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def check_keys(cls, given: dict[str, Any]) -> None:
        """Raises ValueError for an unknown key, and for a boolean that pydantic would take for the number 0 or 1."""
        known = cls.recipe_keys()
        for key, value in given.items():
            if key not in known:
                raise UnknownKey(str(key), known)
            booleans = [item for item in as_list(value) if isinstance(item, bool)]
            if booleans and key in cls.model_fields and holds_only_numbers(cls.model_fields[key].annotation):
                raise ValueError(f"{key} is a number, not {str(booleans[0]).lower()}")

    @model_validator(mode="before")
    @classmethod
    def read_section(cls, given: Any) -> Any:
        if cls.SHORTHAND_KEY and isinstance(given, str):
            return {cls.SHORTHAND_KEY: given}
        if isinstance(given, dict):
            cls.check_keys(given)
        elif not isinstance(given, cls):
            example = f"{{{cls.EXAMPLE_KEY or cls.recipe_keys()[0]}: ...}}"
            raise ValueError(f"expected keys with values, such as {example}, and found {reprlib.repr(given)}")
        return given


class SourceStep(ConfigModel):
    """The config of one source step. A subclass's name in snake case is its key in a recipe."""

    FILE_KEYS: ClassVar[tuple[str, ...]] = ()
    """Keys that name a file which the step reads. Its content, and not its path, defines the source."""
    NOT_DEFINING: ClassVar[frozenset[str]] = frozenset()
    """Keys whose change alters no document."""
    LATER_KEYS: ClassVar[frozenset[str]] = frozenset()
    """Keys added since a release. At their defaults they stay out of the definition, so its builds are recognized."""
    REVISION: ClassVar[int] = 0
    """Raised when the same settings come to give other documents, so that sources with the step are built anew."""
    READS_TEXT: ClassVar[bool] = True
    """False for a step that can work from a record's fields alone, and so may precede one that makes the text."""
    MAKES_TEXT: ClassVar[bool] = False
    """Whether it makes the text from the record's fields, so that the source needs no `text` template."""
    MAKES_TOKENS: ClassVar[bool] = False
    """Whether it sets tokens that are not those of the text."""
    KEEPS_TOKENS: ClassVar[bool] = False
    """Whether it may follow a step that makes tokens."""
    MB_PER_CPU_SECOND: ClassVar[float | None] = None
    """Roughly how much text the step handles in a second of one core, with any survey, and beyond reading and
    tokenizing. `benchmarks/speed/step_rows.py` measures it. None if it depends on a user's code or on a server."""

    @property
    def mb_per_cpu_second(self) -> float | None:
        """MB_PER_CPU_SECOND, or None if with these settings the time goes to a model or to a document's own code."""
        return None if self.models() else self.MB_PER_CPU_SECOND

    def definition(self) -> dict[str, Any]:
        """The settings that decide the step's output, without the paths of its files."""
        at_default = self.LATER_KEYS - self.model_dump(exclude_defaults=True).keys()
        return self.model_dump(mode="json", exclude={*self.FILE_KEYS, *self.NOT_DEFINING, *at_default})

    def files(self) -> list[str]:
        """The paths that its FILE_KEYS name."""
        return [path for key in self.FILE_KEYS if (path := getattr(self, key))]

    def models(self) -> list[str]:
        """The hub ids or folders of the Hugging Face models that it loads."""
        return []

    def check_position(self, later: Sequence["SourceStep"]) -> None:
        """Raises ValueError if one of the later steps of the source must not follow this one."""


def as_list(value: Any) -> Any:
    """Wraps a single value in a list, so that a recipe may leave out the brackets."""
    return value if isinstance(value, list) else [value]


def expand_home(location: str) -> str:
    return str(Path(location).expanduser()) if location.startswith("~") else location


def check_template(template: str) -> str:
    """Accepts a format string whose braces hold only the names of a record's fields, and at least one."""
    try:
        placeholders = [part for part in string.Formatter().parse(template) if part[1] is not None]
    except ValueError:
        raise ValueError("a brace has no partner. Write {{ and }} for literal braces") from None
    if not placeholders:
        raise ValueError(f"'{template}' names no field. Put a field's name in braces, as in \"{{text}}\"")
    if re.search(r"\\[nt](?![a-z])", template):
        raise ValueError(
            "it holds a backslash and a letter. For a line break or tab, write the template in double quotes"
        )
    if any(not name or spec or conversion for _, name, spec, conversion in placeholders):
        raise ValueError("braces must hold just a field's name. Write {{ and }} for literal braces")
    return template


def check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return pattern


def check_name(name: str) -> str:
    """Accepts a name for a source, stage or base. It must be safe as a folder's name."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ValueError("a name has up to 100 letters, digits, '_', '-' and '.', and starts with a letter or digit")
    return name


Name = Annotated[str, AfterValidator(check_name)]
Names = Annotated[list[str], BeforeValidator(as_list)]
Template = Annotated[str, AfterValidator(check_template), WithJsonSchema({TYPE_NAME: "template", "type": "string"})]
Location = Annotated[str, AfterValidator(expand_home)]
"""A path, a URL or a hub id."""
Locations = Annotated[list[Location], BeforeValidator(as_list)]
