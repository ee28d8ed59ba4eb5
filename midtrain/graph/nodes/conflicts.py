"""The node that finds which of an integration test's sources conflict, by their gradients."""

from collections.abc import Iterator

import numpy as np

from evals.stats.conflicts import repeatability, source_pairs
from evals.stats.records import Conflicts
from megatron_ext.job_specs import GradientProductsJob
from midtrain.console import activity
from midtrain.experiments.conflicts import SKETCH_SIZE, GradientComparison, gradient_comparisons
from midtrain.graph.names import ready_to_load
from midtrain.graph.node import Description, Node, Resources, RunContext
from midtrain.graph.scope import Scope
from midtrain.workdir.branching.kept import is_kept, is_reached
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import TrainRun
from recipes.schema.experiments import GRADIENT_BATCHES
from recipes.schema.units import short_count


class ConflictsNode(Node):
    """Writes `conflicts.json`. No arm waits for it, and it takes their ranks, which are known to hold a gradient."""

    AFFECTS_REPORT = True

    def __init__(self, scope: Scope, comparison: GradientComparison) -> None:
        runs = list(comparison.first_runs.values())
        needs = [name for run in runs for name in ready_to_load(scope, run.parent)]
        resources = Resources(runs[0].settings, stage=comparison.name)
        super().__init__(scope, f"conflicts-{comparison.name}", needs, resources=resources, run_name=runs[0].name)
        self.comparison = comparison

    def _is_gone(self, run: TrainRun) -> bool:
        """Whether the run's parent has been deleted, as it may be once the arms have finished."""
        workspace = self.workspace
        is_run = run.parent.name in workspace.runs.by_name
        return is_run and is_reached(workspace, run.parent) and not is_kept(workspace, run.parent)

    def _missing(self) -> dict[str, TrainRun]:
        can_compare = self.comparison.path.is_file() and self.scope.scores.can_look_up()
        current = self.comparison.current(self.scope.lineage) if can_compare else {}
        runs = self.comparison.first_runs
        return {model: run for model, run in runs.items() if model not in current and not self._is_gone(run)}

    def is_done(self) -> bool:
        return not self._missing()

    def progress(self) -> list[str]:
        return [entry.key for entry in self.comparison.saved().values()]

    def describe(self) -> Description:
        comparison = self.comparison
        notes = []
        for model, run in comparison.first_runs.items():
            tokens = short_count(len(comparison.sources) * comparison.sequences * run.settings.seq_len)
            if model in self._missing():
                notes.append(
                    f"'{comparison.name}' also compares the gradients of its {len(comparison.sources)} sources at "
                    f"'{model}', on {tokens} tokens. gradient_sequences changes that."
                )
            elif model not in comparison.saved():
                notes.append(f"'{comparison.name}' compares no gradients at '{model}', whose checkpoint is gone.")
        return Description(None, notes)

    def run(self, context: RunContext) -> None:
        for model, run in self._missing().items():
            self.comparison.save(model, self._measure(context, run))

    def _measure(self, context: RunContext, run: TrainRun) -> Conflicts:
        comparison = self.comparison
        lineage = self.scope.lineage
        sources = comparison.sources
        key = comparison.key(lineage, run)
        job = GradientProductsJob(
            checkpoint=lineage.checkpoint(run.parent),
            architecture=lineage.architecture(run.name),
            runtime=run.settings.runtime_config(),
            batches=[batch for source in sources for batch in comparison.batches(run, source)],
            sketch_size=SKETCH_SIZE,
        )
        with activity(f"{comparison.name}: comparing gradients") as reporter:
            products = context.ranks.run(job, reporter).reshape(2 * (len(sources), GRADIENT_BATCHES))
        own_products = {source: products[number, :, number] for number, source in enumerate(sources)}
        if broken := [source for source, own in own_products.items() if not np.isfinite(own).all()]:
            raise MidtrainError(
                f"stages.{comparison.name}: the gradient of '{run.parent}' on '{broken[0]}' is not finite, so training "
                "on it would fail too. gradient_sequences: 0 leaves this comparison out."
            )
        return Conflicts(
            key=key,
            sequences=comparison.sequences,
            repeatability={source: repeatability(own) for source, own in own_products.items()},
            pairs=source_pairs(sources, products, SKETCH_SIZE),
        )


def build_nodes(scope: Scope) -> Iterator[Node]:
    wanted = {run.name for run in scope.runs} - scope.stop_steps.keys()
    for comparison in gradient_comparisons(scope.workspace):
        # A stage that only continues from one arm has no use for it.
        if all(run.name in wanted for run in scope.workspace.runs.experiments[comparison.name].all_runs):
            yield ConflictsNode(scope, comparison)
