"""The settings under `train`, which every training stage may override."""

import math
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from recipes.schema.base import ConfigModel
from recipes.schema.units import Interval, PositiveCount, Seconds, Span, Stretch

Beta = Annotated[float, Field(ge=0, lt=1)]


def switch(value: Any) -> Any:
    """`true` turns a feature on with its defaults, and `false` turns it off."""
    return {} if value is True else None if value is False else value


class LearningRate(ConfigModel):
    peak: NonNegativeFloat
    """The highest rate."""
    warmup: Stretch | None = None
    """Tokens (`4Mi`), steps (`200 steps`) or a share (`5%`). Required with fresh moments; else none."""
    decay: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    """`wsd` is constant, then linear over `cooldown`."""
    final: NonNegativeFloat = 0.0
    """The rate at the last step."""
    cooldown: Stretch = Span(Fraction(1, 10), "share")
    """With `wsd`; written like `warmup`."""

    @model_validator(mode="after")
    def keys_fit_decay(self) -> Self:
        if "cooldown" in self.model_fields_set and self.decay != "wsd":
            raise ValueError("cooldown applies only with decay: wsd")
        return self


class Schedule(ConfigModel):
    """A learning rate in whole steps."""

    peak: float
    final: float
    warmup_steps: int
    decay_after: int
    steps: int
    cosine: bool
    taken: int = 0
    """Steps of it that the parent took."""

    def at(self, step: int) -> float:
        step += self.taken
        if step < self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if step <= self.decay_after:
            return self.peak
        progress = (step - self.decay_after) / (self.steps - self.decay_after)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.cosine else 1 - progress
        return self.final + (self.peak - self.final) * left


class SkipStep(ConfigModel):
    window: Annotated[int, Field(ge=6)] = 128
    """Steps to compare with. It acts once half of them are recorded in the stage."""
    sigma: PositiveFloat = 6.0
    """Standard deviations above their mean, of the loss or of the gradient norm."""


class InstanceFilter(ConfigModel):
    max_period: PositiveInt = 13
    """The longest pattern, in tokens."""
    repeats: Annotated[int, Field(ge=3)] = 32
    """How often it must stand in a row."""


class ShortContext(ConfigModel):
    """A mixed context window."""

    share: Annotated[float, Field(gt=0, lt=1)]
    """Of every source's sequences."""
    seq_len: Annotated[PositiveCount, Field(ge=2)]
    """Their documents are cut into pieces of at most this length."""


class OptimizerSettings(ConfigModel):
    state: Literal["fresh", "keep"] | None = None
    """Default: `keep` where the parent has Adam moments. Keeping what is not there is an error."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Of AdamW."""
    eps: PositiveFloat = 1e-8
    """Of AdamW."""
    weight_decay: NonNegativeFloat = 0.1
    """Of AdamW."""
    no_decay: tuple[Literal["embedding", "norms", "head"], ...] = ("embedding",)
    """What is spared. A tied matrix is spared under either name."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 for none."""
    skip_step: Annotated[SkipStep | None, BeforeValidator(switch)] = None
    """`true`, or settings: leave out the update after a spike."""


class ParallelConfig(ConfigModel):
    tensor: PositiveInt = 1
    """Must divide the key-value heads and the feed-forward size."""
    pipeline: PositiveInt = 1
    """Must divide the layers."""
    context: PositiveInt = 1
    """Must divide the query heads of one tensor rank."""
    sequence: bool = True
    """Whether tensor-parallel ranks also split the activations between layers."""

    @property
    def ranks(self) -> int:
        """The ranks that hold one copy of the model."""
        return self.tensor * self.pipeline * self.context

    @property
    def sequence_shards(self) -> int:
        return self.context * (self.tensor if self.sequence else 1)


class Wandb(ConfigModel):
    project: str
    """Its name."""
    entity: str | None = None
    """Its owner."""


class RuntimeConfig(ConfigModel):
    """How a model is computed."""

    precision: Literal["fp32", "bf16", "fp8"] = "bf16"
    """Master weights, moments and gradient sums are fp32. A CPU without bf16 instructions is faster in `fp32`."""
    backend: Literal["auto", "torch", "transformer_engine"] = "auto"
    """`auto` takes Transformer Engine on a GPU where it is installed, except in fp32."""
    parallel: ParallelConfig = ParallelConfig()
    """How one copy of the model is spread over ranks. The other ranks are data-parallel."""
    micro_batch: PositiveInt = 1
    """Sequences that a rank holds at once."""
    recompute: bool = False
    """Keep only each layer's input, and recompute the rest in the backward pass."""
    timeout: Seconds = 1800
    """How long a rank waits in a collective for the others."""
    peak_tflops: PositiveFloat | None = None
    """What one GPU can do at most, for a card that midtrain does not know."""

    @model_validator(mode="after")
    def backend_has_the_precision(self) -> Self:
        if (self.backend, self.precision) in (("torch", "fp8"), ("transformer_engine", "fp32")):
            raise ValueError(f"backend '{self.backend}' does not run {self.precision}")
        return self

    def for_scoring(self) -> "RuntimeConfig":
        """A model that was trained in FP8 is exported, and so scored, in bf16."""
        precision = "bf16" if self.precision == "fp8" else self.precision
        return self.execution().model_copy(update={"precision": precision, "recompute": False})

    def execution(self) -> "RuntimeConfig":
        return RuntimeConfig.model_construct(**{key: getattr(self, key) for key in RuntimeConfig.model_fields})


