"""The JSON Schema for editors. It checks one file, which may be only a part of a recipe."""

from typing import Any

from midtrain_common.files import Json
from recipes.reference.input_schema import InputSchemaGenerator, RecipeFile

VARIABLE = r"\$\{\w+\}"
# Pydantic also reads a number or a boolean from text.
TEXT_FORMS = {
    "integer": r"^\s*[-+]?[\d_]+(\.0*)?\s*$",
    "number": r"^\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$",
    "boolean": r"^([Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|[tTfFyYnN01])$",
}
# The keywords that an editor shows. They stay outside any `anyOf` that is added.
ANNOTATIONS = ("title", "description", "default")


def editor_schema() -> Json:
    return for_one_file(RecipeFile.model_json_schema(schema_generator=InputSchemaGenerator)) | {
        "$schema": InputSchemaGenerator.schema_dialect,
        "title": "midtrain recipe",
    }


def for_one_file(schema: Any) -> Any:
    """Returns `schema`, loosened for a file that `extends`, `--set` and the environment may still complete.

    No key is required, any key may be null, which removes it, and any scalar may hold a `${VARIABLE}`.
    """
    if not isinstance(schema, dict):
        return schema
    loosened = {keyword: value for keyword, value in schema.items() if keyword != "required"}
    # Another file may add the missing names, or remove the surplus, of a mapping by name.
    if "properties" not in schema:
        loosened.pop("minProperties", None)
    if "$defs" in schema:
        loosened["$defs"] = {name: for_one_file(definition) for name, definition in schema["$defs"].items()}
    if "properties" in schema:
        loosened["properties"] = {key: or_null(for_one_file(child)) for key, child in schema["properties"].items()}
    if isinstance(schema.get("additionalProperties"), dict):
        loosened["additionalProperties"] = or_null(for_one_file(schema["additionalProperties"]))
    if "items" in schema:
        loosened["items"] = for_one_file(schema["items"])
    for keyword in ("anyOf", "prefixItems"):
        if keyword in schema:
            loosened[keyword] = [for_one_file(child) for child in schema[keyword]]
    return or_text(loosened)


def or_text(schema: Json) -> Json:
    """Returns a scalar's schema with the text that may stand for the scalar. Other schemas stay as they are."""
    json_type = schema.get("type")
    if "pattern" in schema:
        return schema | {"pattern": f"{schema['pattern']}|{VARIABLE}"}
    if json_type == "boolean":
        return any_of(schema, {"enum": [0, 1]}, {"type": "string", "pattern": f"{TEXT_FORMS['boolean']}|{VARIABLE}"})
    if json_type in ("integer", "number"):
        return any_of(schema, {"type": "string", "pattern": f"{TEXT_FORMS[json_type]}|{VARIABLE}"})
    if "enum" in schema or "const" in schema:
        return any_of(schema, {"type": "string", "pattern": VARIABLE})
    return schema


def or_null(schema: Json) -> Json:
    return any_of(schema, {"type": "null"})


def any_of(schema: Json, *alternatives: Json) -> Json:
    """Returns a schema for what `schema` or one of the alternatives accepts."""
    annotations = {keyword: value for keyword, value in schema.items() if keyword in ANNOTATIONS}
    constraints = {keyword: value for keyword, value in schema.items() if keyword not in ANNOTATIONS}
    members = constraints["anyOf"] if constraints.keys() == {"anyOf"} else [constraints]
    return annotations | {"anyOf": [*members, *(other for other in alternatives if other not in members)]}
