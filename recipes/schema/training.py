"""The settings under `train`, which every training stage may override."""

import math
from contextlib import suppress
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from recipes.schema.base import ConfigModel, as_list
from recipes.schema.megatron import MegatronSettings
from recipes.schema.units import EvalInterval, Interval, PositiveCount, Seconds, Span, StageSpan, StepRange

Beta = Annotated[float, Field(ge=0, lt=1)]
RecomputedModule = Literal["core_attn", "layernorm", "mlp", "moe"]
AttentionName = Literal["torch", "flex", "cudnn", "flash_3", "flash_4", "transformer_engine"]


def parse_switch(value: Any) -> Any:
    """Reads `true` as a section with all its defaults, and `false` as no section."""
    if value is True:
        return {}
    if value is False:
        return None
    return value


def parse_names(value: Any) -> Any:
    """Reads one name or several. A tuple is what a model's own dump holds."""
    return value if isinstance(value, tuple) else as_list(value)


def parse_recompute(value: Any) -> Any:
    """Reads `true`, `false`, or one or more modules. A union's own error would be two, one for each member."""
    with suppress(ValidationError):
        return TypeAdapter(bool).validate_python(value)
    modules = parse_names(value)
    known = get_args(RecomputedModule)
    if unknown := [module for module in modules if module not in known]:
        raise ValueError(f"expected true, false, or a list from {', '.join(known)}; found {unknown[0]!r}")
    return tuple(sorted(set(modules))) or False


class LearningRate(ConfigModel):
    """A stage's learning-rate schedule, as the recipe states it."""

    peak: NonNegativeFloat
    """The highest learning rate, which is reached at the end of the warmup."""
    warmup: StageSpan | None = None
    """The length of the linear warmup from zero to `peak`. A stage that starts with fresh Adam moments must set it, if
    only to 0."""
    decay: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    """How the learning rate goes from `peak` to `final` after the warmup. `constant` stays at `peak`, and `wsd` stays
    there until the `cooldown`, over which it falls linearly."""
    final: NonNegativeFloat = 0.0
    """The learning rate that the decay reaches at the stage's last step. It is an absolute rate, and no fraction of
    `peak`."""
    cooldown: StageSpan = Span(Fraction(1, 10), "share")
    """The length of the linear decay at the end of a stage with `decay: wsd`."""

    @model_validator(mode="after")
    def keys_fit_decay(self) -> Self:
        if "cooldown" in self.model_fields_set and self.decay != "wsd":
            raise ValueError("cooldown applies only with decay: wsd")
        return self


class Schedule(ConfigModel):
    """A learning-rate schedule in whole optimizer steps. Its fields are stored in a stage's definition."""

    peak: float
    final: float
    warmup_steps: int
    decay_after: int
    """The last step at the peak rate."""
    steps: int
    """The length of the whole schedule."""
    cosine: bool
    """Whether the decay is a cosine. Otherwise it is linear."""
    taken: int = 0
    """For a branch, the steps of this schedule that its parent had already taken."""

    def at(self, step: int) -> float:
        """Returns the learning rate of the stage's step `step`, counted from 1."""
        step += self.taken
        if step < self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if step <= self.decay_after:
            return self.peak
        progress = (step - self.decay_after) / (self.steps - self.decay_after)
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.cosine else 1 - progress
        return self.final + (self.peak - self.final) * remaining


class SkipStep(ConfigModel):
    """When an optimizer step counts as a spike, whose update is skipped. As in OLMo-core's SkipStepAdamW."""

    window: Annotated[int, Field(ge=6)] = 128
    """The number of recent steps whose losses and gradient norms a step is compared with. Nothing is skipped until the
    stage has taken about half as many."""
    sigma: PositiveFloat = 6.0
    """A step's update is skipped if its loss or gradient norm is more than this many standard deviations above the mean
    of the `window`."""


class Divergence(ConfigModel):
    """When a stage's loss counts as having diverged."""

    steps: PositiveInt = 50
    """For how many steps the loss must stay far above its trend before the stage saves and stops."""
    rise: PositiveFloat = 0.5
    """How many nats above its trend a loss counts as diverged. Four times as many are allowed above the loss of an
    earlier, lower learning rate, as in a warmup."""


