"""The node of a soup stage."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from megatron_ext.checkpoint.identify import refuse_damaged
from megatron_ext.checkpoint.record import Ingredient
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from midtrain.console import activity, echo
from midtrain.graph.estimates import soup_disk
from midtrain.graph.names import checkpoints_of, export_of, ready_to_load, scores_of
from midtrain.graph.node import Description, Node, Resources, RunContext
from midtrain.graph.run_node import RunNode, nothing_held_out
from midtrain.graph.scope import Scope
from midtrain.scoring.evaluator import Evaluator
from midtrain.workdir.branching.kept import step_of
from midtrain.workdir.hub import is_hub_id
from midtrain_common.errors import error_context
from midtrain_common.files import remove_folder
from recipes.expand.decay_merge import decay_in_words
from recipes.expand.runs import SoupRun
from recipes.schema.soup_weights import LINEAR_DECAY


class SoupNode(RunNode[SoupRun]):
    """Averages a soup's ingredients, and writes its checkpoint and its export. Only a greedy soup needs ranks."""

    def __init__(self, scope: Scope, run: SoupRun) -> None:
        needs = [name for origin in run.origins for name in (*ready_to_load(scope, origin), scores_of(origin))]
        resources = Resources(scope.recipe.train) if run.is_greedy else Resources()
        provides = [checkpoints_of(run.name), export_of(run.name)]
        super().__init__(scope, "soup", run, needs, provides=provides, resources=resources)

    def check(self) -> list[str]:
        # This refuses ingredients whose architectures differ.
        self.scope.lineage.architecture(self.spec.name)
        self.check_origins()
        # A base's identity takes its weights, which a command that only checks does not download.
        has_hub_base = any(base.path and is_hub_id(base.path) for base in self.scope.recipe.all_bases.values())
        if not (self.scope.offline and has_hub_base):
            self.scope.lineage.refuse_unrelated(self.spec)
        return []

    def check_data(self) -> None:
        if self.spec.is_greedy and not self.scope.scores.suite.held_out:
            raise nothing_held_out(self.spec)

    def describe(self) -> Description:
        entry = self.plan_entry()
        if self.scope.has_architectures:
            lineage = self.scope.lineage
            name = self.spec.name
            disk = soup_disk(lineage.architecture(name), lineage.has_optimizer_state(name), lineage.precision(name))
            entry["estimate"] = {"disk": disk}
        return Description(entry, [])

    def run(self, context: RunContext) -> None:
        # Imported here, since they import torch, which commands that only read do without.
        from megatron_ext.checkpoint.export import export
        from megatron_ext.checkpoint.write_megatron import write_megatron
        from midtrain.averaging import SoupMaker

        run = self.spec
        scores = self.scope.scores
        checkpoints, lineage_record = self.begin()
        # Each base's tokenizer has been found to agree with the recipe's. It may differ in its control tokens.
        tokenizer_folder = self.workspace.tokenizer_folder
        checkpoints = [replace(checkpoint, used_with=tokenizer_folder) for checkpoint in checkpoints]
        with error_context(f"stages.{run.stage}"):
            for checkpoint in checkpoints:
                refuse_damaged(checkpoint)
            maker = SoupMaker(checkpoints, run.weights)
        ingredients = [
            Ingredient(name=str(origin), heldout_loss=scores.summary(origin)["heldout_loss"]) for origin in run.origins
        ]
        if run.is_greedy:
            losses = [statistics.fmean(ingredient["heldout_loss"].values()) for ingredient in ingredients]
            maker.select_greedily(losses, partial(Evaluator(scores, context.ranks).soup_loss, run.name))
        with activity(f"{run.name}: averaging"):
            soup, record = maker.average(ingredients)
            record.update(lineage_record)
            self.add_generation_config(soup)
            checkpoint_folder = checkpoint_path(self.folder, run.last_step)
            if checkpoint_folder.is_dir():
                remove_folder(checkpoint_folder)
            write_megatron(soup, checkpoint_folder, tokenizer_folder, record)
            precision = self.scope.lineage.precision(run.name)
            export(soup, self.scope.layout.export(run.name), precision, tokenizer_folder, record)
        used = [str(origin) for origin, share in zip(run.origins, maker.shares, strict=True) if share]
        chosen_from = f", chosen from {len(run.origins)}" if len(used) < len(run.origins) else ""
        echo(f"{run.name}: averaged {', '.join(used)}{chosen_from}.")
        if run.settings.weights == LINEAR_DECAY:
            echo(decay_in_words([step_of(self.workspace, origin) for origin in run.origins]))


def build_nodes(scope: Scope) -> Iterator[Node]:
    for run in scope.runs_of(SoupRun):
        yield SoupNode(scope, run)
