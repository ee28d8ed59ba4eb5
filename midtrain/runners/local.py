"""The local runner: it executes a graph in this process. Like make, it does what is missing and nothing twice."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from megatron_ext.launch.local import RankPool, gpu_count
from midtrain.console import echo
from midtrain.experiments.saved import outdated_decisions
from midtrain.graph import preflight
from midtrain.graph.build import Graph, build_graph
from midtrain.graph.names import CHECK, DATA
from midtrain.graph.node import RunContext
from midtrain.graph.scope import Scope
from midtrain.runners.execution import Execution
from midtrain.runners.notify import LocalNotifier, Notifier
from midtrain.runners.workers import DataWorkers
from midtrain.views.decision_table import show_decisions
from midtrain.views.loss_table import show_losses
from midtrain.workdir.export_settings import notes_on_exports
from midtrain.workdir.fetching.remote_files import remote_patterns
from midtrain.workdir.steering.restarting import restarting
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.processes import cpu_count

RankChoice = RankPool | int | None
"""What a command runs on: torchrun's ranks, the number that `--procs` gives, or None for the default."""


def open_pool(graph: Graph, ranks: RankChoice) -> RankPool:
    """The ranks for a graph, perhaps not started yet. By default there is one for each GPU, or the fewest that fit."""
    if ranks is not None and not isinstance(ranks, int):
        return ranks
    model_ranks = [node.resources.runtime.parallel.ranks for node in graph if node.resources.runtime]
    count = ranks or gpu_count() or max(model_ranks, default=1)
    if 0 < gpu_count() < count:
        raise MidtrainError(f"--procs is {count}, and this machine has {gpu_count()} GPUs.")
    return RankPool(count)


def run_graph(graph: Graph, pool: RankPool, notifier: Notifier, restart: Sequence[str] = ()) -> None:
    """Runs all that is missing of a graph, and shows the results. The caller holds the workdir's lock."""
    workspace = graph.scope.workspace
    workers = DataWorkers(cpu_count())
    execution = Execution(graph, RunContext(graph.nodes, pool, workers.map_for), notifier)
    with closing(workers):
        # Until every check has passed, a restart can still be undone.
        with restarting(workspace, restart):
            preflight.check_recipe(graph.scope, graph)
            preflight.check_local_ranks(graph, pool.count)
            execution.run(graph.up_to(CHECK if CHECK in graph else DATA))
        # Training needs their memory. A later node that has data tasks starts them again.
        workers.close()
        execution.run(graph)
    if not execution.has_worked and not execution.is_held_back:
        echo("Nothing to do: every step is done.")
    show_losses(workspace)
    show_decisions(workspace, outdated_decisions(graph.scope.scores))
    for note in notes_on_exports(graph.scope.lineage, graph.scope.runs):
        echo(f"Note: {note}")
    echo(f"\nThe report is {workspace.layout.report}")
    execution.raise_if_held_back()


def download_arrays(workspace: Workspace) -> None:
    """Downloads the `indexed` sources that are named by URL. Their files decide the graph's nodes."""
    for name, source in workspace.recipe.sources.items():
        if source.indexed and remote_patterns(source):
            with workspace.locked(), error_context(f"sources.{name}"):
                workspace.fetch_arrays(source)


def run_recipe(
    workspace: Workspace, stages: Sequence[str], ranks: RankChoice, restart: Sequence[str], amend: bool
) -> None:
    """`midtrain run`: makes the named stages and all that they need, or every stage if none is named."""
    workspace.expect_changes(restart, amend)
    if not workspace.runs.needed_for(stages) and workspace.recipe.sources:
        raise MidtrainError("stages: the recipe has none. `midtrain prepare` builds its shards, and `eval` scores.")
    download_arrays(workspace)
    graph = build_graph(Scope.for_stages(workspace, stages, amend))
    with closing(open_pool(graph, ranks)) as pool, workspace.locked():
        notifier = LocalNotifier(workspace)
        notifier.send_left_over()
        run_graph(graph, pool, notifier, restart)


def prepare_sources(workspace: Workspace, processes: int | None) -> None:
    """`midtrain prepare`: runs the nodes that need no model."""
    download_arrays(workspace)
    graph = build_graph(Scope(workspace, runs=[]))
    with workspace.locked(), closing(DataWorkers(processes or cpu_count())) as workers:
        execution = Execution(graph, RunContext(graph.nodes, data_map=workers.map_for), LocalNotifier(workspace))
        execution.run(node for node in graph if not node.IS_CLOSING)
    if not execution.has_worked:
        echo("Nothing to do: every source is prepared.")
    execution.raise_if_held_back()


def run_closing_nodes(graph: Graph, notifier: Notifier | None = None) -> Path:
    """Makes the decisions that the stored scores allow, and then writes the report. Returns the report's path."""
    Execution(graph, RunContext(graph.nodes), notifier).run(graph.closing_nodes)
    return graph.scope.layout.report