class Profile(ConfigModel):
    """The steps of which torch's profiler records a trace."""

    SHORTHAND_KEY = "steps"

    steps: Annotated[list[StepRange], BeforeValidator(as_list)]
    """The optimizer steps to trace, such as `100-102`. Each gives one file for each traced rank."""
    ranks: Annotated[list[NonNegativeInt], BeforeValidator(as_list)] = [0]
    """The ranks that record a trace."""

    def traces(self, step: int) -> bool:
        return any(step in steps for steps in self.steps)

    def ranks_beyond(self, world_size: int) -> list[int]:
        return [rank for rank in self.ranks if rank >= world_size]


class InstanceFilter(ConfigModel):
    """Which sequences are so repetitive that their loss is masked."""

    max_period: PositiveInt = 13
    """The length, in tokens, of the longest repeating pattern that the instance filter looks for."""
    repeats: Annotated[int, Field(ge=3)] = 32
    """A sequence's loss is masked if a pattern occurs in it at least this many times in a row."""


class ShortContext(ConfigModel):
    """A mixed context window: part of a long-context stage is trained at a shorter length."""

    share: Annotated[float, Field(gt=0, lt=1)]
    """The fraction of each source's sequences that is trained at the short length."""
    seq_len: Annotated[PositiveCount, Field(ge=2)]
    """The short length, in tokens. Documents in those sequences are cut into pieces of at most this length, which do
    not attend to each other."""


class OptimizerSettings(ConfigModel):
    """The settings of AdamW, of gradient clipping and of skipping spikes."""

    state: Literal["fresh", "keep"] | None = None
    """Whether Adam's moments start from zero (`fresh`) or from the parent's (`keep`, an error if it has none). Default:
    `keep` if the parent has moments, else `fresh`."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's beta1 and beta2: the decay rates of its first and second moments."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon, which is added to the denominator of the update."""
    weight_decay: NonNegativeFloat = 0.1
    """AdamW's decoupled weight decay coefficient."""
    no_decay: tuple[Literal["embedding", "norms", "biases", "head"], ...] = ("embedding",)
    """The parameters that get no weight decay. A tied embedding and output matrix gets none if either `embedding` or
    `head` is listed, and a LayerNorm's bias if either `norms` or `biases` is. `biases` includes Gated DeltaNet's
    `dt_bias` and `A_log`."""
    clip: NonNegativeFloat = 1.0
    """The global gradient norm is clipped to this value. 0 turns clipping off."""
    skip_step: Annotated[SkipStep | None, BeforeValidator(parse_switch)] = None
    """Skips the optimizer update of a step whose loss or gradient norm spikes. `true` turns this on with the default
    thresholds."""


class RouterSettings(ConfigModel):
    """The auxiliary losses of a mixture of experts. Each is a mean over the layers and the tokens."""

    balance_loss: NonNegativeFloat | None = None
    """The coefficient of the load-balancing loss, which is 1 in a layer whose experts are evenly used. 0 turns it off.
    Default: the base's."""
    z_loss: NonNegativeFloat | None = None
    """The coefficient of the mean squared log-sum-exp of the routers' logits. 0 turns it off. Default: the base's."""
    balance_over: Literal["sequence", "batch"] | None = None
    """Whether the experts' loads are to be even within each sequence, or over the global batch. `batch` costs an extra
    forward pass, unless each rank has only one micro-batch. Default: `sequence` for OLMoE, `batch` for Qwen 3."""


