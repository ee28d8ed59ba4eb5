"""Computes the scores that a model lacks, and writes them to the workdir."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from data_prep.loader.batch import PackedBatch
from evals.backends.memory import card_bytes
from evals.backends.specs import ScoredModel, ServedModel
from evals.harness.jobs import MeasureJob, rounds
from evals.harness.journal import remove_finished_journals
from evals.harness.placement import OnRanksJob, Seat, lay_out
from evals.measures.base import ExportMeasure, HarnessMeasure, Measure, Scorer, TrainerMeasure, score_measures
from evals.score_files import write_model_scores
from megatron_ext.checkpoint.identify import Checkpoint, refuse_damaged
from megatron_ext.curves.dashboards import add_task_scores
from megatron_ext.job_specs import ScoreJob, SoupSpec
from megatron_ext.launch.followers import LaunchedRankPool
from megatron_ext.launch.local import RankPool, gpu_count
from midtrain.console import activity, echo
from midtrain.scoring.held_steps import task_steps
from midtrain.scoring.served import check_served, find_served
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.changes import check_or_amend
from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.runs import CheckpointRef
from recipes.schema.training import RuntimeConfig


def scorer(
    pool: RankPool, runtime: RuntimeConfig, label: str, open_model: Callable[[], Checkpoint | SoupSpec]
) -> Scorer:
    """A function that runs a model's forward pass on the ranks. The model is opened only when it is called."""

    def score(rows: list[PackedBatch]) -> list[np.ndarray]:
        with activity(f"{label}: scoring") as reporter:
            return pool.run(ScoreJob(open_model(), runtime, rows), reporter)

    return score


def refuse_changed(scores: ScoreStore, model: CheckpointRef) -> None:
    if run := scores.lineage.runs.get(model.name):
        check_or_amend(scores.lineage, run, amend=False)


def write_summary(scores: ScoreStore, model: CheckpointRef) -> None:
    """Writes the `evals.json` of a model that has all of its scores, and adds its tasks to its run's curves."""
    refuse_changed(scores, model)
    layout = scores.workspace.layout
    results = scores.results(model)
    run = scores.workspace.runs.training.get(model.name)
    # A final model's scores alone make no curve.
    if run and (model.step or task_steps(scores.recipe, run)):
        step = model.step or run.last_step
        row = scores.suite.task_row(results, step, step * run.settings.batch_tokens)
        if row["capabilities"]:
            add_task_scores(layout.stage(run.name), run.name, run.settings.wandb, row, echo)
    remove_finished_journals(layout.scores(model.name))
    write_model_scores(layout.evals(model), scores.suite.model_scores(results))


