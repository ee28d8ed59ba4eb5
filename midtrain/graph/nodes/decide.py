"""The closing nodes: guards, verdicts, proposals and SFT probes, and then the cards and the report."""

from collections.abc import Iterator, Sequence

from evals.score_files import scoring_progress
from midtrain.experiments.base import Decision
from midtrain.experiments.criteria import write_criteria
from midtrain.experiments.decisions import all_decisions
from midtrain.graph.names import scores_of
from midtrain.graph.node import Node, RunContext
from midtrain.graph.scope import Scope
from midtrain.scoring.evaluator import Evaluator
from midtrain.scoring.outside import is_outside
from midtrain.scoring.summaries import mend_step_summaries
from midtrain.views.card_scores import update_card
from midtrain_common.files import update_bytes
from recipes.expand.runs import CheckpointRef


class ClosingNode(Node):
    """A node that sums up whatever is finished. Scoring jobs that end together take turns at these."""

    IS_CLOSING = True

    def __init__(self, scope: Scope, name: str, needs: Sequence[str] = ()) -> None:
        super().__init__(scope, name, needs)
        self.job = None
        self.claim = "report"

    def is_light(self) -> bool:
        return True


class DecisionNode(ClosingNode):
    """Writes one decision once its models are scored, and sets aside a file that the scores no longer bear out."""

    def __init__(self, scope: Scope, decision: Decision) -> None:
        super().__init__(scope, f"{decision.path.stem}-{decision.name}")
        self.decision = decision
        if experiment := scope.workspace.runs.experiments.get(decision.name):
            # Any scoring job runs this node. That job is queued for it if it needs ranks, and no other is due.
            self.job = scores_of(CheckpointRef(experiment.all_runs[-1].name))

    def is_done(self) -> bool:
        return not self.scope.scores.is_readable() or self.decision.is_done(self.scope.scores)

    def is_light(self) -> bool:
        """Whether no score is missing. An experiment's winners need more of them, for the test of word order."""
        return not self.scope.scores.is_readable() or not self.decision.missing_measures(self.scope.scores)

    def progress(self) -> int:
        return sum(scoring_progress(self.scope.layout.scores(model.name)) for model in self.decision.models())

    def run(self, context: RunContext) -> None:
        scores = self.scope.scores
        # Without ranks, as under `midtrain report`, the verdict says which scores it lacks.
        if context.pool:
            for model, measures in self.decision.missing_measures(scores).items():
                Evaluator(scores, context.pool).score_on_ranks(model, measures)
        self.decision.write(scores)


class CriteriaNode(ClosingNode):
    """Records that all decisions were made under the recipe as it is now."""

    def is_done(self) -> bool:
        return not self.scope.scores.is_readable()

    def run(self, context: RunContext) -> None:
        write_criteria(self.workspace)


class CardsNode(ClosingNode):
    """Writes each finished run's scores into its model card, and mends the summaries of those along it."""

    def is_done(self) -> bool:
        return not self.scope.scores.can_look_up()

    def run(self, context: RunContext) -> None:
        for name in self.workspace.runs.by_name:
            update_card(self.scope.scores, name)
            for sentence in mend_step_summaries(self.scope.scores, name):
                context.note(sentence)


class ReportNode(ClosingNode):
    """Writes `report.html` from what the workdir holds."""

    def is_done(self) -> bool:
        return False

    def run(self, context: RunContext) -> None:
        # Imported here, since `status` builds the graph too, and has no use for the templates.
        from midtrain.views.report import report_page

        update_bytes(self.scope.layout.report, report_page(self.scope.scores).encode())


def build_nodes(scope: Scope) -> Iterator[Node]:
    """The nodes cover the whole recipe, whichever runs are wanted: the report does too."""
    if any(map(is_outside, scope.workspace.runs.bases)):
        return
    if not scope.workspace.runs.by_name:
        yield ReportNode(scope, "report")
        return
    decisions = [DecisionNode(scope, decision) for decision in all_decisions(scope.workspace)]
    yield from decisions
    yield CriteriaNode(scope, "criteria", [node.name for node in decisions])
    yield CardsNode(scope, "cards")
    yield ReportNode(scope, "report", ["criteria"])