class ParallelConfig(ConfigModel):
    """The model-parallel layout."""

    tensor: PositiveInt = 1
    """The tensor-parallel size. It must divide the number of key-value heads, and a dense model's feed-forward
    size."""
    pipeline: PositiveInt = 1
    """The pipeline-parallel size: how many ranks divide the layers among them, evenly or not."""
    virtual: PositiveInt = 1
    """The number of virtual stages on each pipeline rank, for Megatron's interleaved schedule. A data-parallel rank's
    micro-batches in a step must then be a multiple of `pipeline`."""
    layers: tuple[NonNegativeInt, ...] | None = None
    """The number of layers in each of the `pipeline` x `virtual` stages, from the first to the last. Default: as even
    as can be, with fewer on the ranks of the head and the embedding."""
    context: PositiveInt = 1
    """The context-parallel size. It must divide the number of query heads on one tensor-parallel rank. Multiplied by
    `tensor` if `sequence` is on, it must also divide `seq_len`."""
    expert: PositiveInt = 1
    """The expert-parallel size: how many ranks divide a layer's experts among them. They are tensor-, context- and
    data-parallel ranks at the same time, so it must divide the ranks of one pipeline stage, and the experts."""
    sequence: bool = True
    """Whether sequence parallelism is on, so that tensor-parallel ranks also split the activations between layers. It
    has no effect with `tensor: 1`."""

    @model_validator(mode="after")
    def stages_fit_ranks(self) -> Self:
        if self.pipeline == 1 and (self.virtual > 1 or self.layers is not None):
            raise ValueError(f"{'virtual' if self.virtual > 1 else 'layers'} needs pipeline above 1")
        if self.layers is None:
            return self
        if len(self.layers) != self.stages:
            raise ValueError(f"layers needs {self.stages} numbers, one for each of the pipeline x virtual stages")
        if 0 in (self.layers[1:-1] if self.virtual > 1 else self.layers):
            raise ValueError("only the first and the last of virtual stages may have 0 layers")
        return self

    @property
    def stages(self) -> int:
        """The number of pipeline stages, virtual ones included."""
        return self.pipeline * self.virtual

    @property
    def ranks(self) -> int:
        """The fewest ranks that hold the whole model. A job needs a multiple of them."""
        return math.lcm(self.tensor * self.context, self.expert) * self.pipeline

    @property
    def ranks_per_sequence(self) -> int:
        """The number of ranks that work on one micro-batch. A job's ranks, divided by it, are data-parallel."""
        return self.tensor * self.pipeline * self.context

    @property
    def sequence_shards(self) -> int:
        """The number of ranks over which a sequence's activations are split between layers."""
        return self.context * (self.tensor if self.sequence else 1)


class Wandb(ConfigModel):
    """Where metrics go on Weights & Biases."""

    project: str
    """The Weights & Biases project that runs are logged to."""
    entity: str | None = None
    """The Weights & Biases user or team that owns the project. Default: the account's default entity."""


def parse_micro_batch(value: Any) -> int | Literal["auto"]:
    if value == "auto":
        return "auto"
    if isinstance(value, bool) or (isinstance(value, str) and value.isalpha()):
        raise ValueError(f"expected 'auto' or a whole number, found {value!r}")
    return TypeAdapter(PositiveInt).validate_python(value)


MicroBatch = Annotated[
    int | Literal["auto"], PlainValidator(parse_micro_batch, json_schema_input_type=PositiveInt | Literal["auto"])
]


