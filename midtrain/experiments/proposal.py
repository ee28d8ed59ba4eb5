"""From a `fit_mix` experiment's runs to a mix, written as a recipe to review."""

import io
import statistics
from datetime import datetime
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from data_prep.loader.mixture import by_source
from data_prep.shards.dataset import TokenizedDataset
from evals.report.words import fit_in_words
from evals.stats import mix_fit
from midtrain.experiments.judge import Judge
from midtrain.workdir.lineage import source_key
from midtrain_common.files import Json
from midtrain_common.private_files import write_recipe
from recipes.expand.arms import UNIFORM, beside_anchor
from recipes.expand.runs import Experiment
from recipes.expand.targets import targets_of
from recipes.schema.experiments import FitMix
from recipes.schema.mix import MixPoint

TOO_LITTLE = "the sources cannot fill for_tokens within their max_epochs, with the anchor at min_anchor or more"
FORGETS = "every mix that the sources can fill is predicted to break a guard"
UNTRUSTED = "the fit of {} is not to be trusted, so no mix is proposed"
Key = tuple[str, str]
"""A capability and one of its readings."""


class Proposer:
    def __init__(self, judge: Judge, experiment: Experiment, design: FitMix) -> None:
        self.judge, self.experiment, self.design = judge, experiment, design
        (self.runs,) = experiment.runs.values()
        shares = np.array([[arm.facts["weights"][name] for name in design.candidates] for arm in experiment.arms])
        self.weights = np.column_stack([1 - shares.sum(1), shares])
        """By run: the anchor's, then the candidates'."""

    def _values(self, capability: str, reading: str) -> np.ndarray:
        """By run, over its seeds, and turned so that higher is better."""
        found = self.judge.readings(self.experiment, self.runs, capability, reading)
        sign = 1 if found[0][0].higher_is_better else -1
        return np.array([sign * statistics.fmean(one.value for one in seeds) for seeds in found])

    def _most(self, weights: dict[str, float]) -> float:
        """The largest share of the full run that these sources can fill, after what the lineage has read."""
        workspace, recipe, settings = self.judge.workspace, self.judge.recipe, self.runs[0][0].settings
        shards = {name: workspace.shards(name) for name in recipe.members(list(weights))}
        tokens = {name: TokenizedDataset(folder).tokens for name, folder in shards.items()}
        (split,), limits = by_source([MixPoint(0, weights)], recipe.buckets, tokens), []
        histories = [self.judge.evaluator.lineage.progress(step.parent) for step in self.runs[0]]
        # The run rounds up to whole steps, and the mixture strays a few sequences from its weights.
        total, slack = self.design.for_tokens + settings.batch_tokens, (2 + len(recipe.sources) / 2) * settings.seq_len
        for name, share in split.weights.items():
            read = max((one[key].tokens for one in histories if (key := source_key(shards[name])) in one), default=0)
            limits.append((recipe.sources[name].max_epochs * tokens[name] - read - slack) / share / total - 1e-5)
        return max(min(limits), 0.0)

    def _bounds(self, left_out: set[str]) -> list[tuple[float, float]]:
        """No weight goes beyond those that were tried, where the fit knows nothing."""
        tried = zip(self.design.candidates, self.weights.max(0)[1:].tolist(), strict=True)
        own = [(0.0, 0.0 if name in left_out else min(most, self._most({name: 1}))) for name, most in tried]
        return [(self.design.min_anchor, min(self._most(self.design.anchor), 1.0)), *own]

    def propose(self, dropped: set[str]) -> Json:
        design, recipe = self.design, self.judge.recipe
        names = targets_of(recipe, self.experiment, self.experiment.arms[0])
        shares = np.array([design.objective.get(name, 1.0) for name in names])
        objective: dict[Key, float] = {
            (name, design.by): share for name, share in zip(names, shares / shares.sum(), strict=True)
        }
        guards = {(name, reading): tolerance for name, reading, tolerance in self.judge.guarded()}
        fits = {key: mix_fit.fit(self.weights, self._values(*key)) for key in objective | guards}
        floors = {key: fits[key].values[0] - tolerance for key, tolerance in guards.items()}
        unused = dispensable(fits, objective, floors)
        salad = {name for name in design.candidates if self.judge.salad.salad_among(recipe.members([name]))}
        found: Json = {
            "by": design.by,
            "for_tokens": design.for_tokens,
            "dropped": sorted(dropped),
            **({"salad": sorted(salad)} if salad else {}),
            "fits": [quality(*key, fit) | ({"unused": True} if key in unused else {}) for key, fit in fits.items()],
        }
        bounds = self._bounds(dropped | salad)
        if bounds[0][0] > bounds[0][1] or sum(most for _, most in bounds) < 1:
            return found | {"mix": None, "reason": TOO_LITTLE}
        if untrusted := [" ".join(key) for key, fit in fits.items() if not fit.trusted and key not in unused]:
            return found | {"mix": None, "reason": UNTRUSTED.format(", ".join(untrusted))}
        aims = [(fits[key], share) for key, share in objective.items() if key not in unused]
        limits = [(fits[key], floor) for key, floor in floors.items() if key not in unused]
        if (best := mix_fit.best_mix(aims, limits, bounds, self.weights[:8])) is None:
            return found | {"mix": None, "reason": FORGETS}
        chosen = dict(zip(design.candidates, best[1:].clip(min=0).round(6).tolist(), strict=True))
        uniform = self.weights[[arm.label for arm in self.experiment.arms].index(UNIFORM)]
        return found | {
            "mix": {name: round(weight, 6) for name, weight in beside_anchor(design.anchor, chosen)[0].weights.items()},
            "uniform": beside_anchor(design.anchor, dict(zip(design.candidates, uniform[1:].tolist(), strict=True)))[
                0
            ].weights,
            "predicted_gain_over_uniform": sum(share * float(fit(best) - fit(uniform)) for fit, share in aims),
            "at_their_limit": [
                name for name, (_, most) in zip(chosen, bounds[1:], strict=True) if most - chosen[name] < 1e-5 < most
            ],
        }


