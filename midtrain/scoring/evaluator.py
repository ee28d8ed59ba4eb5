"""Computes the scores that a model lacks, and writes them to the workdir."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from data_prep.loader.batch import PackedBatch
from evals.backends.memory import card_bytes
from evals.backends.specs import ScoredModel, ServedModel
from evals.harness.jobs import MeasureJob, rounds
from evals.harness.journal import remove_finished_journals
from evals.harness.placement import OnRanksJob, Seat, lay_out
from evals.measures.base import (
    ExportMeasure,
    HarnessMeasure,
    Measure,
    ScoreFiles,
    Scorer,
    TrainerMeasure,
    score_measures,
)
from evals.score_files import write_model_scores
from megatron_ext.checkpoint.identify import Checkpoint, refuse_damaged
from megatron_ext.config.architecture import Architecture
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

Export = AbstractContextManager[tuple[Path, Architecture]]
"""A model's Hugging Face folder and its architecture, for the length of a block."""
EXPORT_PREFIX = ".export-"
"""What the name of a temporary export's folder starts with."""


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
            results = self.scores.results(model)
            if self.scores.recipe.lm_eval.backend == "server":
                on_server = results.missing(measure for measure in measures if isinstance(measure, HarnessMeasure))
                if on_server:
                    with error_context(f"evals, on '{model}'"):
                        architecture = self.scores.lineage.served(model).architecture
                        self._run_harness(str(model), self._find_server(model), architecture, on_server, results)
            self._score_export(str(model), partial(self._exported, model), measures, results)

    def score_soup(
        self, label: str, soup: SoupSpec, measures: Sequence[Measure], results: ScoreFiles, scratch: Path
    ) -> None:
        """Computes those of these measures that an unwritten soup lacks. The caller verifies its ingredients.

        The ranks average it as they load it. Only a measure that needs an export gets one, for a while, in `scratch`.
        """
        on_ranks = [measure for measure in measures if isinstance(measure, TrainerMeasure)]
        results.score_missing(on_ranks, scorer(self.pool, self.runtime, label, lambda: soup))
        self._score_export(label, partial(self._temporary_export, label, soup, scratch), measures, results)

    def _score_export(
        self, label: str, open_export: Callable[[], Export], measures: Sequence[Measure], results: ScoreFiles
    ) -> None:
        """Computes the missing measures that need a Hugging Face folder, which is opened only if there are any."""
        harness_measures = results.missing(measure for measure in measures if isinstance(measure, HarnessMeasure))
        export_measures = results.missing(measure for measure in measures if isinstance(measure, ExportMeasure))
        if not harness_measures and not export_measures:
            return
        with open_export() as (export, architecture), error_context(f"evals, on '{label}'"):
            if harness_measures:
                self._run_harness(label, export, architecture, harness_measures, results)
            for measure in export_measures:
                with activity(f"{label}: {measure.label}"):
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

    def _exported(self, model: CheckpointRef) -> Export:
        """The model's Hugging Face folder. A base or a checkpoint along a run is exported for the time being."""
        checkpoint = self.scores.lineage.served(model)
        refuse_damaged(checkpoint)
        if folder := self.scores.lineage.export_of(model):
            return nullcontext((folder, checkpoint.architecture))
        return self._temporary_export(str(model), checkpoint, self.workspace.layout.stage(model.name))

    @contextmanager
    def _temporary_export(
        self, label: str, model: Checkpoint | SoupSpec, scratch: Path
    ) -> Iterator[tuple[Path, Architecture]]:
        # Imported here, since they import torch, which commands that only read do without.
        from megatron_ext.checkpoint.export import export
        from megatron_ext.checkpoint.reader import open_reader
        from megatron_ext.checkpoint.soup import Soup

        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", EXPORT_PREFIX, scratch) as tmp_dir:
            folder = Path(tmp_dir, "model")
            with activity(f"{label}: exporting"):
                reader = Soup(model.checkpoints, model.shares) if isinstance(model, SoupSpec) else open_reader(model)
                architecture = reader.architecture
                export(reader, folder, self.runtime.precision, self.workspace.tokenizer_folder, {})
                # It may hold the weights' files open while the scoring lasts.
                del reader
            yield folder, architecture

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

    def _run_harness(
        self,
        label: str,
        location: Path | ServedModel,
        architecture: Architecture,
        measures: list[HarnessMeasure],
        results: ScoreFiles,
    ) -> None:
        """Scores the measures with a copy of the model on each GPU of the ranks, or on each group that one needs."""
        harness = self.scores.recipe.lm_eval
        scored = ScoredModel(location, architecture, self.runtime.precision, self.workspace.tokenizer.file, harness)
        job = MeasureJob(scored, measures, results)
        tasks = self.workspace.tasks
        with activity(f"{label}: lm-eval") as reporter:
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
