"""Whether tool calls answer an item, by the rules of BFCL's AST checker for Python."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from data_prep.read.tool_call_items import OMITTED, PARAMETER_TYPES, ExpectedCall, ToolCall, ToolCallItem
from midtrain_common.files import Json

Outcome = Literal["right", "no_call", "wrong_tools", "wrong_arguments"]
NORMALIZATION = str.maketrans("'", '"', " ,./-_*^")


def normalized(value: Any) -> Any:
    """Returns a string without case, spaces and some punctuation, so that "April 1, 2024" equals "april 1 2024"."""
    return value.translate(NORMALIZATION).lower() if isinstance(value, str) else value


def type_of_options(options: Sequence[Any]) -> type | None:
    """Returns the type of the first allowed value, or None if the parameter may only be left out."""
    return next((type(option) for option in options if option != OMITTED), None)


def is_same_object(value: Any, option: Any) -> bool:
    """Whether an object has an allowed value under each key, and lacks no key that must be there."""
    if not (isinstance(value, dict) and isinstance(option, dict) and value.keys() <= option.keys()):
        return False
    for key, given in option.items():
        options = given if isinstance(given, list) else [given]
        if key not in value:
            if OMITTED not in options:
                return False
        elif not any(is_same_member(value[key], inner) for inner in options):
            return False
    return True


def is_same_member(value: Any, option: Any) -> bool:
    # BFCL compares an object within an object with its lists of allowed values, which no right call equals.
    return is_same_object(value, option) if isinstance(option, dict) else normalized(value) == normalized(option)


def is_same_list(value: list[Any], option: Any, item_type: type | None) -> bool:
    """Whether a list has the option's items in their order. An empty one stands for leaving the parameter out."""
    items = [] if option == OMITTED else option
    if not isinstance(items, list) or len(items) != len(value):
        return False
    if item_type is dict:
        return all(map(is_same_object, value, items))
    return list(map(normalized, value)) == list(map(normalized, items))


def has_item_types(value: list[Any], options: Sequence[Any], item_type: type | None) -> bool:
    """Whether a list's items have the declared type, or that of an option's items. Here an integer is no float."""
    return item_type is None or any(
        not isinstance(option, list) or all(type(item) in (item_type, type_of_options(option)) for item in value)
        for option in options
    )


def is_allowed(value: Any, options: Sequence[Any], schema: Json) -> bool:
    """Whether an argument has the type that its schema declares, and is one of the options."""
    type_name = schema.get("type", "any")
    declared = PARAMETER_TYPES[type_name]
    item_type = PARAMETER_TYPES.get(schema.get("items", {}).get("type"))
    if type_name == "tuple" and isinstance(value, tuple):
        value = list(value)
    is_declared = type(value) is declared or (declared is float and type(value) is int)
    if is_declared and declared is list and not has_item_types(value, options, item_type):
        return False
    if (option_type := type_of_options(options)) not in (None, declared):
        # The request names a variable in place of a value, or the answer ignores the schema. Only equality counts.
        return (is_declared or type(value) is option_type) and value in options
    if not is_declared:
        return False
    if declared is dict:
        return any(is_same_object(value, option) for option in options)
    if declared is list:
        return any(is_same_list(value, option, item_type) for option in options)
    return normalized(value) in map(normalized, options)


def is_expected(call: ToolCall, expected: ExpectedCall, parameters: Json) -> bool:
    """Whether a call has the expected name, every argument that it needs, no other, and an allowed value for each."""
    if call.name != expected.name or call.arguments is None:
        return False
    schemas = parameters.get("properties", {})
    needed = {name for name, options in expected.allowed.items() if OMITTED not in options}
    needed.update(parameters.get("required", []))
    if not needed <= call.arguments.keys() <= schemas.keys() & expected.allowed.keys():
        return False
    return all(is_allowed(value, expected.allowed[name], schemas[name]) for name, value in call.arguments.items())


def judge(calls: Sequence[ToolCall], item: ToolCallItem) -> Outcome:
    """Returns "right" if the calls and the expected ones can be paired in some order, and else what is wrong."""
    # Imported late, since every command loads this module.
    from scipy.optimize import linear_sum_assignment

    if not calls:
        return "no_call" if item.expected else "right"
    if sorted(call.name for call in calls) != sorted(expected.name for expected in item.expected):
        return "wrong_tools"
    fits = np.array(
        [[is_expected(call, each, item.parameters_of(each.name)) for each in item.expected] for call in calls]
    )
    return "right" if fits[linear_sum_assignment(fits, maximize=True)].all() else "wrong_arguments"