def dispensable(fits: dict[Key, mix_fit.Fit], objective: dict[Key, float], floors: dict[Key, float]) -> set[Key]:
    """The untrusted fits that a proposal can do without. A reading that no mix moves gives one: it is all noise.

    A guard must hold in every run, and the objective must be predicted by its trusted fits alone.
    """
    needed = {key for key, floor in floors.items() if fits[key].values.min() < floor}
    if not mix_fit.trusted_fits_suffice([(fits[key], share) for key, share in objective.items()]):
        needed.update(objective)
    return {key for key, fit in fits.items() if not fit.trusted} - needed


def quality(capability: str, reading: str, fit: mix_fit.Fit) -> Json:
    figures = {"runs": len(fit.values), "held_out_error": fit.held_out_error, "spread": fit.spread}
    return {"capability": capability, "reading": reading, **figures}


def set_aside(path: Path) -> None:
    """It may have been edited, so it is kept."""
    if path.is_file():
        path.rename(path.with_stem(f"{path.stem}-before-{datetime.now():%Y%m%d-%H%M%S-%f}"))


def write_proposal(path: Path, written: Json, name: str, design: FitMix, found: Json) -> None:
    """The whole recipe, with one more stage."""
    own = {
        key: value for key, value in written["stages"][name].items() if key not in ("fit_mix", "judge_after", "seeds")
    }
    own |= {"from": own["from"][0]} if isinstance(own.get("from"), list) else {}
    stages = written["stages"] | {f"{name}-mix": own | {"tokens": design.for_tokens, "mix": found["mix"]}}
    notes = [
        f"Proposed by '{name}'. Review the last stage, '{name}-mix', before you run it.",
        *map(fit_in_words, found["fits"]),
    ]
    text, yaml = io.StringIO(), YAML(typ="safe")
    yaml.sort_base_mapping_type_on_output, yaml.width = False, 120  # type: ignore[assignment]
    text.writelines(f"# {note}\n" for note in notes)
    yaml.dump({key: value for key, value in written.items() if key != "stages"} | {"stages": stages}, text)
    if path.is_file() and path.read_bytes() != text.getvalue().encode():
        set_aside(path)
    write_recipe(path, text.getvalue().encode(), written)
