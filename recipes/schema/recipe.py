"""The whole recipe, typed."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from midtrain_common.errors import MidtrainError, suggest
from recipes.schema.base import BASE, ConfigModel, Location, Name
from recipes.schema.benchmarks import Harness
from recipes.schema.evals import Capability
from recipes.schema.slurm import SlurmKeys
from recipes.schema.sources import Data, Source, TokenizerConfig
from recipes.schema.stages import SftStage, Stage, TrainStage
from recipes.schema.training import RuntimeConfig


def as_path(given: Any) -> Any:
    return {"path": given} if isinstance(given, str) else given


class Base(ConfigModel):
    path: Location | None = None
    """A hub id with an optional `@revision`, or a checkpoint's folder. `base: PATH` is short for this."""
    architecture: Location | None = None
    """A Hugging Face config, for a Megatron-LM checkpoint, which has none."""
    init: Location | dict[str, Any] | None = None
    """For random weights: a Hugging Face config, or its fields. `vocab_size` defaults to the tokenizer's."""
    shape: Location | None = None
    """A config, or a shipped one's name. `plan`, dry runs and rehearsals use it where `path` is absent."""

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if bool(self.path) == bool(self.init) or (self.init and self.architecture):
            raise ValueError("give a checkpoint, or {init: config.json} for random weights")
        return self


class Recipe(ConfigModel):
    workdir: Path
    """Where everything is written. Default: `runs/` and the file's name."""
    base: Annotated[Base | None, BeforeValidator(as_path)] = None
    """The model that stages start from."""
    bases: dict[Name, Annotated[Base, BeforeValidator(as_path)]] = {}
    """Further models by name, each written like `base`, with the same tokenizer. `from` can name them."""
    tokenizer: Annotated[TokenizerConfig, BeforeValidator(as_path)] = TokenizerConfig()
    """Default: the base's."""
    sources: Annotated[dict[Name, Source], Field(min_length=1, max_length=1000)]
    """By name, up to 1,000."""
    data: Data = Data()
    """What is done to all sources."""
    train: RuntimeConfig = RuntimeConfig()
    """Defaults for every stage that trains."""
    stages: Annotated[dict[Name, Stage], Field(max_length=1000)] = {}
    """By name: training stages, soups, experiments, sweeps and SFT probes."""
    evals: dict[Name, Capability] = {}
    """One entry for each capability, named like its bucket."""
    lm_eval: Harness = Harness()
    """How tasks are run."""
    slurm: SlurmKeys = {}
    """What to ask the cluster for. `run` ignores it."""
    remarks: list[str] = []
    """Texts for the top of the report."""
    _written: dict[str, Any] = PrivateAttr()

    @property
    def written(self) -> dict[str, Any]:
        """As the files and --set gave it, with variables expanded."""
        return self._written

    @property
    def buckets(self) -> dict[str, list[str]]:
        members: dict[str, list[str]] = {}
        for name, source in self.sources.items():
            if source.bucket:
                members.setdefault(source.bucket, []).append(name)
        return members

    @property
    def all_bases(self) -> dict[str, Base]:
        return {BASE: self.base, **self.bases} if self.base else {}

    def members(self, names: list[str]) -> list[str]:
        """The sources that these names of sources and buckets stand for."""
        return [name for name, source in self.sources.items() if name in names or source.bucket in names]

    def refuse_overlap(self, anchor: list[str], others: list[str], what: str = "the anchor") -> None:
        if shared := set(self.members(anchor)) & set(self.members(others)):
            raise MidtrainError(f"'{min(shared)}' is under test, and part of {what} too. Take it out of one.")

    def rivals_of(self, name: str) -> list[str]:
        """The sources that keep a document which this one has too."""
        across = self.data.dedup_across
        return across[: across.index(name)] if name in across else []

    @property
    def sft_stages(self) -> dict[str, SftStage]:
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, SftStage)}

    @property
    def sft_sources(self) -> list[str]:
        """The sources that SFT probes fine-tune on."""
        return self.members([name for stage in self.sft_stages.values() for name in stage.sft.data])

    def sources_in(self, stage: TrainStage) -> list[str]:
        named = {name for point in stage.mix for name, weight in point.weights.items() if weight}
        return sorted(name for name, source in self.sources.items() if named & {name, source.bucket})

    @model_validator(mode="after")
    def names_are_distinct(self) -> Self:
        if shared := self.sources.keys() & self.buckets.keys():
            raise ValueError(f"'{min(shared)}' is both a source and a bucket. Rename one")
        if "hold" in {*self.sources, *self.buckets}:
            raise ValueError("'hold' is a keyword of 'mix'. Rename that source or bucket")
        for name, count in Counter(name.lower() for name in self.sources).items():
            if count > 1:
                raise ValueError(f"two sources are called '{name}', apart from letter case. Rename one")
        if taken := {BASE, *map(str.lower, self.stages)} & set(map(str.lower, self.bases)):
            raise ValueError(f"bases: the name '{min(taken)}' is taken")
        if (self.stages or self.bases) and not self.base:
            raise ValueError("base: required. Give a checkpoint, or {init: config.json} for random weights")
        if not (self.base and self.base.path) and not (self.tokenizer.path or self.tokenizer.train):
            raise ValueError("tokenizer: required, because there is no base checkpoint to take it from")
        return self

    @model_validator(mode="after")
    def data_rules_hold(self) -> Self:
        allowed, across = self.data.licenses, self.data.dedup_across
        for name, source in self.sources.items() if allowed is not None else ():
            if (source.license or "").casefold() not in map(str.casefold, allowed or ()):
                raise ValueError(
                    f"sources.{name}: its license, {source.license or 'not given'}, is not in data.licenses"
                )
            for step in (
                step for step in source.generators if step.license.casefold() not in map(str.casefold, allowed or ())
            ):
                raise ValueError(
                    f"sources.{name}: the license of {step.model}, {step.license}, is not in data.licenses"
                )
        has_items = self.data.decontaminate or any(one.has_items for one in self.evals.values())
        if self.data.decontaminate_paraphrases and not has_items:
            raise ValueError("data.decontaminate_paraphrases: no files under evals or data.decontaminate to look for")
        if len(across) == 1 or len(set(across)) < len(across):
            raise ValueError("data.dedup_across: name two or more sources, each once")
        return self

    @model_validator(mode="after")
    def names_are_known(self) -> Self:
        self.evals.update({name: one.by_source(self.buckets) for name, one in self.evals.items()})
        wanted = [("tokenizer.train", name, [*self.sources]) for name in self.tokenizer.train]
        wanted += [("data.dedup_across", name, [*self.sources]) for name in self.data.dedup_across]
        for key, capability in self.evals.items():
            wanted += [(f"evals.{key}", item.source, [*self.sources]) for item in capability.texts if item.source]
        for key, stage in self.stages.items():
            for section, names in stage.data_names.items():
                wanted += [(f"stages.{key}.{section}", name, [*self.sources, *self.buckets]) for name in names]
            if (judge := stage.judging_stage) and judge not in self.sft_stages:
                raise ValueError(f"stages.{key}.judge_after: there is no stage '{judge}' with the key 'sft'")
        for key, name, known in wanted:
            if name not in known:
                raise ValueError(f"{key}: there is no source '{name}'. {suggest(name, known)}")
        return self
