"""Making one step's model: training or a soup, then the export."""

import statistics
from dataclasses import replace
from itertools import islice, zip_longest
from typing import TYPE_CHECKING

from data_prep.loader.batch import scoring_rows
from data_prep.loader.data_loader import DataLoader
from megatron_ext.checkpoint.generation_config import framed_by
from megatron_ext.checkpoint.identify import Checkpoint, refuse_damaged
from megatron_ext.checkpoint.record import find_damage
from megatron_ext.checkpoint.stage_folder import checkpoint_path, last_metrics, saved_steps, set_aside
from megatron_ext.job_specs import CosineJob, SearchJob, SoupSpec, TrainJob
from megatron_ext.launch.local import WorkerPool
from midtrain.console import activity, echo
from midtrain.graph.evaluate import Evaluator
from midtrain.workdir import rope_factors as longrope
from midtrain.workdir.changes import new_pin
from midtrain.workdir.provenance import provenance_of
from midtrain.workdir.run_files import COSINE
from midtrain.workdir.stage_record import read_pin, write_pin
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import Json, digest, read_json, remove_folder, write_json
from recipes.expand.run_graph import starts_from_export
from recipes.expand.runs import CheckpointRef, Run, SoupRun, TrainRun
from recipes.expand.targets import sft_anchor
from recipes.schema.experiments import Sft

if TYPE_CHECKING:
    from megatron_ext.checkpoint.reader import CheckpointReader


