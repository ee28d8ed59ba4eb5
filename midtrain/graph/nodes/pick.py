"""The node of a pick stage, which takes the best of its runs' checkpoints for its own model."""

import math
from collections.abc import Iterator

from evals.score_files import scoring_progress
from megatron_ext.checkpoint.identify import refuse_damaged
from megatron_ext.checkpoint.record import CheckpointRecord, find_damage
from megatron_ext.checkpoint.stage_folder import checkpoint_path, saved_steps
from midtrain.console import activity, echo
from midtrain.graph.estimates import soup_disk
from midtrain.graph.names import checkpoints_of, export_of, ready_to_load
from midtrain.graph.node import Description, Node, Resources, RunContext
from midtrain.graph.run_node import RunNode
from midtrain.graph.scope import Scope
from midtrain.scoring.evaluator import Evaluator
from midtrain.scoring.held_steps import planned_candidates
from midtrain.workdir.branching.kept import is_kept, is_reached, step_of
from midtrain.workdir.choice import Choice, choice_in_words, read_choice, read_choice_file, taken_origins
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.stage_record import read_stage_record
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import remove_folder, write_json
from recipes.expand.runs import CheckpointRef, PickRun


class PickNode(RunNode[PickRun]):
    """Scores the candidates on one metric, and writes the best as the run's checkpoint and export."""

    def __init__(self, scope: Scope, run: PickRun) -> None:
        needs = [name for origin in run.origins for name in ready_to_load(scope, origin)]
        # A final model is scored by its export.
        needs += [export_of(origin.name) for origin in run.origins if not origin.step]
        resources = Resources(scope.recipe.train, nodes=scope.recipe.lm_eval.nodes)
        provides = [checkpoints_of(run.name), export_of(run.name)]
        super().__init__(scope, "pick", run, needs, provides=provides, resources=resources)
        self.checkpoint_folder = checkpoint_path(self.folder, run.last_step)

    def is_done(self) -> bool:
        return super().is_done() and read_choice_file(self.scope.layout, self.spec.name) is not None

    def progress(self) -> int:
        return sum(scoring_progress(self.scope.layout.scores(origin.name)) for origin in self.spec.origins)

    def check(self) -> list[str]:
        # This refuses runs whose architectures differ.
        self.scope.lineage.architecture(self.spec.name)
        self.check_origins()
        if is_finished(self.workspace, self.spec):
            return []
        return [
            f"stages.{self.spec.stage}: '{origin.name}' has passed checkpoints that it did not keep, so the choice is "
            "among all that it does keep."
            for origin in self.spec.origins
            if self._has_lost_candidates(origin)
        ]

    def describe(self) -> Description:
        entry = self.plan_entry()
        if self.scope.has_architectures:
            lineage = self.scope.lineage
            name = self.spec.name
            disk = soup_disk(lineage.architecture(name), lineage.has_optimizer_state(name), lineage.precision(name))
            entry["estimate"] = {"disk": disk}
        if is_finished(self.workspace, self.spec):
            return Description(entry, [])
        count = sum(len(planned_candidates(self.workspace, self.spec, origin)) + 1 for origin in self.spec.origins)
        return Description(entry, [f"stages.{self.spec.stage}: {count} checkpoints are kept for it to choose from."])

    def _has_lost_candidates(self, origin: CheckpointRef) -> bool:
        planned = (CheckpointRef(origin.name, step) for step in planned_candidates(self.workspace, self.spec, origin))
        return any(is_reached(self.workspace, model) and not is_kept(self.workspace, model) for model in planned)

    def _candidates(self, origin: CheckpointRef) -> list[CheckpointRef]:
        """Other kept checkpoints count only in place of lost ones, since which are kept depends on interruptions."""
        steps = planned_candidates(self.workspace, self.spec, origin)
        if self._has_lost_candidates(origin):
            saved = saved_steps(self.scope.layout.stage(origin.name))
            steps = [step for step in saved if step < step_of(self.workspace, origin)]
        return [*(CheckpointRef(origin.name, step) for step in steps), origin]

    def _choose(self, context: RunContext) -> Choice:
        scores = self.scope.scores
        by = self.spec.settings.pick.by
        capability = scores.suite.capabilities[by]
        measures = [measure for config, measure in capability.with_configs if config.metric_name == self.spec.metric]
        values = {}
        for model in (model for origin in self.spec.origins for model in self._candidates(origin)):
            Evaluator(scores, context.ranks).score(model, measures)
            values[model] = capability.metric(self.spec.metric, scores.results(model)).value
        if not (finite := [model for model, value in values.items() if math.isfinite(value)]):
            raise MidtrainError(f"no checkpoint has a finite {self.spec.metric} on '{by}'.")
        sign = 1 if measures[0].higher_is_better else -1
        best = max(finite, key=lambda model: (sign * values[model], step_of(self.workspace, model)))
        candidates = {str(model): values[model] for model in finite}
        return Choice(run=best.name, step=best.step, by=f"{by}/{self.spec.metric}", candidates=candidates)

    def _earlier_choice(self) -> Choice | None:
        """Once the run has results, its choice stands, whatever has been scored or pruned since."""
        has_results = read_stage_record(self.workspace, self.spec.name)
        return read_choice(self.scope.layout, self.spec) if has_results else None

    def run(self, context: RunContext) -> None:
        # Imported here, since they import torch, which commands that only read do without.
        from megatron_ext.checkpoint.export import export
        from megatron_ext.checkpoint.reader import open_reader
        from megatron_ext.checkpoint.write_megatron import write_megatron

        run = self.spec
        identity = self.hold_to_record().identity
        with error_context(f"stages.{run.stage}"):
            choice = self._earlier_choice() or self._choose(context)
        write_json(self.scope.layout.choice(run.name), dict(choice))
        self.scope.reload()
        if is_finished(self.workspace, run):
            return
        lineage = self.scope.lineage
        is_copied = self.checkpoint_folder.is_dir() and not find_damage(self.checkpoint_folder)
        (chosen,) = taken_origins(self.scope.layout, run)
        source = lineage.checkpoint(CheckpointRef(run.name) if is_copied else chosen)
        record = self.checkpoint_record(sorted({*source.ancestors, identity})) | CheckpointRecord(choice=dict(choice))
        tokenizer_folder = self.workspace.tokenizer_folder
        with activity(f"{run.name}: copying {chosen}"):
            reader = open_reader(source)
            self.add_generation_config(reader)
            if not is_copied:
                refuse_damaged(source)
                if self.checkpoint_folder.is_dir():
                    remove_folder(self.checkpoint_folder)
                write_megatron(reader, self.checkpoint_folder, tokenizer_folder, record)
            export(reader, self.scope.layout.export(run.name), lineage.precision(run.name), tokenizer_folder, record)
        if sentence := choice_in_words(self.scope.layout, run):
            echo(sentence)


def build_nodes(scope: Scope) -> Iterator[Node]:
    for run in scope.runs_of(PickRun):
        yield PickNode(scope, run)
