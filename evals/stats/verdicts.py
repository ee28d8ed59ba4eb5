"""The rule that turns an arm's gains and forgetting into `keep`, `drop` or `unclear`."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from evals.stats.intervals import Gains
from evals.stats.metric import Metric
from evals.stats.records import BaseVerdict, Forgetting, Gain, Outcome, TargetGain

ORDER_TOLERANCE = 0.05
"""Shuffling the items' words may cost an arm less than it costs the control, by this share of the control's cost.

A model that knows the text loses several nats to shuffling, and real data shifts that a little either way. One that
does not know it loses next to nothing, so there an arm must be shown to have learned some word order.
"""


class Ruling(NamedTuple):
    """An outcome, with its reasons as clauses for the user."""

    verdict: Outcome
    reasons: list[str]


def gain_of_arm(metrics: Sequence[Sequence[Metric]], gains: Gains, arm: int) -> Gain:
    """Returns one arm's part of a comparison. `metrics` is [arms][seeds], and arm 0 is the control."""
    gain = float(gains.gain[arm - 1])
    interval = None
    if gains.margin is not None:
        margin = float(gains.margin[arm - 1])
        interval = (gain - margin, gain + margin)
    by_seed = [metric.value for metric in metrics[arm]]
    control_by_seed = [metric.value for metric in metrics[0]]
    return Gain(
        value=statistics.fmean(by_seed),
        control=statistics.fmean(control_by_seed),
        by_seed=by_seed,
        control_by_seed=control_by_seed,
        gain=gain,
        interval=interval,
        seed_sd=gains.seed_sd,
        item_se=float(gains.item_se[arm - 1]) if metrics[0][0].has_items else None,
    )


def as_forgetting(gain: TargetGain, tolerance: float) -> Forgetting:
    """Returns a gain in a guarded metric with its sign reversed."""
    interval = (-gain.interval[1], -gain.interval[0]) if gain.interval else None
    unchanged = gain.model_dump(exclude={"gain", "interval", "word_order"})
    return Forgetting(**unchanged, interval=interval, forgetting=-gain.gain, tolerance=tolerance)


def is_shown_above(estimate: Gain | Forgetting, threshold: float) -> bool:
    """Whether the estimate's whole interval lies above the threshold."""
    return estimate.interval is not None and estimate.interval[0] > threshold


def is_shown_below(estimate: Gain | Forgetting, threshold: float) -> bool:
    """Whether the estimate's whole interval lies below the threshold."""
    return estimate.interval is not None and estimate.interval[1] < threshold


def is_shown_to_hold(guard: Forgetting) -> bool:
    """Whether the forgetting's whole interval is within the guard's tolerance."""
    return guard.interval is not None and guard.interval[1] <= guard.tolerance


def may_be_word_frequencies(target: TargetGain) -> bool:
    """Whether the arm may gain as much on the target's items with their words shuffled, as after word salad."""
    if target.word_order is None:
        return False
    return not is_shown_above(target.word_order, -ORDER_TOLERANCE * max(target.word_order.control, 0))


def is_like_salad(verdict: BaseVerdict) -> bool:
    """Whether an arm is `unclear` with a gain that word salad would give too."""
    return verdict.verdict == "unclear" and any(map(may_be_word_frequencies, verdict.targets))


def decide(targets: Sequence[TargetGain], guards: Sequence[Forgetting], min_gain: float) -> Ruling:
    """Returns the ruling on one arm.

    It is `keep` only if a gain is shown that depends on word order, no target is shown to suffer, and every guard is
    shown to hold.
    """
    if any(target.interval is None for target in targets):
        return Ruling("unclear", ["there is one seed, so noise is unknown"])

    harms = [f"it makes {target.label} worse" for target in targets if is_shown_below(target, 0)]
    for guard in guards:
        if is_shown_above(guard, guard.tolerance):
            harms.append(f"it forgets more {guard.label} than the guard allows")
    if harms:
        return Ruling("drop", harms)
    if all(is_shown_below(target, min_gain) for target in targets):
        return Ruling("drop", [f"no gain reaches min_gain, {min_gain:g}"])

    gains = [target for target in targets if is_shown_above(target, min_gain)]
    merits = [f"it improves {target.label}" for target in gains if not may_be_word_frequencies(target)]
    doubts = [
        f"it may forget more {guard.label} than the guard allows" for guard in guards if not is_shown_to_hold(guard)
    ]
    if merits:
        return Ruling("unclear" if doubts else "keep", merits + doubts)
    if gains:
        like_salad = [
            f"its gain in {target.label} may be as large on shuffled words, as with word salad" for target in gains
        ]
        return Ruling("unclear", like_salad + doubts)
    return Ruling("unclear", ["no gain stands out from the noise", *doubts])


def across_bases(by_base: dict[str, BaseVerdict]) -> Ruling:
    """Returns the first base's ruling if all bases have the same outcome, and otherwise `unclear`."""
    first = next(iter(by_base.values()))
    if all(other.verdict == first.verdict for other in by_base.values()):
        return Ruling(first.verdict, first.reasons)
    outcomes = ", ".join(f"{verdict.verdict} from {base}" for base, verdict in by_base.items())
    return Ruling("unclear", [f"the bases disagree: {outcomes}"])
