"""Numbers and sentences that the report and the terminal format alike."""

from evals.stats.mix_fit import is_trusted
from evals.stats.records import FitQuality, Interval


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def with_interval(value: float, interval: Interval | None) -> str:
    """Returns a difference with its confidence interval, as in "+0.120 [+0.080, +0.160]"."""
    if not interval:
        return f"{value:+.3f} [noise unknown]"
    low, high = interval
    return f"{value:+.3f} [{low:+.3f}, {high:+.3f}]"


def fit_in_words(fit: FitQuality) -> str:
    """Returns a sentence on how well a mixture regression predicts, and a second if it is not to be trusted."""
    quality = (
        f"{fit.label}: off by {fit.held_out_error:.4f} on runs left out of the fit, "
        f"against a spread of {fit.spread:.4f} among the {fit.runs} runs."
    )
    if fit.unused:
        return (
            f"{quality} The fit explains under half of that and is left out: it is a guard that held, or a small part "
            "of the aim."
        )
    if not is_trusted(fit.held_out_error, fit.spread):
        return f"{quality} The fit explains under half of that, so do not trust it: add runs, tokens or seeds."
    return quality