class Executor:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.lineage, self.workspace = evaluator, evaluator.lineage, evaluator.workspace

    @property
    def ranks(self) -> WorkerPool:
        assert self.evaluator.ranks
        return self.evaluator.ranks

    def make(self, step: Run) -> None:
        if isinstance(step, SoupRun):
            self.soup(step)
        else:
            self.train(step)
            self.export(step)

    def _begin(self, step: Run) -> tuple[list[Checkpoint], Json]:
        """Pins the step. Returns what it starts from, and what its checkpoints will say of themselves."""
        if not (pin := read_pin(self.workspace, step.name)):
            write_pin(self.workspace, step.name, pin := new_pin(self.lineage, step))
        open_parent = self.evaluator.served if starts_from_export(step) else self.lineage.checkpoint
        parents, bases = list(map(open_parent, step.origins)), self.workspace.steps.bases
        inherited = {name for parent in parents for name in parent.ancestors}
        inherited |= {
            self.workspace.base_identity(one.name) for one in step.origins if one.name in bases and not inherited
        }
        record = {"stage": step.name, "ancestors": sorted({*inherited, pin.identity})}
        return parents, record | provenance_of(self.lineage, CheckpointRef(step.name))

    def measure_cosine(self, step: TrainRun, design: Sft, parent: Checkpoint) -> None:
        """Between the probe's first sequences and the anchor's held-out text, on the model before SFT."""
        feed, count, held_out = (
            DataLoader(self.lineage.feed_plan(step)),
            design.gradient_sequences,
            self.evaluator.suite.held_out,
        )
        draws = (draw for number in range(1, step.last_step + 1) for draw in feed.draws(number))
        texts = [held_out[name].texts for name in sft_anchor(self.lineage.recipe, design) if name in held_out]
        by_source = [scoring_rows(one.documents, one.prompts, step.settings.seq_len) for one in texts]
        anchor = [row for rows in zip_longest(*by_source) for row in rows if row][:count]
        job = CosineJob(parent, step.settings.execution(), [feed.row(*draw) for draw in islice(draws, count)], anchor)
        with activity(f"{step.name}: comparing gradients") as shown:
            write_json(self.workspace.stage_folder(step.name) / COSINE, self.ranks.run(job, shown))

    def search(self, step: TrainRun) -> None:
        if not (rope := step.settings.rope) or not rope.needs_search:
            return
        (parent,), record = self._begin(step)
        folder = self.workspace.stage_folder(step.name)
        if path := longrope.searched(self.workspace, step):
            found = read_json(path)
        else:
            original = self.lineage.architecture(step.name).original_length
            with error_context(f"stages.{step.stage}"):
                rows = longrope.search_rows(DataLoader(self.lineage.feed_plan(step)), rope.search.samples, original)
            job = SearchJob(
                parent, rope, step.settings.for_scoring(), rows, folder / f"longrope-{digest(record['ancestors'])}.json"
            )
            with activity(f"{step.name}: searching for LongRoPE factors") as shown:
                found = self.ranks.run(job, shown) | {"key": longrope.search_key(step)}
            echo(
                f"{step.name}: the search lowered the loss from YaRN's {found['yarn_loss']:.4f} to {found['loss']:.4f}."
            )
        write_json(folder / longrope.FACTORS, found)
        self.lineage.architecture.cache_clear()

    def train(self, step: TrainRun) -> None:
        self.search(step)
        (parent,), record = self._begin(step)
        folder, tokenizer = self.workspace.stage_folder(step.name), self.workspace.tokenizer_folder
        if step.sft and not saved_steps(folder):
            self.measure_cosine(step, step.sft, parent)
        job = TrainJob(
            name=step.name,
            folder=folder,
            parent=parent,
            architecture=framed_by(self.lineage.architecture(step.name), tokenizer),
            keep_moments=self.lineage.keeps_moments(step),
            feed=self.lineage.feed_plan(step),
            needed_steps=frozenset(self.workspace.steps.checkpoints_needed(step.name)),
            tokenizer=tokenizer,
            record=record,
        )
        with activity(step.name) as shown, self.ranks.stopping_gently(echo):
            self.ranks.run(job, shown)
        if last := last_metrics(folder):
            echo(f"{step.name}: trained {last['step']:,} steps, to a loss of {last['loss']:.3f}.")

    def _with_base_generation[Model: CheckpointReader](self, step: Run, weights: Model) -> Model:
        """Checkpoints of the first release hold no generation settings, so the base's are looked up."""
        if not weights.architecture.generation:
            generation = self.lineage.architecture(step.name).generation
            weights.architecture = replace(weights.architecture, generation=generation)
        return weights

    def export(self, step: TrainRun) -> None:
        from megatron_ext.checkpoint.export import export
        from megatron_ext.checkpoint.reader import open_weights

        folder = self.workspace.stage_folder(step.name)
        with activity(f"{step.name}: exporting"):
            if damage := find_damage(final := checkpoint_path(folder, step.last_step)):
                set_aside(final)
                raise MidtrainError(f"The last checkpoint of '{step.name}' is damaged: {damage} Run again to redo it.")
            checkpoint = self.lineage.checkpoint(CheckpointRef(step.name))
            record = {key: checkpoint.record[key] for key in ("stage", "ancestors")}
            record |= provenance_of(self.lineage, CheckpointRef(step.name))
            weights = self._with_base_generation(step, open_weights(checkpoint))
            export(weights, folder / "hf", step.settings.precision, self.workspace.tokenizer_folder, record)
        if not self.workspace.steps.keeps_checkpoints(step):
            remove_folder(final.parent)

    def soup(self, step: SoupRun) -> None:
        from megatron_ext.checkpoint.export import export
        from megatron_ext.checkpoint.same_model import refuse_repeats
        from megatron_ext.checkpoint.soup import Soup, greedy_shares
        from megatron_ext.checkpoint.write_megatron import write_megatron

        parents, record = self._begin(step)
        with error_context(f"stages.{step.stage}"):
            for parent in parents:
                refuse_damaged(parent)
            refuse_repeats(parents)
        notes: list[Json] = [
            {"name": str(origin), "heldout_loss": self.evaluator.evaluate(origin)["heldout_loss"]}
            for origin in step.origins
        ]
        shares = step.settings.weights or [1.0] * len(parents)
        if step.settings.select == "greedy":
            losses = [statistics.fmean(note["heldout_loss"].values()) for note in notes]
            shares = greedy_shares(
                shares, losses, lambda trial: self.evaluator.blend_loss(step.name, SoupSpec(parents, trial))
            )
        folder, tokenizer = self.workspace.stage_folder(step.name), self.workspace.tokenizer_folder
        with activity(f"{step.name}: averaging"):
            soup = self._with_base_generation(step, Soup(parents, shares))
            record = soup.record(notes) | record
            if (masters := checkpoint_path(folder, 0)).is_dir():
                remove_folder(masters)
            write_megatron(soup, masters, tokenizer, record)
            export(soup, folder / "hf", self.lineage.precision(step.name), tokenizer, record)
        taken = [str(origin) for origin, share in zip(step.origins, shares, strict=True) if share]
        echo(f"{step.name}: averaged {', '.join(taken)}{'' if all(shares) else f', chosen from {len(shares)}'}.")
