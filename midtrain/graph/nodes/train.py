"""The nodes of a training run: the search for LongRoPE factors if it needs one, the training, and the export."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice

import numpy as np

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch
from data_prep.loader.data_loader import DataLoader
from megatron_ext.checkpoint.generation_config import with_tokenizer_ids
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.needed_steps import read_needed_steps
from megatron_ext.checkpoint.record import find_damage
from megatron_ext.checkpoint.stage_folder import checkpoint_path, headline, last_metrics, saved_steps, set_aside
from megatron_ext.curves.divergence import DivergenceRecord, read_divergence
from megatron_ext.curves.interval import MIN_STEPS, default_interval
from megatron_ext.job_specs import LiveEvals, MicroBatchTooLarge, SearchJob, TrainJob
from megatron_ext.launch.followers import LaunchedRankPool
from megatron_ext.launch.local import RankPool
from midtrain.console import activity, echo
from midtrain.graph.memory_budget import micro_batch_options, stored_budget
from midtrain.graph.names import CHECK, checkpoints_of, export_of, ready_to_load
from midtrain.graph.node import Description, Node, Resources, RunContext
from midtrain.graph.run_node import RunNode
from midtrain.graph.scope import Scope
from midtrain.graph.training_checks import check_settings, check_shards, checked_epochs, notes_on_settings
from midtrain.graph.training_plan import TrainingPlan
from midtrain.workdir.changes import check_or_amend
from midtrain.workdir.chat import tokenizer_folder_of
from midtrain.workdir.exposure import skip_matches
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.misplaced import refuse_misplaced_checkpoint
from midtrain.workdir.rope_factors import find_factors, search_key
from midtrain.workdir.run_state import is_finished
from midtrain_common.errors import Diverged, MidtrainError
from midtrain_common.files import digest, remove_folder
from midtrain_common.spares import read_json_or_spare, write_json_with_spare
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.units import Span

SEQUENCES_SCANNED = 512
"""How many of a run's first sequences the LongRoPE search chooses its samples from."""


def training_resources(run: TrainRun) -> Resources:
    return Resources(run.settings, run.settings.batch_sequences, run.stage)


def parent_needs(scope: Scope, run: TrainRun) -> list[str]:
    needs = ready_to_load(scope, run.parent)
    if run.starts_from_export and run.parent.name in scope.lineage.runs:
        needs.append(export_of(run.parent.name))
    return needs


def first_draws(loader: DataLoader, run: TrainRun, count: int) -> list[tuple[str, int]]:
    """The run's first `count` sequences, each as its source and its index there."""
    draws = (draw for step in range(1, run.last_step + 1) for draw in loader.draws(step))
    return list(islice(draws, count))


def longest_document(row: PackedBatch) -> int:
    """The length of the longest document in a sequence. A document's last token has no label."""
    return int(np.diff(np.flatnonzero(row.labels == IGNORE_INDEX), prepend=-1).max())


def train_on(pool: RankPool, job: TrainJob) -> None:
    """Runs a training job. Where `micro_batch: auto` runs out of memory, new ranks go on with a smaller size."""
    while True:
        try:
            with activity(job.name) as reporter, pool.forwarding_stop_signals(echo):
                if diverged := pool.run(job, reporter):
                    raise diverged
            return
        except MicroBatchTooLarge as error:
            # Only their launcher can start such ranks again. On Slurm, the job is requeued.
            if isinstance(pool, LaunchedRankPool):
                raise
            echo(str(error))


class SearchNode(RunNode[TrainRun]):
    """Searches for a stage's LongRoPE factors. It is named after the stage, whose seeds all take the same factors."""

    def __init__(self, scope: Scope, run: TrainRun) -> None:
        super().__init__(scope, "search", run, parent_needs(scope, run), resources=training_resources(run))
        self.name = f"search-{run.stage}"
        self.job = self.name

    def is_done(self) -> bool:
        return super().is_done() or find_factors(self.workspace, self.spec) is not None

    def progress(self) -> int:
        trials = self.scope.layout.longrope_trials(self.spec.name, "*")
        return sum(path.stat().st_size for path in trials.parent.glob(trials.name))

    def run(self, context: RunContext) -> None:
        """Writes the run's `longrope.json`: a copy of another seed's if there is one, or else a search's result."""
        run = self.spec
        rope = run.settings.rope
        assert rope
        (parent,), record = self.begin()
        if path := find_factors(self.workspace, run):
            result = read_json_or_spare(path)
        else:
            trials = self.scope.layout.longrope_trials(run.name, digest(record["ancestors"]))
            job = SearchJob(parent, rope, run.settings.for_scoring(), self._samples(rope.search.samples), trials)
            with activity(f"{run.name}: searching for LongRoPE factors") as reporter:
                result = context.ranks.run(job, reporter) | {"key": search_key(run)}
            losses = f"from YaRN's {result['yarn_loss']:.4f} to {result['loss']:.4f}"
            echo(f"{run.name}: the search lowered the loss {losses}.")
        write_json_with_spare(self.scope.layout.longrope_factors(run.name), result)
        self.scope.reload()

    def _samples(self, count: int) -> list[PackedBatch]:
        """Of the run's own first sequences, and never of held-out text, those with the longest documents."""
        lineage = self.scope.lineage
        original_length = lineage.architecture(self.spec.name).original_length
        loader = DataLoader(lineage.loader_config(self.spec))
        draws = first_draws(loader, self.spec, SEQUENCES_SCANNED)
        lengths = {draw: longest_document(loader.sequence(*draw)) for draw in draws}
        long_draws = [draw for draw in draws if lengths[draw] > original_length]
        if not long_draws:
            raise MidtrainError(
                f"stages.{self.spec.stage}: rope: the search needs documents longer than {original_length:,} tokens, "
                f"and the stage's first {len(draws)} sequences hold none. Add a long source from the start, or give "
                "long_factor."
            )
        return [loader.sequence(*draw) for draw in sorted(long_draws, key=lambda draw: -lengths[draw])[:count]]


