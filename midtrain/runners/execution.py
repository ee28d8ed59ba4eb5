"""Running nodes one after another in this process, which both a local run and a Slurm job do."""

import math
from collections.abc import Iterable

from midtrain.graph.build import Graph
from midtrain.graph.node import HeldBack, Node, RunContext
from midtrain.runners.notify import Notifier
from midtrain_common.faults import with_retries


class Execution:
    """Runs the nodes that it is given, each at most once, and skips those that are done or held back.

    A passing fault is retried, and any other error but `HeldBack` ends it at once.
    """

    def __init__(self, graph: Graph, context: RunContext, notifier: Notifier | None = None) -> None:
        self.graph = graph
        self.notifier = notifier or Notifier()
        self.context = context
        self.has_worked = False
        """Whether any node has had more to do than bookkeeping."""
        self._seen: set[str] = set()
        self._blocked: set[str] = set()
        self._reasons: list[str] = []

    def run(self, nodes: Iterable[Node]) -> None:
        """`nodes` are in the graph's order. A need that is not among them is taken to be done."""
        for node in nodes:
            if node.name in self._seen:
                continue
            self._seen.add(node.name)
            if any(need.name in self._blocked for need in self.graph.needs_of(node)):
                self._blocked.add(node.name)
                continue
            try:
                if node.resources.runtime:
                    # Ranks cannot start again within a Slurm job, and each try could repeat hours of training.
                    has_run = self._run_if_missing(node)
                else:
                    has_run = with_retries(self._run_if_missing, node)
            except HeldBack as reason:
                self._blocked.add(node.name)
                self._reasons.append(str(reason))
                self.notifier.ended(node, reason)
            except Exception as error:
                # A command that is refused before any work still has its user in front of it.
                if self.has_worked:
                    self.notifier.ended(node, error)
                raise
            else:
                if has_run:
                    self.notifier.ended(node)
                else:
                    self.notifier.catch_up(node)

    def _run_if_missing(self, node: Node) -> bool:
        """Returns whether it ran the node."""
        context = self.context
        if (node.is_only_for_arrays and context.num_shares == 1) or node.is_done():
            return False
        claim = f"{node.claim}-{context.share}" if context.num_shares > 1 else node.claim
        timeout = math.inf if node.IS_CLOSING else context.claim_timeout
        with self.graph.scope.workspace.claim(claim, timeout):
            # Two allocations may need the same node. One runs it, and the other finds it done after waiting.
            if node.is_done():
                return False
            self.has_worked |= not node.is_light()
            self.notifier.begins(node)
            node.run(context)
        return True

    @property
    def is_held_back(self) -> bool:
        return bool(self._reasons)

    def raise_if_held_back(self) -> None:
        if self._reasons:
            raise HeldBack("\n".join(self._reasons))
