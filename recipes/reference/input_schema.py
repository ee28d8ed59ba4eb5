"""Pydantic's JSON Schema of the recipe, adjusted to describe what a user writes and not what the loader returns."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, to_jsonable_python

from recipes.schema.base import TYPE_NAME, ConfigModel, as_list
from recipes.schema.recipe import Recipe
from recipes.schema.slurm import Slurm, check_slurm_keys
from recipes.schema.steps.source_steps import STEPS, parse_step
from recipes.schema.training import TrainConfig, parse_switch
from recipes.schema.units import Span, format_seconds

# Pydantic leaves a bound under its own name where the bound follows a validator.
BOUND_KEYWORDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


class RecipeFile(Recipe):
    """A midtrain recipe."""

    # These are the keys that the loader consumes or rewrites before it validates a Recipe.
    extends: str | None = None
    """Another recipe that this one is merged over: a path relative to this file, or the name of a shipped recipe."""
    workdir: str | None = None  # type: ignore[assignment]
    """The folder that shards, checkpoints, exports and reports are written to. Default: `runs/NAME`, for a recipe in
    `NAME.yaml`."""
    train: TrainConfig | None = None  # type: ignore[assignment]
    """The default training settings. Every stage that trains inherits them, and may override any."""


class InputSchemaGenerator(GenerateJsonSchema):
    """Adds the short forms that the schema's validators accept, and spells defaults as a recipe would."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().generate_inner(schema)
        for name, keyword in BOUND_KEYWORDS.items():
            if name in json_schema:
                json_schema[keyword] = json_schema.pop(name)
        if isinstance(json_schema.get("description"), str):
            json_schema["description"] = " ".join(json_schema["description"].split())
        return json_schema

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        json_schema = super().model_schema(schema)
        section = schema["cls"]
        if issubclass(section, ConfigModel) and section.SHORTHAND_KEY:
            json_schema |= {"type": ["object", "string"], "x-shorthand": section.SHORTHAND_KEY}
        return json_schema

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        json_schema = super().function_before_schema(schema)
        validator = schema["function"]["function"]
        if validator is as_list:
            return {"anyOf": [json_schema, json_schema["items"]]}
        if validator is parse_switch:
            return {"anyOf": [{"type": "boolean"}, json_schema]}
        return json_schema

    def function_after_schema(self, schema: core_schema.AfterValidatorFunctionSchema) -> JsonSchemaValue:
        if schema["function"]["function"] is check_slurm_keys:
            return self.reference_to(Slurm)
        return super().function_after_schema(schema)

    def function_plain_schema(self, schema: core_schema.PlainValidatorFunctionSchema) -> JsonSchemaValue:
        if schema["function"]["function"] is not parse_step:
            return super().function_plain_schema(schema)
        with_settings = {
            "type": "object",
            "properties": {name: self.reference_to(config) for name, config in STEPS.items()},
            "additionalProperties": False,
            "minProperties": 1,
            "maxProperties": 1,
        }
        return {TYPE_NAME: "source step", "anyOf": [{"enum": list(STEPS)}, with_settings]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        json_schema = self.generate_inner(schema["schema"])
        default = schema.get("default")
        if default in (None, [], {}) or isinstance(default, ConfigModel):
            return json_schema
        if isinstance(default, Span):
            default = default.as_written()
        elif isinstance(default, int) and json_schema.get(TYPE_NAME) == "duration":
            default = format_seconds(default)
        return {**json_schema, "default": to_jsonable_python(default)}

    def reference_to(self, section: type[ConfigModel]) -> JsonSchemaValue:
        """Returns a `$ref` to a section that no field's type names, and adds its definition."""
        return self.generate_inner(TypeAdapter(section).core_schema)
