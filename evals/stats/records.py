"""The typed contents of the files that hold decisions: verdicts, conflicts, fits, probes and guards.

Field names are the files' keys. A field that is at its default is not written.
"""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict

from midtrain_common.files import Json

Outcome = Literal["keep", "drop", "unclear"]
Interval = tuple[float, float]
"""The lower and upper end of a 95% confidence interval."""


class Record(BaseModel):
    """An immutable value that is stored as a JSON object."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_json(self) -> Json:
        return self.model_dump(exclude_defaults=True)


class NamedMetric(Record):
    """A record about one metric of one capability."""

    capability: str
    reading: str
    """The metric's name, such as `loss` or `score`."""

    @property
    def label(self) -> str:
        return f"{self.capability} {self.reading}"


class ArmAndControl(Record):
    """A metric's value in an arm and in the control, as a mean over seeds and for each seed."""

    value: float
    control: float
    by_seed: list[float]
    control_by_seed: list[float]


class Gain(ArmAndControl):
    """How much better an arm is than the control in one metric."""

    gain: float
    """Above zero is better, so for a loss it is a fall."""
    interval: Interval | None
    """None with one seed."""
    seed_sd: float | None
    """The standard deviation of one run's value between seeds, pooled across arms. None with one seed."""
    item_se: float | None
    """The gain's standard error from the choice of items. None if a task or command gave only its total."""


class TargetGain(Gain, NamedMetric):
    """An arm's gain in a metric that it should improve."""

    word_order: Gain | None = None
    """For a winner's loss: how much more shuffling the items' words costs the arm than it costs the control."""


class Forgetting(ArmAndControl, NamedMetric):
    """How much worse an arm is than the control in a guarded metric. Noise is described as in `Gain`."""

    interval: Interval | None
    seed_sd: float | None
    item_se: float | None
    forgetting: float
    """Above zero is worse."""
    tolerance: float


class BaseVerdict(Record):
    """The verdict on an arm that was trained from one base model, with its evidence."""

    verdict: Outcome
    reasons: list[str]
    targets: list[TargetGain]
    guards: list[Forgetting]
    contamination: list[str]
    """Sentences on benchmark text that the arm's sources held or may hold."""


class Verdict(BaseVerdict):
    """The verdict on an arm over all bases: one entry of `verdicts.json`. The evidence is from the first base."""

    bases_agree: bool | None = None
    """None with one base."""
    by_base: dict[str, BaseVerdict] = {}
    data: str | None = None
    """The source or bucket under test, in a microanneal or a sweep."""
    start: str | None = None
    """In a sweep, where the arm branches from its parent stage, such as `20%`."""
    share: float | None = None
    """The share of the arm's tokens that `data` has."""
    seeds: list[int]
    against: str
    """The control's label."""
    judged_after: str | None
    """The last probe that the arms went through before they were scored."""


class SourcePair(Record):
    """The cosine between two sources' mean gradients."""

    sources: tuple[str, str]
    cosine: float
    interval: Interval
    """It holds for all pairs together."""
    conflict: bool
    """Whether the whole interval is below zero: a small step down one source's gradient raises the other's loss."""


class Conflicts(Record):
    """The gradients of an integration test's sources at one model: an entry under `models` in `conflicts.json`."""

    key: str
    """A digest of the model, the sources and the settings that it was measured with."""
    sequences: int
    """Of each source."""
    repeatability: dict[str, float]
    """By source, the cosine between the gradients of two halves of its batches. Near zero, they are mostly noise."""
    pairs: list[SourcePair]

    @property
    def conflicting(self) -> list[SourcePair]:
        """The pairs that are shown to conflict, the worst first."""
        return sorted((pair for pair in self.pairs if pair.conflict), key=lambda pair: pair.cosine)

    def matrix(self) -> dict[str, dict[str, SourcePair | None]]:
        """Returns each source's pair with each source, and None with itself."""
        by_sources = {frozenset(pair.sources): pair for pair in self.pairs}
        names = self.repeatability
        return {row: {column: by_sources.get(frozenset((row, column))) for column in names} for row in names}


