"""An export's README.md: what it was trained on, from its record."""

import json
import re
from collections.abc import Iterator, Sequence

from megatron_ext.checkpoint.local_paths import without_local_paths
from midtrain_common.files import Json


def plain(text: object) -> str:
    """So that Markdown shows it as it is."""
    escaped = re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", " ".join(str(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |\n|{'---|' * len(header)}"
    yield from (f"| {' | '.join(map(plain, row))} |" for row in rows)


def decontamination(source: Json) -> str:
    checked = [f"{name} ({count:,} documents removed)" for name, count in source["decontaminated"].items()]
    return ", ".join(checked) or "none"


def exposure(stage: Json) -> Iterator[str]:
    """The documents that the stage had trained on before they were found to match something that is scored."""
    for name, source in stage["sources"].items():
        for label, count in source.get("exposed", {}).items():
            if count:
                documents = "1 document" if count == 1 else f"{count:,} documents"
                yield (
                    f"\n**Contaminated:** this stage trained on {documents} of {plain(name)} that later turned out "
                    f"to match {plain(label)}. Scores on {plain(label)} may be better than the model deserves."
                )


def stage_section(stage: Json) -> Iterator[str]:
    yield f"\n### {plain(stage['name'])}\n"
    if "sources" not in stage:
        yield f"The average of {plain(', '.join(stage['from']))}."
        return
    yield f"{stage['tokens']:,} tokens at a length of {stage['seq_len']:,}, from {plain(stage['from'][0])}.\n"
    rows = [
        [
            name,
            f"{one['tokens']:,}",
            one["license"] or "not stated",
            one["origin"] or "",
            "; ".join(one["generators"]) or "yes" * one["synthetic"],
            decontamination(one),
        ]
        for name, one in stage["sources"].items()
    ]
    yield from table(["Source", "Tokens", "Licence", "Origin", "Synthetic", "Decontaminated against"], rows)
    yield from exposure(stage)


def model_card(record: Json) -> str:
    record = without_local_paths(record)
    history, bases = record.get("history", []), record.get("bases", [])
    lines = ["---", "library_name: transformers", "tags: [midtrain]"]
    lines += (
        [f"base_model: {json.dumps(hub_ids)}"] if (hub_ids := [one["hub_id"] for one in bases if one["hub_id"]]) else []
    )
    lines += ["---", "", f"# {plain(record.get('stage', 'A model'))}", ""]
    if bases:
        lines.append(
            f"Trained with midtrain from {plain(', '.join(one['name'] for one in bases))}. This card does not cover "
            "what that was trained on, or its licence. Licences below are as the recipe states them."
        )
    if "ingredients" in record:
        rows = [[one["name"], f"{one['weight']:.3f}"] for one in record["ingredients"]]
        lines += ["", "## Ingredients", "", *table(["Checkpoint", "Weight"], rows)]
    if "stopped_at" in record:
        lines.append(
            f"\nThese are the weights of step {record['stopped_at']:,}. The last stage's counts are of all of it."
        )
    lines += ["", "## Stages"] if history else ["midtrain has no record of what these weights were trained on."]
    return "\n".join([*lines, *(line for stage in history for line in stage_section(stage))]) + "\n"


def provenance(records: Sequence[Json]) -> Json:
    """What several ingredients' records say, each thing once."""
    return {
        key: list({json.dumps(one): one for record in records for one in record.get(key, [])}.values())
        for key in ("bases", "history")
    }
