"""The items of a tool-calling benchmark, from files in BFCL's format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from data_prep.read.inputs import find_inputs
from data_prep.read.readers import read_records
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json

PARAMETER_TYPES: dict[str, type] = {
    **dict.fromkeys(["string", "any"], str),
    **dict.fromkeys(["float", "number"], float),
    **dict.fromkeys(["array", "tuple"], list),
    **dict.fromkeys(["dict", "object"], dict),
    "integer": int,
    "boolean": bool,
}
"""The Python type of each of BFCL's and JSON Schema's names for one."""
OMITTED = ""
"""Among a parameter's allowed values, it says that the parameter may be left out."""
NUMBER_IN_ID = re.compile(r"_[\d-]+$")
OTHER_LANGUAGE = re.compile(r"(^|_)(java|javascript)$")


class ToolCall(NamedTuple):
    name: str
    arguments: Json | None
    """None if they cannot be read."""


class ExpectedCall(NamedTuple):
    name: str
    allowed: dict[str, list[Any]]
    """By parameter, its right values. An object among them has such a list under each of its keys."""


@dataclass(frozen=True)
class ToolCallItem:
    """One request, with the tools on offer and the calls that answer it."""

    id: str
    messages: list[Json]
    tools: list[Json]
    expected: list[ExpectedCall]
    """In any order. It is empty if no tool suits the request, so that the right reply calls none."""

    @property
    def category(self) -> str:
        return category_of(self.id)

    @property
    def request(self) -> str:
        """What the user says."""
        return "\n\n".join(message["content"] for message in self.messages if message["role"] == "user")

    def parameters_of(self, name: str) -> Json:
        """Returns the schema of a tool's arguments."""
        return next(tool.get("parameters", {}) for tool in self.tools if tool["name"] == name)

    def right_calls(self) -> list[ToolCall]:
        """Returns one right answer: each parameter's first allowed value, without those that may be left out."""
        return [
            ToolCall(name, first_values(allowed, self.parameters_of(name).get("required", [])))
            for name, allowed in self.expected
        ]


def category_of(item_id: str) -> str:
    """Returns an id without its number, such as `parallel` for `parallel_12`. Other ids make one category."""
    return NUMBER_IN_ID.sub("", item_id) if NUMBER_IN_ID.search(item_id) else "items"


def lists_allowed_values(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(options, list) for options in value.values())


def first_values(allowed: dict[str, list[Any]], required: Sequence[str] = ()) -> Json:
    return {
        key: written_out(next((option for option in options if option != OMITTED), OMITTED))
        for key, options in allowed.items()
        if options and (key in required or OMITTED not in options)
    }


def written_out(option: Any) -> Any:
    """Returns an allowed value as a call would have it, with one value under each key of its objects."""
    if isinstance(option, list):
        return list(map(written_out, option))
    return first_values(option) if lists_allowed_values(option) else option


def records_by_id(patterns: Sequence[str]) -> Iterator[tuple[str, str, Json]]:
    """Yields each record's id, place and fields."""
    seen = set()
    for file in find_inputs(patterns):
        for record in read_records(file):
            fields = record.fields()
            if "id" not in fields:
                raise MidtrainError(f"{record.place}: it has no field 'id'.")
            if (item_id := str(fields["id"])) in seen:
                raise MidtrainError(f"{record.place}: an earlier record has the id '{item_id}' too.")
            seen.add(item_id)
            yield item_id, record.place, fields


def messages_in(question: Any) -> list[Json]:
    """Returns the messages of a `question`: BFCL's list of turns, one list of messages, or the user's text."""
    if isinstance(question, str):
        return [{"role": "user", "content": question}]
    if question and all(isinstance(turn, list) for turn in question):
        if len(question) > 1:
            raise MidtrainError("it has several turns. Only items of one turn can be judged without running the tools.")
        (question,) = question
    messages = [{"role": message["role"], "content": message["content"]} for message in question]
    if not messages or not all(isinstance(message["content"], str) for message in messages):
        raise MidtrainError("its question has no text.")
    return messages


def check_expected(item: ToolCallItem) -> None:
    """Raises if the item's right calls could not be judged."""
    names = [tool["name"] for tool in item.tools]
    for name, allowed in item.expected:
        if name not in names:
            raise MidtrainError(f"its ground_truth calls '{name}', which is not among its functions.")
        if not lists_allowed_values(allowed):
            raise MidtrainError(f"its ground_truth must give a list of allowed values for each parameter of '{name}'.")
        for parameter, schema in item.parameters_of(name).get("properties", {}).items():
            for type_name in (schema.get("type", "any"), schema.get("items", {}).get("type", "any")):
                if parameter in allowed and str(type_name) not in PARAMETER_TYPES:
                    raise MidtrainError(
                        f"'{parameter}' has the type {type_name!r}. Known types are {', '.join(PARAMETER_TYPES)}."
                    )


def make_item(item_id: str, fields: Json) -> ToolCallItem:
    category = category_of(item_id)
    if OTHER_LANGUAGE.search(category):
        raise MidtrainError("it is of a Java or JavaScript category. Only BFCL's rules for Python are built.")
    messages = messages_in(fields["question"])
    ground_truth = fields.get("ground_truth", [] if category.endswith("irrelevance") else None)
    if ground_truth is None:
        raise MidtrainError(f"'{item_id}' has no ground_truth. Name the file that has it under 'answers'.")
    expected = [ExpectedCall(*pair) for call in ground_truth for pair in call.items()]
    tools = fields["function"] if isinstance(fields["function"], list) else [fields["function"]]
    item = ToolCallItem(item_id, messages, tools, expected)
    check_expected(item)
    return item


def read_tool_call_items(files: Sequence[str], answers: Sequence[str]) -> list[ToolCallItem]:
    """Returns the items of `files`, each joined with the record of `answers` that has its id."""
    answer_by_id = {item_id: fields for item_id, _, fields in records_by_id(answers)} if answers else {}
    items = []
    for item_id, place, fields in records_by_id(files):
        with error_context(place):
            try:
                items.append(make_item(item_id, fields | answer_by_id.get(item_id, {})))
            except (AttributeError, KeyError, TypeError) as error:
                cause = f"it has no field {error}" if isinstance(error, KeyError) else "a field is of another type"
                raise MidtrainError(
                    f"{cause}. Expected 'question', 'function' and 'ground_truth' as in BFCL."
                ) from None
    if not items:
        raise MidtrainError(f"{', '.join(files)} holds no items.")
    return items
