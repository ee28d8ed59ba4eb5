"""`midtrain report`: runs the graph's closing nodes, which need no ranks and no lock on the workdir."""

import json
import sys
from contextlib import redirect_stdout

from evals.report.signal_tables import signal_tables
from midtrain.console import echo, show_table
from midtrain.experiments.signals import experiment_signals
from midtrain.graph.build import build_graph
from midtrain.graph.scope import Scope
from midtrain.runners.local import run_closing_nodes
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError


def report(workspace: Workspace, as_json: bool = False) -> None:
    """Writes the report, and prints each experiment's signal and noise."""
    if not workspace.root.is_dir():
        raise MidtrainError(f"There is nothing in {workspace.root} to report on. Run the recipe first.")
    graph = build_graph(Scope(workspace, workspace.runs.needed_for([]), offline=True))
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        path = run_closing_nodes(graph)
    signals = experiment_signals(graph.scope.scores)
    if as_json:
        print(json.dumps({"report": str(path), "signal_to_noise": [each.model_dump() for each in signals]}, indent=1))
        return
    for table, _ in signal_tables(signals):
        show_table(table.title, table.header, table.rows, text_columns=2)
    echo(f"The report is {path}")
