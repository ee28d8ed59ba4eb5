"""The nodes that score the soups of a `fit_mix` with `method: merge`."""

from collections.abc import Callable, Iterator
from functools import cache

from evals.harness.journal import remove_finished_journals
from evals.measures.base import HarnessMeasure
from evals.measures.kinds import configs_by_kind
from evals.score_files import scoring_progress
from megatron_ext.checkpoint.identify import refuse_damaged
from megatron_ext.job_specs import SoupSpec
from midtrain.experiments.mix_soups import MixSoup, SoupScores, fitted_metrics, merging_experiments, mix_soups
from midtrain.graph.names import CHECK, export_of
from midtrain.graph.node import Description, Node, Resources, RunContext
from midtrain.graph.scope import Scope
from midtrain.scoring.evaluator import EXPORT_PREFIX, Evaluator, refuse_changed
from midtrain.workdir.run_state import is_finished
from midtrain_common.errors import MidtrainError
from midtrain_common.files import remove_folder
from recipes.expand.runs import CheckpointRef, Experiment
from recipes.schema.fit_mix import FitMix


class MixSoupNode(Node):
    """Scores the soup that stands for one mix, from the arms' exports. It leaves no model on disk."""

    AFFECTS_REPORT = True

    def __init__(
        self,
        scope: Scope,
        experiment: Experiment,
        design: FitMix,
        soup: MixSoup,
        verify: Callable[[CheckpointRef], None],
    ) -> None:
        """`verify` refuses an arm whose export is damaged."""
        needs = [CHECK, *(export_of(model.name) for model in soup.shares)]
        resources = Resources(scope.recipe.train, nodes=scope.recipe.lm_eval.nodes)
        self.label = f"{experiment.name}-{soup.label}"
        super().__init__(scope, f"merge-{self.label}", needs, resources=resources, run_name=list(soup.shares)[-1].name)
        self.experiment = experiment
        self.design = design
        self.soup = soup
        self.verify = verify

    def is_done(self) -> bool:
        scores = self.scope.scores
        if not (self.soup.folder.is_dir() and scores.can_look_up()):
            return False
        arms = (self.workspace.runs.by_name[model.name] for model in self.soup.shares)
        are_finished = all(is_finished(self.workspace, arm) for arm in arms)
        return are_finished and SoupScores(scores, self.design).is_scored(self.soup)

    def progress(self) -> int:
        return scoring_progress(self.soup.folder / "scores")

    def check(self) -> list[str]:
        recipe = self.scope.recipe
        for target in fitted_metrics(recipe, self.design) if recipe.lm_eval.backend == "server" else ():
            for kind, configs in configs_by_kind(recipe.evals[target.name]).items():
                if issubclass(kind, HarnessMeasure) and any(each.metric_name == target.metric for each in configs):
                    raise MidtrainError(
                        f"stages.{self.experiment.name}: it goes by the {target.metric} of evals.{target.name}, and no "
                        "server can have the soups of method: merge. Use another lm_eval.backend, or method: train."
                    )
        return []

    def describe(self) -> Description:
        experiment = self.experiment
        (runs,) = experiment.runs.values()
        note = (
            f"'{experiment.name}' trains {len(experiment.all_runs)} runs, and scores "
            f"{self.design.mix_count * len(runs[0])} soups of them in place of training its mixes. No soup is kept, "
            "and the estimates leave out their scoring, like all scoring."
        )
        return Description(None, [note])

    def run(self, context: RunContext) -> None:
        scores = self.scope.scores
        soup = self.soup
        for model in soup.shares:
            refuse_changed(scores, model)
            self.verify(model)
        # A kill may have left an export.
        for draft in soup.folder.glob(f"{EXPORT_PREFIX}*"):
            remove_folder(draft)
        soup_scores = SoupScores(scores, self.design)
        results = soup_scores.results(soup)
        spec = SoupSpec(list(map(scores.lineage.served, soup.shares)), list(soup.shares.values()))
        Evaluator(scores, context.ranks).score_soup(self.label, spec, soup_scores.measures, results, soup.folder)
        remove_finished_journals(results.folder)


def build_nodes(scope: Scope) -> Iterator[Node]:
    wanted = {run.name for run in scope.runs}

    # Every soup has the same ingredients, so a process reads them for their checksums once.
    @cache
    def verify(model: CheckpointRef) -> None:
        refuse_damaged(scope.lineage.served(model))

    for experiment, design in merging_experiments(scope.workspace):
        if all(run.name in wanted for run in experiment.all_runs):
            for seeds in mix_soups(scope.workspace, experiment, design):
                yield from (MixSoupNode(scope, experiment, design, soup, verify) for soup in seeds)
