"""Writing the miniature of a recipe: the same sources, stages and evaluations, at a size for one CPU core."""

from pathlib import Path

from evals.suite import stand_in_capability
from megatron_ext.config.rope_config import rotary_dim
from megatron_ext.config.sizes import FULL_ATTENTION
from midtrain.commands.rehearsal.scale import HEAD_DIM, TRAIN_OVERRIDES, Scale
from midtrain.commands.rehearsal.stand_ins import StandIns
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.expand.run_graph import RunGraph
from recipes.expand.step_shares import with_shares_for_steps
from recipes.loading.loader import parse_recipe
from recipes.loading.overrides import merge
from recipes.schema.base import BASE
from recipes.schema.evals import Gate
from recipes.schema.recipe import Recipe
from recipes.schema.stages import PickStage
from recipes.schema.training import StageConfig

STEP_COUNTS = (6, 12, 25, 50, 100, 1000)
"""The lengths of a training stage that are tried, in optimizer steps."""
ANY_CHANGE = 1e30
"""A tolerance that every model keeps."""
DISCLAIMER = (
    "This is a rehearsal: a tiny model with random weights and a small tokenizer, a few steps on one rank, and a "
    "sample of each source. Its scores and verdicts mean nothing."
)


def passable_gate(gate: Gate, recipe: Recipe) -> Json:
    """Returns the keys to merge over a gate so that the same kinds of score are read, and any model passes."""
    subjects: list[Json] = [
        {"capability": name, "metric": metric}
        for name in gate.guarded(recipe.evals)
        for metric in recipe.evals[name].metric_names()
    ]
    for threshold in gate.scores:
        if threshold.heldout:
            subjects.append({"heldout": threshold.heldout})
        else:
            # The stand-in of a single measure has another name.
            metric = threshold.configs(recipe.evals)[0].metric_name
            subjects.append({"capability": threshold.capability, "metric": metric})
    return {
        "guards": None,
        "scores": [subject | {"tolerance": ANY_CHANGE} for subject in subjects],
        "short_loss": None if gate.short_loss is None else ANY_CHANGE,
        "retrieval": None if gate.retrieval is None else 0,
    }


def scaled_stages(runs: RunGraph, scale: Scale) -> Json:
    """Returns the miniature's `stages` and `train` sections."""
    recipe = runs.recipe
    saves_every_step = any(stage.averages_recent_checkpoints for stage in recipe.stages.values())
    stages = {}
    for name, stage in recipe.stages.items():
        # A rehearsal uses no cluster, and `slurm.env` may hold secrets.
        overrides = scale.stage_overrides(stage) | {"slurm": None}
        if gate := getattr(stage, "gate", None):
            overrides["gate"] = passable_gate(gate, recipe)
        if isinstance(stage, PickStage):
            overrides["pick"] = {"every": "50%"}
        if isinstance(stage, StageConfig):
            overrides["tasks_every"] = False
            overrides["save_every"] = "1 step" if saves_every_step else "100%"
            if any(parent in recipe.all_bases for parent in stage.input_models):
                # The miniature bases have random weights, which come without Adam's moments.
                overrides["optimizer"] = {"state": "fresh"}
        stages[name] = merge(with_shares_for_steps(runs, name), overrides, ("stages", name))
    return {"stages": stages, "train": merge(recipe.written.get("train", {}), TRAIN_OVERRIDES)}


def choose_scale(workspace: Workspace) -> Scale:
    """Returns the scale with the fewest steps at which the checkpoints that the recipe names are all distinct."""
    recipe = workspace.recipe
    original_length = workspace.base.architecture.original_length if recipe.base else 2048
    rotated = rotary_dim(workspace.base.architecture.ropes[FULL_ATTENTION], HEAD_DIM) if recipe.base else HEAD_DIM
    for steps in STEP_COUNTS[:-1]:
        scale = Scale(original_length, steps, rotated)
        try:
            RunGraph(parse_recipe(recipe.written | scaled_stages(workspace.runs, scale), expand=False))
        except MidtrainError:
            continue
        return scale
    return Scale(original_length, STEP_COUNTS[-1], rotated)


def miniature_recipe(workspace: Workspace, folder: Path) -> Json:
    """Returns the miniature as a recipe's mapping, with `folder` as its workdir, and writes its input files there."""
    recipe = workspace.recipe
    written = recipe.written
    scale = choose_scale(workspace)
    stand_ins = StandIns(workspace, folder / "inputs", scale)
    # Keys that are not replaced below stay as written, so that a new kind of node is rehearsed too.
    miniature: Json = {key: value for key, value in written.items() if key != "slurm"}
    if recipe.base:
        bases = {name: {"init": scale.model(workspace.base_named(name).architecture)} for name in recipe.all_bases}
        miniature["base"] = bases.pop(BASE)
        miniature["bases"] = bases
    miniature |= {
        "workdir": str(folder),
        "notify": False,
        "tokenizer": stand_ins.tokenizer(),
        "sources": {
            name: stand_ins.source(name, source, written["sources"][name]) for name, source in recipe.sources.items()
        },
        "data": written.get("data", {}) | {"holdout_tokens": 200, "decontaminate": stand_ins.protected_sets()},
        "evals": {name: stand_in_capability(name, capability, stand_ins) for name, capability in recipe.evals.items()},
        # Prompts keep their real lengths, which exceed the miniature's context.
        "lm_eval": {"args": {"max_length": 16_384}},
        **scaled_stages(workspace.runs, scale),
    }
    replacements = [f"{reason}: {', '.join(names)}." for reason, names in stand_ins.replaced.items()]
    miniature["remarks"] = [DISCLAIMER, *replacements]
    return miniature
