"""`--restart`, which moves the work of stages aside so that they begin again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from midtrain.console import echo
from midtrain.workdir.steering.moving_aside import refuse_moving_a_base
from midtrain.workdir.workspace import Workspace


@contextmanager
def restarting(workspace: Workspace, stages: Sequence[str]) -> Iterator[None]:
    """Moves the work of those stages and their descendants aside, and back again if the block raises."""
    aside = workspace.layout.restarted(datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
    # Descendants come first, so that a kill leaves no run without its parent.
    runs = workspace.runs.with_descendants(stages)[::-1]
    names = dict.fromkeys(name for run in runs for name in (run.stage, run.name))
    folders = [folder for folder in map(workspace.layout.stage, names) if folder.is_dir()]
    refuse_moving_a_base(workspace, folders, "--restart")
    for folder in folders:
        aside.mkdir(parents=True, exist_ok=True)
        folder.rename(aside / folder.name)
    if folders:
        workspace.forget_started_runs()
    try:
        yield
    except BaseException:
        for folder in reversed(folders):
            (aside / folder.name).rename(folder)
        if folders:
            aside.rmdir()
        raise
    for folder in folders:
        echo(f"{folder.name}: its work was moved to {aside / folder.name}.")
