"""An entry of the recipe's `evals`, which groups measurements into a capability, and a stage's `gate`."""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Annotated, Self

from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt, model_validator

from midtrain_common.errors import suggest
from recipes.schema.base import ConfigModel, Names, as_list
from recipes.schema.measures import (
    ByPosition,
    CommandConfig,
    Fraction,
    LossSet,
    LossSets,
    MeasureConfig,
    PassAtK,
    Probes,
    Suites,
    TaskConfig,
    suites,
)
from recipes.schema.ruler import Ruler
from recipes.schema.tool_calls import ToolCallLoss, ToolCalls

RESERVED_METRIC_NAMES = ("loss", "score", "long_loss")
"""Other recipe keys name these metrics, so no command may take one, even in a capability that lacks it."""


class Guard(ConfigModel):
    """How much worse a capability may get, against a stage's parent or an experiment's control."""

    tolerance: NonNegativeFloat
    """The largest allowed rise of the capability's losses, in nats per token."""
    score_tolerance: NonNegativeFloat | None = None
    """The largest allowed worsening of each metric that is no loss, in that metric's unit. Default: `tolerance`."""


class Capability(ConfigModel):
    """The measurements of one ability, such as math. Each field that holds `MeasureConfig`s is a kind of them."""

    # The order of these fields goes into the digest in criteria.json. Add new ones, and move none.
    loss: LossSets = []
    """Texts to measure a loss on: sources' names or sets of files. The capability's loss is the mean of theirs."""
    tasks: Annotated[list[TaskConfig], BeforeValidator(as_list)] = []
    """The lm-eval tasks whose mean is the capability's score. A bare name or path is short for `{task: ...}`."""
    suite: Suites = []
    """Names of shipped suites of lm-eval tasks, which are scored as if they stood under `tasks`."""
    pass_at_k: PassAtK | None = None
    """Measures pass@k on your own problems: answers are sampled, and checked by the math or the code verifier."""
    commands: Annotated[list[CommandConfig], BeforeValidator(as_list)] = []
    """External programs that each score an exported model and print the score as JSON."""
    limit: PositiveInt | None = None
    """The most documents, items or problems that are scored, from the start of each set and task. All of them are still
    kept out of training."""
    by_position: ByPosition | None = None
    """Loss by position in a long window, which shows whether the model uses distant context."""
    probes: Probes | None = None
    """Generated long-context retrieval tasks in the manner of RULER."""
    ruler: Ruler | None = None
    """RULER's long-context tasks, with a score for each task and length, and the effective length."""
    tool_calls: ToolCalls | None = None
    """Tool calls that the model writes, judged by their names and arguments under BFCL's rules."""
    tool_call_loss: ToolCallLoss | None = None
    """The loss on the right tool calls, which moves long before a small model writes one."""
    guard: Guard | None = None
    """Limits on how much worse the capability may get, against a stage's parent or an experiment's control. They enter
    verdicts, proposed mixes and the report, and stop a stage only through a `gate`."""

    @property
    def all_tasks(self) -> list[TaskConfig]:
        """The lm-eval tasks of `suite` and `tasks`. One of `tasks` replaces a suite's task of the same name."""
        from_suites = {task.label: task for name in self.suite for task in suites()[name]}
        return list((from_suites | {task.label: task for task in self.tasks}).values())

    @property
    def measure_configs(self) -> list[MeasureConfig]:
        """The config of every measurement, in the order of the fields."""
        values = dict(self) | {"tasks": self.all_tasks, "ruler": self.ruler.cells if self.ruler else []}
        return [item for value in values.values() for item in as_list(value) if isinstance(item, MeasureConfig)]

    @property
    def texts(self) -> list[LossSet]:
        """Every text that a measurement scores."""
        # RULER's cells share theirs.
        by_identity = {id(loss_set): loss_set for config in self.measure_configs for loss_set in config.loss_sets}
        return list(by_identity.values())

    @property
    def item_files(self) -> list[str]:
        """The files of every measurement's items, except those of `texts` and of lm-eval tasks."""
        return [pattern for config in self.measure_configs for pattern in config.item_files]

    @property
    def has_items(self) -> bool:
        """Whether it scores anything that decontamination must look for, beyond the sources' held-out documents."""
        return bool(self.all_tasks or self.item_files or any(loss_set.files for loss_set in self.texts))

    def by_source(self, buckets: dict[str, list[str]]) -> Self:
        """Returns a copy in which each bucket under `loss` is replaced by its sources."""
        loss_sets = []
        for loss_set in self.loss:
            if loss_set.source in buckets:
                loss_sets += [LossSet(source=name) for name in buckets[loss_set.source]]
            else:
                loss_sets.append(loss_set)
        return self.model_copy(update={"loss": loss_sets})

    def _configs_without(self, sources: Collection[str]) -> list[MeasureConfig]:
        return [config for config in self.measure_configs if not config.scores_any_of(sources)]

    def metric_names(self, without: Collection[str] = ()) -> list[str]:
        """Returns the metrics that guards and experiments judge by, ignoring the held-out text of sources `without`."""
        return list(dict.fromkeys(config.metric_name for config in self._configs_without(without)))

    def tolerances(self, without: Collection[str] = ()) -> dict[str, float]:
        """Returns how much the guard lets each of `metric_names(without)` worsen. It is empty if there is no guard."""
        if not self.guard:
            return {}
        for_losses = self.guard.tolerance
        for_scores = for_losses if self.guard.score_tolerance is None else self.guard.score_tolerance
        configs = self._configs_without(without)
        return {config.metric_name: for_losses if config.IS_LOSS else for_scores for config in configs}

    @model_validator(mode="after")
    def measures_something(self) -> Self:
        if not self.measure_configs:
            *keys, last_key = (f"'{key}'" for key in type(self).model_fields if key not in ("limit", "guard"))
            raise ValueError(f"give {', '.join(keys)} or {last_key}")
        return self

    @model_validator(mode="after")
    def names_are_distinct(self) -> Self:
        built_in = {config.metric_name for config in self.model_copy(update={"commands": []}).measure_configs}
        metric_names = [*built_in.union(RESERVED_METRIC_NAMES), *(command.name for command in self.commands)]
        for names in (metric_names, [task.label for task in self.tasks]):
            if len(set(names)) < len(names):
                raise ValueError(f"the name '{max(names, key=names.count)}' is taken. Give one another 'name'")
        return self


