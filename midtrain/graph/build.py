"""`Graph`, and the builder that makes one from the modules in `nodes/`."""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator

from midtrain.graph.names import checkpoints_of, export_of
from midtrain.graph.node import Node
from midtrain.graph.scope import Scope

NODES_PACKAGE = "midtrain.graph.nodes"


class Graph:
    """Nodes in the order in which they run: the order given, except that each comes after all that it needs."""

    def __init__(self, scope: Scope, nodes: Iterable[Node]) -> None:
        self.scope = scope
        given = sorted(nodes, key=lambda node: node.IS_CLOSING)
        self._by_name: dict[str, Node] = {}
        for node in given:
            for name in (node.name, *node.provides):
                if self._by_name.setdefault(name, node) is not node:
                    raise ValueError(f"Two nodes are called '{name}'.")
        self.nodes = self._with_needs(given)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def __getitem__(self, name: str) -> Node:
        return self._by_name[name]

    def needs_of(self, node: Node) -> list[Node]:
        if unknown := [name for name in node.needs if name not in self]:
            raise ValueError(f"'{node.name}' needs '{unknown[0]}', which no node provides.")
        return [self[name] for name in node.needs]

    def up_to(self, name: str) -> list[Node]:
        """The named node and all that it needs, directly or not, in order."""
        return self._with_needs([self[name]])

    def without(self, names: Iterable[str]) -> "Graph":
        """The graph without the named nodes, and without all that need them."""
        left_out = {self[name].name for name in names}
        for node in self:
            if any(need.name in left_out for need in self.needs_of(node)):
                left_out.add(node.name)
        return Graph(self.scope, (node for node in self if node.name not in left_out)) if left_out else self

    @property
    def closing_nodes(self) -> list[Node]:
        return [node for node in self if node.IS_CLOSING]

    def nodes_by_job(self) -> dict[str, list[Node]]:
        """The nodes of each Slurm job, in order. A job exists if the node that it is named after does."""
        jobs: dict[str, list[Node]] = {}
        for node in self:
            if node.job and node.job in self:
                jobs.setdefault(node.job, []).append(node)
        return jobs

    def _with_needs(self, nodes: Iterable[Node]) -> list[Node]:
        ordered: dict[str, Node] = {}
        entered: set[str] = set()

        def place(node: Node) -> None:
            if node.name in ordered:
                return
            if node.name in entered:
                raise ValueError(f"'{node.name}' needs itself, directly or through other nodes.")
            entered.add(node.name)
            for need in self.needs_of(node):
                place(need)
            ordered[node.name] = node

        for node in nodes:
            place(node)
        return list(ordered.values())


def build_graph(scope: Scope) -> Graph:
    """The graph of all work in the scope, whether or not it is done. It writes nothing.

    Each module in `nodes/` contributes through its function `build_nodes(scope)`, so a new kind is listed nowhere.
    """
    nodes: list[Node] = []
    for module in pkgutil.iter_modules(importlib.import_module(NODES_PACKAGE).__path__):
        nodes += importlib.import_module(f"{NODES_PACKAGE}.{module.name}").build_nodes(scope)
    # All that concerns one run is done before the next run starts, so that results come early.
    positions: dict[str | None, int] = {run.name: position for position, run in enumerate(scope.runs)}
    graph = Graph(scope, sorted(nodes, key=lambda node: (positions.get(node.run_name, -1), not node.beside)))
    return graph.without([product(name) for name in scope.stop_steps for product in (checkpoints_of, export_of)])
