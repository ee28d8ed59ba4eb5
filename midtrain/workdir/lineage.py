"""What each run inherits from its ancestors: the architecture, Adam's moments, and its place in each source."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from data_prep.loader.mixture import by_source
from data_prep.loader.sampler import SamplerState
from data_prep.shards.dataset import TokenizedDataset, load_arrays
from data_prep.shards.manifest import Manifest
from data_prep.shards.spans import Spans
from megatron_ext.checkpoint.identify import Checkpoint, open_checkpoint
from megatron_ext.checkpoint.record import Read
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from megatron_ext.config.architecture import Architecture, soup_architecture
from midtrain.workdir.branching.base_reading import BaseReading
from midtrain.workdir.choice import taken_origins
from midtrain.workdir.misplaced import misplaced_export, refuse_misplaced_checkpoint
from midtrain.workdir.rope_factors import resolved_rope
from midtrain.workdir.sharing.prepared_sources import has_all_shards, lost_origin
from midtrain.workdir.stage_record import RewoundAncestor, StageRecord, read_stage_record
from midtrain.workdir.steering.amendments import steered
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import Damaged, MidtrainError, error_context
from recipes.expand.runs import CheckpointRef, Run, TrainRun
from recipes.schema.mix import MixPoint


class Lineage:
    """Answers questions about a model by following its origins back to a base. It writes nothing.

    A `name` is that of a base or a run. Answers are cached, since long chains and experiments ask about the same
    ancestors many times. So make a new `Lineage` after a change to the tokenizer, a mix or LongRoPE factors.
    """

    def __init__(self, workspace: Workspace, records: Mapping[str, StageRecord] | None = None) -> None:
        """`records` take the place of those on disk, to try an amendment before it is written."""
        self.workspace = workspace
        self.recipe = workspace.recipe
        self.runs = workspace.runs.by_name
        self.architecture = cache(self._architecture)
        self.progress = cache(self._progress)
        self.roots = cache(self._roots)
        self.missed_rewinds = cache(self._missed_rewinds)
        self.base_reading = BaseReading(workspace)
        self._records = records or {}

    def _architecture(self, name: str) -> Architecture:
        """The architecture that the model's origins share, with the RoPE that its training sets."""
        if not (run := self.runs.get(name)):
            return self.workspace.base_named(name).architecture
        inherited = [(str(origin), self.architecture(origin.name)) for origin in run.origins]
        with error_context(f"stages.{run.stage}"):
            architecture = soup_architecture(inherited)
            training = self.workspace.runs.training.get(name)
            if training and (rope := resolved_rope(self.workspace, training)):
                return architecture.with_rope(rope, training.settings.seq_len)
        return architecture

    def base_of(self, name: str) -> str:
        """The name of the base that the model descends from. A soup has its first ingredient's."""
        run = self.runs.get(name)
        return self.base_of(run.origins[0].name) if run else name

    def refuse_unrelated(self, soup: Run) -> None:
        """Refuses a soup whose ingredients will share no ancestor. A base that midtrain did not make goes with any."""
        # With one base all are related, and its weights need not be looked at.
        if len(self.workspace.runs.bases) < 2 or self.workspace.stand_ins:
            return
        ancestries = [roots for origin in soup.origins if (roots := self.roots(origin.name))]
        if ancestries and not set.intersection(*ancestries):
            names = ", ".join(map(str, soup.origins))
            raise MidtrainError(f"stages.{soup.stage}: {names} share no ancestor, so their mean would be no model.")

    def _roots(self, name: str) -> set[str]:
        """The identities of the model's ancestors that are no runs of this recipe."""
        if not (run := self.runs.get(name)):
            return set(self.workspace.base_named(name).ancestors)
        inherited = {root for origin in run.origins for root in self.roots(origin.name)}
        return inherited or {self.workspace.base_identity(origin.name) for origin in run.origins}

    def checkpoint(self, model: CheckpointRef) -> Checkpoint:
        """The model's checkpoint with fp32 main parameters, never its rounded export."""
        if not (run := self.runs.get(model.name)):
            return self.workspace.base_named(model.name)
        step = model.step or run.last_step
        refuse_misplaced_checkpoint(self.workspace, run.name, step)
        return open_checkpoint(checkpoint_path(self.workspace.layout.stage(run.name), step))

    def export_of(self, model: CheckpointRef) -> Path | None:
        """The folder of the model's export. None for a base and for a checkpoint along a run, which have none."""
        if model.name in self.runs and not model.step:
            return self.workspace.layout.export(model.name)
        return None

    def served(self, model: CheckpointRef) -> Checkpoint:
        """The model as it will be served: its export if it has one, or else its checkpoint."""
        export = self.export_of(model)
        if not export:
            return self.checkpoint(model)
        served = open_checkpoint(export)
        if misplaced := misplaced_export(self.workspace, model.name):
            raise Damaged(misplaced)
        return served

    def has_optimizer_state(self, name: str) -> bool:
        """Whether the model's checkpoint holds Adam's moments, or is sure to once it is made."""
        if not (run := self.runs.get(name)):
            return self.workspace.base_named(name).has_optimizer_state
        final_checkpoint = checkpoint_path(self.workspace.layout.stage(name), run.last_step)
        if len(run.moment_origins) > 1 and final_checkpoint.is_dir():
            return self.checkpoint(CheckpointRef(name)).has_optimizer_state
        return all(self.has_optimizer_state(origin.name) for origin in run.moment_origins)

    def keeps_optimizer_state(self, run: TrainRun) -> bool:
        return run.keeps_optimizer_state(self.has_optimizer_state)

    def precision(self, name: str) -> str:
        """The precision in which the model is exported."""
        if not (run := self.runs.get(name)):
            return self.recipe.train.precision
        return run.precision or self.precision(run.origins[0].name)

    def recipe_mix(self, run: TrainRun) -> list[MixPoint]:
        """The run's mix as the recipe has it now, with buckets resolved into sources."""
        tokens = {name: TokenizedDataset(folder).tokens for name, folder in self.recipe_shards(run).items()}
        return by_source(run.settings.mix, self.recipe.buckets, tokens)

    def recipe_shards(self, run: TrainRun) -> dict[str, Path]:
        """The present shards of each source in the run's mix."""
        return {name: self.workspace.shards(name) for name in self.recipe.sources_in(run.settings)}

    def record(self, name: str) -> StageRecord | None:
        """The named run's record, or None if it has not started."""
        return self._records.get(name) or read_stage_record(self.workspace, name)

    def loader_config(self, run: TrainRun, rewinds: int | None = None) -> DataLoaderConfig:
        """The config of the run's data loader. A started run reads what its record says, whatever the recipe does.

        Its `settings` have the learning rates that amendments led to. With `rewinds`, only that many rewinds count.
        """
        if not (record := self.record(run.name)):
            return self.recipe_loader_config(run)
        shards = {name: self._readable(run, name, folder) for name, folder in record.shards.items()}
        stage_folder = self.workspace.layout.stage(run.name)
        skips = {
            name: {step: Spans(**load_arrays(stage_folder / file)) for step, file in files.items()}
            for name, files in record.skips.items()
        }
        config = self._loader_config(run, record.mixes, shards, record.base_reads)
        return steered(replace(config, skips=skips, released_order=record.released_order), record, rewinds)

    def _readable(self, run: TrainRun, name: str, recorded: str) -> Path:
        """A started run's build, or one of the same documents if the files that it reads in place may be gone."""
        shards = self.workspace.root / recorded
        source = self.recipe.sources.get(name)
        loss = lost_origin(source, shards)
        is_lost = loss and not has_all_shards(shards)
        may_have_moved = source and source.indexed and shards.is_dir()
        if (is_lost or may_have_moved) and self.workspace.is_prepared(name):
            present = self.workspace.shards(name)
            if present == shards or Manifest.read(present).has_same_documents(Manifest.read(shards)):
                return present
        if is_lost:
            raise MidtrainError(
                f"sources.{name}: {loss}. Or use `run --restart {run.stage}` to begin again on the newest build."
            )
        return shards

    def recipe_loader_config(self, run: TrainRun) -> DataLoaderConfig:
        """The config of the data loader that the run would get if it started now."""
        shards = self.recipe_shards(run)
        return self._loader_config(run, {0: self.recipe_mix(run)}, shards, self.base_reading.taken_over(run, shards))

    def base_reads(self, run: TrainRun) -> dict[str, list[Read]]:
        """By source, what a base of midtrain's had read that the run goes on from."""
        record = self.record(run.name)
        return record.base_reads if record else self.base_reading.taken_over(run, self.recipe_shards(run))

    def _loader_config(
        self,
        run: TrainRun,
        mixes: dict[int, list[MixPoint]],
        shards: dict[str, Path],
        base_reads: dict[str, list[Read]],
    ) -> DataLoaderConfig:
        inherited = {} if run.probe else self._inherited(run)
        starts = {name: inherited[key] for name, folder in shards.items() if (key := source_key(folder)) in inherited}
        for name in base_reads.keys() & shards.keys():
            of_base = self.base_reading.state(base_reads[name], shards[name])
            starts[name] = SamplerState.merged([starts[name], of_base]) if name in starts else of_base
        return DataLoaderConfig(run.settings, run.seed, mixes, shards, starts)

    def _inherited(self, run: Run) -> dict[str, SamplerState]:
        """What counts as read when the run begins, by `source_key`."""
        inherited = [self.progress(model, rewinds) for model, rewinds in self.reads_on_from(run)]
        keys = {key for states in inherited for key in states}
        return {key: SamplerState.merged([states[key] for states in inherited if key in states]) for key in keys}

    def reads_on_from(self, run: Run) -> list[tuple[CheckpointRef, int | None]]:
        """The models whose reading the run goes on from, each with the `rewinds` that `progress` takes."""
        origins = [(origin, self._rewinds_seen(run, origin)) for origin in taken_origins(self.workspace.layout, run)]
        record = self.record(run.name)
        ancestors = record.rewound_ancestors if record else self.rewound_ancestors(run)
        return [*origins, *((CheckpointRef(each.name, each.step), each.rewinds) for each in ancestors)]

    def rewound_ancestors(self, run: Run) -> list[RewoundAncestor]:
        """Those that the run would record if it started now."""
        origins = taken_origins(self.workspace.layout, run)
        return sorted({ancestor for origin in origins for ancestor in self.missed_rewinds(origin.name)})

    def _missed_rewinds(self, name: str) -> list[RewoundAncestor]:
        """The named model's ancestors that left batches out only after their child in its lineage had started."""
        if not (run := self.runs.get(name)):
            return []
        missed = self.rewound_ancestors(run)
        for origin in taken_origins(self.workspace.layout, run):
            record = self.record(origin.name) if origin.name in self.runs else None
            if record and record.left_out() != record.left_out(self._rewinds_seen(run, origin)):
                step = origin.step or self.runs[origin.name].last_step
                missed.append(RewoundAncestor(origin.name, step, len(record.rewinds)))
        return missed

    def _rewinds_seen(self, run: Run, origin: CheckpointRef) -> int | None:
        """How many of an origin's rewinds count for the run: those before its start, or with None all."""
        if not (record := self.record(run.name)):
            return None
        parent = record.parents.get(origin.name)
        return parent.rewinds if parent else 0

    def _progress(self, model: CheckpointRef, rewinds: int | None = None) -> dict[str, SamplerState]:
        """How far the model and its ancestors have read each source, by `source_key`.

        What the rewinds of the model's run have left out counts as read: that of the first `rewinds`, or of all.
        """
        if not (run := self.runs.get(model.name)):
            return {}
        merged = self._inherited(run)
        if training := self.workspace.runs.training.get(model.name):
            config = self.loader_config(training, rewinds)
            states = DataLoader(config).progress(model.step or training.last_step)
            merged |= {source_key(config.shards[name]): state for name, state in states.items()}
        return merged


def source_key(shards: Path) -> str:
    """Identifies a source by its content, under any name and whatever benchmarks and other sources removed from it."""
    return Manifest.read(shards).own_hash


def is_same_source(earlier: Path, current: Path) -> bool:
    """Whether two builds hold the same documents, or were made of the same input under the same settings."""
    return Manifest.read(earlier).is_of_same_source(Manifest.read(current))
