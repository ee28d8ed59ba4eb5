"""Scoring the models that `eval` or `compare` names, on this machine. It may run beside any job of the workdir."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from megatron_ext.launch.local import gpu_count
from midtrain.console import echo
from midtrain.graph import preflight
from midtrain.graph.build import build_graph
from midtrain.graph.names import scores_of
from midtrain.graph.node import RunContext
from midtrain.graph.scope import Scope
from midtrain.runners.local import RankChoice, open_pool, prepare_sources
from midtrain.scoring.outside import check_outside_model, is_outside
from midtrain.scoring.request import Request, holding, refuse_unscorable, release
from midtrain.views.card_scores import update_card
from midtrain.workdir.base_identity import identity_of_base
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, NotBuiltYet
from recipes.expand.runs import CheckpointRef


@contextmanager
def locked_unless_running(workspace: Workspace) -> Iterator[None]:
    """Shares the workdir's lock, unless a local run has it. `workspace.writable` says which."""
    with ExitStack() as stack:
        with suppress(MidtrainError):
            stack.enter_context(workspace.locked(shared=True))
        yield


class RequestedScores:
    """Checks a request, and computes the scores that it lacks.

    The workdir's lock is not held while it scores, so that it keeps no run from starting. Scores are named by the
    weights that they are of, so nothing that happens meanwhile can make a wrong one count.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.workspace = request.workspace
        self.scope = Scope(self.workspace, [], models=list(request.labels))
        self.is_beside_local_run = False

    def check(self) -> None:
        """Fetches the models, and refuses what can be known to be wrong. The sources need not be prepared."""
        workspace = self.workspace
        scores = self.scope.scores
        if not workspace.recipe.evals and not (workspace.recipe.sources and workspace.recipe.holds_out):
            raise MidtrainError("evals: the recipe has none, and holds no text out, so there is nothing to score.")
        with locked_unless_running(workspace):
            self.is_beside_local_run = not workspace.writable
            workspace.fetch_bases()
            workspace.fetch_tasks()
            with suppress(NotBuiltYet):
                # Stored for `compare` in other workdirs. Without sources, nothing else asks for it.
                _ = workspace.tokenizer_identity
            for model, label in self.request.labels.items():
                refuse_unscorable(scores, model)
                if is_outside(model.name) and (
                    note := check_outside_model(workspace, model.name, label, scores.seq_len)
                ):
                    echo(f"Note: {note}")
                if model.name in workspace.runs.bases:
                    # Recorded also without the lock: a model that is known only by a sample could change unnoticed.
                    checksums = workspace.layout.base_checksums(model.name)
                    identity_of_base(workspace.base_named(model.name), checksums, writable=True)
        preflight.check_vocabulary(self.scope)

    def unscored(self) -> list[CheckpointRef]:
        scores = self.scope.scores
        can_look_up = scores.can_look_up()
        return [model for model in self.request.labels if not (can_look_up and scores.has_all_scores(model))]

    def score_here(self, ranks: RankChoice) -> None:
        """Prepares the sources if their held-out text is missing, and then scores each model that needs it."""
        workspace = self.workspace
        unscored = self.unscored()
        if unscored and self.is_beside_local_run and gpu_count() and "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise MidtrainError(
                f"A `run` is at work in {workspace.root}, and scoring on its GPUs could leave it out of memory. "
                "Set CUDA_VISIBLE_DEVICES to GPUs that it does not use."
            )
        with holding(workspace, unscored), closing(workspace.tasks):
            if not workspace.has_all_data():
                prepare_sources(workspace, None)
                self.scope.reload()
            graph = build_graph(self.scope)
            with closing(open_pool(graph, ranks)) as pool:
                preflight.check_local_ranks(graph, pool.count)
                for model in self.request.labels:
                    if not (node := graph[scores_of(model)]).is_done():
                        node.run(RunContext(graph.nodes, pool))
                    release(workspace, model)
        if unscored:
            with workspace.claim("report"):
                for name in workspace.runs.by_name:
                    update_card(self.scope.scores, name)
