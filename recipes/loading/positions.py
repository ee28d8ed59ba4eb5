"""What stands at a position in a recipe. A key means nothing by itself: a source may be called `code` or `mix`."""

from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from recipes.schema.base import SourceStep, check_template
from recipes.schema.recipe import Recipe
from recipes.schema.source_steps import STEPS

Position = tuple[str, ...]
"""The keys from the top of the recipe down. The items of a list stand at the list's own position."""


def positions(*patterns: str) -> list[Position]:
    """In a pattern, `*` stands for one name."""
    return [tuple(pattern.split(".")) for pattern in patterns]


NAMED_SECTIONS = positions("sources", "stages", "evals", "bases")
NAMED_MIXES = positions("stages.*.integration.mixes")
MIXES = positions("stages.*.mix", "stages.*.integration.mixes.*")
MIX_POINTS = [(*mix, "*") for mix in MIXES]
WEIGHTS = positions(
    "stages.*.sft.data",
    *(f"stages.*.{design}.anchor" for design in ("microanneal", "fit_mix")),
    *(f"stages.*.{design}.objective" for design in ("integration", "fit_mix")),
)
KEYED_BY_NAME = [*NAMED_SECTIONS, *NAMED_MIXES, *MIXES, *MIX_POINTS, *WEIGHTS]
# Merged weights would keep names that their author meant to be gone.
REPLACED_WHOLE = [*MIXES, *WEIGHTS, *positions("stages.*.rope")]
# Where `key: PATH` is short for `key: {path: PATH}`.
PATH_SHORTHANDS = positions("base", "bases.*", "tokenizer")
SLURM = positions("slurm", "stages.*.slurm")
# `slurm` is expanded only when it is used, since its variables may exist only on the cluster. An API key never is.
NOT_EXPANDED = [*SLURM, *positions("sources.*.steps.generate.api_key_env")]


def is_at(position: Position, patterns: Sequence[Position]) -> bool:
    return any(
        len(pattern) == len(position) and all(part in ("*", key) for part, key in zip(pattern, position, strict=True))
        for pattern in patterns
    )


def alternatives(annotation: Any) -> Iterator[Any]:
    """The annotation, and all that it wraps: a union's members, a list's items, and validators."""
    yield annotation
    if get_origin(annotation) in (Annotated, Union, UnionType, list):
        for inner in get_args(annotation):
            yield from alternatives(inner)


def fields_of(annotation: Any) -> dict[str, FieldInfo]:
    """By the key that a recipe uses. Empty for all but sections."""
    is_section = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return {field.alias or name: field for name, field in annotation.model_fields.items()} if is_section else {}


def annotation_under(annotation: Any, key: str) -> Any:
    """None if there is no such key."""
    if annotation is Any:
        return Any
    if annotation is SourceStep:
        return STEPS.get(key)
    if get_origin(annotation) is dict:
        return get_args(annotation)[1]
    field = fields_of(annotation).get(key)
    return field.rebuild_annotation() if field else None


def schema_at(position: Position) -> list[Any]:
    """Empty where the schema has nothing."""
    found: list[Any] = [Recipe]
    for key in position:
        below = (annotation_under(annotation, key) for annotation in found)
        found = [one for annotation in below if annotation is not None for one in alternatives(annotation)]
    return found


def keys_at(position: Position) -> list[str]:
    return [key for annotation in schema_at(position) for key in fields_of(annotation)]


def is_known(position: Position) -> bool:
    """Any name is known among weights."""
    among_weights = any(is_at(position[:length], [*MIXES, *WEIGHTS]) for length in range(len(position)))
    return among_weights or bool(schema_at(position))


def is_template(position: Position) -> bool:
    return any(getattr(one, "func", None) is check_template for one in schema_at(position))
