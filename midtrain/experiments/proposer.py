"""Finding the best allowed mix from the runs of a `fit_mix` experiment."""

import statistics

import numpy as np

from data_prep.loader.mixture import by_source
from data_prep.shards.dataset import TokenizedDataset
from evals.stats import mix_fit
from evals.stats.mix_fit import Fit
from evals.stats.records import FitQuality, Proposal
from midtrain.experiments.metrics import MetricReader, guarded_metrics
from midtrain.experiments.mix_soups import SoupScores, mix_soups
from midtrain.experiments.word_salad import SaladSources
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.lineage import source_key
from recipes.expand.runs import Experiment
from recipes.schema.experiments import Target, mix_with_anchor
from recipes.schema.fit_mix import UNIFORM, FitMix
from recipes.schema.mix import MixPoint

TOO_LITTLE_DATA = "the sources cannot fill for_tokens within their max_epochs, with the anchor at min_anchor or more"
BREAKS_A_GUARD = "every mix that the sources can fill is predicted to break a guard"
SEARCH_STARTS = 8
"""The optimizer starts from this many of the mixes that were tried."""
SHARE_PRECISION = 1e-5

Bounds = list[tuple[float, float]]
"""The smallest and largest share of the anchor, and then of each candidate."""


def dispensable_fits(
    fits: dict[Target, Fit], objective: dict[Target, float], floors: dict[Target, float]
) -> set[Target]:
    """Returns the untrusted fits that a proposal can do without. A metric that no mix moves gives one: it is all noise.

    A guard can be left out if it holds in every run, and a part of the objective if the trusted fits alone predict
    the whole objective.
    """
    needed = {metric for metric, floor in floors.items() if fits[metric].values.min() < floor}
    if not mix_fit.trusted_fits_suffice([(fits[metric], weight) for metric, weight in objective.items()]):
        needed.update(objective)
    return {metric for metric, fit in fits.items() if not fit.trusted} - needed


