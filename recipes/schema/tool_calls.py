"""The `tool_calls` and `tool_call_loss` keys of a capability."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, model_validator

from recipes.schema.base import Locations
from recipes.schema.measures import MeasureConfig
from recipes.schema.units import PositiveCount

DEFAULT_EXAMPLES = 3


class ToolCallItems(MeasureConfig):
    """Requests with the tools on offer and the right calls, in BFCL's format, and how a model is prompted with them."""

    files: Annotated[Locations, Field(min_length=1)]
    """Paths or patterns of the files of items, which have BFCL's fields `id`, `question` and `function`."""
    answers: Locations = []
    """The files that give each `id` its `ground_truth`, as BFCL's `possible_answer` folder does. Without them, each
    item has that field itself."""
    chat: bool = False
    """Whether a prompt is written with the chat template. If false, it is plain text, as `flatten_chat` writes it."""
    num_fewshot: NonNegativeInt | None = None
    """The number of other items that a plain prompt shows first, with their calls. Default: 3."""

    @property
    def num_examples(self) -> int:
        if self.chat:
            return 0
        return DEFAULT_EXAMPLES if self.num_fewshot is None else self.num_fewshot

    @property
    def item_files(self) -> list[str]:
        return [*self.files, *self.answers]

    @model_validator(mode="after")
    def chats_have_no_examples(self) -> Self:
        if self.chat and self.num_fewshot:
            raise ValueError("'num_fewshot' applies only without 'chat': a conversation has one list of tools")
        return self


class ToolCalls(ToolCallItems):
    """Tool calls that the model writes, judged by their names and arguments under BFCL's rules."""

    max_new_tokens: PositiveCount = 512
    """The largest number of tokens to generate for each answer."""

    @property
    def metric_name(self) -> str:
        return "tool_calls"


class ToolCallLoss(ToolCallItems):
    """The loss on the right tool calls, which moves long before a small model writes one."""

    IS_LOSS = True

    @property
    def metric_name(self) -> str:
        return "tool_call_loss"
