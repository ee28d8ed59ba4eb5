"""A source's `steps`, each written as `- name: {settings}`: their names, their parsing and their order.

The modules beside this one hold the configs, by kind of step. A config class's name in snake case is the step's name in
a recipe, so renaming one breaks recipes and workdirs. What a step does is in the `Transform` under `data_prep/steps`
whose `config_type` is that class.
"""

from abc import ABC
from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator
from pydantic.alias_generators import to_snake

from midtrain_common.errors import suggest
from recipes.schema.base import SourceStep

# Their configs must exist when STEPS is collected.
from recipes.schema.steps import custom, filters, generation, transforms, verifiers  # noqa: F401


def concrete_subclasses(base: type[SourceStep]) -> Iterator[type[SourceStep]]:
    """All classes derived from `base`, but for those that list ABC as a base, which only hold shared keys."""
    for subclass in base.__subclasses__():
        if ABC not in subclass.__bases__:
            yield subclass
        yield from concrete_subclasses(subclass)


STEPS = {
    to_snake(config_type.__name__): config_type
    for config_type in sorted(concrete_subclasses(SourceStep), key=attrgetter("__module__"))
}
"""Every config class, by its name in a recipe. The order does not depend on which module was imported first."""


def step_name(step: SourceStep) -> str:
    """The step's name in a recipe."""
    return to_snake(type(step).__name__)


def check_order(steps: list[SourceStep]) -> list[SourceStep]:
    """Returns a source's steps, or raises ValueError if one would undo or miss the work of another."""
    for position, step in enumerate(steps):
        later = steps[position + 1 :]
        if step.MAKES_TOKENS and not all(later_step.KEEPS_TOKENS for later_step in later):
            *others, last = (name for name, config_type in STEPS.items() if config_type.KEEPS_TOKENS)
            raise ValueError(f"{step_name(step)} makes tokens, so only {', '.join(others)} and {last} may follow it")
        text_readers = [earlier for earlier in steps[:position] if earlier.READS_TEXT]
        if step.MAKES_TEXT and text_readers:
            raise ValueError(f"{step_name(step)} makes the text, so it must come before {step_name(text_readers[0])}")
        step.check_position(later)
    return steps


def parse_step(written: Any) -> SourceStep:
    """The config of a step that a recipe writes as `name` or as `{name: settings}`."""
    if isinstance(written, str):
        written = {written: {}}
    if not isinstance(written, dict) or len(written) != 1:
        raise ValueError("write a step as '- name' or '- name: {settings}'")
    ((name, settings),) = written.items()
    if name not in STEPS:
        raise ValueError(f"unknown step '{name}'. {suggest(str(name), STEPS)}")
    return STEPS[name].model_validate(settings or {})


AnyStep = Annotated[
    SourceStep,
    PlainValidator(parse_step),
    PlainSerializer(lambda step: {step_name(step): step.model_dump(mode="json")}),
]
