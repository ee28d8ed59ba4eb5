"""What went into a model, for its record and its card."""

from pathlib import Path

from data_prep.loader.data_loader import DataLoader
from data_prep.shards.dataset import TokenizedDataset
from megatron_ext.checkpoint.model_card import provenance
from midtrain.workdir.exposure import documents_read
from midtrain.workdir.hub import is_hub_id
from midtrain.workdir.lineage import Lineage
from midtrain_common.files import Json
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.sources import Source


def base_provenance(lineage: Lineage, name: str) -> Json:
    """A card is published, so it names no path."""
    location, record = lineage.recipe.all_bases[name].path, lineage.workspace.base_named(name).record
    if record.get("bases"):
        return record
    hub_id = location.partition("@")[0] if location and is_hub_id(location) else None
    label = location if hub_id else f"the checkpoint {Path(location).name}" if location else "random weights"
    return {"bases": [{"name": label, "hub_id": hub_id}]}


def training_entry(lineage: Lineage, step: TrainRun, steps: int) -> Json:
    plan, settings, sources = lineage.feed_plan(step), step.settings, {}
    exposed = documents_read(lineage, step, steps)
    for name, count in DataLoader(plan).counts(steps).items():
        manifest, source = (
            TokenizedDataset(plan.shards[name]).manifest,
            lineage.recipe.sources.get(name, Source.model_construct()),
        )
        removed = {benchmark: manifest["benchmark_overlap"].get(benchmark, 0) for benchmark in manifest["benchmarks"]}
        described = source.model_dump(include={"license", "origin"}) | {"synthetic": source.is_synthetic}
        described["generators"] = [
            f"{one.model} ({one.license}), prompt {one.record()['prompt']}" for one in source.generators
        ]
        sources[name] = described | {"tokens": count * settings.seq_len, "decontaminated": removed}
        sources[name] |= {"exposed": exposed[name]} if name in exposed else {}
    return {"tokens": steps * settings.batch_tokens, "seq_len": settings.seq_len, "sources": sources}


def provenance_of(lineage: Lineage, origin: CheckpointRef) -> Json:
    models: dict[CheckpointRef, None] = {}

    def visit(model: CheckpointRef) -> None:
        if model not in models:
            for parent in lineage.steps[model.name].origins if model.name in lineage.steps else ():
                visit(parent)
            models[model] = None

    def own(model: CheckpointRef) -> Json:
        if not (step := lineage.steps.get(model.name)):
            return base_provenance(lineage, model.name)
        trained = training_entry(lineage, step, model.step or step.last_step) if isinstance(step, TrainRun) else {}
        return {"history": [{"name": str(model), "from": list(map(str, step.origins)), **trained}]}

    visit(origin)
    return provenance(list(map(own, models)))
