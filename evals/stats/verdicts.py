"""From gains and forgetting to `keep`, `drop` or `unclear`."""

import statistics
from collections.abc import Sequence

from evals.stats.intervals import Gains
from evals.stats.metric import Metric
from midtrain_common.files import Json

NOISE_UNKNOWN = "there is one seed, so noise is unknown"
ORDER_UNSCORED = "it has yet to be scored on shuffled words, which `run` and `submit` do"
ORDER_TOLERANCE = 0.05
"""Of what shuffling the words costs the control, the share by which it may cost an arm less.

A model that knows the text loses several nats to shuffling, and real data shifts that a little either way. One that
does not know it loses next to nothing, so there an arm must be shown to have learned some order.
"""


def evidence(readings: Sequence[Sequence[Metric]], gains: Gains, arm: int) -> Json:
    """Of one arm, counting the control as 0."""
    gain, margin = float(gains.gain[arm - 1]), None if gains.margin is None else float(gains.margin[arm - 1])
    by_seed = [[one.value for one in readings[number]] for number in (arm, 0)]
    return {
        "value": statistics.fmean(by_seed[0]),
        "control": statistics.fmean(by_seed[1]),
        "by_seed": by_seed[0],
        "control_by_seed": by_seed[1],
        "gain": gain,
        "interval": None if margin is None else [gain - margin, gain + margin],
        "seed_sd": gains.seed_sd,
        "item_se": float(gains.item_se[arm - 1]) if readings[0][0].has_items else None,
    }


def as_forgetting(found: Json, tolerance: float) -> Json:
    interval = found["interval"] and [-found["interval"][1], -found["interval"][0]]
    rest = {key: value for key, value in found.items() if key != "gain"}
    return rest | {"forgetting": -found["gain"], "interval": interval, "tolerance": tolerance}


def label(one: Json) -> str:
    return f"{one['capability']} {one['reading']}"


def is_gain_shown(target: Json, min_gain: float) -> bool:
    return bool(target["interval"][0] > min_gain)


def may_be_word_frequencies(target: Json) -> bool:
    """Whether the arm gains about as much on the target's items with their words shuffled, as word salad makes it."""
    order = target.get("word_order")
    return bool(order and order["interval"][0] <= -ORDER_TOLERANCE * max(order["control"], 0))


def is_like_salad(verdict: Json) -> bool:
    """Whether an arm's verdict rests on a gain that word salad would give too."""
    return verdict["verdict"] == "unclear" and any(map(may_be_word_frequencies, verdict["targets"]))


def decide(targets: list[Json], guards: list[Json], min_gain: float) -> tuple[str, list[str]]:
    """Kept only if a gain is shown, word order included, no target is shown to suffer, and every guard to hold."""
    if any(one["interval"] is None for one in targets):
        return "unclear", [NOISE_UNKNOWN]
    against = [f"it makes {label(one)} worse" for one in targets if one["interval"][1] < 0]
    against += [
        f"it forgets more {label(one)} than the guard allows" for one in guards if one["interval"][0] > one["tolerance"]
    ]
    if against or all(one["interval"][1] < min_gain for one in targets):
        return "drop", against or [f"no gain reaches min_gain, {min_gain:g}"]
    gains = [one for one in targets if is_gain_shown(one, min_gain)]
    shown = [f"it improves {label(one)}" for one in gains if not may_be_word_frequencies(one)]
    unearned = [f"its gain in {label(one)} may be as large on shuffled words, as with word salad" for one in gains]
    doubts = [
        f"it may forget more {label(one)} than the guard allows"
        for one in guards
        if one["interval"][1] > one["tolerance"]
    ]
    if shown and not doubts:
        return "keep", shown
    return "unclear", [*(shown or unearned or ["no gain stands out from the noise"]), *doubts]


def across_bases(by_base: dict[str, Json]) -> Json:
    """The first base's evidence, under a verdict that all must share."""
    first = next(iter(by_base.values()))
    if len(by_base) == 1:
        return first
    agree = len({one["verdict"] for one in by_base.values()}) == 1
    each = ", ".join(f"{one['verdict']} from {base}" for base, one in by_base.items())
    overall = {} if agree else {"verdict": "unclear", "reasons": [f"the bases disagree: {each}"]}
    return first | overall | {"bases_agree": agree, "by_base": by_base}
