"""A soup's `weights`: numbers, or the name of a rule that gives them."""

from typing import Annotated, Any, Final, Literal

from pydantic import ConfigDict, PositiveFloat, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator

LINEAR_DECAY: Final = "linear_decay"


def parse_soup_weights(value: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """Reads either form. A union's own error would be two, one for each member."""
    if value == LINEAR_DECAY:
        return value
    if not isinstance(value, list | tuple) or any(isinstance(weight, bool) for weight in value):
        raise ValueError(f"expected a list of numbers, or {LINEAR_DECAY}; found {value!r}")
    return TypeAdapter(list[PositiveFloat], config=ConfigDict(allow_inf_nan=False)).validate_python(value)


SoupWeights = Annotated[list[PositiveFloat] | Literal["linear_decay"], WrapValidator(parse_soup_weights)]
