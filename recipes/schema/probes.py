"""The designs of probes: short post-training runs that are the same for every model compared.

A kind of probe is a subclass of `ProbeDesign`, and a `ProbeStage` that holds it.
"""

from typing import TYPE_CHECKING, ClassVar

from pydantic import PositiveInt

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.base import Names
from recipes.schema.experiments import Design, Weights
from recipes.schema.sources import Shape
from recipes.schema.training import StageConfig

if TYPE_CHECKING:
    from recipes.schema.recipe import Recipe


class ProbeDesign(Design):
    """What a probe trains on, and where it measures forgetting."""

    SHORTHAND_KEY = "data"
    KEY: ClassVar[str]
    """The key under which a stage holds it."""
    LABEL: ClassVar[str]
    """The kind's name in tables and messages."""
    SHAPES: ClassVar[tuple[Shape, ...]]
    """The shapes of source that it can train on."""
    TARGETS: ClassVar[tuple[str, ...]] = ()
    """Its own measures, on which an experiment's arms are judged after it."""
    NOT_DEFINING: ClassVar[frozenset[str]] = frozenset()
    """Its own keys that alter no weight."""

    data: Weights
    """The source to train on, or weights of several."""
    anchor: Names = []
    """The sources or buckets on whose held-out text forgetting is measured. Default: all sources whose role is
    `anchor`."""

    def names(self) -> list[str]:
        return [*self.data, *self.anchor]

    def anchor_sources(self, recipe: "Recipe") -> list[str]:
        """Returns the sources whose held-out text stands for the anchor."""
        by_role = [name for name, source in recipe.sources.items() if source.role_as(name) == "anchor"]
        return recipe.members(self.anchor) or by_role

    def definition(self, without_defaults: bool = False) -> Json:
        """Returns what it adds to a run's definition, which holds the training settings and the data already."""
        left_out = {"data", "anchor", *self.NOT_DEFINING}
        return {self.KEY: self.model_dump(mode="json", exclude=left_out, exclude_defaults=without_defaults)}

    def check(self, recipe: "Recipe", settings: StageConfig) -> None:
        """Raises MidtrainError if it does not fit the recipe, or its stage's `settings`. It reads no data."""

    def controls(self) -> dict[str, "ProbeDesign"]:
        """Returns the designs of further runs from each model, by label. No other probe goes on from those."""
        return {}

    def is_ordinary_training(self, recipe: "Recipe") -> bool:
        """Whether it trains as a stage with a mix does, so that any kind of stage may start from its models."""
        return False


class Sft(ProbeDesign):
    """An SFT probe: a short fine-tuning, with the loss on responses only."""

    KEY = "sft"
    LABEL = "SFT"
    SHAPES = ("text", "chats")

    data: Weights
    """The data to fine-tune on: a source that has `messages` or a `prompt`, or weights of several."""
    anchor: Names = []
    """The sources or buckets on whose held-out text forgetting and the gradient cosine are measured. Default: all
    sources whose role is `anchor`."""
    gradient_sequences: PositiveInt = 32
    """The number of sequences of SFT data, and of anchor text, over which the two gradients are computed for their
    cosine."""

    def definition(self, without_defaults: bool = False) -> Json:
        return {}

    def check(self, recipe: "Recipe", settings: StageConfig) -> None:
        for name in recipe.members(list(self.data)):
            source = recipe.sources[name]
            if source.is_chat and (source.max_length or 0) > settings.seq_len:
                raise MidtrainError(
                    f"sources.{name}.max_length is above the stage's seq_len of {settings.seq_len:,}, which would cut "
                    "conversations in the middle. Lower it, or leave it out."
                )
            if source.is_chat and (settings.packing != "best_fit" or not settings.mask_documents):
                raise MidtrainError(
                    f"source '{name}' holds conversations, which must stay whole and apart. Take 'packing' and "
                    "'mask_documents' out of this stage."
                )
            if settings.mask_prompts and not source.has_prompts:
                raise MidtrainError(
                    f"source '{name}' has no 'prompt' to mask. Give it one or 'messages', or set mask_prompts: false "
                    "on this stage to train on all of its text."
                )

    def is_ordinary_training(self, recipe: "Recipe") -> bool:
        return all(recipe.sources[name].shape == "text" for name in recipe.members(list(self.data)))
