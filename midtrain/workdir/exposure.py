"""A run's exposure: documents in its shards that match a benchmark or held-out text which was added after it began.

A started run keeps its shards, so such documents, its *matches*, cannot be taken out of them. A match's *label* names
the benchmark or held-out set. Matches that the run has read are counted, for `plan`, the report, verdicts and model
cards. `TrainNode` calls `skip_matches` before it resumes a run, so that the rest are never read.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from data_prep.build.matches import Matches, matches_in
from data_prep.loader.data_loader import DataLoader
from data_prep.shards.dataset import TokenizedDataset
from data_prep.shards.spans import Spans
from midtrain.console import echo
from midtrain.workdir.lineage import Lineage, is_same_source
from midtrain.workdir.run_state import last_saved_step
from midtrain.workdir.stage_record import read_stage_record, write_stage_record
from midtrain.workdir.steering.rewinding import steps_taken
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import digest, write_arrays
from recipes.expand.runs import TrainRun


def matches_by_source(workspace: Workspace, name: str) -> Iterator[tuple[str, Matches]]:
    """For each source that has any: the documents in the named run's shards that match what the recipe scores now."""
    if not (record := read_stage_record(workspace, name)):
        return
    for source, folder in record.shards.items():
        started_with = workspace.root / folder
        if source not in workspace.recipe.sources or not started_with.is_dir():
            continue
        current = workspace.shards(source)
        if started_with == current or not is_same_source(started_with, current):
            continue
        matches = matches_in(TokenizedDataset(started_with), TokenizedDataset(current))
        if len(matches.starts):
            yield source, matches


def documents_read(lineage: Lineage, run: TrainRun, steps: int) -> dict[str, dict[str, int]]:
    """How many matching documents the run's first `steps` steps read any token of: by source, then by label."""
    all_matches = dict(matches_by_source(lineage.workspace, run.name))
    if not all_matches:
        return {}
    config = lineage.loader_config(run)
    loader = DataLoader(config)
    counts = {}
    for source, matches in all_matches.items():
        # For each match, the last step at which it could be read: a skipped one is not read after its skip began.
        last_steps = np.full(len(matches.starts), steps)
        for skip_step, skipped in config.skips.get(source, {}).items():
            last_steps = np.where(skipped.holds(matches.starts), last_steps.clip(max=skip_step), last_steps)
        was_read = np.zeros(len(last_steps), bool)
        for last_step in np.unique(last_steps).tolist():
            spans = loader.samplers[source].spans_read(loader.counts(last_step)[source])
            was_read |= (last_steps == last_step) & (spans.overlap(matches.starts, matches.ends) > 0)
        if was_read.any():
            counts[source] = matches.take(was_read).documents_by_label()
    return counts


def exposure(workspace: Workspace, name: str, ignored_labels: Collection[str] = ()) -> list[str]:
    """One sentence for each source and label, saying how many matching documents the named run has trained on.

    A verdict gives as `ignored_labels` the held-out sets that no entry of `evals` scores.
    """
    run = workspace.runs.training.get(name)
    record = read_stage_record(workspace, name)
    if not run or not record or not any(matches_by_source(workspace, name)):
        return []
    counts = documents_read(Lineage(workspace), run, steps_taken(workspace.layout, name, record))
    return [
        f"'{name}' has trained on {format_document_count(count)} of '{source}' matching '{label}'. "
        f"See {workspace.layout.dropped_documents(source)}."
        for source, by_label in counts.items()
        for label, count in by_label.items()
        if label not in ignored_labels
    ]


def format_document_count(count: int) -> str:
    return "1 document" if count == 1 else f"{count:,} documents"


def skip_matches(lineage: Lineage, run: TrainRun) -> None:
    """Writes into a started run's record that it leaves out every match after its last saved step.

    Earlier steps keep their batches. The positions to skip go into a file, which the record names by source and step.
    """
    workspace = lineage.workspace
    step = last_saved_step(workspace, run)
    record = read_stage_record(workspace, run.name)
    if not record or step == run.last_step:
        return
    skips = dict(record.skips)
    earlier_skips = lineage.loader_config(run).skips
    for source, matches in matches_by_source(workspace, run.name):
        skipped = Spans.of()
        for skip_step, spans in earlier_skips.get(source, {}).items():
            if skip_step <= step:
                skipped |= spans
        new_matches = matches.take(~skipped.holds(matches.starts))
        if not len(new_matches.starts):
            continue
        skipped |= Spans.of(new_matches.starts, new_matches.ends)
        path = workspace.layout.skip_list(run.name, digest([skipped.starts.tolist(), skipped.ends.tolist()]))
        write_arrays(path, **vars(skipped))
        skips[source] = skips.get(source, {}) | {step: str(path.relative_to(workspace.layout.stage(run.name)))}
        count = format_document_count(len(np.unique(new_matches.documents)))
        echo(f"{run.name}: from step {step + 1} on, it skips {count} of '{source}' matching scored text.")
    if skips != record.skips:
        write_stage_record(workspace, run.name, replace(record, skips=skips))
