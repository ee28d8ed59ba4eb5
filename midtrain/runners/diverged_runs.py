"""The runs that `submit` leaves out because they have diverged: a job would wait for GPUs, and then take no step."""

from collections.abc import Collection

from midtrain.graph.build import Graph
from midtrain.graph.node import Node
from midtrain.graph.nodes.train import TrainNode


def stands_diverged(node: Node, queued: Collection[str]) -> bool:
    """Whether the node trains a run that would stop at once, and has no job."""
    if not isinstance(node, TrainNode) or node.job in queued or node.is_done():
        return False
    return node.unanswered_divergence() is not None


def left_out_in_words(graph: Graph, jobs: Collection[str]) -> str | None:
    """A message on the diverged runs that have none of these `jobs`, if there are any."""
    names = [f"'{node.run_name}'" for node in graph if stands_diverged(node, jobs)]
    if not names:
        return None
    return (
        f"No job is queued for what has diverged, {', '.join(names)}, nor for what waits for it. Rewind or amend it: "
        "`status` says how."
    )
