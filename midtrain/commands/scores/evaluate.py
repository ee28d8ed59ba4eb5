"""`midtrain eval`: the scores of any models. It trains nothing."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from evals.score_files import ModelScores
from midtrain.console import echo
from midtrain.graph.scope import Scope
from midtrain.runners.local import RankChoice
from midtrain.runners.on_request import RequestedScores
from midtrain.scoring.request import Request, holding


def evaluate(request: Request, ranks: RankChoice) -> dict[str, ModelScores]:
    """Scores what is missing on this machine, and returns each model's scores by its label."""
    requested = RequestedScores(request)
    # Standard output is for the result, which may be JSON.
    with redirect_stdout(sys.stderr):
        requested.check()
        requested.score_here(ranks)
    return {label: requested.scope.scores.summary(model) for model, label in request.labels.items()}


def submit_unscored(request: Request, submit: Callable[[Scope], None]) -> bool:
    """Calls `submit` with the scope of the models that lack a score, and returns whether there were any."""
    requested = RequestedScores(request)
    with redirect_stdout(sys.stderr):
        requested.check()
        if unscored := requested.unscored():
            with holding(request.workspace, unscored):
                submit(Scope(request.workspace, [], models=unscored))
            echo("Once the jobs have ended, the same command prints the scores.")
    return bool(unscored)
