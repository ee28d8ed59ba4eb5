"""`sources`: the registry of a recipe's data, from what the recipe says and what `prepare` measured."""

from data_prep.corpus import Corpus
from midtrain.console import say, show_table
from midtrain.workspace import Workspace
from recipes.sources import Description
from recipes.storage import Json

SHARD_LISTS = {"train", "heldout", "train_documents"}


def registry(workspace: Workspace) -> Json:
    entries = {}
    for name, source in workspace.recipe.sources.items():
        measured = {
            key: value for key, value in Corpus(workspace.shards(name)).manifest.items() if key not in SHARD_LISTS
        }
        described = source.model_dump(include=set(Description.model_fields))
        entries[name] = (
            described
            | measured
            | {
                "synthetic": source.is_synthetic,
                "generators": [one.record() for one in source.generators],
                "role": source.role_as(name),
                "origin": source.origin or ", ".join(source.files or source.indexed),
                "language": source.language or next(iter(measured["languages"]), None),
            }
        )
    return entries


def counted(counts: Json) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def remarks_on_benchmarks(manifests: list[Json]) -> list[str]:
    benchmarks = {name: found for manifest in manifests for name, found in manifest["benchmarks"].items()}
    return [
        f"{name}: {found['too_short']:,} of {found['items']:,} questions are too short or too common to find alone, "
        f"and so are {found['short_answers']:,} answers. {found['unprotected']:,} items cannot be found at all."
        for name, found in benchmarks.items()
        if found["too_short"] or found["short_answers"]
    ]


def show_registry(entries: Json) -> None:
    described, measured = [], []
    for name, entry in entries.items():
        kinds = ", ".join(kind for kind in ("synthetic", "instruction", "reasoning") if entry[kind])
        described.append(
            [name, *(entry[key] or "" for key in ("role", "license", "language", "domain")), kinds, entry["origin"]]
        )
        lengths = " / ".join(f"{entry['length'][key]:,}" for key in ("p10", "p50", "p90", "p100"))
        quality = f"{entry['quality']['mean']:.3g}" if entry["quality"] else ""
        sizes = [f"{entry['documents_kept']:,}", f"{entry['tokens']:,}", lengths, quality]
        measured.append(
            [name, entry["content_hash"], counted(entry["dropped"]), counted(entry["benchmark_overlap"]), *sizes]
        )
    show_table("As described", ["source", "role", "licence", "language", "domain", "kind", "origin"], described, 7)
    header = [
        "source",
        "content",
        "dropped",
        "benchmark overlap",
        "documents",
        "tokens",
        "length 10/50/90/100%",
        "quality",
    ]
    show_table("As measured", header, measured, 4)
    for remark in remarks_on_benchmarks(list(entries.values())):
        say(f"Note: {remark}")
