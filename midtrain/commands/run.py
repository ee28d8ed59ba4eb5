"""`run`: like make, it does what is missing and nothing twice."""

import math
from collections.abc import Sequence
from contextlib import closing

from megatron_ext.launch.local import WorkerPool, gpu_count
from midtrain.commands.prepare import prepare_sources
from midtrain.commands.report import write_report
from midtrain.console import echo
from midtrain.graph import preflight as checks
from midtrain.graph.evaluate import Evaluator
from midtrain.graph.execute import Executor
from midtrain.graph.gates import check_judgeable, gate_verdict
from midtrain.views.decision_table import show_decisions
from midtrain.views.loss_table import show_losses
from midtrain.workdir.cards import update_cards
from midtrain.workdir.changes import check_or_amend, is_finished, restarting
from midtrain.workdir.exposure import exposure, skip_matches
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import read_pin, replace_damaged_builds, write_pin
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import CheckpointRef, Run, TrainRun


def default_ranks(workspace: Workspace, steps: Sequence[Run]) -> int:
    layouts = [workspace.recipe.train, *(step.settings for step in steps if isinstance(step, TrainRun))]
    return gpu_count() or max(layout.parallel.ranks for layout in layouts)


def check_before_data(lineage: Lineage, steps: Sequence[Run], ranks: WorkerPool) -> None:
    workspace = lineage.workspace
    checks.check_vocabulary(workspace)
    checks.check_ranks("train", workspace.recipe.train, ranks.count)
    for step in steps:
        checks.check_model(lineage, step)
        if isinstance(step, TrainRun) and not is_finished(workspace, step):
            checks.check_ranks(f"stages.{step.stage}", step.settings, ranks.count, step.settings.batch_sequences)


def check_unchanged(workspace: Workspace, steps: Sequence[Run], amend: bool) -> None:
    """Check every step before any is run, and record amendments only if the plan that they lead to is sound."""
    if workspace.writable:
        replace_damaged_builds(workspace)
    lineage = Lineage(workspace)
    before = {step.name: read_pin(workspace, step.name) for step in steps}
    after = {step.name: check_or_amend(lineage, step, amend) for step in steps}
    lineage, remarks = Lineage(workspace, after), list[str]()
    for step in steps:
        checks.check_export(workspace, step)
        if isinstance(step, TrainRun) and not is_finished(workspace, step):
            checks.check_shards(lineage, step)
            checks.check_epochs(lineage, step, checks.lineage_epochs(lineage.feed_plan(step)))
            remarks += checks.remarks_on(lineage, step)
    for remark in dict.fromkeys(remarks):
        echo(f"Note: {remark}")
    checks.check_origins(workspace, steps)
    for name, pin in after.items():
        if pin and (old := before[name]) and pin != old:
            write_pin(workspace, name, pin)
            if pin.mixes != old.mixes:
                echo(f"{name}: the new mix applies from step {max(pin.mixes) + 1}.")
    exposed = {step.name: found for step in steps if (found := exposure(workspace, step.name))}
    for remark in (remark for found in exposed.values() for remark in found):
        echo(f"Note: {remark}")
    update_cards(Lineage(workspace), list(exposed))


def references_of(workspace: Workspace, step: Run) -> list[CheckpointRef]:
    """The models that it is compared with. A checkpoint along the way is scored only if something needs that."""
    before, guarded = workspace.steps.began_from(step.name), any(one.guard for one in workspace.recipe.evals.values())
    return [before] if before and (not before.step or guarded or getattr(step, "sft", None)) else []


def run_steps(evaluator: Evaluator, steps: list[Run]) -> list[str]:
    """Returns what failed its gate. Steps that do not depend on that still run."""
    workspace, blocked, held_back = evaluator.workspace, set[str](), []
    for step in (step for step in steps if step.name not in blocked):
        for reference in references_of(workspace, step):
            evaluator.evaluate(reference)
        # Two allocations may need the same ancestor. One makes it, and the other waits.
        with workspace.claim(f"stage-{step.name}", patience=math.inf):
            if not is_finished(workspace, step):
                skip_matches(evaluator.lineage, step)
                Executor(evaluator).make(step)
        evaluator.evaluate(CheckpointRef(step.name))
        if failure := gate_verdict(evaluator, step):
            blocked |= {later.name for later in workspace.steps.with_descendants([step.name])}
            held_back.append(failure)
    return held_back


def run_with(workspace: Workspace, steps: list[Run], ranks: WorkerPool, restart: list[str], amend: bool) -> None:
    with restarting(workspace, restart):
        check_before_data(Lineage(workspace), steps, ranks)
        with workspace.claim("data", patience=math.inf):
            worked = prepare_sources(workspace, None)
        evaluator = Evaluator(Lineage(workspace), ranks)
        check_judgeable(evaluator, steps)
        check_unchanged(workspace, steps, amend)
    worked |= not all(is_finished(workspace, step) for step in steps)
    held_back = run_steps(evaluator, steps)
    if not (worked or evaluator.scored or held_back):
        echo("Nothing to do: every step is done.")
    report = write_report(evaluator)
    show_losses(workspace)
    show_decisions(workspace)
    echo(f"\nThe report is {report}")
    if held_back:
        raise MidtrainError("\n".join(held_back))


def run(workspace: Workspace, names: Sequence[str], processes: int | None, restart: list[str], amend: bool) -> None:
    steps = workspace.steps.needed_for(names)
    if not steps:
        raise MidtrainError("stages: the recipe has none. `midtrain prepare` builds its shards.")
    workspace.steps.with_descendants(restart)
    count = processes or default_ranks(workspace, steps)
    if 0 < gpu_count() < count:
        raise MidtrainError(f"--procs is {count}, and this machine has {gpu_count()} GPUs.")
    with workspace.locked(), closing(WorkerPool(count)) as ranks:
        run_with(workspace, steps, ranks, restart, amend)
