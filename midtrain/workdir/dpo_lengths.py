"""The length of a DPO probe that the recipe does not state in pairs, and which so follows from its data."""

import math
from collections.abc import Callable, Collection
from pathlib import Path

from data_prep.loader.mixture import Mixture, by_source
from data_prep.shards.manifest import Manifest
from midtrain.workdir.layout import Layout
from midtrain.workdir.stage_record import started_record
from midtrain_common.errors import MidtrainError
from midtrain_common.faults import suppress_unless_passing
from recipes.schema.dpo import DpoStage
from recipes.schema.recipe import Recipe


def steps_from_data(recipe: Recipe, stage: DpoStage, manifests: dict[str, Manifest]) -> int:
    """Returns the steps that have the stage's `tokens`, or else the most whole batches that read no pair twice."""
    num_pairs = {name: sum(manifest.train_documents) for name, manifest in manifests.items()}
    tokens = {name: manifest.train_tokens for name, manifest in manifests.items()}
    (point,) = by_source(stage.run_settings("").mix, recipe.buckets, tokens)
    shares = {name: share for name, share in point.weights.items() if share}
    batch_pairs = stage.dpo.batch_pairs
    if stage.tokens:
        tokens_per_pair = sum(share * tokens[name] / max(num_pairs[name], 1) for name, share in shares.items())
        return math.ceil(stage.tokens / max(tokens_per_pair * batch_pairs, 1))

    def fits(steps: int) -> bool:
        counts = Mixture({0: [point]}, steps * batch_pairs).counts(steps * batch_pairs)
        return all(counts[name] <= num_pairs[name] for name in shares)

    # The mixture rounds each source's count, so the last step is tried.
    most_steps = math.ceil(min(num_pairs[name] / share for name, share in shares.items()) / batch_pairs)
    return next(filter(fits, range(most_steps, 0, -1)), 0)


def started_steps(recipe: Recipe, layout: Layout, name: str) -> int | None:
    """Returns the length of a started run of the stage. It holds for all of them, also if the source loses pairs."""
    for path in layout.stage_records():
        run_name = path.parent.name
        # A damaged record is reported by the checks of its own run.
        with suppress_unless_passing(MidtrainError):
            if recipe.stage_of(run_name) == name and (record := started_record(layout, run_name)):
                return record.length
    return None


def count_dpo_steps(
    recipe: Recipe, layout: Layout, build_of: Callable[[str], Path], restarted: Collection[str] = ()
) -> bool:
    """Gives the recipe's DPO stages their lengths, in place. Returns whether any has changed.

    `build_of` gives the folder with a source's manifest. The stages in `restarted` count as not started.
    """
    has_changed = False
    for name, stage in recipe.stages.items():
        if isinstance(stage, DpoStage) and not stage.dpo.pairs:
            steps = None if name in restarted else started_steps(recipe, layout, name)
            if steps is None:
                # The length stays unknown while a source is not prepared.
                with suppress_unless_passing(MidtrainError, FileNotFoundError):
                    sources = recipe.sources_in(stage.run_settings(""))
                    manifests = {source: Manifest.read(build_of(source)) for source in sources}
                    steps = steps_from_data(recipe, stage, manifests)
            has_changed |= steps != stage.known_steps
            recipe.stages[name] = stage.with_counted_steps(steps)
    return has_changed