class Proposer:
    """Fits each metric to the mixture weights of the runs, and maximizes the fitted objective within the limits."""

    def __init__(self, scores: ScoreStore, experiment: Experiment, design: FitMix, salad_sources: SaladSources) -> None:
        self.lineage = scores.lineage
        self.workspace = scores.workspace
        self.recipe = scores.recipe
        self.reader = MetricReader(scores)
        self.experiment = experiment
        self.design = design
        self.salad_sources = salad_sources
        (self.runs,) = experiment.runs.values()
        self.mixes = design.mixes()
        (self.target,) = design.targets_for(experiment.arms[0], self.recipe)
        self.soup_scores = SoupScores(scores, design)
        shares = np.array([[mix.candidate_shares[name] for name in design.candidates] for mix in self.mixes])
        self.weights = np.column_stack([1 - shares.sum(1), shares])
        """[mixes, 1 + candidates], with the anchor's share first."""

    def _salad_candidates(self) -> set[str]:
        """Returns the candidates that are word salad, or are a bucket with some in it."""
        control_mix = self.lineage.recipe_mix(self.runs[0][0])
        candidates = self.design.candidates
        return {name for name in candidates if self.salad_sources.among(self.recipe.members([name]), control_mix)}

    def propose(self, dropped: set[str]) -> Proposal:
        """Returns the best mix without the `dropped` candidates and without word salad, or why there is none."""
        objective = self._objective()
        tolerances = dict(guarded_metrics(self.recipe))
        fits = {metric: mix_fit.fit(self.weights, self._values(metric)) for metric in objective | tolerances}
        # A guard is relative to the control, which is mix 0.
        floors = {metric: fits[metric].values[0] - tolerance for metric, tolerance in tolerances.items()}
        unused = dispensable_fits(fits, objective, floors)
        salad = self._salad_candidates()
        qualities = [
            FitQuality(
                capability=metric.name,
                reading=metric.metric,
                runs=len(fit.values),
                held_out_error=fit.held_out_error,
                spread=fit.spread,
                unused=metric in unused,
            )
            for metric, fit in fits.items()
        ]
        without_mix = Proposal(
            by=self.target.metric,
            for_tokens=self.design.for_tokens,
            dropped=sorted(dropped),
            salad=sorted(salad),
            fits=qualities,
            mix=None,
            method=self.design.method,
        )

        bounds = self._bounds(dropped | salad)
        min_anchor, max_anchor = bounds[0]
        if min_anchor > max_anchor or sum(high for _, high in bounds) < 1:
            return without_mix.model_copy(update={"reason": TOO_LITTLE_DATA})
        untrusted = [
            f"{metric.name} {metric.metric}" for metric, fit in fits.items() if not fit.trusted and metric not in unused
        ]
        if untrusted:
            reason = f"the fit of {', '.join(untrusted)} is not to be trusted, so no mix is proposed"
            return without_mix.model_copy(update={"reason": reason})
        objective_fits = [(fits[metric], weight) for metric, weight in objective.items() if metric not in unused]
        guard_fits = [(fits[metric], floor) for metric, floor in floors.items() if metric not in unused]
        best = mix_fit.best_mix(objective_fits, guard_fits, bounds, self.weights[:SEARCH_STARTS])
        if best is None:
            return without_mix.model_copy(update={"reason": BREAKS_A_GUARD})
        return self._with_mix(without_mix, best, objective_fits, bounds)

    def _with_mix(
        self, proposal: Proposal, best: np.ndarray, objective_fits: list[tuple[Fit, float]], bounds: Bounds
    ) -> Proposal:
        """Returns the proposal with the weights `best`, [1 + candidates], as its mix."""
        candidates = self.design.candidates
        shares = dict(zip(candidates, best[1:].clip(min=0).round(6).tolist(), strict=True))
        (mix,) = mix_with_anchor(self.design.anchor, shares)
        uniform_number = [tried.label for tried in self.mixes].index(UNIFORM)
        uniform = self.weights[uniform_number]
        at_their_limit = [
            name
            for name, (_, high) in zip(candidates, bounds[1:], strict=True)
            if high > SHARE_PRECISION and high - shares[name] < SHARE_PRECISION
        ]
        gain = sum(weight * float(fit(best) - fit(uniform)) for fit, weight in objective_fits)
        return proposal.model_copy(
            update={
                "mix": {name: round(share, 6) for name, share in mix.weights.items()},
                "uniform": self.mixes[uniform_number].mix[0].weights,
                "predicted_gain_over_uniform": gain,
                "at_their_limit": at_their_limit,
            }
        )

    def _objective(self) -> dict[Target, float]:
        """Returns the metric of each capability in the objective, with weights that sum to one."""
        total = sum(self.target.weights.values())
        return {part: weight / total for part, weight in self.target.parts.items()}

    def _values(self, target: Target) -> np.ndarray:
        """Returns each mix's mean over its seeds, [mixes], negated if lower is better."""
        metrics = self.reader.of_arms(self.experiment, self.runs, target)
        if self.design.merges:
            # The control is the one mix that is also an arm.
            soups = mix_soups(self.workspace, self.experiment, self.design)
            metrics[1:] = [[self.soup_scores.metric(soup, target) for soup in seeds] for seeds in soups]
        means = np.array([statistics.fmean(metric.value for metric in seeds) for seeds in metrics])
        return means if metrics[0][0].higher_is_better else -means

    def _bounds(self, left_out: set[str]) -> Bounds:
        """Returns the allowed shares. No candidate gets more than was tried, because the fit knows nothing there."""
        bounds = [(self.design.min_anchor, min(self._largest_share(self.design.anchor), 1.0))]
        for name, largest_tried in zip(self.design.candidates, self.weights.max(0)[1:].tolist(), strict=True):
            high = 0.0 if name in left_out else min(largest_tried, self._largest_share({name: 1}))
            bounds.append((0.0, high))
        return bounds

    def _largest_share(self, weights: dict[str, float]) -> float:
        """Returns the largest share of `for_tokens` that a mix of sources can fill within their `max_epochs`.

        What the parent model's stages have read of the sources counts against those epochs.
        """
        recipe = self.recipe
        control_runs = self.runs[0]
        settings = control_runs[0].settings
        shards = {name: self.workspace.shards(name) for name in recipe.members(list(weights))}
        tokens = {name: TokenizedDataset(folder).tokens for name, folder in shards.items()}
        (mix,) = by_source([MixPoint(0, weights)], recipe.buckets, tokens)
        parent_states = [self.lineage.progress(run.parent) for run in control_runs]
        # The run rounds up to whole steps, and the mixture strays a few sequences from its weights.
        run_tokens = self.design.for_tokens + settings.batch_tokens
        slack = (2 + len(recipe.sources) / 2) * settings.seq_len
        limits = []
        for name, share in mix.weights.items():
            key = source_key(shards[name])
            already_read = max((states[key].tokens for states in parent_states if key in states), default=0)
            available = recipe.sources[name].max_epochs * tokens[name] - already_read - slack
            limits.append(available / share / run_tokens - SHARE_PRECISION)
        return max(min(limits), 0.0)