class TrainConfig(RuntimeConfig):
    seq_len: Annotated[PositiveCount, Field(ge=2)]
    """Tokens in a sequence. Its last token predicts nothing."""
    batch_tokens: PositiveCount
    """Tokens in a step; a multiple of `seq_len`."""
    lr: LearningRate
    """The learning rate."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """AdamW."""
    z_loss: NonNegativeFloat = 1e-5
    """The weight of the mean squared log-sum-exp of the logits."""
    instance_filter: Annotated[InstanceFilter | None, BeforeValidator(switch)] = None
    """`true`, or settings: a sequence with a much repeated pattern teaches nothing."""
    packing: Literal["concat", "best_fit"] = "concat"
    """How documents are laid out in sequences."""
    mask_documents: bool = True
    """Nothing is seen or predicted across a document boundary, and positions restart there."""
    mask_prompts: bool = False
    """A source's `prompt` is read, but not predicted. An SFT probe turns it on."""
    short_context: ShortContext | None = None
    """A mixed context window."""
    save_every: Interval = Span(Fraction(1800), "seconds")
    """Tokens, steps, a share, or a time in `s`, `min` or `h`."""
    keep_checkpoints: PositiveInt = 2
    """Besides those that later stages and soups need."""
    wandb: Wandb | None = None
    """Log to Weights & Biases. Needs the `wandb` extra."""

    @property
    def batch_sequences(self) -> int:
        return self.batch_tokens // self.seq_len


class StageConfig(TrainConfig):
    """Training settings with a length."""

    NOT_INHERITED: ClassVar[frozenset[str]] = frozenset()
    """Keys of the recipe's `train` that this kind of stage does not take as defaults."""
    KIND_DEFAULTS: ClassVar[dict[str, Any]] = {}
    """Settings that this kind of stage merges over `train`, and under the stage's own."""

    tokens: PositiveCount
    """The budget, rounded up to whole steps."""

    @property
    def steps(self) -> int:
        return -(-self.tokens // self.batch_tokens)

    def steps_in(self, span: Span | None) -> int:
        return span.steps(self.batch_tokens, self.steps) if span else 0

    @property
    def schedule(self) -> Schedule:
        lr, warmup = self.lr, self.steps_in(self.lr.warmup)
        decay_after = {"constant": self.steps, "wsd": self.steps - self.steps_in(lr.cooldown)}.get(lr.decay, warmup)
        return Schedule(
            peak=lr.peak,
            final=lr.final,
            warmup_steps=warmup,
            decay_after=decay_after,
            steps=self.steps,
            cosine=lr.decay == "cosine",
        )

    @model_validator(mode="after")
    def settings_agree(self) -> Self:
        if self.batch_tokens % self.seq_len:
            raise ValueError(
                f"batch_tokens ({self.batch_tokens}) must be a multiple of seq_len ({self.seq_len}). "
                "K and M are powers of ten, Ki and Mi of two"
            )
        for key, span in {
            "lr.warmup": self.lr.warmup,
            "lr.cooldown": self.lr.cooldown,
            "save_every": self.save_every,
        }.items():
            if span and span.unit == "tokens" and 0 < span.amount < self.batch_tokens:
                raise ValueError(
                    f"{key} counts tokens, and {span.amount} is less than one batch. "
                    f"For steps, write '{span.amount} steps'"
                )
        if self.batch_sequences % self.micro_batch:
            raise ValueError(
                f"micro_batch ({self.micro_batch}) must divide the {self.batch_sequences} sequences of a batch"
            )
        if self.short_context and self.short_context.seq_len >= self.seq_len:
            raise ValueError("short_context.seq_len must be below seq_len")
        if self.lr.final > self.lr.peak:
            raise ValueError("lr.final is above lr.peak")
        schedule = self.schedule
        if not schedule.warmup_steps <= schedule.decay_after <= self.steps:
            raise ValueError(f"lr.warmup and the decay do not fit in the stage's {self.steps} steps")
        return self
