"""Holding started stages to their definitions: showing a change, amending a mix, or moving old work aside."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from itertools import product

from data_prep.shards.dataset import TokenizedDataset
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.console import echo
from midtrain.workdir.lineage import Lineage, is_same_source
from midtrain.workdir.migration import with_new_keys
from midtrain.workdir.stage_record import StageRecord, differences, mix_as_written, read_pin
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest
from recipes.expand.runs import CheckpointRef, Run, SoupRun, TrainRun
from recipes.schema.training import RuntimeConfig

# Keys that alter no result, and keys that the definition holds in a resolved form.
LEFT_OUT = {*RuntimeConfig.model_fields, "save_every", "keep_checkpoints", "wandb", "gate", "slurm"} - {"precision"}
RESOLVED = {"tokens", "followed", "lr", "parent", "seeds", "mix"}


class Changed(MidtrainError):
    """A started stage that the recipe now defines otherwise."""

    def __init__(self, message: str, changes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.changes = list(changes)


def settings_of(lineage: Lineage, step: Run, without_defaults: bool = False) -> Json:
    """The part of a definition that needs no data."""
    if isinstance(step, SoupRun):
        own = step.settings.model_dump(exclude={"soup"}, exclude_defaults=without_defaults)
        return {"soup": [str(origin) for origin in step.origins], **own}
    settings = step.settings.model_dump(mode="json", exclude=LEFT_OUT | RESOLVED, exclude_defaults=without_defaults)
    settings.setdefault("optimizer", {})["state"] = "keep" if lineage.keeps_moments(step) else "fresh"
    tokens = step.settings.steps * step.settings.batch_tokens
    return settings | {
        "from": str(step.parent),
        "seed": step.seed,
        "tokens": tokens,
        "lr": step.settings.schedule.model_dump(exclude_defaults=without_defaults),
    }


def stored_definition(lineage: Lineage, step: Run, pin: StageRecord) -> Json:
    """With the keys that have come to exist since the stage began."""
    now, changed = (json.loads(json.dumps(settings_of(lineage, step, without))) for without in (False, True))
    return with_new_keys(pin.definition, now, changed)


def identity_of(lineage: Lineage, origin: CheckpointRef) -> str:
    if origin.name not in lineage.steps:
        return lineage.workspace.base_identity(origin.name)
    return (read_pin(lineage.workspace, origin.name) or new_pin(lineage, lineage.steps[origin.name])).identity


def new_pin(lineage: Lineage, step: Run) -> StageRecord:
    """What the step would be started with now."""
    workspace = lineage.workspace
    parents = {str(origin): identity_of(lineage, origin) for origin in step.origins}
    whole = settings_of(lineage, step) | {"identity of": parents, "tokenizer": workspace.tokenizer.fingerprint}
    definition = json.loads(json.dumps(whole))
    if isinstance(step, SoupRun):
        return StageRecord(digest(definition), definition)
    shards = {name: workspace.shards(name) for name in lineage.recipe.sources_in(step.settings)}
    mix, contents = (
        lineage.recipe_mix(step),
        {name: TokenizedDataset(one).manifest["content_hash"] for name, one in shards.items()},
    )
    folders = {name: str(folder.relative_to(workspace.root)) for name, folder in shards.items()}
    written = mix_as_written(list(step.settings.mix))
    return StageRecord(digest([definition, mix_as_written(mix), contents]), definition, {0: mix}, folders, written)


def data_changes(workspace: Workspace, then: StageRecord, now: StageRecord) -> list[str]:
    changes = []
    for name in sorted(then.shards.keys() & now.shards.keys()):
        old, new = (workspace.root / pin.shards[name] for pin in (then, now))
        if not old.is_dir():
            changes.append(f"sources.{name}: the shards that it was reading, {old}, are gone")
        elif not is_same_source(old, new):
            tokens = f"{TokenizedDataset(old).tokens:,} tokens, now {TokenizedDataset(new).tokens:,}"
            changes.append(f"sources.{name}: its training documents changed ({tokens})")
            if "definition" not in TokenizedDataset(old).manifest and workspace.build(name).history.has_mended_parts:
                changes[-1] += (
                    ". If its files were only moved or touched, the cause is that midtrain 0.1.0 read them otherwise. "
                    "Then run that version's `prepare` once, and this command again"
                )
    return changes


def kept_shards(workspace: Workspace, then: StageRecord, now: StageRecord) -> dict[str, str]:
    """A started stage keeps its shards. Only where the same documents have moved does it take the new place."""

    def same(name: str) -> bool:
        old, new = (TokenizedDataset(workspace.root / pin.shards[name]).manifest for pin in (then, now))
        return all(old[key] == new[key] for key in ("content_hash", "own_hash"))

    return then.shards | {name: folder for name, folder in now.shards.items() if name not in then.shards or same(name)}


def is_finished(workspace: Workspace, step: Run) -> bool:
    return (workspace.stage_folder(step.name) / "hf").is_dir()


def check_or_amend(lineage: Lineage, step: Run, amend: bool) -> StageRecord | None:
    """The pin that a started step goes on with, or an error that shows what changed."""
    workspace = lineage.workspace
    if not (then := read_pin(workspace, step.name)):
        return None
    now = new_pin(lineage, step)
    fixed = [*differences(stored_definition(lineage, step, then), now.definition), *data_changes(workspace, then, now)]
    # A source that joins a bucket later, or shrinks, leaves a started stage's shares as they are, unless it is amended.
    changed = then.written_mix != now.written_mix or (amend and not is_finished(workspace, step))
    mix = list(differences(mix_as_written(then.mix), mix_as_written(now.mix), "mix")) if changed else []
    if not fixed and not mix:
        kept = kept_shards(workspace, then, now)
        return replace(then, shards={name: kept[name] for name in then.shards})
    taken = max(saved_steps(workspace.stage_folder(step.name)), default=0)
    amendable = (
        not fixed and isinstance(step, TrainRun) and taken < step.settings.steps and not is_finished(workspace, step)
    )
    if amendable and amend:
        mixes = {**{at: old for at, old in then.mixes.items() if at < taken}, taken: now.mix}
        return replace(then, mixes=mixes, shards=kept_shards(workspace, then, now), written_mix=now.written_mix)
    if then.written_mix != now.written_mix and mix:
        mix = list(differences(then.written_mix, now.written_mix, "mix shares"))
    if amend and not fixed:
        mix.append("--amend cannot apply, because the stage has no steps left")
    remedy = f"use --amend to take the new mix from step {taken + 1} on, " if amendable else ""
    raise Changed(
        f"Stage '{step.name}' was started with another definition:\n  " + "\n  ".join([*fixed, *mix]) + "\n"
        f"Undo the change, {remedy}or use --restart {step.stage} to move its work aside and begin again.",
        [*fixed, *mix],
    )


def changed_settings(lineage: Lineage, step: Run) -> list[str]:
    """Of a started stage, as far as that can be told without its data."""
    if not (pin := read_pin(lineage.workspace, step.name)):
        return []
    now = json.loads(json.dumps(settings_of(lineage, step)))
    stored = stored_definition(lineage, step, pin)
    return list(differences({key: stored.get(key) for key in now}, now))


@contextmanager
def restarting(workspace: Workspace, names: list[str]) -> Iterator[None]:
    """Moves those stages and their descendants aside, and back again if the checks in the block fail."""
    aside = workspace.root / "restarted" / datetime.now().strftime("%Y%m%d-%H%M%S-%f")
    # Descendants first, so that a kill leaves no orphan.
    steps = workspace.steps.with_descendants(names)[::-1]
    folders = [
        workspace.stage_folder(name) for name in dict.fromkeys(n for one in steps for n in (one.stage, one.name))
    ]
    folders = [folder for folder in folders if folder.is_dir()]
    for folder, base in product(folders, map(workspace.base_named, workspace.steps.bases)):
        if base.path.resolve().is_relative_to(folder.resolve()):
            raise MidtrainError(f"--restart: the base lies in {folder}, which would be moved. Copy it elsewhere first.")
    for folder in folders:
        aside.mkdir(parents=True, exist_ok=True)
        folder.rename(aside / folder.name)
    try:
        yield
    except BaseException:
        for folder in reversed(folders):
            (aside / folder.name).rename(folder)
        if folders:
            aside.rmdir()
        raise
    for folder in folders:
        echo(f"{folder.name}: its work was moved to {aside / folder.name}.")
