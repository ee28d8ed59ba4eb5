"""The top level of a recipe, and the checks that span several of its sections."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from midtrain_common.errors import MidtrainError, suggest
from recipes.schema.base import BASE, ConfigModel, Location, Name
from recipes.schema.chat_defaults import with_chat_defaults
from recipes.schema.evals import Capability
from recipes.schema.measures import HarnessConfig
from recipes.schema.site import NotifyOrOff
from recipes.schema.slurm import SlurmKeys
from recipes.schema.sources import DataConfig, Source, TokenizerConfig
from recipes.schema.stage_kinds import Stage
from recipes.schema.stages import ProbeStage, TrainStage
from recipes.schema.training import RuntimeConfig


def check_config(given: Any) -> Any:
    """Gives one message for a value that is neither form of a config, where pydantic would give one for each."""
    if not isinstance(given, str | dict | None):
        raise ValueError("give the path of a Hugging Face config, or its fields, as in {model_type: llama, ...}")
    return given


class BaseConfig(ConfigModel):
    """A model that stages can start from: a checkpoint, or random weights."""

    SHORTHAND_KEY = "path"

    path: Location | None = None
    """The checkpoint to start from: a Hugging Face hub id with an optional `@revision`, or a checkpoint's folder or
    URL. Give this or `init`."""
    architecture: Location | None = None
    """The Hugging Face config that describes the model at `path`. Only a Megatron-LM checkpoint, which holds none,
    needs it."""
    init: Annotated[Location | dict[str, Any] | None, BeforeValidator(check_config)] = None
    """Starts from random weights, for this Hugging Face config: its location, or its fields. `vocab_size` defaults to
    the tokenizer's. A field that must be null needs a file, since a recipe's null removes a key. Give this or
    `path`."""
    shape: Location | None = None
    """A Hugging Face config, or the name of a shipped one such as `olmo2-7b`. `plan`, dry runs and rehearsals use it on
    a machine that cannot reach `path`, and until a URL is fetched."""

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if not self.path and not self.init:
            raise ValueError("give a checkpoint, or {init: config.json} for random weights")
        if self.init and (self.path or self.architecture):
            raise ValueError(
                "give a checkpoint, or 'init' for random weights, not both. null removes a key that 'extends' brought"
            )
        return self


class Recipe(ConfigModel):
    """A whole recipe, checked. The loader has already merged `train` into each stage that trains."""

    workdir: Path
    """The absolute path of the folder that everything is written to."""
    base: BaseConfig | None = None
    """The model that stages start from unless their `from` names another, such as a hub id, a folder or a URL. A
    recipe with stages requires it."""
    bases: dict[Name, BaseConfig] = {}
    """Further starting models by name, each written like `base` and with the same tokenizer. A stage's `from` can name
    them."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    """The tokenizer that turns all sources into tokens. Default: the base's."""
    sources: Annotated[dict[Name, Source], Field(max_length=1000)] = {}
    """The data sources by name, up to 1,000. Each is prepared into token shards of its own. A recipe that has only a
    `base` and `evals` needs none."""
    data: DataConfig = DataConfig()
    """The settings for held-out data, deduplication, decontamination and licences, which apply to all sources."""
    train: RuntimeConfig = RuntimeConfig()
    """The part of `train` that also applies outside training: to scoring bases and soups."""
    stages: Annotated[dict[Name, Stage], Field(max_length=1000)] = {}
    """The stages by name, up to 1,000. A stage's keys decide its kind."""
    evals: dict[Name, Capability] = {}
    """What models are measured on, by capability. A capability that is named like a bucket is the default target for
    that bucket's sources."""
    lm_eval: HarnessConfig = HarnessConfig()
    """How lm-eval runs the tasks and suites under `evals`."""
    slurm: SlurmKeys = {}
    """The resources and environment of the jobs that `submit` queues. `run` ignores it."""
    notify: NotifyOrOff = None
    """A command that is told when a stage ends, fails or diverges, or breaks a guard or a gate. `false` tells no one.
    Default: the site file's `notify`."""
    remarks: list[str] = []
    """Notes of your own, which are printed at the top of the report."""
    _written: dict[str, Any] = PrivateAttr()
    _file: Path | None = PrivateAttr(None)
    _overrides: tuple[str, ...] = PrivateAttr(())

    @property
    def file(self) -> Path | None:
        """The file that the recipe was loaded from, if it was."""
        return self._file

    @property
    def overrides(self) -> tuple[str, ...]:
        """The `--set` options that the file was loaded with."""
        return self._overrides

    @property
    def written(self) -> dict[str, Any]:
        """The recipe as its files and `--set` gave it, merged and with variables expanded."""
        return self._written

    @property
    def buckets(self) -> dict[str, list[str]]:
        """The names of each bucket's sources."""
        members: dict[str, list[str]] = {}
        for name, source in self.sources.items():
            if source.bucket:
                members.setdefault(source.bucket, []).append(name)
        return members

    @property
    def all_bases(self) -> dict[str, BaseConfig]:
        """`base` and `bases` together, by the names that a stage's `from` uses."""
        return {BASE: self.base, **self.bases} if self.base else {}

    @property
    def probes(self) -> dict[str, ProbeStage]:
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, ProbeStage)}

    @property
    def probe_sources(self) -> list[str]:
        """The sources that probes train on, and those that nothing else could. They are kept out of all others."""
        trained_on = self.members([name for stage in self.probes.values() for name in stage.design.data])
        return [name for name, source in self.sources.items() if name in trained_on or source.shape != "text"]

    @property
    def scored_sources(self) -> list[str]:
        """The sources whose held-out documents have a loss. Those of pairs and problems are measured by their probe."""
        return [name for name, source in self.sources.items() if source.shape in ("text", "chats")]

    @property
    def holds_out(self) -> bool:
        """Whether any source may have held-out documents. A `prepared` one brings its own."""
        return self.data.holdout_tokens != 0 or any(source.prepared for source in self.sources.values())

    def stage_of(self, reference: str) -> str | None:
        """Returns the stage that makes the model which a reference names: the longest name that it starts with."""
        name = reference.partition("@")[0]
        if name in self.all_bases:
            return None
        return max((stage for stage in self.stages if f"{name}-".startswith(f"{stage}-")), key=len, default=None)

    def members(self, names: list[str]) -> list[str]:
        """Returns the sources that these names of sources and buckets stand for."""
        return [name for name, source in self.sources.items() if name in names or source.bucket in names]

    def sources_in(self, stage: TrainStage) -> list[str]:
        """Returns the sources that have a weight above zero anywhere in the stage's mix, sorted."""
        return sorted(self.members([name for point in stage.mix for name, weight in point.weights.items() if weight]))

    def earlier_sources(self, name: str) -> list[str]:
        """Returns the sources before `name` in `data.dedup_across`. They keep any document that it shares with them."""
        across = self.data.dedup_across
        return across[: across.index(name)] if name in across else []

    def refuse_overlap(self, anchor: list[str], candidates: list[str], anchor_label: str = "the anchor") -> None:
        """Raises an error if a source is on both sides of a comparison. Both lists may name buckets."""
        if shared := set(self.members(anchor)) & set(self.members(candidates)):
            raise MidtrainError(f"'{min(shared)}' is under test, and part of {anchor_label} too. Take it out of one.")

    @model_validator(mode="after")
    def names_are_distinct(self) -> Self:
        if shared := self.sources.keys() & self.buckets.keys():
            raise ValueError(f"'{min(shared)}' is both a source and a bucket. Rename one")
        if "hold" in {*self.sources, *self.buckets}:
            raise ValueError("'hold' is a keyword of 'mix'. Rename that source or bucket")
        # Names become folders, and some file systems ignore case.
        for name, count in Counter(name.lower() for name in self.sources).items():
            if count > 1:
                raise ValueError(f"two sources are called '{name}', apart from letter case. Rename one")
        if taken := {BASE, *map(str.lower, self.stages)} & set(map(str.lower, self.bases)):
            raise ValueError(f"bases: the name '{min(taken)}' is taken. Rename that base")
        return self

    @model_validator(mode="after")
    def has_sources_or_only_scores(self) -> Self:
        if not self.sources and (self.stages or not (self.base and self.evals)):
            raise ValueError("sources: required, except in a recipe that has a base and evals, and no stages")
        return self

    @model_validator(mode="after")
    def has_base_and_tokenizer(self) -> Self:
        if (self.stages or self.bases) and not self.base:
            raise ValueError("base: required. Give a checkpoint, or {init: config.json} for random weights")
        has_checkpoint = self.base and self.base.path
        if not (has_checkpoint or self.tokenizer.path or self.tokenizer.train):
            raise ValueError("tokenizer: required, because there is no base checkpoint to take it from")
        return self

    @model_validator(mode="after")
    def licenses_are_allowed(self) -> Self:
        for name, source in self.sources.items():
            # A `prepared` source is checked once its manifest has been read.
            if not source.prepared and (objection := self.data.license_objection(source)):
                raise ValueError(f"sources.{name}: {objection}")
        return self

    @model_validator(mode="after")
    def data_settings_apply(self) -> Self:
        has_items = self.data.decontaminate or any(capability.has_items for capability in self.evals.values())
        if self.data.decontaminate_paraphrases and not has_items:
            raise ValueError("data.decontaminate_paraphrases: no files under evals or data.decontaminate to look for")
        across = self.data.dedup_across
        if len(across) == 1 or len(set(across)) < len(across):
            raise ValueError("data.dedup_across: name two or more sources, each once")
        return self

    @model_validator(mode="after")
    def expand_buckets_in_evals(self) -> Self:
        self.evals.update({name: capability.by_source(self.buckets) for name, capability in self.evals.items()})
        return self

    @model_validator(mode="after")
    def fill_in_chat_defaults(self) -> Self:
        self.sources.update(with_chat_defaults(self))
        return self

    @model_validator(mode="after")
    def fill_in_pair_defaults(self) -> Self:
        for name, source in self.sources.items():
            if source.shape == "pairs":
                readers = [stage for stage in self.probes.values() if name in self.members(list(stage.design.data))]
                max_length = source.max_length or max((stage.seq_len for stage in readers), default=None)
                # Pairs that share a prompt, or even a response, are near-copies, and each has its own preference.
                is_compared = (source.dedup or self.data.dedup) != "none" or self.earlier_sources(name)
                dedup = "exact" if is_compared else "none"
                self.sources[name] = source.model_copy(update={"max_length": max_length, "dedup": dedup})
        return self

    @model_validator(mode="after")
    def names_are_known(self) -> Self:
        sources = list(self.sources)
        sources_and_buckets = [*sources, *self.buckets]
        check_known("tokenizer.train", self.tokenizer.train, sources)
        check_known("data.dedup_across", self.data.dedup_across, sources)
        for name, capability in self.evals.items():
            scored = [texts.source for texts in capability.texts if texts.source]
            check_known(f"evals.{name}", scored, sources)
            if unscored := set(scored) - set(self.scored_sources):
                raise ValueError(f"evals.{name}: '{min(unscored)}' has no held-out loss. Its probe measures it")
        for name, stage in self.stages.items():
            for key, data_names in stage.data_names.items():
                check_known(f"stages.{name}.{key}", data_names, sources_and_buckets)
            if gate := getattr(stage, "gate", None):
                gate.check_names(f"stages.{name}.gate", self.evals, sources_and_buckets)
            if stage.judging_stage and stage.judging_stage not in self.probes:
                remedy = f"Name one of {', '.join(self.probes)}" if self.probes else "Add a stage with the key 'sft'"
                raise ValueError(f"stages.{name}.judge_after: there is no probe '{stage.judging_stage}'. {remedy}")
        return self


def check_known(key: str, names: list[str], known: list[str]) -> None:
    """Raises ValueError for the first of the source names under `key` that is not in `known`."""
    for name in names:
        if name not in known:
            raise ValueError(f"{key}: there is no source '{name}'. {suggest(name, known)}")
