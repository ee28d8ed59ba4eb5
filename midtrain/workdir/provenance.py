"""What went into a model, for its `midtrain.json` and its model card."""

from collections.abc import Sequence
from pathlib import Path

from data_prep.loader.data_loader import DataLoader
from data_prep.remote.store import is_remote, public_url
from data_prep.shards.manifest import Manifest
from megatron_ext.checkpoint import model_card
from megatron_ext.checkpoint.record import (
    CheckpointRecord,
    HistoryEntry,
    SourceRecord,
    history_so_far,
    read_record,
    write_record,
)
from midtrain.workdir.choice import taken_origins
from midtrain.workdir.exposure import documents_read
from midtrain.workdir.hub import is_hub_id
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished
from midtrain_common.files import write_bytes
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.sources import Source


def base_provenance(lineage: Lineage, name: str) -> CheckpointRecord:
    """The base's own record if midtrain made it, or else its public name. A card is published, so it has no path."""
    record = lineage.workspace.base_named(name).record
    if record.get("bases"):
        return record
    location = lineage.recipe.all_bases[name].path
    if not location:
        return {"bases": [{"name": "random weights", "hub_id": None}]}
    if is_remote(location):
        return {"bases": [{"name": public_url(location), "hub_id": None}]}
    if is_hub_id(location):
        return {"bases": [{"name": location, "hub_id": location.partition("@")[0]}]}
    return {"bases": [{"name": f"the checkpoint {Path(location).name}", "hub_id": None}]}


def name_in_history(lineage: Lineage, model: CheckpointRef) -> str:
    """What a history calls the model. A base that a stage of another workdir made keeps the name that it has there."""
    if model.name in lineage.runs:
        return str(model)
    record = lineage.workspace.base_named(model.name).record
    history = history_so_far(record)
    return history[-1]["name"] if history and "stage" in record else model.name


def source_records(lineage: Lineage, run: TrainRun, steps: int) -> dict[str, SourceRecord]:
    """What the run's first `steps` steps read of each source."""
    config = lineage.loader_config(run)
    exposed = documents_read(lineage, run, steps)
    records = {}
    loader = DataLoader(config)
    for name, sequences in loader.counts(steps).items():
        sampler = loader.samplers[name]
        manifest = Manifest.read(config.shards[name])
        # An amended mix may have read a source that the recipe no longer has.
        source = lineage.recipe.sources.get(name, Source.model_construct())
        records[name] = SourceRecord(
            license=source.license,
            origin=source.origin,
            synthetic=source.is_synthetic,
            generators=[
                f"{generator['model']} ({generator['license']}), prompt {generator['prompt']}"
                for generator in source.generator_records
            ],
            tokens=sampler.tokens_read(sequences) if sampler.whole else sequences * run.settings.seq_len,
            decontaminated={label: manifest.benchmark_overlap.get(label, 0) for label in manifest.benchmarks},
        )
        if name in exposed:
            records[name]["exposed"] = exposed[name]
    return records


def own_provenance(lineage: Lineage, model: CheckpointRef) -> CheckpointRecord:
    """The part of a provenance that one model adds to that of its origins."""
    if not (run := lineage.runs.get(model.name)):
        return base_provenance(lineage, model.name)
    origins = taken_origins(lineage.workspace.layout, run)
    entry: HistoryEntry = {"name": str(model), "from": [name_in_history(lineage, origin) for origin in origins]}
    if training := lineage.workspace.runs.training.get(model.name):
        steps = model.step or training.last_step
        sources = source_records(lineage, training, steps)
        entry["tokens"] = sum(source["tokens"] for source in sources.values())
        entry["seq_len"] = training.settings.seq_len
        entry["sources"] = sources
    return {"history": [entry]}


def provenance_of(lineage: Lineage, model: CheckpointRef) -> CheckpointRecord:
    """The `bases` and the `history` of a model: every ancestor once, each after its own origins."""
    ancestors: dict[CheckpointRef, None] = {}

    def visit(current: CheckpointRef) -> None:
        if current in ancestors:
            return
        if run := lineage.runs.get(current.name):
            for origin in taken_origins(lineage.workspace.layout, run):
                visit(origin)
        ancestors[current] = None

    visit(model)
    return model_card.merge_provenance([own_provenance(lineage, ancestor) for ancestor in ancestors])


def exposure_lines(history: Sequence[HistoryEntry]) -> list[tuple[str, str]]:
    """The card's lines on scored text that was trained on, each with the name of the run that did so."""
    return [
        (entry["name"], line)
        for entry in history
        if "sources" in entry
        for line in model_card.contamination_notices(entry)
    ]


def update_cards(lineage: Lineage, exposed: Sequence[str]) -> None:
    """Adds newly found exposure to the cards and records of the named runs' exports, and of their descendants'."""
    workspace = lineage.workspace
    for run in workspace.runs.with_descendants(exposed):
        if not is_finished(workspace, run):
            continue
        export = workspace.layout.export(run.name)
        old_record = read_record(export)
        history = provenance_of(lineage, CheckpointRef(run.name))["history"]
        known_lines = exposure_lines(old_record["history"])
        new_lines = [line for line in exposure_lines(history) if line not in known_lines]
        if not new_lines:
            continue
        new_record = old_record.copy()
        new_record["history"] = history
        path = workspace.layout.model_card(run.name)
        card = path.read_text(encoding="utf-8") if path.is_file() else None
        scores = model_card.scores_section(card or "")
        if card is None:
            card = model_card.model_card(new_record)
        elif model_card.with_scores_section(card, "") == model_card.model_card(old_record, scores is not None):
            card = model_card.with_scores_section(model_card.model_card(new_record, scores is not None), scores or "")
        else:
            # The user has edited it, and none of that may be lost.
            card += "".join(f"\n### {model_card.escape_markdown(name)}\n{line}\n" for name, line in new_lines)
        write_bytes(path, card.encode())
        write_record(export, new_record)
