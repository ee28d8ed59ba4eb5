"""What all parts of the schema share."""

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


Location = Annotated[str, AfterValidator(expand_home)]
Locations = Annotated[list[Location], BeforeValidator(as_list)]
Names = Annotated[list[str], BeforeValidator(as_list)]
