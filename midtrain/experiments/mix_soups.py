"""The soups that stand for the mixes of a `fit_mix` with `method: merge`. Only their scores are stored."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from evals.measures.base import Measure, ScoreFiles
from evals.stats.metric import Metric
from midtrain.experiments.metrics import guarded_metrics
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.definitions import weights_key
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import CheckpointRef, Experiment
from recipes.schema.experiments import Target
from recipes.schema.fit_mix import FitMix
from recipes.schema.recipe import Recipe


@dataclass(frozen=True)
class MixSoup:
    """The mean of one seed's arms that stands for one mix."""

    label: str
    """Such as `mix3` or `mix3-seed2`."""
    shares: dict[CheckpointRef, float]
    """By arm, for those that have any."""
    folder: Path


def merging_experiments(workspace: Workspace) -> list[tuple[Experiment, FitMix]]:
    designs = ((experiment, experiment.settings.design) for experiment in workspace.runs.experiments.values())
    return [(experiment, design) for experiment, design in designs if isinstance(design, FitMix) and design.merges]


def mix_soups(workspace: Workspace, experiment: Experiment, design: FitMix) -> list[list[MixSoup]]:
    """Returns the soup of each of the design's mixes after the control, as [mixes][seeds]. It reads only the recipe."""
    (runs,) = experiment.runs.values()
    runs_by_seed = list(zip(*runs, strict=True))
    soups = []
    for mix in design.mixes()[1:]:
        shares = design.soup_shares(mix)
        of_mix = []
        for arms in runs_by_seed:
            label = f"{mix.label}-seed{arms[0].seed}" if len(runs_by_seed) > 1 else mix.label
            by_arm = {CheckpointRef(run.name): share for run, share in zip(arms, shares, strict=True) if share}
            of_mix.append(MixSoup(label, by_arm, workspace.layout.mix_soups(experiment.name) / label))
        soups.append(of_mix)
    return soups


def fitted_metrics(recipe: Recipe, design: FitMix) -> list[Target]:
    """Returns the metrics that a proposal goes by: those of the objective, and the guarded ones."""
    (objective,) = design.targets_for(design.mixes()[0], recipe)
    return [*objective.parts, *(guarded for guarded, _ in guarded_metrics(recipe))]


class SoupScores:
    """A read-only view of the soups' scores. It caches what it reads of the arms, so it serves one computation."""

    def __init__(self, scores: ScoreStore, design: FitMix) -> None:
        self.scores = scores
        self.design = design
        self._weights_key = cache(partial(weights_key, scores.lineage))

    @cached_property
    def measures(self) -> list[Measure]:
        """What a soup is scored on: only what the proposal goes by."""
        capabilities = self.scores.suite.capabilities
        return [
            measure
            for target in fitted_metrics(self.scores.recipe, self.design)
            for config, measure in capabilities[target.name].with_configs
            if config.metric_name == target.metric
        ]

    def results(self, soup: MixSoup) -> ScoreFiles:
        """The soup's score files, which are named by its ingredients' weights and their shares."""
        ingredients = [[self._weights_key(model), share] for model, share in soup.shares.items()]
        precision = self.scores.recipe.train.for_scoring().precision
        return ScoreFiles(soup.folder / "scores", {"soup": ingredients, "precision": precision})

    def is_scored(self, soup: MixSoup) -> bool:
        return not self.results(soup).missing(self.measures)

    def metric(self, soup: MixSoup, target: Target) -> Metric:
        """Returns a scored soup's value of one of the `fitted_metrics`."""
        return self.scores.suite.capabilities[target.name].metric(target.metric, self.results(soup))
