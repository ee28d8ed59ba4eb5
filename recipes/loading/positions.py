"""Looking up what the schema expects at a position in a recipe.

The loader goes by whole positions, because a key alone says nothing: a source may be called `code` or `mix`.
"""

from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel
from pydantic.fields import FieldInfo

from recipes.schema.base import SourceStep, check_template
from recipes.schema.recipe import Recipe
from recipes.schema.steps.source_steps import STEPS

Position = tuple[str, ...]
"""The keys from the top of the recipe down. The items of a list stand at the list's own position."""


def positions(*patterns: str) -> list[Position]:
    """Returns dotted patterns as positions. In a pattern, `*` stands for any one name."""
    return [tuple(pattern.split(".")) for pattern in patterns]


# Mappings from a user's names to sections, and to mixes.
NAMED_SECTIONS = positions("sources", "stages", "evals", "bases")
NAMED_MIXES = positions("stages.*.integration.mixes")
MIXES = positions("stages.*.mix", "stages.*.integration.mixes.*")
MIX_POINTS = [(*mix, "*") for mix in MIXES]
# Mappings from a user's names to numbers.
WEIGHTS = positions(
    *(f"stages.*.{probe}.data" for probe in ("sft", "dpo", "rlvr")),
    *(f"stages.*.{design}.anchor" for design in ("microanneal", "fit_mix")),
    *(f"stages.*.{design}.objective" for design in ("integration", "fit_mix")),
)
KEYED_BY_NAME = [*NAMED_SECTIONS, *NAMED_MIXES, *MIXES, *MIX_POINTS, *WEIGHTS]
# An override replaces these whole: merged, they would keep names or keys that its author meant to be gone.
REPLACED_WHOLE = [*MIXES, *WEIGHTS, *positions("stages.*.rope")]
# Where `key: PATH` is short for `key: {path: PATH}`.
PATH_SHORTHANDS = positions("base", "bases.*", "tokenizer")
SLURM = positions("slurm", "stages.*.slurm")
# `slurm` is expanded only when it is used, since its variables may exist only on the cluster. An API key never is,
# and the shell expands `notify`.
NOT_EXPANDED = [*SLURM, *positions("sources.*.steps.generate.api_key_env", "notify")]


def is_at(position: Position, patterns: Sequence[Position]) -> bool:
    """Returns whether `position` matches one of the patterns."""
    return any(
        len(pattern) == len(position) and all(part in ("*", key) for part, key in zip(pattern, position, strict=True))
        for pattern in patterns
    )


def alternatives(annotation: Any) -> Iterator[Any]:
    """Yields the annotation, and all that it wraps: a union's members, a list's items, and validators."""
    yield annotation
    if get_origin(annotation) in (Annotated, Union, UnionType, list):
        for argument in get_args(annotation):
            yield from alternatives(argument)


def fields_of(annotation: Any) -> dict[str, FieldInfo]:
    """Returns a section's fields by the key that a recipe uses, and nothing for any other annotation."""
    is_section = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return {field.alias or name: field for name, field in annotation.model_fields.items()} if is_section else {}


def annotation_under(annotation: Any, key: str) -> Any:
    """Returns the annotation of what stands under `key` in a value of this type, or None if it has no such key."""
    if annotation is Any:
        return Any
    if annotation is SourceStep:
        return STEPS.get(key)
    if get_origin(annotation) is dict:
        return get_args(annotation)[1]
    field = fields_of(annotation).get(key)
    return field.rebuild_annotation() if field else None


def schema_at(position: Position) -> list[Any]:
    """Returns every annotation and validator that may apply at `position`. It is empty for an unknown key."""
    annotations: list[Any] = [Recipe]
    for key in position:
        children = [annotation_under(annotation, key) for annotation in annotations]
        annotations = [alternative for child in children if child is not None for alternative in alternatives(child)]
    return annotations


def keys_at(position: Position) -> list[str]:
    """Returns the keys that a section at `position` may have."""
    return [key for annotation in schema_at(position) for key in fields_of(annotation)]


def is_known(position: Position) -> bool:
    """Returns whether a recipe may have a value at `position`. Among weights, any name may stand."""
    among_weights = any(is_at(position[:length], [*MIXES, *WEIGHTS]) for length in range(len(position)))
    return among_weights or bool(schema_at(position))


def is_template(position: Position) -> bool:
    """Returns whether the value at `position` is a template over a record's fields."""
    return AfterValidator(check_template) in schema_at(position)
