"""The nodes that score models."""

from collections.abc import Iterator, Sequence

from evals.score_files import scoring_progress
from midtrain.graph.names import CHECK, DATA, checkpoint_of, export_of, scores_of
from midtrain.graph.node import Node, Resources, RunContext
from midtrain.graph.nodes.gate import gate_nodes
from midtrain.graph.scope import Scope
from midtrain.scoring.evaluator import Evaluator, write_summary
from midtrain.scoring.request import release
from recipes.expand.runs import CheckpointRef, Run, SoupRun


class ScoreNode(Node):
    """Scores one model on all of the recipe's evaluations, and writes its `evals.json`."""

    AFFECTS_REPORT = True

    def __init__(self, scope: Scope, model: CheckpointRef, needs: Sequence[str]) -> None:
        resources = Resources(scope.recipe.train, nodes=scope.recipe.lm_eval.nodes)
        super().__init__(scope, scores_of(model), needs, resources=resources, run_name=model.name)
        self.model = model

    def is_done(self) -> bool:
        has_summary = self.scope.layout.evals(self.model).is_file()
        return has_summary and self.scope.scores.can_look_up() and self.scope.scores.is_scored(self.model)

    def is_light(self) -> bool:
        """Whether only `evals.json` is out of date, as after an evaluation was taken out of the recipe."""
        has_summary = self.scope.layout.evals(self.model).is_file()
        return has_summary and self.scope.scores.can_look_up() and self.scope.scores.has_all_scores(self.model)

    def progress(self) -> int:
        return scoring_progress(self.scope.layout.scores(self.model.name))

    def check_data(self) -> None:
        # Building the suite reads and checks every benchmark.
        _ = self.scope.scores.suite

    def run(self, context: RunContext) -> None:
        if self.scope.scores.has_all_scores(self.model):
            write_summary(self.scope.scores, self.model)
        else:
            Evaluator(self.scope.scores, context.ranks).complete(self.model)
        release(self.workspace, self.model)


def baseline_to_score(scope: Scope, run: Run) -> list[CheckpointRef]:
    """The model that the run is compared with. A checkpoint along a run counts only if something reads its scores."""
    baseline = run.baseline(scope.workspace.runs.began_from)
    is_guarded = any(capability.guard for capability in scope.recipe.evals.values())
    return [baseline] if not baseline.step or is_guarded or run.needs_origin_scores else []


def build_nodes(scope: Scope) -> Iterator[Node]:
    models = [model for run in scope.runs for model in (*baseline_to_score(scope, run), CheckpointRef(run.name))]
    models += [origin for soup in scope.runs_of(SoupRun) for origin in soup.origins]
    models += [model for gate in gate_nodes(scope) for model in gate.references]
    for model in dict.fromkeys(models):
        product = export_of(model.name) if scope.lineage.export_of(model) else checkpoint_of(scope, model)
        yield ScoreNode(scope, model, [CHECK, product])
    for model in scope.models:
        yield ScoreNode(scope, model, [DATA])