class RuntimeConfig(ConfigModel):
    """How a model is computed, in training and in scoring: precision, kernels and layout."""

    precision: Literal["fp32", "bf16", "fp8"] = "bf16"
    """The precision of the forward and backward passes. Master weights, Adam's moments and gradient sums are always
    fp32. A CPU without bf16 instructions is faster in `fp32`. `fp8` is `bf16` with the layers' matrix products in
    FP8."""
    backend: Literal["auto", "torch", "transformer_engine"] = "auto"
    """Which kernels run the model. `auto` takes `torch`, also where Transformer Engine is installed, since that back
    end has not been run."""
    attention: Annotated[
        tuple[Literal["auto", "all", AttentionName], ...], BeforeValidator(parse_names), Field(min_length=1)
    ] = ("auto",)
    """The attention kernels that the `torch` back end may train with on a GPU. It takes the fastest that passes a
    check. `auto` stands for those that have run on a GPU, which is `torch` alone."""
    parallel: ParallelConfig = ParallelConfig()
    """How one copy of the model is spread over ranks. The remaining ranks are data-parallel."""
    micro_batch: MicroBatch = "auto"
    """The number of sequences in one forward and backward pass of a data-parallel rank. Multiplied by the data-parallel
    size, it must divide the sequences of a batch. `auto` takes the largest that fits a GPU, and on CPUs the largest of
    up to 1,024 tokens."""
    recompute: Annotated[bool | tuple[RecomputedModule, ...], BeforeValidator(parse_recompute)] = False
    """Which activations are recomputed in the backward pass. With `true`, each layer keeps only its input. A list
    recomputes only those modules, as Megatron's selective recomputation does."""
    megatron: MegatronSettings = MegatronSettings()
    """Some of Megatron's own settings, for speed and memory. One that would have no effect is refused."""
    timeout: Seconds = 1800
    """How long a rank waits for the others in a collective before it fails."""
    peak_tflops: PositiveFloat | None = None
    """The peak TFLOP/s of one GPU, from which model FLOP utilization is logged. Default: midtrain's figure for the
    card, if it knows the card."""

    @model_validator(mode="after")
    def backend_has_the_precision(self) -> Self:
        # In fp32 its attention cannot take packed documents without a [tokens, tokens] mask.
        if (self.backend, self.precision) == ("transformer_engine", "fp32"):
            raise ValueError(f"backend '{self.backend}' does not run {self.precision}. Use backend: auto")
        return self

    @model_validator(mode="after")
    def backend_has_a_choice_of_attention(self) -> Self:
        if self.backend == "transformer_engine" and self.attention != ("auto",):
            raise ValueError(f"backend '{self.backend}' has its own attention. Set attention or backend to auto")
        return self

    @property
    def micro_batch_size(self) -> int:
        """`micro_batch` as a number. Until a job has chosen one, `auto` counts as 1, which it can always take."""
        return 1 if self.micro_batch == "auto" else self.micro_batch

    def with_micro_batch(self, size: int) -> Self:
        return self.model_copy(update={"micro_batch": size})

    @property
    def recomputed_modules(self) -> tuple[RecomputedModule, ...]:
        """The modules of selective recomputation."""
        return () if isinstance(self.recompute, bool) else self.recompute

    @property
    def micro_batch_group(self) -> int:
        """How many micro-batches pass a virtual stage before its rank turns to the next."""
        return self.megatron.microbatch_group_size_per_vp_stage or self.parallel.pipeline

    def can_schedule(self, num_micro_batches: int) -> bool:
        """Returns whether the pipeline schedule takes that many. The interleaved one needs a group for all ranks."""
        groups, rest = divmod(num_micro_batches, self.micro_batch_group)
        return self.parallel.virtual == 1 or (groups > 0 and not 0 < rest < self.parallel.pipeline)

    def without_megatron(self) -> "RuntimeConfig":
        """Returns the settings for passes over other shapes than the stage's, which `megatron` is not tuned for."""
        return self.runtime_config().model_copy(update={"megatron": MegatronSettings()})

    def for_scoring(self) -> "RuntimeConfig":
        """Returns the settings to score with. A model that was trained in FP8 is exported, and so scored, in bf16."""
        precision = "bf16" if self.precision == "fp8" else self.precision
        return self.without_megatron().model_copy(update={"precision": precision, "recompute": False})

    def runtime_config(self) -> "RuntimeConfig":
        """Returns only the fields of RuntimeConfig, also from a subclass."""
        return RuntimeConfig.model_construct(**{key: getattr(self, key) for key in RuntimeConfig.model_fields})


class TrainConfig(RuntimeConfig):
    """The keys of `train`: all that a training stage needs but its length, data and parent."""

    seq_len: Annotated[PositiveCount, Field(ge=2)]
    """The number of tokens in a training sequence. Its last token has no label. Set it under `train` or in each
    stage."""
    batch_tokens: PositiveCount
    """The global batch size, in tokens per optimizer step. It must be a multiple of `seq_len`. Set it under `train` or
    in each stage."""
    lr: LearningRate
    """The learning-rate schedule, which starts anew in each stage."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """The settings of the AdamW optimizer and of gradient clipping."""
    z_loss: NonNegativeFloat = 1e-5
    """The coefficient of the z-loss, which is the mean squared log-sum-exp of the logits. 0 turns it off."""
    router: RouterSettings = RouterSettings()
    """The auxiliary losses of a mixture of experts. A dense base refuses them."""
    instance_filter: Annotated[InstanceFilter | None, BeforeValidator(parse_switch)] = None
    """Masks the loss of any sequence in which a short pattern of tokens repeats many times, as OLMo does. `true` turns
    this on with the default thresholds."""
    packing: Literal["concat", "best_fit"] = "concat"
    """How documents are packed into sequences. `concat` joins them and cuts every `seq_len` tokens, and `best_fit`
    keeps each document whole if it fits, with padding."""
    mask_documents: bool = True
    """Whether attention and the loss are masked at document boundaries. Position ids then restart with each
    document."""
    mask_prompts: bool = False
    """Whether the loss is masked on the tokens of each source's `prompt`. An SFT probe has it on by default."""
    short_context: ShortContext | None = None
    """Trains a share of the sequences at a shorter length, so that a long-context stage also sees short contexts."""
    save_every: Interval = Span(Fraction(1800), "seconds")
    """The interval between checkpoints: in tokens, in steps, as a share of the stage, or in wall-clock time."""
    keep_checkpoints: PositiveInt = 2
    """How many of a run's newest checkpoints are kept, besides those that later stages and soups need. Except in an
    integration test, an experiment's arm keeps none after its export unless another run needs them."""
    eval_every: EvalInterval = "auto"
    """The interval at which the training job scores the held-out losses and the capabilities' `loss` sets, written like
    `save_every`. `auto` takes one that costs under 2% of the stage's time, and `false` turns it off."""
    tasks_every: EvalInterval = "auto"
    """The interval, in tokens, steps or a share of the stage, at which a checkpoint is saved and scored beside the
    training on the measurements that are no `loss`. `auto` takes up to nine of the stage's saves, if it has 1,000 steps
    or an interval under `eval_every`. `false` turns it off."""
    divergence: Annotated[Divergence | None, BeforeValidator(parse_switch)] = Divergence()
    """A stage whose loss stays far above its trend saves and stops. `false` lets it go on. Default: `true`."""
    profile: Profile | None = None
    """Records a trace of chosen steps with torch's profiler, in the stage's `traces` folder."""
    wandb: Wandb | None = None
    """Logs metrics to Weights & Biases too. It needs midtrain's `wandb` extra."""

    @property
    def batch_sequences(self) -> int:
        return self.batch_tokens // self.seq_len


