"""Holding long-context stages to their gates, and refusing steps that could not be judged."""

from evals.measures.probes import ProbeSet
from midtrain.graph.evaluate import Evaluator
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.files import update_json
from recipes.expand.runs import CheckpointRef, Run, SoupRun, TrainRun
from recipes.expand.targets import sft_anchor
from recipes.schema.evals import Probes


def before_growth(workspace: Workspace, step: TrainRun) -> CheckpointRef:
    """What a gate compares with. Comparing each stage with its parent would let small losses add up."""
    origin = step.parent
    while isinstance(parent := workspace.steps.by_name.get(origin.name), TrainRun) and parent.settings.rope:
        origin = parent.parent
    return origin


def needles(workspace: Workspace, step: TrainRun) -> ProbeSet | None:
    if not step.settings.gate or step.settings.gate.retrieval is None:
        return None
    return ProbeSet(Probes(lengths=[step.settings.seq_len], tasks=["needle"]), workspace.tokenizer)


def lacks_held_out(evaluator: Evaluator, step: Run) -> bool:
    held_out = evaluator.suite.held_out.keys()
    if isinstance(step, SoupRun):
        return step.settings.select == "greedy" and not held_out
    if step.sft:
        return not held_out & sft_anchor(evaluator.recipe, step.sft)
    return bool(step.settings.gate and step.settings.gate.short_loss is not None and not held_out)


def check_judgeable(evaluator: Evaluator, steps: list[Run]) -> None:
    for step in steps:
        lacking = lacks_held_out(evaluator, step)
        with error_context(f"stages.{step.stage}"):
            if isinstance(step, TrainRun):
                needles(evaluator.workspace, step)
            if lacking:
                raise MidtrainError("it is judged on held-out loss, and nothing is held out. Set data.holdout_tokens.")


def gate_failures(evaluator: Evaluator, step: Run) -> list[str]:
    if not isinstance(step, TrainRun) or not (gate := step.settings.gate):
        return []
    workspace, model, failures = evaluator.workspace, CheckpointRef(step.name), []
    if gate.short_loss is not None:
        reference = before_growth(workspace, step)
        before, after = (evaluator.evaluate(origin)["heldout_loss"] for origin in (reference, model))
        failures += [
            f"its short-context loss on '{name}' is {after[name] - loss:.3f} above that of '{reference}', and "
            f"gate.short_loss allows {gate.short_loss:g}"
            for name, loss in before.items()
            if not after[name] - loss <= gate.short_loss
        ]
    if probes := needles(workspace, step):
        evaluator.scored |= (results := evaluator.results(model)).score_missing([probes], evaluator.scorer(model))
        update_json(
            workspace.stage_folder(step.name) / "gate.json", {"retrieval": (found := results[probes]["accuracy"])}
        )
        if found < gate.retrieval:
            failures.append(f"it finds {found:.0%} of needles, and gate.retrieval asks for {gate.retrieval:.0%}")
    return failures


def gate_verdict(evaluator: Evaluator, step: Run) -> str | None:
    if not (failures := gate_failures(evaluator, step)):
        return None
    return (
        f"'{step.name}' did not pass its gate, so nothing starts from it: {'; '.join(failures)}. "
        f"Give it more tokens with --restart {step.stage}, or relax the gate."
    )
