"""Scored text in the shards of a started stage: what the stage has read of it, and skipping the rest."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from data_prep.build.matches import Matches, matches_in
from data_prep.loader.data_loader import DataLoader
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.spans import Spans
from megatron_ext.checkpoint.stage_folder import last_metrics, saved_steps
from midtrain.console import echo
from midtrain.workdir.lineage import Lineage, is_same_source
from midtrain.workdir.stage_record import read_pin, write_pin
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import digest, write_arrays
from recipes.expand.runs import Run, TrainRun


def matches_by_source(workspace: Workspace, name: str) -> Iterator[tuple[str, Matches]]:
    """In the shards that the stage began with, against all that the recipe scores now."""
    pin = read_pin(workspace, name)
    for source, folder in pin.shards.items() if pin else ():
        if source in workspace.recipe.sources and (pinned := workspace.root / folder).is_dir():
            if pinned == (current := workspace.shards(source)) or not is_same_source(pinned, current):
                continue
            if len((found := matches_in(TokenizedDataset(pinned), TokenizedDataset(current))).starts):
                yield source, found


def steps_taken(workspace: Workspace, step: TrainRun) -> int:
    folder = workspace.stage_folder(step.name)
    if (folder / "hf").is_dir():
        return step.last_step
    return max([*saved_steps(folder), (last_metrics(folder) or {}).get("step", 0)])


def documents_read(lineage: Lineage, step: TrainRun, steps: int) -> dict[str, dict[str, int]]:
    """By source and by what they match, the documents of which the stage's first `steps` steps read any token."""
    if not (found := dict(matches_by_source(lineage.workspace, step.name))):
        return {}
    plan, read = lineage.feed_plan(step), {}
    feed = DataLoader(plan)
    for source, matches in found.items():
        last_steps = np.full(len(matches.starts), steps)
        for taken, skipped in plan.skips.get(source, {}).items():
            last_steps = np.where(skipped.holds(matches.starts), last_steps.clip(max=taken), last_steps)
        was_read = np.zeros(len(last_steps), bool)
        for last in np.unique(last_steps).tolist():
            spans = feed.readings[source].spans_read(feed.counts(last)[source])
            was_read |= (last_steps == last) & (spans.overlap(matches.starts, matches.ends) > 0)
        if was_read.any():
            read[source] = matches.take(was_read).documents_by_label()
    return read


def exposure(workspace: Workspace, name: str, ignored_labels: Collection[str] = ()) -> list[str]:
    """In words, what a stage has trained on of text that came to be scored after it began."""
    step = workspace.steps.by_name[name]
    if not isinstance(step, TrainRun) or not any(matches_by_source(workspace, name)):
        return []
    return [
        f"'{name}' has trained on {documents(count)} of '{source}' matching '{label}'. "
        f"See {workspace.root / 'data' / source / 'dropped'}."
        for source, by_label in documents_read(Lineage(workspace), step, steps_taken(workspace, step)).items()
        for label, count in by_label.items()
        if label not in ignored_labels
    ]


def documents(count: int) -> str:
    return "1 document" if count == 1 else f"{count:,} documents"


def skip_matches(lineage: Lineage, step: Run) -> None:
    """Records, before a stage goes on, that it leaves out every match from its next step."""
    workspace, folder = lineage.workspace, lineage.workspace.stage_folder(step.name)
    taken = max(saved_steps(folder), default=0)
    if not isinstance(step, TrainRun) or taken == step.last_step or not (pin := read_pin(workspace, step.name)):
        return
    skips, earlier = dict(pin.skips), lineage.feed_plan(step).skips
    for source, matches in matches_by_source(workspace, step.name):
        skipped = Spans.of()
        for spans in (spans for after, spans in earlier.get(source, {}).items() if after <= taken):
            skipped |= spans
        if len((new := matches.take(~skipped.holds(matches.starts))).starts):
            skipped |= Spans.of(new.starts, new.ends)
            file = f"skips/{digest([skipped.starts.tolist(), skipped.ends.tolist()])}.npz"
            write_arrays(folder / file, **vars(skipped))
            skips[source] = skips.get(source, {}) | {taken: file}
            count = documents(len(np.unique(new.documents)))
            echo(f"{step.name}: from step {taken + 1} on, it skips {count} of '{source}' matching scored text.")
    if skips != pin.skips:
        write_pin(workspace, step.name, replace(pin, skips=skips))
