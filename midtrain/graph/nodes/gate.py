"""The node that holds a run to its gate."""

from collections.abc import Iterator

from midtrain.experiments.gates import GateJudge, reference_models
from midtrain.graph.names import gate_of, scores_of
from midtrain.graph.node import HeldBack, Node, Resources, RunContext
from midtrain.graph.run_node import nothing_held_out
from midtrain.graph.scope import Scope
from midtrain.scoring.evaluator import Evaluator
from midtrain_common.files import update_json
from recipes.expand.runs import CheckpointRef, Run
from recipes.schema.evals import Gate


class GateNode(Node):
    """Holds back what starts from a run until the run meets its `gate`. It runs in the run's scoring job."""

    IS_GATE = True

    def __init__(self, scope: Scope, run: Run, gate: Gate) -> None:
        self.spec = run
        self.gate = gate
        self.model = CheckpointRef(run.name)
        self.references = reference_models(scope.workspace.runs, run)
        needs = [scores_of(model) for model in (self.model, *self.references)]
        super().__init__(scope, gate_of(run.name), needs, resources=Resources(scope.recipe.train), run_name=run.name)
        self.job = scores_of(self.model)

    def judge(self) -> GateJudge:
        """A new one each time, since the scope's view of the scores is replaced as nodes run."""
        return GateJudge(self.scope.scores, self.spec, self.gate)

    def check_data(self) -> None:
        judge = self.judge()
        # Making the probes refuses a tokenizer that cannot spell them.
        _ = judge.needles
        if self.gate.short_loss is not None and not self.scope.scores.suite.held_out:
            raise nothing_held_out(self.spec)
        for threshold in self.gate.scores:
            judge.held_out_sources(threshold)

    def is_done(self) -> bool:
        """Never, since its limits may change at any time. Once it is measured, judging it again is light."""
        return False

    def is_light(self) -> bool:
        return not self.judge().waiting_for()

    def why_held_back(self) -> str | None:
        state = self.judge().state()
        return state.message if state.state == "failed" else None

    def run(self, context: RunContext) -> None:
        judge = self.judge()
        if judge.needles and judge.waiting_for():
            Evaluator(self.scope.scores, context.ranks).score_on_ranks(self.model, [judge.needles])
        if reason := judge.waiting_for():
            raise HeldBack(f"The gate of '{self.model}' cannot be judged, so nothing starts from it: {reason}")
        state = judge.state()
        record = {"passed": state.state == "passed", "checks": [check.to_json() for check in state.checks]}
        retrieval = {"retrieval": judge.retrieval()} if judge.needles else {}
        update_json(self.scope.layout.gate(self.spec.name), record | retrieval)
        if state.state != "passed":
            raise HeldBack(state.message)


def gate_nodes(scope: Scope) -> list[GateNode]:
    return [GateNode(scope, run, run.gate) for run in scope.runs if run.gate]


def build_nodes(scope: Scope) -> Iterator[Node]:
    yield from gate_nodes(scope)
