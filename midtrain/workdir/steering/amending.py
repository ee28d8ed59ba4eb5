"""Writing an amended record, once every check has passed, and saying what follows from it."""

from collections.abc import Iterable, Iterator

from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.console import echo
from midtrain.workdir.stage_record import StageRecord, write_stage_record
from midtrain.workdir.steering.history import amendment_in_words, shares_around
from midtrain.workdir.steering.moving_aside import after_step, cut_logs, keep_former_end
from midtrain.workdir.steering.schedule import rates_in_words
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import Run


def write_amended(workspace: Workspace, name: str, old: StageRecord, new: StageRecord) -> None:
    """Replaces a started run's record. That comes last, so a kill amends nothing."""
    layout = workspace.layout
    step = max(saved_steps(layout.stage(name)), default=0)
    is_amended = (new.amendments, new.mixes) != (old.amendments, old.mixes)
    former_end = keep_former_end(workspace, name, step) if step == old.length < new.length else None
    if is_amended:
        # Steps that were not saved are taken again, or never.
        cut_logs(layout.stage(name), step)
        for summary in after_step(layout.stage(name).glob("evals-step-*.json"), step):
            summary.unlink()
    write_stage_record(workspace, name, new)
    if is_amended:
        echo(f"{name}: {' '.join(consequences(new, step))}")
    if former_end:
        echo(f"{name}: its former end is kept as {name}@step-{step}, with its export and results in {former_end}.")


def consequences(record: StageRecord, step: int) -> Iterator[str]:
    """Sentences on how a run goes on whose record was amended after that step."""
    if step == record.length:
        yield f"it ends at step {step}, at a learning rate of {record.schedule.at(step):.3g}."
        return
    changed = amendment_in_words(record, step) or "it goes on as it was"
    yield f"the amendment applies from step {step + 1}: {changed}."
    yield rates_in_words(record.schedule, step)
    before, after = (shares_in_words(shares) for shares in shares_around(record, step))
    if step and before != after:
        yield f"The mix goes from {before} to {after}."


def shares_in_words(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {100 * share:.3g}%" for name, share in shares.items() if share)


def notes_on_former_parents(workspace: Workspace, runs: Iterable[Run]) -> list[str]:
    """Notes on the stages whose `main` or `main@50%` is not the checkpoint that it would be for a new stage."""
    stages: dict[tuple[str, int], dict[str, None]] = {}
    for run in runs:
        references = workspace.recipe.stages[run.stage].input_models
        relative = {reference.partition("@")[0] for reference in references if "@step-" not in reference}
        for origin in run.origins:
            parent = workspace.runs.training.get(origin.name)
            if not parent or not relative & {parent.name, parent.group}:
                continue
            if (length := workspace.runs.parent_at_start(run.stage, parent).last_step) != parent.last_step:
                stages.setdefault((parent.group, length), {})[run.stage] = None
    return [
        f"{', '.join(map(repr, names))} began when '{parent}' had {length} steps, and will stay with the checkpoints "
        f"of then. With --restart, a stage starts from '{parent}' as it is now."
        for (parent, length), names in stages.items()
    ]
