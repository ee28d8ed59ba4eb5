"""Validating a section of the recipe, with errors that name the key, what was found there, and the remedy."""

import reprlib
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.base import ConfigModel, UnknownKey
from recipes.schema.megatron import MegatronSettings
from recipes.schema.recipe import Recipe
from recipes.schema.slurm import Slurm
from recipes.schema.sources import DataConfig, Source
from recipes.schema.stages import TrainStage
from recipes.schema.training import LearningRate, OptimizerSettings, ParallelConfig, TrainConfig

# A message may quote what it found, and a file may hold any number of mistakes.
MAX_ERRORS = 30
MAX_ERROR_LENGTH = 1000

# These tables are keyed by pydantic's error types. Braces name the entries of an error's context.
EXPECTED_VALUES = {
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number, such as 0.1 or 3e-4",
    "float_parsing": "a number, such as 0.1 or 3e-4",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "literal_error": "{expected}",
    "greater_than": "a value above {gt:g}",
    "greater_than_equal": "a value of at least {ge:g}",
    "less_than": "a value below {lt:g}",
    "less_than_equal": "a value of at most {le:g}",
}
EXPECTED_STRUCTURES = {
    "string_type": "text",
    "list_type": "a list, such as [a, b]",
    "tuple_type": "a list, such as [a, b]",
    "dict_type": "keys with values, such as {name: ...}",
}
YAML_TYPES = {
    type(None): "nothing",
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "keys with values",
}
# Where a key that stands in the wrong section may belong.
SECTIONS: dict[str, type[ConfigModel]] = {
    "the top level": Recipe,
    "'train'": TrainConfig,
    "'train.lr'": LearningRate,
    "'train.optimizer'": OptimizerSettings,
    "'train.parallel'": ParallelConfig,
    "'train.megatron'": MegatronSettings,
    "a training stage": TrainStage,
    "a source": Source,
    "'data'": DataConfig,
    "'slurm'": Slurm,
}


def validate[Model: BaseModel](model: type[Model], given: Json, prefix: str) -> Model:
    """Returns `given` as a `model`, or raises an error with a line for each mistake. `prefix` is the section's key."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        lines = [error_line(details, prefix) for details in error.errors()[:MAX_ERRORS]]
        if error.error_count() > MAX_ERRORS:
            lines.append(f"And {error.error_count() - MAX_ERRORS:,} more.")
        raise MidtrainError("\n".join(lines)) from None


def require_mapping(key: str, value: Any) -> Json:
    """Returns `value`, which stands under `key` and must be a mapping."""
    if not isinstance(value, dict):
        description = "nothing" if value is None else reprlib.repr(value)
        raise MidtrainError(f"{key}: expected keys with values, found {description}.")
    return value


def error_line(details: ErrorDetails, prefix: str) -> str:
    """Returns one of pydantic's errors as `key.path: explanation`."""
    # Pydantic adds "[key]" for a mistake in a mapping's key, and a type such as "dict[str,any]" for a union's member.
    parts = [str(part) for part in (prefix, *details["loc"])]
    key = ".".join(part for part in parts if part and not part.endswith("]"))
    explanation = explain(details)
    line = f"{key}: {explanation}" if key else explanation
    return line if len(line) <= MAX_ERROR_LENGTH else f"{line[:MAX_ERROR_LENGTH]}..."


def explain(details: ErrorDetails) -> str:
    """Returns what is wrong, in a recipe's terms in place of Python's."""
    error_type = details["type"]
    context = details.get("ctx", {})
    value = details["input"]
    if error_type == "missing":
        if isinstance(value, list):
            return f"required. The list has only {len(value)} of its entries."
        return "required. Add this key."
    if error_type in EXPECTED_VALUES:
        return f"expected {EXPECTED_VALUES[error_type].format(**context)}, found {reprlib.repr(value)}."
    if error_type in EXPECTED_STRUCTURES:
        return explain_structure(error_type, value)
    if error_type == "too_short":
        return f"give at least {context['min_length']}, not {len(value) if isinstance(value, list | dict) else 1}."
    if error_type == "too_long":
        return f"give at most {context['max_length']:,}."
    cause = context.get("error")
    if isinstance(cause, UnknownKey):
        return f"{cause}{where_it_belongs(cause.key)}"
    return details["msg"].removeprefix("Value error, ")


def explain_structure(error_type: str, value: Any) -> str:
    """Names only the type of what was found. The value may be a secret, as in a malformed `slurm.env`."""
    message = f"expected {EXPECTED_STRUCTURES[error_type]}, found {YAML_TYPES.get(type(value), 'another value')}."
    if error_type == "string_type" and value is not None and not isinstance(value, list):
        # Unquoted, the template {text} is a mapping to YAML, and 2024 is a number.
        message += " If it is meant as text, put it in quotes."
    return message


def where_it_belongs(key: str) -> str:
    """Returns a sentence that names a section which has this key, or nothing if none has."""
    for label, section in SECTIONS.items():
        if key in section.recipe_keys():
            return f" '{key}' is a key of {label}."
    return ""