class Evaluator:
    """Fills a `ScoreStore`, using the training ranks, lm-eval's processes and outside commands."""

    def __init__(self, scores: ScoreStore, pool: RankPool) -> None:
        self.scores = scores
        self.pool = pool
        self.workspace = scores.workspace
        self.runtime = scores.recipe.train.for_scoring()

    def complete(self, model: CheckpointRef) -> None:
        """Computes each of the recipe's measurements that the model lacks, and writes its summary."""
        results = self.scores.results(model)
        self.score(model, self.scores.suite.measures)
        if self.scores.results(model) != results:
            raise MidtrainError(f"'{model}' was replaced while it was scored. Run the command again.")
        write_summary(self.scores, model)

    def score(self, model: CheckpointRef, measures: Sequence[Measure]) -> None:
        """Computes those of these measures that the model lacks. It waits for any process that is scoring the model."""
        refuse_changed(self.scores, model)
        with self.workspace.claim(f"scoring-{model}", timeout=math.inf):
            self.score_on_ranks(model, [measure for measure in measures if isinstance(measure, TrainerMeasure)])
            for_harness = [measure for measure in measures if isinstance(measure, HarnessMeasure)]
            self._score_served(
                model, for_harness, [measure for measure in measures if isinstance(measure, ExportMeasure)]
            )

    def _score_served(
        self, model: CheckpointRef, for_harness: Sequence[HarnessMeasure], for_export: Sequence[ExportMeasure]
    ) -> None:
        results = self.scores.results(model)
        if self.scores.recipe.lm_eval.backend == "server" and (on_server := results.missing(for_harness)):
            with error_context(f"evals, on '{model}'"):
                self._run_harness(model, self._find_server(model), on_server)
        harness_measures = results.missing(for_harness)
        export_measures = results.missing(for_export)
        if not harness_measures and not export_measures:
            return
        with self._exported(model) as export, error_context(f"evals, on '{model}'"):
            if harness_measures:
                self._run_harness(model, export, harness_measures)
            for measure in export_measures:
                with activity(f"{model}: {measure.label}"):
                    measure.score_export(export, results)

    def score_on_ranks(self, model: CheckpointRef, measures: Iterable[TrainerMeasure]) -> None:
        """Computes those of these measures that the model lacks. A finished run is scored by its export."""
        score = scorer(self.pool, self.runtime, str(model), lambda: self.scores.lineage.served(model))
        self.scores.results(model).score_missing(measures, score)

    def soup_loss(self, label: str, soup: SoupSpec) -> float:
        """A trial soup's mean held-out loss over the sources. The texts under `evals` play no part in choosing."""
        score = scorer(self.pool, self.runtime, label, lambda: soup)
        results = score_measures(list(self.scores.suite.held_out.values()), score)
        return statistics.fmean(result["loss"] for result in results)

    @contextmanager
    def _exported(self, model: CheckpointRef) -> Iterator[Path]:
        """The model's Hugging Face folder. A base or a checkpoint along a run is exported for the time being."""
        checkpoint = self.scores.lineage.served(model)
        refuse_damaged(checkpoint)
        if folder := self.scores.lineage.export_of(model):
            yield folder
            return
        # Imported here, since they import torch, which commands that only read do without.
        from megatron_ext.checkpoint.export import export
        from megatron_ext.checkpoint.reader import open_reader

        stage_folder = self.workspace.layout.stage(model.name)
        stage_folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".export-", stage_folder) as tmp_dir:
            folder = Path(tmp_dir, "model")
            with activity(f"{model}: exporting"):
                export(open_reader(checkpoint), folder, self.runtime.precision, self.workspace.tokenizer_folder, {})
            yield folder

    def _find_server(self, model: CheckpointRef) -> ServedModel:
        """The server of the model, checked against a forward pass on the ranks."""
        harness = self.scores.recipe.lm_eval
        lineage = self.scores.lineage
        checkpoint = lineage.served(model)
        others = [CheckpointRef(name) for name in lineage.runs if CheckpointRef(name) != model]
        other_exports = list(filter(None, map(lineage.export_of, others)))
        served = find_served(harness, str(model), lineage.export_of(model), other_exports)
        score = scorer(self.pool, self.runtime, str(model), lambda: checkpoint)
        max_length = checkpoint.architecture.max_length
        check_served(served, harness, self.workspace.tokenizer, max_length, self.runtime.precision, score)
        return served

    def _run_harness(self, model: CheckpointRef, location: Path | ServedModel, measures: list[HarnessMeasure]) -> None:
        """Scores the measures with a copy of the model on each GPU of the ranks, or on each group that one needs."""
        harness = self.scores.recipe.lm_eval
        architecture = self.scores.lineage.served(model).architecture
        scored = ScoredModel(location, architecture, self.runtime.precision, self.workspace.tokenizer.file, harness)
        job = MeasureJob(scored, measures, self.scores.results(model))
        tasks = self.workspace.tasks
        with activity(f"{model}: lm-eval") as reporter:
            if isinstance(location, ServedModel):
                processes = tasks.processes()
            elif isinstance(self.pool, LaunchedRankPool) and self.pool.count > 1:
                self.pool.run(OnRanksJob(job, tasks.folder), reporter)
                return
            else:
                seats = [Seat("", index) for index in range(gpu_count() or self.pool.count)]
                job, places = lay_out(job, seats, card_bytes())
                processes = tasks.processes(tuple(places.values()))
            for this_round in rounds(job):
                processes.run(this_round, reporter)
        if gpu_count() or harness.backend == "vllm":
            # Training needs the memory that the copies hold.
            tasks.close()
