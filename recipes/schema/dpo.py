"""The DPO probe. Its defaults are those of Tulu 3's 8B model."""

from typing import TYPE_CHECKING, Any, Self

from pydantic import PositiveFloat, PositiveInt, PrivateAttr, model_validator

from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.schema.examples import ExampleTraining
from recipes.schema.experiments import Weights
from recipes.schema.probes import ProbeDesign
from recipes.schema.stages import ProbeStage
from recipes.schema.training import StageConfig
from recipes.schema.units import PositiveCount, Span

if TYPE_CHECKING:
    from recipes.schema.recipe import Recipe

ACCURACY = "preference accuracy"
MARGIN = "preference margin"
ANY_STEPS = 10**9
"""A length in which every warmup fits, to check the other settings before the real one is known."""
FIXED_SETTINGS: Json = {"packing": "best_fit", "mask_documents": True, "mask_prompts": True, "z_loss": 0}
"""Each response is scored whole and by itself, and DPO's is the only loss on it."""


class Dpo(ProbeDesign):
    """A DPO probe: a short training on preference pairs, with the log-probabilities divided by the lengths."""

    KEY = "dpo"
    LABEL = "DPO"
    SHAPES = ("pairs",)
    TARGETS = (ACCURACY, MARGIN)

    data: Weights
    """The pairs to train on: a source that has `chosen` and `rejected`, or several with their shares of the pairs."""
    beta: PositiveFloat = 5.0
    """The factor on the difference of the two responses' mean log-probability ratios."""
    batch_pairs: PositiveInt = 128
    """The global batch size, in pairs per optimizer step."""
    pairs: PositiveCount | None = None
    """The number of pairs to train on, rounded up to whole steps. Default: the whole batches of one epoch."""
    _tokens: int | None = PrivateAttr(None)
    """The stage's `tokens`. A run's definition has only the steps that they came to."""

    def definition(self, without_defaults: bool = False) -> Json:
        stated_tokens = {"tokens": self._tokens} if self._tokens or not without_defaults else {}
        return {self.KEY: super().definition(without_defaults)[self.KEY] | stated_tokens}

    def check(self, recipe: "Recipe", settings: StageConfig) -> None:
        for name in recipe.members(list(self.data)):
            if (recipe.sources[name].max_length or 0) > settings.seq_len:
                raise MidtrainError(
                    f"source '{name}' keeps pairs of up to {recipe.sources[name].max_length:,} tokens, and seq_len is "
                    f"{settings.seq_len:,}. Set sources.{name}.max_length to that, or raise seq_len."
                )
        own_name = next(name for name, stage in recipe.stages.items() if stage is settings)
        references = (reference for stage in recipe.stages.values() for reference in stage.input_models)
        along = [reference for reference in references if "@" in reference and reference.startswith(f"{own_name}-")]
        if not self.pairs and (along or isinstance(settings.tasks_every, Span)):
            subject = f"'{along[0]}'" if along else "tasks_every"
            raise MidtrainError(f"{subject} needs the probe's length before its data is prepared. Give it 'pairs'.")


class DpoStage(ProbeStage):
    """A probe that is direct preference optimization."""

    SELECTING_KEYS = ("dpo",)
    NOT_INHERITED = ProbeStage.NOT_INHERITED | {"batch_tokens", "tasks_every"}
    KIND_DEFAULTS = {
        **FIXED_SETTINGS,
        "lr": ProbeStage.KIND_DEFAULTS["lr"] | {"peak": 5e-7},
        "optimizer": ProbeStage.KIND_DEFAULTS["optimizer"] | {"weight_decay": 0},
    }

    dpo: Dpo
    """Makes the stage a DPO probe, and names the pairs to train on."""
    tokens: PositiveCount | None = None  # type: ignore[assignment]
    """About how many tokens to train on, in place of `dpo.pairs`. A pair's prompt counts twice. Default: one epoch."""
    batch_tokens: None = None  # type: ignore[assignment]
    _counted_steps: int | None = PrivateAttr(None)

    @classmethod
    def check_keys(cls, given: dict[str, Any]) -> None:
        if "batch_tokens" in given:
            raise ValueError("a DPO probe's batch is a number of pairs. Write dpo: {data: ..., batch_pairs: 128}")
        super().check_keys(given)

    @property
    def design(self) -> Dpo:
        design = self.dpo.model_copy()
        design._tokens = self.tokens
        return design

    @property
    def known_steps(self) -> int | None:
        """The number of optimizer steps. Unless `dpo.pairs` states it, it is None until the pairs are prepared."""
        return -(-self.dpo.pairs // self.dpo.batch_pairs) if self.dpo.pairs else self._counted_steps

    def with_counted_steps(self, steps: int | None) -> Self:
        """Returns the stage with the length that its data gives it."""
        stage = self.model_copy()
        stage._counted_steps = steps
        return stage

    def run_settings(self, parent: str, steps: int | None = None) -> ExampleTraining:
        return ExampleTraining.of(super().run_settings(parent), self.dpo.batch_pairs, steps or self.known_steps or 1)

    @model_validator(mode="after")
    def settings_agree(self) -> Self:
        if self.tokens and self.dpo.pairs:
            raise ValueError("give 'tokens' or 'dpo.pairs', not both")
        for key, value in (FIXED_SETTINGS | {"short_context": None, "instance_filter": None}).items():
            if getattr(self, key) != value:
                raise ValueError(f"{key} does not apply to DPO, which scores each response whole, by its own loss")
        if any(span and span.amount and span.unit == "tokens" for span in (self.lr.warmup, self.lr.cooldown)):
            raise ValueError("lr: a DPO probe's steps have no fixed number of tokens. Give steps or a percentage")
        # A batch is packed into as many micro-batches as it needs, so `micro_batch` need not divide it.
        settings = self.run_settings("", self.known_steps or ANY_STEPS).model_copy(update={"micro_batch": 1})
        settings.settings_agree()  # type: ignore[operator]
        return self
