"""The RLVR probe: its design, and the stage that holds it."""

import string
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from midtrain_common.files import Json
from recipes.schema.base import ConfigModel, Location, Template, as_list
from recipes.schema.examples import ExampleTraining
from recipes.schema.experiments import Weights
from recipes.schema.probes import ProbeDesign
from recipes.schema.stages import ProbeStage, TrainStage
from recipes.schema.units import PositiveCount, Span

RANDOM = "random"
"""The label of the control that trains on random rewards."""
AREA = "reward area"


def check_program(template: str) -> str:
    names = {name for _, name, _, _ in string.Formatter().parse(template) if name}
    if "completion" not in names or names - {"prompt", "completion"}:
        raise ValueError("it must hold {completion}, and may hold {prompt} besides")
    return template


class RewardFunction(ConfigModel):
    """A function of the user's that gives a response its reward."""

    file: Location
    """The path of the Python file that defines `function`. A started probe is held to its content, and to that of the
    user's modules that it imports."""
    function: str
    """The name of the function, which is called as `function(prompt, response, reference, **options)` with three texts.
    It returns a number, and 1 or more counts as a pass."""
    options: dict[str, Any] = {}
    """Further keyword arguments of the function."""


class SamplerConfig(ConfigModel):
    """What writes the responses. Each rank has a whole copy of the model for it."""

    SHORTHAND_KEY = "backend"

    backend: Literal["transformers", "vllm"] = "transformers"
    """`transformers` samples inside each rank. `vllm` starts a vLLM beside each rank, on the same GPU."""
    batch_size: PositiveInt = 32
    """With `transformers`: how many responses a rank samples at once."""
    python: Location | None = None
    """With `vllm`: the Python of an environment that has vLLM. Default: midtrain's own."""
    args: dict[str, Any] = {}
    """With `vllm`: further arguments of `vllm.LLM`, such as `gpu_memory_utilization`, which is 0.4 unless given."""

    OWN_ARGS: ClassVar[frozenset[str]] = frozenset(
        {"model", "tokenizer", "dtype", "generation_config", "enable_sleep_mode", "logprobs_mode", "max_model_len"}
    )

    @model_validator(mode="after")
    def keys_fit_backend(self) -> Self:
        unused = {"batch_size"} if self.backend == "vllm" else {"python", "args"}
        if given := unused & self.model_fields_set:
            raise ValueError(f"'{min(given)}' does not apply to backend: {self.backend}")
        if given := {key for key in self.args if key in self.OWN_ARGS or key.endswith("_parallel_size")}:
            raise ValueError(
                f"args.{min(given)} is set by midtrain, which runs one whole copy of the model on each GPU"
            )
        return self


class Rlvr(ProbeDesign):
    """An RLVR probe: reinforcement learning with OLMo 3's loss, on rewards that a program gives."""

    KEY = "rlvr"
    LABEL = "RLVR"
    SHAPES = ("problems",)
    TARGETS = (AREA, "pass@1")
    NOT_DEFINING = frozenset({"sampler", "random_control"})

    data: Weights
    """The problems: a source with a `prompt`, and a `reference` or `tests`. Or weights of several."""
    steps: PositiveInt = 200
    """The number of steps. Each samples responses from the model as it then is, and trains on them."""
    prompts: PositiveInt = 32
    """The number of problems in a step."""
    samples: Annotated[int, Field(ge=2)] = 8
    """The number of responses to each problem, which are its group."""
    rounds: PositiveInt = 4
    """The most rounds of sampling in a step. Each further round replaces the groups whose rewards are all equal by
    other problems. The step then trains on the groups that it has."""
    updates: PositiveInt = 1
    """The number of optimizer updates on each step's responses. Only after the first can a ratio be clipped."""
    max_new_tokens: PositiveCount = 1024
    """The most tokens of a response. With the longest prompt, they must fit in `seq_len`."""
    max_prompt_tokens: PositiveCount | None = None
    """A longer prompt keeps only its last tokens. Default: prompts stay whole, and one that does not fit is refused."""
    until: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = []
    """Strings that end a response, besides the stop tokens and strings of the model's export."""
    reward: RewardFunction | None = None
    """A function of your own. Default: the math verifier for a `reference`, and the code verifier for `tests`."""
    program: Annotated[Template, AfterValidator(check_program)] = "{completion}"
    """The code that a problem's `tests` are run on, from `{prompt}` and `{completion}`. A response that has a fenced
    block of Python gives its last such block instead."""
    random_control: bool = False
    """Whether each model is also trained on random rewards, and judged by the real ones. What it gains then was not
    taught by the rewards."""
    heldout_problems: PositiveInt = 500
    """The most held-out problems of each source on which pass@1 and pass@k are measured, before and after."""
    k: PositiveInt = 8
    """The k of pass@k, and the number of responses to each held-out problem."""
    sampler: SamplerConfig = SamplerConfig()
    """What writes the responses: `transformers`, `vllm`, or one of them with settings."""

    HAS_RANDOM_REWARDS: ClassVar[bool] = False

    def controls(self) -> dict[str, ProbeDesign]:
        return {RANDOM: RandomRewards.model_construct(**dict(self))} if self.random_control else {}


