"""Scoring a run's models."""

import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from data_prep.loader.batch import PackedBatch
from evals.harness.jobs import HarnessJob, SampleMeasure, TaskMeasure
from evals.measures.base import Results, Score, take
from evals.suite import Suite
from megatron_ext.checkpoint.identify import Checkpoint, open_checkpoint, refuse_damaged
from megatron_ext.job_specs import ScoreJob, SoupSpec
from megatron_ext.launch.local import WorkerPool, gpu_count
from midtrain.console import activity
from midtrain.scoring.store import NotScored
from midtrain.workdir.changes import identity_of
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import read_pin
from midtrain_common.errors import error_context
from midtrain_common.files import Json, digest, read_json, update_json
from recipes.expand.runs import CheckpointRef
from recipes.schema.stages import ExperimentStage, TrainStage
from recipes.schema.training import RuntimeConfig


def scorer(
    ranks: WorkerPool | None, execution: RuntimeConfig, label: str, model: Callable[[], Checkpoint | SoupSpec]
) -> Score:
    def score(rows: list[PackedBatch]) -> list[np.ndarray]:
        if not ranks:
            raise NotScored(f"'{label}' is not scored yet.")
        with activity(f"{label}: scoring") as shown:
            return ranks.run(ScoreJob(model(), execution, rows), shown)

    return score


class Evaluator:
    def __init__(self, lineage: Lineage, ranks: WorkerPool | None) -> None:
        self.lineage, self.workspace, self.recipe, self.ranks = lineage, lineage.workspace, lineage.recipe, ranks
        self.execution = self.recipe.train.for_scoring()
        self.scored = False

    @cached_property
    def suite(self) -> Suite:
        workspace, stages = self.workspace, self.recipe.stages.values()
        lengths = [stage.seq_len for stage in stages if isinstance(stage, TrainStage | ExperimentStage)]
        lengths += [workspace.base_named(name).architecture.max_length for name in workspace.steps.bases]
        shards = {name: workspace.shards(name) for name in self.recipe.sources}
        return Suite(self.recipe, shards, workspace.tokenizer, min(lengths), workspace.tasks.describe)

    def _export_of(self, origin: CheckpointRef) -> Path | None:
        is_stage = origin.name in self.lineage.steps and not origin.step
        return self.workspace.stage_folder(origin.name) / "hf" if is_stage else None

    def served(self, origin: CheckpointRef) -> Checkpoint:
        """A finished stage is judged by its export, which is what will be served."""
        return open_checkpoint(path) if (path := self._export_of(origin)) else self.lineage.checkpoint(origin)

    def results(self, origin: CheckpointRef) -> Results:
        pin = read_pin(self.workspace, origin.name)
        weights = digest([identity_of(self.lineage, origin), origin.step, [*pin.mixes] if pin else []])
        model = {"weights": weights, "precision": self.execution.precision}
        return Results(self.workspace.stage_folder(origin.name) / "scores", model)

    def scorer(self, origin: CheckpointRef) -> Score:
        return scorer(self.ranks, self.execution, str(origin), lambda: self.served(origin))

    @contextmanager
    def _exported(self, origin: CheckpointRef) -> Iterator[Path]:
        refuse_damaged(self.served(origin))
        if path := self._export_of(origin):
            yield path
            return
        from megatron_ext.checkpoint.export import export
        from megatron_ext.checkpoint.reader import open_weights

        (folder := self.workspace.stage_folder(origin.name)).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".export-", folder) as scratch:
            with activity(f"{origin}: exporting"):
                weights, path = open_weights(self.served(origin)), Path(scratch, "hf")
                export(weights, path, self.execution.precision, self.workspace.tokenizer_folder, {})
            yield path

    def _run_tasks(self, origin: CheckpointRef, export: Path, measures: list[TaskMeasure | SampleMeasure]) -> None:
        harness, workspace = self.recipe.lm_eval, self.workspace
        job = HarnessJob(
            export, self.execution.precision, workspace.tokenizer.file, harness, measures, self.results(origin)
        )
        spread = harness.args.keys() & {"parallelize", "tensor_parallel_size", "data_parallel_size"}
        count = 1 if spread else min(gpu_count() or 1, len(self.suite.for_harness))
        with activity(f"{origin}: lm-eval") as shown:
            workspace.tasks.processes(count).run(job, shown)
        if gpu_count():
            # Training needs the memory that they hold.
            workspace.tasks.close()

    def _measure_export(self, origin: CheckpointRef, results: Results) -> None:
        tasks, commands = results.missing(self.suite.for_harness), results.missing(self.suite.commands)
        if not (tasks or commands):
            return
        if not self.ranks:
            raise NotScored(f"'{origin}' is not scored yet.")
        self.scored = True
        with self._exported(origin) as export, error_context(f"evals, on '{origin}'"):
            if tasks:
                self._run_tasks(origin, export, tasks)
            for one in commands:
                with error_context(f"command '{one.command.name}'"), activity(f"{origin}: {one.command.name}"):
                    results.put(one, one.run(export, results.folder.with_name(f"{one.command.name}.log")))

    def is_scored(self, origin: CheckpointRef) -> bool:
        """Whether `evals.json` is what the recipe's evaluations give. It writes nothing."""
        results, suite = self.results(origin), self.suite
        if results.missing([*suite.for_trainer, *suite.for_harness, *suite.commands]):
            return False
        return read_json(self.workspace.evals_path(origin)) == json.loads(json.dumps(suite.summary(results)))

    def evaluate(self, origin: CheckpointRef) -> Json:
        """Scores what is missing, and brings `evals.json` up to date."""
        results = self.results(origin)
        self.scored |= results.score_missing(self.suite.for_trainer, self.scorer(origin))
        self._measure_export(origin, results)
        update_json(self.workspace.evals_path(origin), summary := self.suite.summary(results))
        return summary

    def blend_loss(self, label: str, blend: SoupSpec) -> float:
        """The mean of the sources' held-out losses. The texts under `evals` play no part in choosing a model."""
        score, measures = scorer(self.ranks, self.execution, label, lambda: blend), self.suite.held_out.values()
        return statistics.fmean(found["loss"] for found in take(list(measures), score))
