"""The recipe's keys, from the schema: as a page (python -m recipes.reference), and as JSON Schema for editors."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from midtrain_common.files import Json
from recipes.schema.base import ConfigModel, SourceStep
from recipes.schema.evals import Capability
from recipes.schema.prompts import Prompt
from recipes.schema.recipe import Recipe
from recipes.schema.slurm import Slurm
from recipes.schema.source_steps import STEPS
from recipes.schema.sources import Source
from recipes.schema.stages import ExperimentStage, SftStage, SoupStage, SweepStage, TrainStage
from recipes.schema.training import TrainConfig
from recipes.schema.units import Span

STAGES = (TrainStage, SoupStage, ExperimentStage, SweepStage, SftStage)
TITLES: dict[type[ConfigModel], str] = {
    Recipe: "The top level",
    Source: "A source",
    TrainConfig: "`train`",
    TrainStage: "A training stage",
    SoupStage: "A soup",
    ExperimentStage: "An experiment",
    SweepStage: "A sweep",
    SftStage: "An SFT probe",
    Capability: "An entry of `evals`",
    Slurm: "`slurm`, and a site file",
    Prompt: "A prompt's file",
}
# As a recipe writes them, where the loader holds something else.
WRITTEN_AS: dict[str, Any] = {"train": TrainConfig, "slurm": Slurm}


def meanings(kind: type[ConfigModel]) -> dict[str, str]:
    """The docstring under each field."""
    found = {}
    for owner in reversed([one for one in kind.__mro__ if issubclass(one, ConfigModel)]):
        for field, after in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):  # type: ignore[attr-defined]
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def parts(annotation: Any) -> Iterator[Any]:
    """The types and literals in it, however deep."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal or not arguments:
        yield annotation
    else:
        yield from (
            part for inner in arguments[: 1 if get_origin(annotation) is Annotated else None] for part in parts(inner)
        )


def sections_in(name: str, field: FieldInfo) -> list[type[ConfigModel]]:
    found = parts(WRITTEN_AS.get(name, field.annotation))
    return [one for one in found if inspect.isclass(one) and issubclass(one, ConfigModel)]


def choices_of(field: FieldInfo) -> list[str]:
    return [choice for one in parts(field.annotation) if get_origin(one) is Literal for choice in get_args(one)]


def default_of(name: str, field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if value in (None, [], {}) or isinstance(value, ConfigModel):
        return ""
    if isinstance(value, Span):
        return f"`{value.amount * 100}%`" if value.unit == "share" else f"`{value.amount}s`"
    return f"`{value}s`" if name in ("timeout", "time") and isinstance(value, int) else f"`{json.dumps(value)}`"


def rows_of(kind: type[ConfigModel], prefix: str = "") -> Iterator[str]:
    said = meanings(kind)
    for name, field in kind.model_fields.items():
        if kind in STAGES and name in TrainConfig.model_fields:
            continue
        key, inner = prefix + (field.alias or name), [one for one in sections_in(name, field) if one not in TITLES]
        choices = "".join(
            f" One of {', '.join(f'`{one}`' for one in found)}." for found in [choices_of(field)] if found
        )
        meaning = (said.get(name) or (inner[0].__doc__ if inner else "") or "") + choices
        yield f"| `{key}` | {'' if key == 'workdir' else default_of(name, field)} | {meaning.strip()} |".replace(
            "<|", "<\\|"
        ).replace("|>", "\\|>")
        if inner and inner[0] is not SourceStep and key not in ("bases", "by_position.text"):
            yield from rows_of(inner[0], f"{key}.")


def page() -> str:
    lines = ["# Keys", "", "Every key of a [recipe](recipes.md). `make docs` writes this page from the schema."]
    header = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for kind, title in TITLES.items():
        also = ["", "It takes every key of `train` too."] * (kind in STAGES and issubclass(kind, TrainConfig))
        lines += ["", f"## {title}", *also, *header, *rows_of(kind)]
    lines += ["", "## A source's steps", "", "[Steps](steps.md) says what each does.", *header]
    return "\n".join([*lines, *(row for name, kind in STEPS.items() for row in rows_of(kind, f"{name}."))]) + "\n"


def object_schema(*kinds: type[ConfigModel]) -> Json:
    """It knows keys and choices. Values have too many spellings for it, and are left to `plan`."""
    properties = {}
    for kind in kinds:
        said = meanings(kind)
        for name, field in kind.model_fields.items():
            own: Json = {"description": said.get(name, "")} | (
                {"examples": found} if (found := choices_of(field)) else {}
            )
            if (inner := sections_in(name, field)) == [SourceStep]:
                steps = {step: object_schema(settings) for step, settings in STEPS.items()}
                own["items"] = {"examples": list(STEPS), "properties": steps, "additionalProperties": False}
            elif inner and get_origin(field.annotation) is dict and name != "slurm":
                own["additionalProperties"] = object_schema(*inner)
            elif inner:
                own |= object_schema(*inner) | (
                    {"items": object_schema(*inner)} if get_origin(field.annotation) is list else {}
                )
            properties[field.alias or name] = own
    return {"properties": properties, "additionalProperties": False}


def json_schema() -> Json:
    schema = object_schema(Recipe)
    schema["properties"]["extends"] = {"description": "A recipe to start from: a file, or a shipped one's name."}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "midtrain recipe", **schema}


if __name__ == "__main__":
    print(page(), end="")
