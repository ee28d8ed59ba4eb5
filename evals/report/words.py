"""Figures as the report and the terminal both write them."""

from evals.stats.mix_fit import is_trusted
from midtrain_common.files import Json


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def with_interval(found: Json, key: str) -> str:
    interval = found["interval"]
    return f"{found[key]:+.3f} " + (f"[{interval[0]:+.3f}, {interval[1]:+.3f}]" if interval else "[noise unknown]")


def fit_in_words(fit: Json) -> str:
    if fit.get("unused"):
        doubt = (
            " The fit explains under half of that and is left out: it is a guard that held, or a small part of the aim."
        )
    elif is_trusted(fit["held_out_error"], fit["spread"]):
        doubt = ""
    else:
        doubt = " The fit explains under half of that, so do not trust it: add runs, tokens or seeds."
    return (
        f"{fit['capability']} {fit['reading']}: off by {fit['held_out_error']:.4f} on runs left out of the fit, "
        f"against a spread of {fit['spread']:.4f} among the {fit['runs']} runs.{doubt}"
    )


def figures_of(results: Json) -> dict[str, float]:
    """A model's row in the table of scores."""
    row: dict[str, float] = {}
    for name, found in results["capabilities"].items():
        row |= {f"{name} {key.replace('_', ' ')}": found[key] for key in ("loss", "bits_per_byte") if key in found}
        for label, one in (found.get("tasks", {}) | found.get("commands", {})).items():
            row[f"{name} {label}"] = one["score"]
            row |= {f"{name} {label}, prompts cut": one["truncated"]} if one.get("truncated") else {}
        row |= {f"{name} pass@{found['pass_at_k']['k']}": found["pass_at_k"]["score"]} if "pass_at_k" in found else {}
        row |= {f"{name} probes": found["probes"]["accuracy"]} if "probes" in found else {}
    return row
