"""The `ruler` key of a capability, and the measurements that it expands to."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from recipes.schema.base import ConfigModel, Locations, as_list
from recipes.schema.measures import Fraction, LossSet, LossSets, MeasureConfig
from recipes.schema.units import PositiveCount

RulerTask = Literal[
    "niah_single_1",
    "niah_single_2",
    "niah_single_3",
    "niah_multikey_1",
    "niah_multikey_2",
    "niah_multikey_3",
    "niah_multivalue",
    "niah_multiquery",
    "vt",
    "cwe",
    "fwe",
    "qa_1",
    "qa_2",
]
TASKS_IN_TEXT = ("niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multivalue", "niah_multiquery")
INPUT_KEYS = dict.fromkeys(TASKS_IN_TEXT, "text") | {"qa_1": "squad", "qa_2": "hotpotqa"}
"""By task, the key that names what RULER would download for it. The other tasks are generated whole."""


class Ruler(ConfigModel):
    """RULER's long-context tasks, each at several lengths."""

    lengths: Annotated[list[PositiveCount], BeforeValidator(as_list), Field(min_length=1)]
    """The lengths that each task is filled up to, in tokens, counting the room for its answer."""
    tasks: Annotated[list[RulerTask], BeforeValidator(as_list), Field(min_length=1)] = list(get_args(RulerTask))
    """The tasks to score, by RULER's names."""
    text: LossSets = []
    """The prose that five of the needle tasks hide their needles in: sources' names or sets of files, written like the
    entries of `loss`."""
    squad: Locations = []
    """The files of `qa_1`'s questions, with SQuAD's fields."""
    hotpotqa: Locations = []
    """The files of `qa_2`'s questions, with HotpotQA's fields."""
    samples: PositiveInt = 500
    """The number of prompts for each task and length."""
    threshold: Fraction = 0.856
    """The mean score over the tasks that a length must exceed to count as effective. The default is RULER's."""
    max_new_tokens: PositiveCount | None = None
    """The largest number of tokens to generate for each answer. Default: RULER's own for each task, from 30 to 128."""

    @property
    def cells(self) -> list["RulerCell"]:
        """A measurement for each task at each length, so that adding a length scores only that."""
        return [
            RulerCell(ruler=self, task=task, length=length)
            for length in sorted(set(self.lengths))
            for task in dict.fromkeys(self.tasks)
        ]

    @property
    def question_files(self) -> dict[str, list[str]]:
        """The files of the QA tasks that are scored, by task."""
        by_task = {"qa_1": self.squad, "qa_2": self.hotpotqa}
        return {task: files for task, files in by_task.items() if task in self.tasks}

    @model_validator(mode="after")
    def has_every_input(self) -> Self:
        for key in dict.fromkeys(INPUT_KEYS.values()):
            needing = [task for task in self.tasks if INPUT_KEYS.get(task) == key]
            if needing and not getattr(self, key):
                raise ValueError(f"give '{key}', or list 'tasks' without {', '.join(needing)}")
        return self


class RulerCell(MeasureConfig):
    """One of RULER's tasks at one length. No recipe writes it."""

    ruler: Ruler
    task: RulerTask
    length: int

    @property
    def metric_name(self) -> str:
        return "ruler"

    @property
    def label(self) -> str:
        return f"{self.task}-{self.length}"

    @property
    def loss_sets(self) -> list[LossSet]:
        return self.ruler.text if self.task in TASKS_IN_TEXT else []

    @property
    def item_files(self) -> list[str]:
        return self.ruler.question_files.get(self.task, [])
