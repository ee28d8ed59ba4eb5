"""Printing the cosines between an integration test's sources."""

from collections.abc import Mapping

from evals.report.words import with_interval
from evals.stats.records import Conflicts, SourcePair
from midtrain.console import echo, show_table


def cosine_cell(pair: SourcePair) -> str:
    return f"{'*' if pair.conflict else ''}{pair.cosine:+.2f}"


def show_conflicts(experiment: str, by_model: Mapping[str, Conflicts]) -> None:
    """Prints for each starting model the matrix of cosines, and then the pairs that are shown to conflict."""
    for model, conflicts in by_model.items():
        rows = [
            [source, *(cosine_cell(pair) if pair else f"({own:+.2f})" for pair in pairs.values())]
            for (source, pairs), own in zip(conflicts.matrix().items(), conflicts.repeatability.values(), strict=True)
        ]
        title = f"{experiment}: gradient cosines at '{model}' (in brackets, between two halves of one source)"
        show_table(title, ["", *conflicts.repeatability], rows)
        for pair in conflicts.conflicting:
            first, second = pair.sources
            echo(f"* '{first}' and '{second}' conflict: {with_interval(pair.cosine, pair.interval)}")
        if not conflicts.conflicting:
            echo("No pair is shown to conflict.")
