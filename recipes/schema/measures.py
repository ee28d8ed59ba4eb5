"""The config of each kind of measurement, and their base class `MeasureConfig`."""

import functools
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from ruamel.yaml import YAML

from midtrain_common.errors import suggest
from recipes.schema.base import ConfigModel, Location, Locations, Name, Template, as_list
from recipes.schema.units import PositiveCount, Seconds

MODEL_PLACEHOLDER = "{model}"
ProbeTask = Literal["needle", "multi_needle", "variable_tracking", "common_words"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class MeasureConfig(ConfigModel):
    """The config of one measurement: a field of `Capability`, or an item of one.

    It answers what recipe validation and the data builder must know without importing `evals`. The rest is in the
    `Measure` subclass in `evals/measures/` that names this class as its `config_type`.
    """

    IS_LOSS: ClassVar[bool] = False
    """Whether its metric is in nats per token, so that a guard's `tolerance` applies, and not `score_tolerance`."""

    @property
    def metric_name(self) -> str:
        """The metric that guards and experiments judge it by. Measurements that share a name are averaged."""
        raise NotImplementedError

    @property
    def metric_kind(self) -> str:
        """Its metric's unit and direction, in words. Only metrics of one kind can be averaged."""
        return "a loss" if self.IS_LOSS else "a score"

    @property
    def label(self) -> str:
        """Its name among the capability's measurements of the same kind."""
        return self.metric_name

    @property
    def loss_sets(self) -> list["LossSet"]:
        """The texts that it scores. They are kept out of the training data."""
        return []

    @property
    def item_files(self) -> list[str]:
        """The files of its items, unless they are `loss_sets` or a task's. `file_item_sets` protects them."""
        return []

    def scores_any_of(self, sources: Collection[str]) -> bool:
        """Whether it scores the held-out documents of one of these sources."""
        return any(loss_set.source in sources for loss_set in self.loss_sets)


class LossSet(MeasureConfig):
    """Text to measure a loss on: files, or a source's held-out documents."""

    IS_LOSS = True
    SHORTHAND_KEY = "source"

    source: str | None = None
    """A source or bucket whose held-out documents are scored. A bare name in the list is short for this key."""
    files: Locations = []
    """Paths or patterns of the files whose documents are scored, in place of `source`."""
    text: Template = "{text}"
    """The template that makes the scored text from the fields of a record in `files`."""
    prompt: Template | None = None
    """The template of a prompt that is put directly before `text`, for records in `files`. The model reads it, and its
    loss is masked."""

    @property
    def template(self) -> str:
        """The template of the whole document."""
        return (self.prompt or "") + self.text

    @property
    def metric_name(self) -> str:
        return "loss"

    @property
    def label(self) -> str:
        return self.source or Path(self.files[0]).name.split(".")[0]

    @property
    def loss_sets(self) -> list["LossSet"]:
        return [self]

    @model_validator(mode="after")
    def has_source_or_files(self) -> Self:
        if bool(self.source) == bool(self.files):
            raise ValueError("give a source's name, or 'files'")
        if self.source and self.model_fields_set & {"text", "prompt"}:
            raise ValueError("'text' and 'prompt' apply only with 'files'. A source has its own")
        return self


LossSets = Annotated[list[LossSet], BeforeValidator(as_list)]


class ByPosition(MeasureConfig):
    """Loss by position in a long window, which shows whether the model uses distant context."""

    IS_LOSS = True

    text: Annotated[LossSets, Field(min_length=1)]
    """The long documents to cut windows from: sources' names or sets of files, written like the entries of `loss`."""
    length: Annotated[PositiveCount, Field(ge=2)]
    """The length of each window, in tokens. Shorter documents are left out."""
    bins: PositiveInt = 16
    """The number of equal ranges of positions. The mean loss of each range is reported."""
    windows: PositiveInt = 32
    """The largest number of windows to score. They are spread evenly over the documents."""
    cut_to: Annotated[PositiveCount, Field(ge=4)] | None = None
    """If set, the same tokens are also scored with at most this many tokens of context, for comparison."""

    @property
    def metric_name(self) -> str:
        return "long_loss"

    @property
    def loss_sets(self) -> list[LossSet]:
        return self.text

    @model_validator(mode="after")
    def parts_fit(self) -> Self:
        if self.bins > self.length // 2 or (self.cut_to or 0) >= self.length:
            raise ValueError("length must be above cut_to, and at least twice bins")
        return self


class Probes(MeasureConfig):
    """Generated long-context retrieval tasks in the manner of RULER."""

    lengths: Annotated[list[PositiveCount], BeforeValidator(as_list), Field(min_length=1)]
    """The lengths that the probes are filled up to, in tokens, counting their answers. Every task is scored at each
    length."""
    tasks: Annotated[list[ProbeTask], Field(min_length=1)] = [
        "needle",
        "multi_needle",
        "variable_tracking",
        "common_words",
    ]
    """The kinds of probe to generate."""
    depths: Annotated[list[Fraction], Field(min_length=1)] = [0.0, 0.25, 0.5, 0.75, 1.0]
    """The places in the prompt where the fact to retrieve is put: 0 is the prompt's start, and 1 its end.
    `common_words` has no depth."""
    samples: Annotated[int, Field(ge=1, le=1000)] = 4
    """The number of probes for each combination of task, length and depth."""

    @property
    def metric_name(self) -> str:
        return "probes"


class TaskConfig(MeasureConfig):
    """An lm-eval task, group or tag."""

    SHORTHAND_KEY = "task"

    task: Location
    """The name of an lm-eval task, group or tag, or the path of a YAML file in lm-eval's task format."""
    name: Name | None = None
    """The task's name in tables and `evals.json`. Default: its lm-eval name, or its file's stem."""
    files: Locations = []
    """Local files of items to score in place of the task's own dataset. They must have that dataset's fields."""
    fewshot_files: Locations = []
    """The local files that few-shot examples are drawn from. It applies only with `files`."""
    num_fewshot: NonNegativeInt | None = None
    """The number of few-shot examples in each prompt. Default: the task's own."""
    metric: str | None = None
    """The lm-eval metric that is the score, such as `acc_norm` or `exact_match,flexible-extract`. One that is better
    when lower is refused. Default: the task's first."""
    max_new_tokens: PositiveCount | None = None
    """The largest number of tokens to generate for each answer. Default: the task's own."""
    truncate: bool = False
    """Whether a prompt that is too long for the model is cut at its start. The result says how many were. If false,
    such a prompt stops the run with an error."""
    settings: dict[str, Any] = {}
    """Any other keys of lm-eval's task format. They override those of the task."""

    @property
    def is_file(self) -> bool:
        return self.task.lower().endswith((".yaml", ".yml"))

    @property
    def metric_name(self) -> str:
        return "score"

    @property
    def label(self) -> str:
        return self.name or (Path(self.task).stem if self.is_file else self.task)

    @model_validator(mode="after")
    def has_usable_files(self) -> Self:
        if self.fewshot_files and not self.files:
            raise ValueError("'fewshot_files' applies only with 'files'")
        if remote := [pattern for pattern in (*self.files, *self.fewshot_files) if "://" in pattern]:
            raise ValueError(f"a task's files are read by every job, so they must be on a file system: {remote[0]}")
        return self


@functools.cache
def suites() -> dict[str, list[TaskConfig]]:
    """Returns the shipped suites of lm-eval tasks, by name."""
    tasks_by_suite = YAML(typ="safe").load(Path(__file__).parents[1] / "suites.yaml")
    return {name: list(map(TaskConfig.model_validate, tasks)) for name, tasks in tasks_by_suite.items()}


def check_suite(name: str) -> str:
    if name not in suites():
        raise ValueError(f"there is no suite '{name}'. {suggest(name, suites())}")
    return name


Suites = Annotated[list[Annotated[str, AfterValidator(check_suite)]], BeforeValidator(as_list)]


class PassAtK(MeasureConfig):
    """pass@k: answers are sampled from the model, and checked by the math or the code verifier."""

    files: Annotated[Locations, Field(min_length=1)]
    """Paths or patterns of the files of problems, one in each record."""
    prompt: Template
    """The template that makes the model's prompt from a problem's fields."""
    reference: Template | None = None
    """The template of a mathematics problem's right answer, or of a solution that ends in it. Give this or `tests`."""
    tests: Template | None = None
    """The template of the Python tests that an answer must pass. They run in the sandbox. Give this or `reference`."""
    code: Template = "{completion}"
    """The template of the program that `tests` are run on. `{completion}` stands for the text that the model wrote."""
    k: PositiveInt = 8
    """The k of pass@k: a problem counts as solved if one of k sampled answers is right."""
    samples: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The number of answers sampled for each problem. More than `k` lowers the estimate's variance. Default: `k`."""
    temperature: PositiveFloat = 0.8
    """The temperature at which answers are sampled."""
    max_new_tokens: PositiveCount = 256
    """The largest number of tokens to generate for each answer."""
    until: Annotated[list[str], BeforeValidator(as_list)] = []
    """Stop strings that end a sampled answer. The end-of-document token always does."""
    chat: bool = False
    """Whether `prompt` is a user's message in the recipe's chat template, for models after a probe on conversations.
    An answer then ends with its turn, and `tests` run on its last fenced block of Python if it has one."""

    @property
    def metric_name(self) -> str:
        return "pass_at_k"

    @property
    def item_files(self) -> list[str]:
        return self.files

    @model_validator(mode="after")
    def has_one_verifier(self) -> Self:
        if bool(self.reference) == bool(self.tests):
            raise ValueError("give 'reference' for mathematics, or 'tests' for code")
        if self.k > (self.samples or 1024):
            raise ValueError("k must not exceed samples, or 1024")
        if "{completion}" not in self.code:
            raise ValueError("'code' must hold {completion}")
        return self


def split_command_line(given: Any) -> Any:
    return shlex.split(given) if isinstance(given, str) else given


class CommandConfig(MeasureConfig):
    """A program of the user's that measures an exported model and prints a JSON object."""

    name: Name
    """The name of the command's score in tables and `evals.json`, and of its log file."""
    run: Annotated[list[str], BeforeValidator(split_command_line, json_schema_input_type=str | list[str])]
    """The program and its arguments, as a list or one line. It must hold `{model}`, which becomes the export's folder.
    No shell runs it."""
    metric: str = "score"
    """The key, in the JSON object that the program prints, of the number that is its score."""
    higher_is_better: bool = True
    """Whether a higher score of the command counts as a gain in guards and experiments."""
    timeout: Seconds = 4 * 3600
    """The time that the program may take for one model. After it, the program is killed and the run fails."""

    @property
    def metric_name(self) -> str:
        return self.name

    @property
    def metric_kind(self) -> str:
        return super().metric_kind if self.higher_is_better else "a score that should fall"

    @model_validator(mode="after")
    def is_given_the_model(self) -> Self:
        if not any(MODEL_PLACEHOLDER in word for word in self.run):
            raise ValueError(f"'run' must hold {MODEL_PLACEHOLDER}, or every model would get the same score")
        return self


class HarnessConfig(ConfigModel):
    """The recipe's `lm_eval` section: what runs the model, for tasks and for pass@k."""

    backend: Literal["hf", "vllm", "server"] = "hf"
    """What runs the model for tasks and pass@k: transformers, vLLM under `lm_eval.python`, or your own server at
    `lm_eval.url`."""
    batch_size: PositiveInt = 8
    """The most requests in one forward pass, under the `hf` back end. A batch of long prompts is divided further, so
    that it fits in the GPU's memory."""
    args: dict[str, Any] = {}
    """Further keyword arguments of the back end: those of lm-eval's `--model_args` under `hf`, and those of `vllm.LLM`
    under `vllm`. Every back end takes `max_length`."""
    python: Location | None = None
    """The Python interpreter of an environment that has vLLM, for the `vllm` back end. It needs nothing of midtrain's.
    Default: the interpreter that runs midtrain."""
    url: Annotated[list[str], BeforeValidator(as_list)] = []
    """The base URL of an OpenAI-compatible server, ending in `/v1`, for the `server` back end. With a list, each model
    is scored on the first server that has it."""
    api_key_env: str | None = None
    """The environment variable that holds the key of the servers at `lm_eval.url`, if they ask for one."""
    gpus: PositiveInt | None = None
    """The number of GPUs that hold one copy of the model, for tasks and pass@k. Default: the fewest whose memory is
    enough."""
    nodes: PositiveInt | None = None
    """The least number of Slurm nodes for a job that scores a model. Default: the fewest that `train.parallel` fits."""

    @property
    def score_settings(self) -> dict[str, Any]:
        """The keys that a stored score depends on. The others only say where the model runs."""
        return self.model_dump(include={"backend", "batch_size", "args"})

    @model_validator(mode="after")
    def leaves_the_model_to_us(self) -> Self:
        reserved = {"pretrained", "model", "tokenizer", "add_bos_token", "prefix_token_id", "batch_size"}
        if clashes := self.args.keys() & reserved:
            raise ValueError(f"args: midtrain sets '{min(clashes)}' itself")
        return self

    @model_validator(mode="after")
    def keys_suit_the_backend(self) -> Self:
        for key, backend in {"python": "vllm", "url": "server", "api_key_env": "server"}.items():
            if getattr(self, key) and self.backend != backend:
                raise ValueError(f"'{key}' applies only with backend: {backend}")
        if self.backend != "server":
            return self
        if not self.url or not all(url.startswith(("http://", "https://")) for url in self.url):
            raise ValueError("backend: server needs a 'url' such as http://host:8000/v1")
        if self.gpus or self.args.keys() - {"max_length"}:
            raise ValueError("you start the server, so 'gpus' does not apply, and 'args' takes only max_length")
        return self