class TrainNode(RunNode[TrainRun]):
    """Trains a run from its parent, or from its newest checkpoint, up to its last step."""

    def __init__(self, scope: Scope, run: TrainRun) -> None:
        needs = parent_needs(scope, run)
        self.search = SearchNode(scope, run) if run.settings.rope and run.settings.rope.needs_search else None
        if self.search:
            needs.append(self.search.name)
        resources = training_resources(run)
        super().__init__(scope, "train", run, needs, provides=[checkpoints_of(run.name)], resources=resources)
        self.stop_step: int | None = None
        """The step after which it saves and ends, if only a branch needs the run."""

    def is_done(self) -> bool:
        return super().is_done() or self.spec.last_step in saved_steps(self.folder)

    def progress(self) -> list[int]:
        return saved_steps(self.folder)

    def check(self) -> list[str]:
        check_settings(self.scope.lineage, self.spec)
        self.check_origins()
        notes = list(notes_on_settings(self.scope.lineage, self.spec))
        # Only a note, since the other stages, and branches from before the rise, can still run.
        if not self.scope.amend and (divergence := self.unanswered_divergence()):
            notes.append(divergence.message)
        return notes

    def check_start(self, lineage: Lineage) -> None:
        if not is_finished(self.workspace, self.spec):
            check_shards(lineage, self.spec)
            checked_epochs(lineage, self.spec, lineage.loader_config(self.spec))

    def describe(self) -> Description:
        return TrainingPlan(self.scope, self.spec).describe(self.plan_entry())

    def run(self, context: RunContext) -> None:
        run = self.spec
        if self.search:
            # The stage's search may have run in another seed's folder.
            self.search.run(context)
        lineage = self.scope.lineage
        (parent,), record = self.begin()
        if divergence := self.unanswered_divergence():
            raise Diverged(f"{divergence.message}\nNothing has changed since, so no step was taken.")
        for step in saved_steps(self.folder):
            # The trainer may resume from any of them.
            refuse_misplaced_checkpoint(self.workspace, run.name, step)
        skip_matches(lineage, run)
        self.before_training(context, parent)
        ranks = context.ranks.count
        budget = stored_budget(self.scope.layout, lineage.architecture(run.name), run.settings)
        tokenizer_folder = tokenizer_folder_of(self.workspace, run)
        job = TrainJob(
            name=run.name,
            folder=self.folder,
            parent=parent,
            architecture=with_tokenizer_ids(lineage.architecture(run.name), tokenizer_folder),
            keep_optimizer_state=lineage.keeps_optimizer_state(run),
            loader_config=lineage.loader_config(run),
            needed_steps=frozenset(
                self.workspace.runs.checkpoints_needed(run.name) | self.scope.layout.former_ends(run.name)
            ),
            tokenizer=tokenizer_folder,
            record=record,
            needs_folder=self.scope.layout.needed_steps(run.name),
            stop_step=self.stop_step,
            evals=self._live_evals(),
            settings_digest=self._settings_digest(),
            micro_batch_options=micro_batch_options(self.scope.layout, run, budget, ranks, ranks),
        )
        train_on(context.ranks, self.rank_job(job))
        if metrics := last_metrics(self.folder):
            figure, value = headline(metrics)
            echo(f"{run.name}: trained {metrics['step']:,} steps, to a {figure} of {value:.3f}.")

    def before_training(self, context: RunContext, parent: Checkpoint) -> None:
        """Does what a kind of probe needs of the model that it starts from. It is called again when the run resumes."""

    def rank_job(self, job: TrainJob) -> TrainJob:
        """Returns the job that the ranks get. A kind of probe adds its objective."""
        return job

    def _settings_digest(self) -> str:
        """A digest of what a user may change to make a diverged stage go on: an amendment, or `divergence`."""
        stage_record = read_json_or_spare(self.scope.layout.stage_record(self.spec.name))
        # These two follow from the data, and change without an amendment.
        amendable = {key: value for key, value in stage_record.items() if key not in ("shards", "skips")}
        return digest([amendable, self.spec.settings.model_dump(include={"divergence"})])

    def unanswered_divergence(self) -> DivergenceRecord | None:
        """The record of the divergence that the run stopped for, unless the user has changed something since."""
        divergence = read_divergence(self.folder)
        is_recorded = self.scope.layout.stage_record(self.spec.name).is_file()
        return divergence if divergence and is_recorded and divergence.settings == self._settings_digest() else None

    def _live_evals(self) -> LiveEvals | None:
        """What the job scores along the way. None if there is nothing, or if the stage is too short to afford it."""
        settings = self.spec.settings
        interval = settings.eval_every
        if interval is None or (interval == "auto" and settings.steps < MIN_STEPS):
            return None
        runtime = self.scope.recipe.train.for_scoring()
        suite = self.scope.scores.suite.losses(runtime.precision)
        if not suite.sets:
            if interval != "auto":
                echo(f"Note: {self.spec.name}: eval_every has nothing to score: no held-out text, and no `loss` set.")
            return None
        if interval == "auto":
            steps = default_interval(settings, (len(sequence.tokens) for sequence in suite.sequences))
            if steps > settings.steps:
                echo(f"{self.spec.name}: scoring along the way would take too much of its time. eval_every forces it.")
                return None
            interval = Span(Fraction(steps), "steps")
            echo(f"{self.spec.name}: its losses are scored every {steps:,} steps.")
        return LiveEvals(suite, interval, runtime)


