"""What each step inherits: its model's shape, Adam's moments, and how much of each source has been read."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from data_prep.loader.mixture import by_source
from data_prep.loader.sampler import SamplerState
from data_prep.shards.dataset import TokenizedDataset, load_arrays
from data_prep.shards.spans import Spans
from megatron_ext.checkpoint.identify import Checkpoint, open_checkpoint
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from megatron_ext.config.architecture import Architecture
from midtrain.workdir.rope_factors import resolved_rope
from midtrain.workdir.stage_record import StageRecord, read_pin
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.runs import CheckpointRef, Run, SoupRun, TrainRun
from recipes.schema.mix import MixPoint


class Lineage:
    def __init__(self, workspace: Workspace, pins: Mapping[str, StageRecord | None] | None = None) -> None:
        """`pins` stand in for those on disk, to try an amendment before it is recorded."""
        self.pins = pins or {}
        self.workspace, self.recipe, self.steps = workspace, workspace.recipe, workspace.steps.by_name
        self.runs = self.steps
        # Long chains and experiments ask about the same ancestors many times.
        self.architecture = cache(self._architecture)
        self.progress = cache(self._progress)

    def _architecture(self, name: str) -> Architecture:
        if name not in self.steps:
            return self.workspace.base_named(name).architecture
        step = self.steps[name]
        inherited = [self.architecture(origin.name) for origin in step.origins]
        if isinstance(step, SoupRun):
            for origin, other in zip(step.origins, inherited, strict=True):
                if differences := inherited[0].differences(other):
                    raise MidtrainError(
                        f"stages.{name}: {step.origins[0]} and {origin} differ in {'; '.join(differences)}."
                    )
            return max(inherited, key=lambda one: one.max_length)
        rope = resolved_rope(self.workspace, step)
        with error_context(f"stages.{step.stage}"):
            return inherited[0].with_rope(rope, step.settings.seq_len) if rope else inherited[0]

    def checkpoint(self, origin: CheckpointRef) -> Checkpoint:
        """With fp32 masters, never a rounded export."""
        if origin.name not in self.steps:
            return self.workspace.base_named(origin.name)
        step = origin.step or self.steps[origin.name].last_step
        return open_checkpoint(checkpoint_path(self.workspace.stage_folder(origin.name), step))

    def has_moments(self, name: str) -> bool:
        if name not in self.steps:
            return self.workspace.base_named(name).has_moments
        step = self.steps[name]
        if isinstance(step, TrainRun):
            return True
        if step.settings.select != "greedy":
            return self.has_moments(step.origins[0].name)
        if checkpoint_path(self.workspace.stage_folder(name), step.last_step).is_dir():
            return self.checkpoint(CheckpointRef(name)).has_moments
        # Until it is made, any ingredient may turn out to be the first that it uses.
        return all(self.has_moments(origin.name) for origin in step.origins)

    def keeps_moments(self, step: TrainRun) -> bool:
        state = step.settings.optimizer.state
        return state == "keep" if state else self.has_moments(step.parent.name)

    def precision(self, name: str) -> str:
        if name not in self.steps:
            return self.recipe.train.precision
        step = self.steps[name]
        return step.settings.precision if isinstance(step, TrainRun) else self.precision(step.origins[0].name)

    def recipe_mix(self, step: TrainRun) -> list[MixPoint]:
        """By source, as the recipe has it now."""
        tokens = {
            name: TokenizedDataset(self.workspace.shards(name)).tokens for name in self.recipe.sources_in(step.settings)
        }
        return by_source(step.settings.mix, self.recipe.buckets, tokens)

    def feed_plan(self, step: TrainRun) -> DataLoaderConfig:
        """A started stage reads what it pinned, whatever the recipe says now."""
        if pin := self.pins.get(step.name) or read_pin(self.workspace, step.name):
            mixes, shards = pin.mixes, {name: self.workspace.root / folder for name, folder in pin.shards.items()}
            folder = self.workspace.stage_folder(step.name)
            skips = {
                name: {taken: Spans(**load_arrays(folder / file)) for taken, file in files.items()}
                for name, files in pin.skips.items()
            }
            return replace(self.plan_with(step, mixes, shards), skips=skips, released_order=pin.released_order)
        names = self.recipe.sources_in(step.settings)
        return self.plan_with(step, {0: self.recipe_mix(step)}, {name: self.workspace.shards(name) for name in names})

    def plan_with(self, step: TrainRun, mixes: dict[int, list[MixPoint]], shards: dict[str, Path]) -> DataLoaderConfig:
        inherited = {} if step.sft else self.progress(step.parent)
        before = {name: inherited[key] for name, folder in shards.items() if (key := source_key(folder)) in inherited}
        return DataLoaderConfig(step.settings, step.seed, mixes, shards, before)

    def _progress(self, origin: CheckpointRef) -> dict[str, SamplerState]:
        """By the content of a source's shards, so that it holds under any name."""
        if origin.name not in self.steps:
            return {}
        step: Run = self.steps[origin.name]
        inherited = [self.progress(parent) for parent in step.origins]
        keys = {key for one in inherited for key in one}
        merged = {key: SamplerState.merged([one[key] for one in inherited if key in one]) for key in keys}
        if isinstance(step, TrainRun):
            plan = self.feed_plan(step)
            read = DataLoader(plan).progress(origin.step or step.settings.steps)
            merged |= {source_key(plan.shards[name]): progress for name, progress in read.items()}
        return merged


def source_key(shards: Path) -> str:
    """The same for builds that differ only in what benchmarks and other sources took away."""
    return TokenizedDataset(shards).manifest["own_hash"]


def is_same_source(earlier: Path, current: Path) -> bool:
    """Whether two builds are of the same documents, or of the same input under the same settings."""
    old, new = TokenizedDataset(earlier).manifest, TokenizedDataset(current).manifest
    return old["own_hash"] == new["own_hash"] or ("definition" in old and old["definition"] == new.get("definition"))
