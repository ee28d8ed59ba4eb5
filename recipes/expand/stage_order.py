"""The order in which stages are expanded, and the probes that an experiment's arms go through."""

from graphlib import CycleError, TopologicalSorter

from midtrain_common.errors import MidtrainError
from recipes.schema.recipe import Recipe


def judging_chain(recipe: Recipe, name: str) -> tuple[str, ...]:
    """The probe that a stage names under `judge_after`, behind those that it follows, in the order of training."""
    chain: list[str] = []
    probe = recipe.stages[name].judging_stage
    # `stage_order` refuses a circle.
    while probe and probe not in chain:
        chain.insert(0, probe)
        earlier = list(dict.fromkeys(parent for parent in recipe.probes[probe].parents if parent in recipe.probes))
        if len(earlier) > 1:
            raise MidtrainError(
                f"stages.{name}.judge_after: '{probe}' follows both '{earlier[0]}' and '{earlier[1]}', so an arm would "
                f"have two results. Leave one probe in stages.{probe}.from."
            )
        probe = earlier[0] if earlier else None
    return tuple(chain)


def stage_order(recipe: Recipe) -> list[str]:
    """The stages in the recipe's order, except that each is moved behind the stages that it needs."""
    needs = {
        name: [parent for reference in stage.input_models if (parent := recipe.stage_of(reference))]
        for name, stage in recipe.stages.items()
    }
    for name in recipe.stages:
        for probe in judging_chain(recipe, name):
            needs[probe].append(name)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        circle = error.args[1]
        keys = "'from' or 'judge_after'" if any(recipe.stages[name].judging_stage for name in circle) else "'from'"
        raise MidtrainError(
            f"stages: these start from each other in a circle: {' -> '.join(circle)}. Change {keys} in one of them."
        ) from None
    order: dict[str, None] = {}
    while len(order) < len(needs):
        ready = (name for name in needs if name not in order and all(parent in order for parent in needs[name]))
        order[next(ready)] = None
    return list(order)
