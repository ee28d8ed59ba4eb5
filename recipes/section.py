"""What all parts of the schema share."""

import string
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from recipes.errors import suggest


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def refuse_unknown_keys(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), known)}")
        return given


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def expand_home(location: str) -> str:
    return str(Path(location).expanduser()) if location.startswith("~") else location


def check_template(template: str) -> str:
    fields = [part for part in string.Formatter().parse(template) if part[1] is not None]
    if not fields:
        raise ValueError(f"'{template}' names no field. Put a field's name in braces, as in \"{{text}}\"")
    if any(not name or spec or conversion for _, name, spec, conversion in fields):
        raise ValueError("braces must hold just a field's name. Write {{ and }} for literal braces")
    return template


Template = Annotated[str, AfterValidator(check_template)]


Location = Annotated[str, AfterValidator(expand_home)]
Locations = Annotated[list[Location], BeforeValidator(as_list)]
Names = Annotated[list[str], BeforeValidator(as_list)]