class Threshold(ConfigModel):
    """Limits on one score of a stage's final model: an entry of a gate's `scores`."""

    capability: str | None = None
    """The entry of `evals` whose score is limited. Give this or `heldout`."""
    metric: str | None = None
    """Which of the capability's metrics is limited: `loss`, `score`, `long_loss`, a command's name, or the key of
    another measurement, such as `ruler`. Default: its only one, or that of `measure`."""
    measure: str | None = None
    """The name of one task or loss set of the capability, which is limited in place of their mean."""
    heldout: str | None = None
    """The source whose held-out loss is limited, or a bucket, for each of its sources. Give this or `capability`."""
    min: float | None = None
    """The lowest value that passes."""
    max: float | None = None
    """The highest value that passes."""
    min_gain: float | None = None
    """The least improvement on the model that the stage began from: a rise of a score, or a fall of a loss."""
    tolerance: NonNegativeFloat | None = None
    """The largest allowed worsening against the model that the stage began from."""

    @property
    def is_relative(self) -> bool:
        """Whether it needs the scores of the model that the stage began from."""
        return self.min_gain is not None or self.tolerance is not None

    def configs(self, evals: Mapping[str, Capability]) -> list[MeasureConfig]:
        """Returns the capability's measurements whose mean is limited. Raises ValueError for a name that fits none."""
        if self.capability is None or self.capability not in evals:
            raise ValueError(f"there is no capability '{self.capability}'. {suggest(str(self.capability), evals)}")
        configs = evals[self.capability].measure_configs
        for key, given, name_of in (
            ("metric", self.metric, attrgetter("metric_name")),
            ("measure", self.measure, attrgetter("label")),
        ):
            known = dict.fromkeys(map(name_of, configs))
            if given and given not in known:
                raise ValueError(f"'{self.capability}' has no {key} '{given}'. {suggest(given, known)}")
            configs = [config for config in configs if not given or name_of(config) == given]
        if len(metrics := dict.fromkeys(config.metric_name for config in configs)) > 1:
            raise ValueError(f"'{self.capability}' has several metrics. Give 'metric', one of {', '.join(metrics)}")
        if self.measure and len(configs) > 1:
            raise ValueError(f"'{self.capability}' has several sets called '{self.measure}'. Rename their files")
        return configs

    @model_validator(mode="after")
    def limits_one_score(self) -> Self:
        if bool(self.capability) == bool(self.heldout):
            raise ValueError("give one of 'capability' and 'heldout'")
        if self.heldout and (self.metric or self.measure):
            raise ValueError("'metric' and 'measure' apply only with 'capability'")
        if self.min is None and self.max is None and not self.is_relative:
            raise ValueError("give 'min', 'max', 'min_gain' or 'tolerance'")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("'min' is above 'max', so no model could pass")
        return self


class Gate(ConfigModel):
    """What a stage's final model must achieve before any stage may start from it."""

    guards: bool | Names = False
    """The capabilities whose `guard` must hold, or `true` for all that have one."""
    scores: Annotated[list[Threshold], BeforeValidator(as_list)] = []
    """Limits on scores, each on a capability, on one of its measures, or on a source's held-out loss."""
    short_loss: NonNegativeFloat | None = None
    """The largest allowed rise of any source's held-out loss, in nats per token, against the stage's nearest ancestor
    that sets no `rope`."""
    retrieval: Fraction | None = None
    """The least share of 20 `needle` probes that the model must answer exactly, at the stage's own `seq_len` or a
    soup's context length."""

    def guarded(self, evals: Mapping[str, Capability]) -> list[str]:
        """Returns the capabilities whose guards must hold."""
        if isinstance(self.guards, list):
            return self.guards
        return [name for name, capability in evals.items() if self.guards and capability.guard]

    def check_names(self, key: str, evals: Mapping[str, Capability], data_names: Collection[str]) -> None:
        """Raises ValueError for a guard, score or source that the recipe lacks. `key` is where the gate stands."""
        with_guards = [name for name, capability in evals.items() if capability.guard]
        if self.guards and not with_guards:
            raise ValueError(f"{key}.guards: nothing under evals has a guard. Add one, or set {key} to null")
        for name in self.guarded(evals):
            if name not in with_guards:
                raise ValueError(f"{key}.guards: no capability '{name}' has a guard. {suggest(name, with_guards)}")
        for threshold in self.scores:
            if not (source := threshold.heldout):
                try:
                    threshold.configs(evals)
                except ValueError as error:
                    raise ValueError(f"{key}.scores: {error}") from None
            elif source not in data_names:
                raise ValueError(f"{key}.scores: there is no source '{source}'. {suggest(source, data_names)}")

    @model_validator(mode="after")
    def demands_something(self) -> Self:
        if not (self.guards or self.scores) and self.short_loss is None and self.retrieval is None:
            raise ValueError("give 'guards', 'scores', 'short_loss' or 'retrieval'")
        return self
