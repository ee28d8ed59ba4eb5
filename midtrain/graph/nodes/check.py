"""The node that stands between the data and every model: it makes the checks that need the shards."""

from collections.abc import Iterator

from midtrain.graph import preflight
from midtrain.graph.names import CHECK, DATA, KEEP
from midtrain.graph.node import Node, RunContext
from midtrain.graph.run_node import RunNode
from midtrain.graph.scope import Scope
from midtrain.workdir.branching.reading import notes_on_base_reading
from midtrain.workdir.exposure import exposure
from midtrain.workdir.provenance import update_cards
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.stage_record import read_stage_record, replace_damaged_builds
from midtrain.workdir.steering.amending import notes_on_former_parents, write_amended
from recipes.expand.runs import TrainRun


class CheckNode(Node):
    """Checks every run before any starts. Then it records amendments, and newly found exposure in model cards."""

    def is_done(self) -> bool:
        return False

    def is_light(self) -> bool:
        return True

    def run(self, context: RunContext) -> None:
        scope = self.scope
        workspace = self.workspace
        replace_damaged_builds(workspace)
        if workspace.recount_steps():
            self._take_new_lengths(context)
        finished = {run.name for run in scope.runs if is_finished(workspace, run)}
        # Again, since the tokenizer may have been trained since the command began.
        notes = preflight.check_recipe(scope, [node for node in context.nodes if node.run_name not in finished])
        preflight.check_data(context.nodes)
        for name, record in preflight.check_workdir(scope, context.nodes).items():
            old_record = read_stage_record(workspace, name)
            if old_record and record != old_record:
                write_amended(workspace, name, old_record, record)
        scope.reload()
        notes += notes_on_former_parents(workspace, scope.runs)
        notes += [note for run in scope.runs_of(TrainRun) for note in notes_on_base_reading(scope.lineage, run)]
        exposed = {run.name: sentences for run in scope.runs if (sentences := exposure(workspace, run.name))}
        for note in [*notes, *(sentence for sentences in exposed.values() for sentence in sentences)]:
            context.note(note)
        update_cards(scope.lineage, list(exposed))

    def _take_new_lengths(self, context: RunContext) -> None:
        """Gives the graph the runs as they are now expanded. A probe's length adds and removes no node."""
        runs = self.workspace.runs.by_name
        self.scope.runs = [runs[run.name] for run in self.scope.runs]
        self.scope.reload()
        for node in context.nodes:
            if isinstance(node, RunNode):
                node.spec = runs[node.spec.name]


def build_nodes(scope: Scope) -> Iterator[Node]:
    if scope.runs:
        yield CheckNode(scope, CHECK, [KEEP, DATA])
