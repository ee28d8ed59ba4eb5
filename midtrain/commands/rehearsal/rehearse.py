"""The rehearsal itself: checking the real recipe, and then running its miniature."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from midtrain.commands.rehearsal.miniature import miniature_recipe
from midtrain.console import echo
from midtrain.graph.planner import Planner
from midtrain.runners.local import prepare_sources, run_recipe
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import write_json
from recipes.loading.loader import parse_recipe

MARKER = "rehearsal.json"
"""The file that marks a folder as a rehearsal's, which the next rehearsal may delete."""


def reset_folder(workspace: Workspace) -> Path:
    """Returns the rehearsal's workdir, emptied. It is under the current folder: the real one may be on a cluster."""
    folder = Path("runs", "rehearsals", workspace.root.name).absolute()
    if folder.exists():
        if not (folder / MARKER).is_file():
            raise MidtrainError(f"{folder} is in the way, and is no rehearsal. Move it.")
        # The lock is refused while another rehearsal is running there.
        with Workspace(workspace.recipe.model_copy(update={"workdir": folder})).locked():
            shutil.rmtree(folder)
    write_json(folder / MARKER, {"of": str(workspace.root)})
    return folder


def check_real_recipe(workspace: Workspace, stage_names: Sequence[str]) -> None:
    """Raises what `plan` would, and an error for an unknown stage or a base whose shape cannot be known."""
    workspace.runs.needed_for(stage_names)
    planner = Planner(workspace)
    planner.make()
    if workspace.recipe.stages and not planner.has_base:
        raise MidtrainError(f"{planner.remarks[0]} Give it a 'shape', as in base: {{path: ..., shape: config.json}}.")


def rehearse(workspace: Workspace, stage_names: Sequence[str]) -> None:
    """Runs the miniature of these stages and what they need, or with none named of the whole recipe."""
    check_real_recipe(workspace, stage_names)
    folder = reset_folder(workspace)
    written = miniature_recipe(workspace, folder)
    miniature = Workspace(parse_recipe(written, expand=False))
    write_json(folder / MARKER, {"of": str(workspace.root), "recipe": written})
    for remark in miniature.recipe.remarks:
        echo(remark)
    real_tasks = [task for capability in workspace.recipe.evals.values() for task in capability.all_tasks]
    with closing(miniature.tasks):
        miniature.tasks.check_names(real_tasks)
        if miniature.recipe.stages or not miniature.recipe.sources:
            run_recipe(miniature, stage_names, 1, [], amend=False)
        else:
            prepare_sources(miniature, None)
    echo(f"The rehearsal ran to its end, in {folder}. Its scores and verdicts mean nothing.")