class RandomRewards(Rlvr):
    """The control of an RLVR probe. No recipe names one."""

    HAS_RANDOM_REWARDS = True

    def definition(self, without_defaults: bool = False) -> Json:
        return super().definition(without_defaults) | {"control": RANDOM}


class RlvrStage(ProbeStage):
    """A probe that is reinforcement learning with verifiable rewards."""

    SELECTING_KEYS = ("rlvr",)
    UNUSED: ClassVar[frozenset[str]] = frozenset(
        {"z_loss", "packing", "mask_documents", "mask_prompts", "short_context", "instance_filter", "divergence"}
    )
    INTERVALS: ClassVar[tuple[str, ...]] = ("save_every", "eval_every", "tasks_every")
    NOT_INHERITED = UNUSED | {"lr", "batch_tokens", *INTERVALS}
    # The rate and the weight decay are those of OLMo 3's RL-Zero.
    KIND_DEFAULTS = {
        "lr": {"peak": 1e-6, "warmup": 0, "decay": "constant"},
        "optimizer": {"state": "fresh", "skip_step": False, "weight_decay": 0},
    }

    rlvr: Rlvr
    """Makes the stage an RLVR probe, and names its problems."""

    # These are no keys here. They count each problem as one sequence, as the data loader does.
    batch_tokens: ClassVar[Any] = property(lambda self: self.rlvr.prompts * self.seq_len)  # type: ignore[misc]
    tokens: ClassVar[Any] = property(lambda self: self.rlvr.steps * self.batch_tokens)  # type: ignore[misc]

    @property
    def design(self) -> Rlvr:
        return self.rlvr

    def run_settings(self, parent: str) -> TrainStage:
        settings = super().run_settings(parent).model_copy(update={"z_loss": 0.0, "mask_prompts": True})
        return ExampleTraining.of(settings, self.rlvr.prompts, self.rlvr.steps)

    @model_validator(mode="after")
    def settings_agree(self) -> Self:
        if unused := self.UNUSED & self.model_fields_set:
            raise ValueError(f"'{min(unused)}' does not apply to an RLVR probe")
        if self.optimizer.skip_step:
            raise ValueError("optimizer.skip_step does not apply to an RLVR probe, whose loss follows its rewards")
        spans = {"lr.warmup": self.lr.warmup, "lr.cooldown": self.lr.cooldown}
        for key, span in (spans | {key: getattr(self, key) for key in self.INTERVALS}).items():
            if isinstance(span, Span) and span.unit == "tokens" and span.amount:
                raise ValueError(f"{key} counts tokens, and those of an RLVR step are not known ahead. Give steps")
        if self.rlvr.max_new_tokens + (self.rlvr.max_prompt_tokens or 1) > self.seq_len:
            raise ValueError(
                f"seq_len ({self.seq_len}) must hold a prompt and rlvr.max_new_tokens ({self.rlvr.max_new_tokens})"
            )
        # A batch is packed into as many micro-batches as it needs, so `micro_batch` need not divide it.
        self.run_settings("").model_copy(update={"micro_batch": 1}).settings_agree()  # type: ignore[operator]
        return self
