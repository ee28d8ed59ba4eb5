"""What is measured on an export: lm-eval tasks, pass@k under the verifiers, and outside commands."""

import functools
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from ruamel.yaml import YAML

from midtrain_common.errors import suggest
from recipes.schema.base import ConfigModel, Location, Locations, Name, Template, as_list
from recipes.schema.units import PositiveCount, Seconds

MODEL = "{model}"


class Harness(ConfigModel):
    """`lm_eval`: how tasks are run."""

    backend: Literal["hf", "vllm"] = "hf"
    """lm-eval's back end."""
    batch_size: PositiveInt = 8
    """Requests at once, under `hf`."""
    args: dict[str, Any] = {}
    """Further arguments of the back end, as in lm-eval's `--model_args`."""

    @model_validator(mode="after")
    def leaves_the_model_to_us(self) -> Self:
        if ours := self.args.keys() & {"pretrained", "tokenizer", "add_bos_token", "prefix_token_id", "batch_size"}:
            raise ValueError(f"args: midtrain sets '{min(ours)}' itself")
        return self


class Task(ConfigModel):
    """An lm-eval task, group or tag."""

    task: Location
    """Its name, or its YAML file."""
    name: Name | None = None
    """What results call it. Default: its own name."""
    files: Locations = []
    """Items to score in place of its own dataset, with the same fields."""
    fewshot_files: Locations = []
    """With `files`, where its examples come from."""
    num_fewshot: NonNegativeInt | None = None
    """Examples in each prompt. Default: the task's."""
    metric: str | None = None
    """The one that counts, such as `acc_norm` or `exact_match,flexible-extract`. Default: the task's first."""
    max_new_tokens: PositiveCount | None = None
    """Room for each generated answer. Default: the task's."""
    truncate: bool = False
    """Cut the start off a prompt that does not fit, and count it, instead of stopping."""
    settings: dict[str, Any] = {}
    """Any other keys of lm-eval's task format."""

    @property
    def is_file(self) -> bool:
        return self.task.lower().endswith((".yaml", ".yml"))

    @property
    def label(self) -> str:
        return self.name or (Path(self.task).stem if self.is_file else self.task)

    @model_validator(mode="wrap")
    @classmethod
    def from_name(cls, given: Any, validate: Any) -> Any:
        made = validate({"task": given} if isinstance(given, str) else given)
        if made.fewshot_files and not made.files:
            raise ValueError("'fewshot_files' applies only with 'files'")
        if remote := [pattern for pattern in (*made.files, *made.fewshot_files) if "://" in pattern]:
            raise ValueError(f"a task's files are read by every job, so they must be on a file system: {remote[0]}")
        return made


@functools.cache
def suites() -> dict[str, list[Task]]:
    listed = YAML(typ="safe").load(Path(__file__).parents[1] / "suites.yaml")
    return {name: list(map(Task.model_validate, tasks)) for name, tasks in listed.items()}


def check_suite(name: str) -> str:
    if name not in suites():
        raise ValueError(f"there is no suite '{name}'. {suggest(name, suites())}")
    return name


Suites = Annotated[list[Annotated[str, AfterValidator(check_suite)]], BeforeValidator(as_list)]


class PassAtK(ConfigModel):
    """Sampled answers, checked by the verifiers."""

    files: Annotated[Locations, Field(min_length=1)]
    """The problems."""
    prompt: Template
    """What the model goes on from."""
    reference: Template | None = None
    """For mathematics: the right answer, or a solution that ends in it."""
    tests: Template | None = None
    """For Python: tests, which run in isolation."""
    code: Template = "{completion}"
    """With `tests`, the program. `{completion}` is what the model wrote."""
    k: PositiveInt = 8
    """An item counts as solved if one of this many answers is right."""
    samples: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Answers drawn for each problem. Default: `k`."""
    temperature: PositiveFloat = 0.8
    """Of the sampling."""
    max_new_tokens: PositiveCount = 256
    """Room for each answer."""
    until: Annotated[list[str], BeforeValidator(as_list)] = []
    """Texts that end an answer, besides the end-of-document token."""

    @model_validator(mode="after")
    def has_one_verifier(self) -> Self:
        if bool(self.reference) == bool(self.tests):
            raise ValueError("give 'reference' for mathematics, or 'tests' for code")
        if self.k > (self.samples or 1024):
            raise ValueError("k must not exceed samples, or 1024")
        if "{completion}" not in self.code:
            raise ValueError("'code' must hold {completion}")
        return self


class Command(ConfigModel):
    """A program of the user's that measures a model and prints JSON."""

    name: Name
    """What results call it."""
    run: Annotated[list[str], BeforeValidator(lambda given: shlex.split(given) if isinstance(given, str) else given)]
    """The program and its arguments, with `{model}` for the export's folder. No shell reads it."""
    metric: str = "score"
    """The key of the number that counts."""
    higher_is_better: bool = True
    """Of that number."""
    timeout: Seconds = 4 * 3600
    """After this it is stopped."""

    @model_validator(mode="after")
    def is_given_the_model(self) -> Self:
        if not any(MODEL in word for word in self.run):
            raise ValueError(f"'run' must hold {MODEL}, or every model would get the same score")
        return self