class ExportNode(RunNode[TrainRun]):
    """Writes a trained run's Hugging Face folder, and deletes the checkpoints of an arm that nothing needs."""

    def __init__(self, scope: Scope, training: TrainNode) -> None:
        run = training.spec
        needs = [CHECK, training.name]
        super().__init__(
            scope, "export", run, needs, provides=[export_of(run.name)], resources=Resources(stage=run.stage)
        )
        self.training = training
        self.deletion_mark = scope.layout.deletion_mark(run.name)

    def is_done(self) -> bool:
        return super().is_done() and not self.deletion_mark.exists()

    def is_light(self) -> bool:
        """Whether only the deletion is left, because a kill came before its end."""
        return self.deletion_mark.exists() and is_finished(self.workspace, self.spec)

    def run(self, context: RunContext) -> None:
        run = self.spec
        keeps_checkpoints = self.workspace.runs.keeps_checkpoints(run)
        if not is_finished(self.workspace, run):
            if not keeps_checkpoints:
                self.deletion_mark.touch()
            self._export(context)
        if not (keeps_checkpoints or read_needed_steps(self.scope.layout.needed_steps(run.name))):
            remove_folder(checkpoint_path(self.folder, run.last_step).parent)
        self.deletion_mark.unlink(missing_ok=True)

    def _export(self, context: RunContext) -> None:
        # Imported here, since they import torch, which commands that only read do without.
        from megatron_ext.checkpoint.export import export
        from megatron_ext.checkpoint.reader import open_reader

        run = self.spec
        check_or_amend(self.scope.lineage, run, amend=False)
        final_checkpoint = checkpoint_path(self.folder, run.last_step)
        if damage := find_damage(final_checkpoint):
            if not context.pool:
                set_aside(final_checkpoint)
                raise MidtrainError(f"The last checkpoint of '{run.name}' is damaged: {damage} Run again to redo it.")
            # The trainer sets it aside, and goes on from the checkpoint before.
            self.training.run(context)
        with activity(f"{run.name}: exporting"):
            checkpoint = self.scope.lineage.checkpoint(CheckpointRef(run.name))
            reader = open_reader(checkpoint)
            self.add_generation_config(reader)
            record = self.checkpoint_record(checkpoint.record["ancestors"])
            tokenizer_folder = tokenizer_folder_of(self.workspace, run)
            export(reader, self.scope.layout.export(run.name), run.precision, tokenizer_folder, record)


def build_nodes(scope: Scope) -> Iterator[Node]:
    searched_stages = set()
    for run in scope.runs_of(TrainRun):
        if run.probe:
            continue
        training = TrainNode(scope, run)
        if training.search and run.stage not in searched_stages:
            searched_stages.add(run.stage)
            yield training.search
        yield training
        yield ExportNode(scope, training)
