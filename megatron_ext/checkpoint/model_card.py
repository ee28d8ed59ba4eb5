"""An export's README.md: what the model was trained on, written from its record."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from megatron_ext.checkpoint.local_paths import without_local_paths
from megatron_ext.checkpoint.record import CheckpointRecord, HistoryEntry, SourceRecord, history_so_far

SCORES_START = "<!-- midtrain keeps the scores between these marks up to date -->"
SCORES_END = "<!-- end of scores -->"
SCORES_SECTION = re.compile(f"{SCORES_START}\r?\n(.*?){SCORES_END}", re.DOTALL)


def scores_section(card: str) -> str | None:
    """Returns what stands between the marks of a card's scores, or None if it has no such marks."""
    return match[1] if (match := SCORES_SECTION.search(card)) else None


def with_scores_section(card: str, section: str) -> str:
    return SCORES_SECTION.sub(lambda _: f"{SCORES_START}\n{section}{SCORES_END}", card, count=1)


def escape_markdown(text: object) -> str:
    """Returns the text on one line, escaped so that Markdown shows it as it is."""
    escaped = re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", " ".join(str(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |\n|{'---|' * len(header)}"
    for row in rows:
        yield f"| {' | '.join(map(escape_markdown, row))} |"


def source_row(name: str, source: SourceRecord) -> list[str]:
    """Returns a source's cells in the table of a stage."""
    synthetic = "; ".join(source["generators"]) or ("yes" if source["synthetic"] else "")
    benchmarks = [f"{benchmark} ({count:,} documents removed)" for benchmark, count in source["decontaminated"].items()]
    return [
        name,
        f"{source['tokens']:,}",
        source["license"] or "not stated",
        source["origin"] or "",
        synthetic,
        ", ".join(benchmarks) or "none",
    ]


def contamination_notices(stage: HistoryEntry) -> Iterator[str]:
    """Yields a contamination notice for each source and scored text that the stage trained on matching documents of."""
    for name, source in stage["sources"].items():
        for label, count in source.get("exposed", {}).items():
            if count:
                documents = "1 document" if count == 1 else f"{count:,} documents"
                benchmark = escape_markdown(label)
                yield (
                    f"\n**Contaminated:** this stage trained on {documents} of {escape_markdown(name)} that later "
                    f"turned out to match {benchmark}. Scores on {benchmark} may be better than the model deserves."
                )


def stage_section(stage: HistoryEntry) -> Iterator[str]:
    """Yields the lines of the card about one training stage, soup or pick."""
    yield f"\n### {escape_markdown(stage['name'])}\n"
    if "sources" not in stage:
        kind = "average" if len(stage["from"]) > 1 else "weights"
        yield f"The {kind} of {escape_markdown(', '.join(stage['from']))}."
        return
    if stage.get("counts_whole_stage"):
        yield "These counts are of the whole stage, and not only of its steps up to this checkpoint.\n"
    yield f"{stage['tokens']:,} tokens at a length of {stage['seq_len']:,}, from {escape_markdown(stage['from'][0])}.\n"
    rows = [source_row(name, source) for name, source in stage["sources"].items()]
    yield from markdown_table(["Source", "Tokens", "Licence", "Origin", "Synthetic", "Decontaminated against"], rows)
    yield from contamination_notices(stage)


def model_card(record: CheckpointRecord, has_scores_section: bool = True) -> str:
    """Returns the Markdown of the card, with the Hugging Face hub's front matter, and an empty place for scores."""
    record = without_local_paths(record)
    history = history_so_far(record)
    bases = record.get("bases", [])
    lines = ["---", "library_name: transformers", "tags: [midtrain]"]
    if hub_ids := [base["hub_id"] for base in bases if base["hub_id"]]:
        lines.append(f"base_model: {json.dumps(hub_ids)}")
    lines += ["---", "", f"# {escape_markdown(record.get('stage', 'A model'))}", ""]
    if bases:
        base_names = escape_markdown(", ".join(base["name"] for base in bases))
        lines.append(
            f"Trained with midtrain from {base_names}. This card does not cover "
            "what that was trained on, or its licence. Licences below are as the recipe states them."
        )
    if has_scores_section:
        lines += ["", SCORES_START, SCORES_END, ""]
    if "ingredients" in record:
        rows = [[ingredient["name"], f"{ingredient['weight']:.3f}"] for ingredient in record["ingredients"]]
        lines += ["", "## Ingredients", "", *markdown_table(["Checkpoint", "Weight"], rows)]
    if "stopped_at" in record:
        lines.append(f"\nThese are the weights of step {record['stopped_at']:,}.")
    if history:
        lines += ["", "## Stages"]
    else:
        lines.append("midtrain has no record of what these weights were trained on.")
    for stage in history:
        lines += stage_section(stage)
    if "readers" in record:
        header = ["Reader", "Computes the model as it was trained"]
        lines += ["", "## Serving", "", *markdown_table(header, sorted(record["readers"].items()))]
        lines += ["", "For the servers, that covers how their code reads the config and builds RoPE. None was started."]
    return "\n".join(lines) + "\n"


def merge_provenance(records: Sequence[CheckpointRecord]) -> CheckpointRecord:
    """Returns the `bases` and `history` of several records together, in order, with each entry once."""
    return {
        "bases": without_repeats(base for record in records for base in record.get("bases", [])),
        "history": without_repeats(stage for record in records for stage in history_so_far(record)),
    }


def without_repeats[Entry](entries: Iterable[Entry]) -> list[Entry]:
    return list({json.dumps(entry): entry for entry in entries}.values())
