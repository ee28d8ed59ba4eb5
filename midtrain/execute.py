"""Doing one step: training, a soup, an export, an evaluation."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from data_prep.batches import Row
from evals.heldout import Suite
from megatron_ext.formats.checkpoint import Checkpoint, open_checkpoint
from megatron_ext.jobs import ScoreJob, TrainJob
from megatron_ext.ranks import Ranks
from megatron_ext.stage_folder import checkpoint_path, last_metrics
from midtrain.checks import last_step
from midtrain.console import activity, say
from midtrain.definitions import identity_of, new_pin
from midtrain.lineage import Lineage
from midtrain.pins import read_pin, write_pin
from recipes.schema import TrainStage
from recipes.steps import BASE, Origin, SoupStep, Step, TrainStep
from recipes.storage import Json, digest, remove_folder


class Executor:
    def __init__(self, lineage: Lineage, ranks: Ranks) -> None:
        self.lineage, self.workspace, self.recipe, self.ranks = lineage, lineage.workspace, lineage.recipe, ranks

    def checkpoint(self, origin: Origin) -> Checkpoint:
        """With fp32 masters, never a rounded export."""
        if origin.name == BASE:
            return self.workspace.base
        step = origin.step or last_step(self.lineage.steps[origin.name])
        return open_checkpoint(checkpoint_path(self.workspace.stage_folder(origin.name), step))

    def make(self, step: Step) -> None:
        if not (pin := read_pin(self.workspace, step.name)):
            write_pin(self.workspace, step.name, pin := new_pin(self.lineage, step))
        parents = [self.checkpoint(origin) for origin in step.origins]
        inherited = {name for parent in parents for name in parent.ancestors} or {self.workspace.base_identity}
        record = {"stage": step.name, "ancestors": sorted({*inherited, pin.identity})}
        if isinstance(step, TrainStep):
            self._train(step, parents[0], record)
        else:
            self._soup(step, parents, record)

    def _train(self, step: TrainStep, parent: Checkpoint, record: Json) -> None:
        from megatron_ext.formats.export import export
        from megatron_ext.formats.weights import open_weights

        folder, tokenizer = self.workspace.stage_folder(step.name), self.workspace.tokenizer_folder
        job = TrainJob(
            name=step.name,
            folder=folder,
            parent=parent,
            architecture=self.lineage.architecture(step.name),
            keep_moments=self.lineage.keeps_moments(step),
            feed=self.lineage.feed_plan(step),
            needed_steps=frozenset(self.workspace.steps.checkpoints_needed(step.name)),
            tokenizer=tokenizer,
            record=record,
        )
        with activity(step.name) as shown, self.ranks.stopping_gently(say):
            self.ranks.run(job, shown)
        with activity(f"{step.name}: exporting"):
            export(
                open_weights(self.checkpoint(Origin(step.name))),
                folder / "hf",
                step.settings.precision,
                tokenizer,
                record,
            )
        last = last_metrics(folder) or {}
        say(f"{step.name}: trained {step.settings.steps:,} steps, to a loss of {last.get('loss', np.nan):.3f}.")

    def _soup(self, step: SoupStep, parents: list[Checkpoint], record: Json) -> None:
        from megatron_ext.formats.export import export
        from megatron_ext.formats.write_megatron import write_megatron
        from megatron_ext.soup import Soup, refuse_damaged

        folder, tokenizer = self.workspace.stage_folder(step.name), self.workspace.tokenizer_folder
        with activity(f"{step.name}: averaging"):
            refuse_damaged(parents)
            soup = Soup(parents)
            record = soup.record() | record
            if (masters := checkpoint_path(folder, 0)).is_dir():
                remove_folder(masters)
            write_megatron(soup, masters, tokenizer, record)
            export(soup, folder / "hf", self.lineage.precision(step.name), tokenizer, record)
        say(f"{step.name}: averaged {', '.join(map(str, step.origins))}.")

    @cached_property
    def suite(self) -> Suite:
        lengths = [stage.seq_len for stage in self.recipe.stages.values() if isinstance(stage, TrainStage)]
        shards = {name: self.workspace.shards(name) for name in self.recipe.sources}
        return Suite(
            shards,
            self.recipe.evals,
            self.workspace.tokenizer,
            min(self.workspace.base.architecture.max_length, *lengths),
        )

    def scorer(self, label: str, model: Callable[[], Checkpoint]) -> Callable[[list[Row]], list[np.ndarray]]:
        def score(rows: list[Row]) -> list[np.ndarray]:
            with activity(f"{label}: scoring") as shown:
                return self.ranks.run(ScoreJob(model(), self.recipe.train.for_scoring(), rows), shown)

        return score

    def evaluate(self, name: str) -> bool:
        """Scores the export, which is what will be served. Returns whether there was anything to score."""
        folder: Path = self.workspace.stage_folder(name)
        pin = read_pin(self.workspace, name)
        weights = digest([identity_of(self.lineage, Origin(name)), [*pin.mixes] if pin else []])
        score = self.scorer(name, lambda: self.workspace.base if name == BASE else open_checkpoint(folder / "hf"))
        model = {"weights": weights, "precision": self.recipe.train.for_scoring().precision}
        return self.suite.evaluate(folder / "evals.json", model, score)
