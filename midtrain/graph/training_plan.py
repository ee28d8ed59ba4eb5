"""What `plan` says about a training run: its schedule, what it reads of each source, and its cost."""

from typing import NotRequired, TypedDict

from data_prep.loader.context_use import ContextUse, context_use
from data_prep.loader.data_loader import DataLoader
from data_prep.loader.mixture import Mixture
from midtrain.graph.estimates import training_cost
from midtrain.graph.layout_plan import LayoutPlan, Measured
from midtrain.graph.node import Description
from midtrain.graph.scope import Scope
from midtrain.graph.training_checks import checked_epochs
from midtrain.workdir.branching.reading import notes_on_base_reading
from midtrain.workdir.changes import record_once_amended
from midtrain.workdir.exposure import exposure
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import mix_as_json, read_stage_record
from midtrain_common.files import Json
from recipes.expand.runs import TrainRun
from recipes.schema.published import PublishedBranch
from recipes.schema.schedule_pieces import AmendedSchedule


class SourcePlan(TypedDict):
    """What a run will read of one source, or before the data is prepared of one source or bucket."""

    sequences: int
    tokens: int
    """Positions in those sequences, padding included."""
    epochs: float | None
    """Counting the run's ancestors too. None until the data is prepared."""
    padding: NotRequired[float]
    """The share of `tokens` that is padding."""


def measured_in_words(stage: str, measured: Measured) -> str:
    gpu_hours = f" ({measured['gpu_hours']:,.0f} GPU-hours a run)" if measured["gpu_hours"] else ""
    return (
        f"By its doctor job on {measured['device']}, '{stage}' trains {measured['tokens_per_second']:,.0f} tokens/s"
        f"{gpu_hours}, and a rank needs {measured['memory_per_gpu'] / 1e9:.1f} GB."
    )


class TrainingPlan:
    """Describes one training run, as far as the bases and the data that are at hand allow."""

    def __init__(self, scope: Scope, run: TrainRun) -> None:
        self.scope = scope
        self.workspace = scope.workspace
        self.lineage = scope.lineage
        self.run = run
        self.settings = run.settings
        self.notes: list[str] = []

    def _learning_rate(self) -> Json:
        schedule = self.settings.schedule
        entry: Json = {"decay": self.settings.lr.decay, **schedule.model_dump(exclude={"cosine", "steps"})}
        if isinstance(self.settings, PublishedBranch) and isinstance(schedule, AmendedSchedule):
            whole_run, rewarmup, floor = schedule.pieces
            entry |= {"final": whole_run.curve.final, "floor": floor.curve.peak, "rewarmup": rewarmup.ramp_steps}
        return entry

    def describe(self, common_entry: Json) -> Description:
        settings = self.settings
        has_data = self._has_data()
        sources = self._sources() if has_data else self._shares()
        entry = common_entry | {
            "seed": self.run.seed,
            "steps": settings.steps,
            "tokens": sum(source["tokens"] for source in sources.values()),
            "seq_len": settings.seq_len,
            "batch_tokens": settings.batch_tokens,
            "lr": self._learning_rate(),
            "mix": mix_as_json(settings.mix),
            "sources": sources,
            "roles": self._roles(sources),
        }
        if self.scope.has_architectures:
            entry["optimizer_state"] = "keep" if self.lineage.keeps_optimizer_state(self.run) else "fresh"
            original_length = self.lineage.architecture(self.lineage.base_of(self.run.name)).original_length
            if has_data and settings.seq_len > original_length:
                entry["context"] = self._context_use(original_length)
            runs = self.workspace.runs
            kept = len(runs.checkpoints_needed(self.run.name)) if runs.keeps_checkpoints(self.run) else None
            architecture = self.lineage.architecture(self.run.name)
            layout = LayoutPlan(self.scope, self.run)
            entry["parameters"] = architecture.parameters
            entry["layout"] = layout.entry()
            chosen = settings.with_micro_batch(layout.micro_batch)
            entry["estimate"] = training_cost(architecture, chosen, layout.slurm, kept)
            if measured := layout.measured():
                entry["measured"] = measured
                self.notes.append(measured_in_words(self.run.stage, measured))
        return Description(entry, self.notes)

    def _has_data(self) -> bool:
        """Whether the sources of the run and of all its ancestors are prepared."""
        runs = self.workspace.runs
        trained = [runs.training[run.name] for run in runs.needed_for([self.run.name]) if run.name in runs.training]
        needed = {name for run in trained for name in self.scope.recipe.sources_in(run.settings)}
        return needed <= self.scope.readable_sources

    def _shares(self) -> dict[str, SourcePlan]:
        """What the mix alone says, by source or bucket."""
        sequences = self.settings.steps * self.settings.batch_sequences
        counts = Mixture({0: self.settings.mix}, sequences).counts(sequences)
        return {
            name: SourcePlan(sequences=count, tokens=count * self.settings.seq_len, epochs=None)
            for name, count in counts.items()
        }

    def _sources(self) -> dict[str, SourcePlan]:
        """What the data loader will read, by source."""
        run = self.run
        self.notes += exposure(self.workspace, run.name)
        self.notes += notes_on_base_reading(self.lineage, run)
        config = self.lineage.loader_config(run)
        record = read_stage_record(self.workspace, run.name)
        if amended := record_once_amended(self.lineage, run):
            config = Lineage(self.workspace, {run.name: amended}).loader_config(run)
        elif record and record.is_mix_rewritten(run) and record.mix != self.lineage.recipe_mix(run):
            self.notes.append(f"'{run.name}' was started with another mix. This plan shows the recipe's, from step 1.")
            config = self.lineage.recipe_loader_config(run)
        epochs = checked_epochs(self.lineage, run, config)
        loader = DataLoader(config)
        sources = {}
        for name, count in loader.counts(run.last_step).items():
            sampler = loader.samplers[name]
            tokens = sampler.tokens_read(count)
            positions = tokens if sampler.whole else count * self.settings.seq_len
            padding = 1 - tokens / positions if positions else 0.0
            sources[name] = SourcePlan(sequences=count, tokens=positions, epochs=epochs[name], padding=padding)
            if not count:
                self.notes.append(f"'{run.name}' is too short for the weight of '{name}', and reads none of it.")
        return sources

    def _roles(self, sources: dict[str, SourcePlan]) -> dict[str, float]:
        """The share of tokens in each role. Before the data is prepared, a bucket's is spread evenly over it."""
        recipe = self.scope.recipe
        total = sum(source["tokens"] for source in sources.values())
        shares = dict.fromkeys(("anchor", "capability", "format"), 0.0)
        for name, source in sources.items():
            members = recipe.buckets.get(name, [name])
            for member in members:
                if member in recipe.sources:
                    shares[recipe.sources[member].role_as(member)] += source["tokens"] / total / len(members)
        if not (shares["anchor"] or self.run.is_arm or self.run.probe):
            self.notes.append(
                f"'{self.run.stage}' has no anchor, so nothing guards against forgetting. Mark one with `role: anchor`."
            )
        return shares

    def _context_use(self, original_length: int) -> ContextUse:
        """How much of a long-context run's text lies beyond the base's original length."""
        use = context_use(DataLoader(self.lineage.loader_config(self.run)), original_length)
        if use["in_long_documents"] < 0.5:
            self.notes.append(
                f"'{self.run.name}' is mostly short texts joined: only {use['in_long_documents']:.0%} of its text is "
                f"in documents longer than the original {original_length:,} tokens."
            )
        return use