class FitQuality(NamedMetric):
    """How well the regression of one metric on the mixture weights predicts runs that it was not fitted to."""

    runs: int
    held_out_error: float
    """The root mean square of the leave-one-out errors."""
    spread: float
    """The metric's standard deviation across the runs."""
    unused: bool = False
    """Whether the fit is not trusted, and the proposal could do without it."""


class Proposal(Record):
    """The result of a `fit_mix` experiment: `fit.json`."""

    by: str
    """The metric that was optimized, `loss` or `score`."""
    for_tokens: int
    dropped: list[str]
    """Candidates that get no weight because of their verdict in the `screened_by` microanneal."""
    salad: list[str] = []
    """Candidates that get no weight because they hold word salad."""
    fits: list[FitQuality]
    mix: dict[str, float] | None
    """The proposed shares by source or bucket. If it is None, `reason` says why and the later fields are None."""
    reason: str | None = None
    uniform: dict[str, float] | None = None
    """The shares of the uniform mix."""
    predicted_gain_over_uniform: float | None = None
    at_their_limit: list[str] | None = None
    """Candidates whose share is the largest that `max_epochs` allows, or the largest that was tried."""
    method: Literal["train", "merge"] = "train"
    """With `merge`, the fits' runs are soups, all but the control."""

    @property
    def caveats(self) -> list[str]:
        """Sentences on what the fits' errors do not show."""
        on_soups = (
            "Soups stood in for the runs, and those errors leave out how far a soup is from its trained mix. "
            "An integration test shows what the mix gains and forgets."
        )
        return [on_soups] if self.method == "merge" else []


class ProbeResult(Record):
    """What a probe measured for one model: one entry under `models` in `probe.json`."""

    target_loss: float | None
    """The loss on the SFT data's held-out answers, after tuning."""
    anchor_loss: float | None
    """The loss on the anchor's held-out text, after tuning."""
    anchor_loss_before: float | None
    gradient_cosine: float | None
    """The cosine between the gradients on the SFT data and on the anchor, before tuning."""
    pass_at_k: dict[str, Json]
    """By capability, its `pass_at_k` entry of the tuned model's `evals.json`."""
    kind: str = "SFT"
    figures: dict[str, float | None] = {}
    """What only this kind of probe measures, such as `preference_accuracy`."""
    curves: dict[str, list[float]] = {}
    """For RLVR: the `reward`, `length` and `entropy` of each step."""
    control: str | None = None
    """For one of a probe's controls, its label."""

    @property
    def columns(self) -> dict[str, float | None]:
        """Its figures by their headings in a table."""
        forgetting = {"anchor loss": self.anchor_loss, "anchor loss before": self.anchor_loss_before}
        if self.kind == "SFT":
            return {"target loss": self.target_loss, **forgetting, "gradient cosine before": self.gradient_cosine}
        return {name.replace("_", " "): value for name, value in self.figures.items()} | forgetting


class GuardCheck(NamedMetric):
    """How much a run forgot in one guarded metric, against the model that it began from: one entry of `guards.json`."""

    against: str
    forgetting: float
    tolerance: float
    holds: bool


@dataclass(frozen=True)
class SavedDecisions:
    """All decisions that a workdir holds, for display."""

    verdicts: dict[str, dict[str, Verdict]]
    """By experiment, and then by the arm's label."""
    proposals: dict[str, Proposal]
    """By experiment."""
    probes: dict[str, dict[str, ProbeResult]]
    """By probe, and then by the model that was tuned."""
    guards: dict[str, list[GuardCheck]]
    """By run. Arms are left out, because their verdicts have their guards."""
    conflicts: dict[str, dict[str, Conflicts]] = field(default_factory=dict)
    """By integration test, and then by the model that its arms start from."""
