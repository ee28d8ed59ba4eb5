"""The table of `midtrain compare`."""

from evals.comparison import ComparedMeasure, Comparison
from midtrain.console import echo, show_table


def cells(measure: ComparedMeasure) -> list[str]:
    interval = measure["interval"]
    return [
        measure["name"],
        f"{measure['a']:.4f}",
        f"{measure['b']:.4f}",
        f"{measure['difference']:+.4f}",
        f"{interval[0]:+.4f} to {interval[1]:+.4f}" if interval else "unknown",
        (measure["better"] or "").upper() if measure["paired"] else "not paired",
    ]


def show_comparison(comparison: Comparison) -> None:
    title = f"A is {comparison['a']}, and B is {comparison['b']}"
    show_table(title, ["measure", "A", "B", "B - A", "95% interval", "better"], map(cells, comparison["measures"]))
    names_by_note: dict[str, list[str]] = {}
    for measure in comparison["measures"]:
        if measure["note"]:
            names_by_note.setdefault(measure["note"], []).append(measure["name"])
    for note, names in names_by_note.items():
        echo(f"Not paired ({note}): {', '.join(names)}.")
    if names_by_note:
        echo("Such a difference comes from the measurements too. `midtrain eval` of the other's folder pairs them.")
    for note in comparison["notes"]:
        echo(note)
