"""Holding started stages to their definitions: showing a change, amending a mix, or moving old work aside."""

import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from data_prep.corpus import Corpus
from megatron_ext.stage_folder import saved_steps
from midtrain.lineage import Lineage, content_key
from midtrain.pins import Pin, differences, mix_as_written, read_pin
from midtrain.workspace import Workspace
from recipes.errors import MidtrainError
from recipes.steps import BASE, Origin, SoupStep, Step, TrainStep
from recipes.storage import Json, digest
from recipes.training import Execution

# Keys that alter no result, and keys that the definition holds in a resolved form.
LEFT_OUT = {*Execution.model_fields, "save_every", "keep_checkpoints", "wandb", "gate", "slurm"} - {"precision"}
RESOLVED = {"tokens", "lr", "parent", "seeds", "mix"}


def settings_of(lineage: Lineage, step: Step) -> Json:
    """The part of a definition that needs no data."""
    if isinstance(step, SoupStep):
        return {"soup": [str(origin) for origin in step.origins], **step.settings.model_dump(exclude={"soup"})}
    settings = step.settings.model_dump(mode="json", exclude=LEFT_OUT | RESOLVED)
    settings["optimizer"]["state"] = "keep" if lineage.keeps_moments(step) else "fresh"
    tokens = step.settings.steps * step.settings.batch_tokens
    return settings | {
        "from": str(step.parent),
        "seed": step.seed,
        "tokens": tokens,
        "lr": step.settings.schedule.model_dump(),
    }


def identity_of(lineage: Lineage, origin: Origin) -> str:
    if origin.name == BASE:
        return lineage.workspace.base_identity
    return (read_pin(lineage.workspace, origin.name) or new_pin(lineage, lineage.steps[origin.name])).identity


def new_pin(lineage: Lineage, step: Step) -> Pin:
    """What the step would be started with now."""
    workspace = lineage.workspace
    parents = {str(origin): identity_of(lineage, origin) for origin in step.origins}
    whole = settings_of(lineage, step) | {"weights of": parents, "tokenizer": workspace.tokenizer.fingerprint}
    definition = json.loads(json.dumps(whole))
    if isinstance(step, SoupStep):
        return Pin(digest(definition), definition)
    mix, shards = (
        lineage.recipe_mix(step),
        {name: workspace.shards(name) for name in lineage.recipe.sources_in(step.settings)},
    )
    identity = digest([definition, mix_as_written(mix), {name: content_key(folder) for name, folder in shards.items()}])
    return Pin(
        identity,
        definition,
        {0: mix},
        {name: str(folder.relative_to(workspace.root)) for name, folder in shards.items()},
    )


def data_changes(workspace: Workspace, then: Pin, now: Pin) -> list[str]:
    changes = []
    for name in sorted(then.shards.keys() & now.shards.keys()):
        old, new = (workspace.root / pin.shards[name] for pin in (then, now))
        if old != new and (old.is_dir() and content_key(old) != content_key(new)):
            tokens = f"{Corpus(old).tokens:,} tokens, now {Corpus(new).tokens:,}"
            changes.append(f"sources.{name}: its training documents changed ({tokens})")
        elif not old.is_dir() and old != new:
            changes.append(f"sources.{name}: the shards that it was reading, {old}, are gone")
    return changes


def is_finished(workspace: Workspace, step: Step) -> bool:
    return (workspace.stage_folder(step.name) / "hf").is_dir()


def reconcile(lineage: Lineage, step: Step, amend: bool) -> Pin | None:
    """The pin that a started step goes on with, or an error that shows what changed."""
    workspace = lineage.workspace
    if not (then := read_pin(workspace, step.name)):
        return None
    now = new_pin(lineage, step)
    fixed = [*differences(then.definition, now.definition), *data_changes(workspace, then, now)]
    mix = list(differences(mix_as_written(then.mix), mix_as_written(now.mix), "mix"))
    # The same documents may have moved, so the newest shards stand in for the pinned ones.
    pin = replace(then, shards=then.shards | now.shards)
    if not fixed and not mix:
        return pin
    taken = max(saved_steps(workspace.stage_folder(step.name)), default=0)
    amendable = (
        not fixed and isinstance(step, TrainStep) and taken < step.settings.steps and not is_finished(workspace, step)
    )
    if amendable and amend:
        return replace(pin, mixes={**{at: old for at, old in then.mixes.items() if at < taken}, taken: now.mix})
    remedy = f"use --amend to take the new mix from step {taken + 1} on, " if amendable else ""
    raise MidtrainError(
        f"Stage '{step.name}' was started with another definition:\n  " + "\n  ".join([*fixed, *mix]) + "\n"
        f"Undo the change, {remedy}or use --restart {step.stage} to move its work aside and begin again."
    )


def move_aside(workspace: Workspace, names: list[str]) -> list[Path]:
    """Those stages' folders and their descendants'. Descendants go first, so that a kill leaves no orphan."""
    aside = workspace.root / "restarted" / datetime.now().strftime("%Y%m%d-%H%M%S-%f")
    moved = []
    for step in reversed(workspace.steps.with_descendants(names)):
        if (folder := workspace.stage_folder(step.name)).is_dir():
            aside.mkdir(parents=True, exist_ok=True)
            moved.append(folder.rename(aside / step.name))
    return moved
