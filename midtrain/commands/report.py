"""`midtrain report`: runs the graph's closing nodes, which need no ranks and no lock on the workdir."""

from midtrain.console import echo
from midtrain.graph.build import build_graph
from midtrain.graph.scope import Scope
from midtrain.runners.local import run_closing_nodes
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError


def report(workspace: Workspace) -> None:
    if not workspace.root.is_dir():
        raise MidtrainError(f"There is nothing in {workspace.root} to report on. Run the recipe first.")
    graph = build_graph(Scope(workspace, workspace.runs.needed_for([]), offline=True))
    echo(f"The report is {run_closing_nodes(graph)}")