class StageConfig(TrainConfig):
    """The training settings of one stage, with its length."""

    NOT_INHERITED: ClassVar[frozenset[str]] = frozenset()
    """Keys of the recipe's `train` that this kind of stage does not take as defaults."""
    KIND_DEFAULTS: ClassVar[dict[str, Any]] = {}
    """Settings that this kind of stage merges over `train`, and under the stage's own."""

    tokens: PositiveCount
    """The number of tokens to train on, rounded up to whole steps. In an experiment or SFT probe, each run gets this
    many."""

    @property
    def steps(self) -> int:
        """The number of optimizer steps."""
        return -(-self.tokens // self.batch_tokens)

    def steps_in(self, span: Span | None) -> int:
        """Returns the number of this stage's steps that `span` covers."""
        return span.steps(self.batch_tokens, self.steps) if span else 0

    @property
    def schedule(self) -> Schedule:
        lr = self.lr
        warmup_steps = self.steps_in(lr.warmup)
        if lr.decay == "constant":
            decay_after = self.steps
        elif lr.decay == "wsd":
            decay_after = self.steps - self.steps_in(lr.cooldown)
        else:
            decay_after = warmup_steps
        return Schedule(
            peak=lr.peak,
            final=lr.final,
            warmup_steps=warmup_steps,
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
        if isinstance(self.tasks_every, Span) and self.tasks_every.unit == "seconds":
            raise ValueError("tasks_every takes no duration, since its steps are planned ahead. Give tokens or steps")
        spans = {"lr.warmup": self.lr.warmup, "lr.cooldown": self.lr.cooldown, "save_every": self.save_every}
        for key, span in (spans | {"eval_every": self.eval_every, "tasks_every": self.tasks_every}).items():
            if isinstance(span, Span) and span.unit == "tokens" and 0 < span.amount < self.batch_tokens:
                raise ValueError(
                    f"{key} counts tokens, and {span.amount} is less than one batch. "
                    f"For steps, write '{span.amount} steps'"
                )
        if self.batch_sequences % self.micro_batch_size:
            raise ValueError(
                f"micro_batch ({self.micro_batch}) must divide the {self.batch_sequences} sequences of a batch"
            )
        if self.short_context and self.short_context.seq_len >= self.seq_len:
            raise ValueError("short_context.seq_len must be below seq_len")
        if self.lr.final > self.lr.peak:
            raise ValueError(f"lr.final ({self.lr.final:g}) must not be above lr.peak ({self.lr.peak:g})")
        schedule = self.schedule
        if not schedule.warmup_steps <= schedule.decay_after <= self.steps:
            raise ValueError(
                f"lr.warmup and the decay do not fit in the stage's {self.steps} steps. Shorten them, or raise 'tokens'"
            )
        return self
