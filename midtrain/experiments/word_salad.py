"""The two tests that keep word salad from winning an experiment: of the sources, and of what the arms have learned."""

from collections.abc import Iterable
from functools import cache

from data_prep.shards.dataset import TokenizedDataset
from evals.measures.word_order import is_salad
from evals.stats.intervals import compare
from evals.stats.metric import Metric
from evals.stats.verdicts import evidence
from midtrain.graph.evaluate import Evaluator
from midtrain_common.files import Json
from recipes.expand.runs import CheckpointRef, TrainRun
from recipes.schema.mix import MixPoint


def peak_share(mix: list[MixPoint], source: str) -> float:
    return max(point.weights.get(source, 0.0) for point in mix)


class SaladTests:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, workspace = evaluator, evaluator.workspace
        self.is_salad = cache(lambda source: is_salad(TokenizedDataset(workspace.shards(source)), workspace.tokenizer))

    def salad_among(self, sources: Iterable[str]) -> list[str]:
        return [name for name in sources if self.is_salad(name)]

    def salad_added(self, arm: TrainRun, control: TrainRun) -> list[str]:
        """The sources of word salad that reach a larger share in the arm than in the control."""
        own, shared = (self.evaluator.lineage.recipe_mix(step) for step in (arm, control))
        names = sorted({name for point in own for name in point.weights})
        return self.salad_among(name for name in names if peak_share(own, name) > peak_share(shared, name) + 1e-9)

    def _cost_of_shuffling(self, model: CheckpointRef, capability: str, without: frozenset[str]) -> Metric:
        results = self.evaluator.results(model)
        written, shuffled = zip(*self.evaluator.suite.clusters[capability].contrasts(without), strict=True)
        results.score_missing([*written, *shuffled], self.evaluator.scorer(model))
        before, after = (Metric.mean_of([results[one] for one in side], "loss") for side in (written, shuffled))
        return after.rise_over(before)

    def contrast(
        self, models: list[list[CheckpointRef]], shares: dict[str, float], without: frozenset[str]
    ) -> list[Json]:
        """For each arm, how much more it gains on the capabilities' items as written than with their words shuffled.

        `models` is by arm, with the control first, and then by seed. Those that lack the shuffled items' scores are
        scored, or NotScored is raised where no ranks run. The list is empty if the items have no order to shuffle.
        """
        clusters = self.evaluator.suite.clusters
        if not (shares := {name: share for name, share in shares.items() if clusters[name].contrasts(without)}):
            return []

        def cost(model: CheckpointRef) -> Metric:
            return Metric.blend([self._cost_of_shuffling(model, name, without) for name in shares], [*shares.values()])

        readings = [[cost(model) for model in seeds] for seeds in models]
        # A winner must pass this test besides the others, so it adds no false winners and needs no widening.
        gains = compare(readings, comparisons=1)
        return [evidence(readings, gains, arm) for arm in range(1, len(models))]
