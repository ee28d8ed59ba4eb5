"""Checking the real recipe, and then running its miniature."""

import shutil
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from midtrain.commands.plan import Planner
from midtrain.commands.prepare import prepare
from midtrain.commands.rehearsal.scale import TRAIN, Scale
from midtrain.commands.rehearsal.stand_ins import StandIns
from midtrain.commands.run import run
from midtrain.console import echo
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, write_json
from recipes.expand.run_graph import RunGraph
from recipes.loading.loader import parse_recipe
from recipes.loading.overrides import merge
from recipes.schema.stages import references

MARK = "rehearsal.json"
# The first of these at which every checkpoint that the recipe names is a step of its own.
STEP_COUNTS = (6, 12, 25, 50, 100, 1000)
WHAT_IT_IS = (
    "This is a rehearsal: a tiny model with random weights and a small tokenizer, a few steps on one rank, and a "
    "sample of each source. Its scores and verdicts mean nothing."
)


def scaled_stages(workspace: Workspace, scale: Scale) -> Json:
    recipe, written = workspace.recipe, workspace.recipe.written
    stages = {}
    for name, stage in recipe.stages.items():
        from_a_base = any(parent in recipe.all_bases for parent in references(stage))
        # A rehearsal uses no cluster, and `slurm.env` may hold secrets.
        changes = scale.stage(stage, recipe, from_a_base) | {"slurm": None}
        stages[name] = merge(written["stages"][name], changes, ("stages", name))
    return {"stages": stages, "train": merge(written.get("train", {}), TRAIN | {"wandb": None})}


def choose_scale(workspace: Workspace) -> Scale:
    length = workspace.base.architecture.original_length if workspace.recipe.base else 2048
    for steps in STEP_COUNTS[:-1]:
        with suppress(MidtrainError):
            RunGraph(
                parse_recipe(workspace.recipe.written | scaled_stages(workspace, Scale(length, steps)), expand=False)
            )
            return Scale(length, steps)
    return Scale(length, STEP_COUNTS[-1])


def miniature(workspace: Workspace, folder: Path) -> Json:
    recipe, written, scale = workspace.recipe, workspace.recipe.written, choose_scale(workspace)
    stand_ins = StandIns(workspace, folder / "inputs", scale)
    bases = {name: {"init": scale.model(workspace.base_named(name).architecture)} for name in recipe.all_bases}
    made = {
        **({"base": bases.pop("base"), "bases": bases} if bases else {}),
        "workdir": str(folder),
        "tokenizer": stand_ins.tokenizer(),
        "sources": {
            name: stand_ins.source(name, source, written["sources"][name]) for name, source in recipe.sources.items()
        },
        "data": written.get("data", {}) | {"holdout_tokens": 200, "decontaminate": stand_ins.protected()},
        "evals": {name: stand_ins.capability(name, capability) for name, capability in recipe.evals.items()},
        # Prompts keep their real lengths, which the miniature's context does not have.
        "lm_eval": {"args": {"max_length": 16_384}},
        **scaled_stages(workspace, scale),
    }
    return made | {
        "remarks": [WHAT_IT_IS, *(f"{why}: {', '.join(names)}." for why, names in stand_ins.replaced.items())]
    }


def fresh_folder(workspace: Workspace) -> Path:
    """Beside other runs, since the recipe's own workdir may be on a cluster. Each rehearsal starts anew."""
    folder = Path("runs", "rehearsals", workspace.root.name).absolute()
    if folder.exists() and not (folder / MARK).is_file():
        raise MidtrainError(f"{folder} is in the way, and is no rehearsal. Move it.")
    if folder.exists():
        with Workspace(workspace.recipe.model_copy(update={"workdir": folder})).locked():
            shutil.rmtree(folder)
    write_json(folder / MARK, {"of": str(workspace.root)})
    return folder


def rehearse(workspace: Workspace, names: Sequence[str]) -> None:
    workspace.steps.needed_for(names)
    (planner := Planner(workspace)).make()
    if workspace.recipe.stages and not planner.has_base:
        raise MidtrainError(f"{planner.remarks[0]} Give it a 'shape', as in base: {{path: ..., shape: config.json}}.")
    folder = fresh_folder(workspace)
    small = Workspace(parse_recipe(written := miniature(workspace, folder), expand=False))
    write_json(folder / MARK, {"of": str(workspace.root), "recipe": written})
    for remark in small.recipe.remarks:
        echo(remark)
    with closing(small.tasks):
        small.tasks.check_names([task for one in workspace.recipe.evals.values() for task in one.all_tasks])
        run(small, names, 1, [], amend=False) if small.recipe.stages else prepare(small, None)
    echo(f"The rehearsal ran to its end, in {folder}. Its scores and verdicts mean nothing.")
