"""The node that holds a run to its gate."""

from collections.abc import Iterator
from functools import cached_property

from evals.measures.probes import ProbeSet
from midtrain.graph.names import gate_of, scores_of
from midtrain.graph.node import HeldBack, Node, Resources, RunContext
from midtrain.graph.run_node import nothing_held_out
from midtrain.graph.scope import Scope
from midtrain.scoring.evaluator import Evaluator
from midtrain_common.errors import error_context
from midtrain_common.files import update_json
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.evals import Gate, Probes


def gate_reference(scope: Scope, run: TrainRun) -> CheckpointRef:
    """The model that a gate compares with: the last ancestor before any change to RoPE.

    Comparing each stage of a context extension with its parent would let small losses add up.
    """
    model = run.parent
    while (ancestor := scope.workspace.runs.training.get(model.name)) and ancestor.settings.rope:
        model = ancestor.parent
    return model


class GateNode(Node):
    """Holds back what starts from a run until the run meets its `gate`. It runs in the run's scoring job."""

    def __init__(self, scope: Scope, run: TrainRun, gate: Gate) -> None:
        self.spec = run
        self.gate = gate
        self.model = CheckpointRef(run.name)
        self.reference = gate_reference(scope, run)
        needs = [scores_of(self.model), scores_of(self.reference)]
        super().__init__(scope, gate_of(run.name), needs, resources=Resources(scope.recipe.train), run_name=run.name)
        self.job = scores_of(self.model)

    @cached_property
    def needles(self) -> ProbeSet | None:
        """The needle probes at the run's sequence length, if the gate asks for retrieval."""
        if self.gate.retrieval is None:
            return None
        with error_context(f"stages.{self.spec.stage}"):
            return ProbeSet(Probes(lengths=[self.spec.settings.seq_len], tasks=["needle"]), self.workspace.tokenizer)

    def check_data(self) -> None:
        # Making the probes refuses a tokenizer that cannot spell them.
        _ = self.needles
        if self.gate.short_loss is not None and not self.scope.scores.suite.held_out:
            raise nothing_held_out(self.spec)

    def is_done(self) -> bool:
        """A gate that fails is never done, so it fails again in each run and keeps holding back what follows."""
        return self.is_measured() and not self._failures()

    def is_measured(self) -> bool:
        """Whether every score that the gate reads is stored."""
        scores = self.scope.scores
        if not scores.can_look_up() or scores.why_unscored(self.model) or scores.why_unscored(self.reference):
            return False
        return not (self.needles and scores.results(self.model).missing([self.needles]))

    def why_failed(self) -> str | None:
        """A message on the thresholds that the run misses, or None if it passes. It needs `is_measured`."""
        if not (failures := self._failures()):
            return None
        return (
            f"'{self.spec.name}' did not pass its gate, so nothing starts from it: {'; '.join(failures)}. "
            f"Give it more tokens with --restart {self.spec.stage}, or relax the gate."
        )

    def run(self, context: RunContext) -> None:
        if self.needles:
            Evaluator(self.scope.scores, context.ranks).score_on_ranks(self.model, [self.needles])
            update_json(self.scope.layout.gate(self.spec.name), {"retrieval": self._retrieval(self.needles)})
        if message := self.why_failed():
            raise HeldBack(message)

    def _retrieval(self, needles: ProbeSet) -> float:
        return self.scope.scores.results(self.model)[needles]["accuracy"]

    def _failures(self) -> list[str]:
        """One clause for each threshold that the stored scores miss."""
        gate = self.gate
        failures = []
        if gate.short_loss is not None:
            before = self.scope.scores.summary(self.reference)["heldout_loss"]
            after = self.scope.scores.summary(self.model)["heldout_loss"]
            for source, loss in before.items():
                rise = after[source] - loss
                # Written so that a NaN fails.
                if not rise <= gate.short_loss:
                    failures.append(
                        f"its short-context loss on '{source}' is {rise:.3f} above that of '{self.reference}', and "
                        f"gate.short_loss allows {gate.short_loss:g}"
                    )
        if self.needles and gate.retrieval is not None:
            accuracy = self._retrieval(self.needles)
            if accuracy < gate.retrieval:
                failures.append(f"it finds {accuracy:.0%} of needles, and gate.retrieval asks for {gate.retrieval:.0%}")
        return failures


def gate_nodes(scope: Scope) -> list[GateNode]:
    return [GateNode(scope, run, run.gate) for run in scope.runs_of(TrainRun) if run.gate]


def build_nodes(scope: Scope) -> Iterator[Node]:
    yield from gate_nodes(scope)
