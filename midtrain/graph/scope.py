"""`Scope`: what a graph is built for, and the read-only views of the workdir that its nodes share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial

from midtrain.scoring.store import ScoreStore
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import CheckpointRef, Run
from recipes.loading.loader import slurm_settings


class Scope:
    """One command's request: a workspace, the runs that are wanted of it, and the options that change the work."""

    def __init__(
        self,
        workspace: Workspace,
        runs: Sequence[Run],
        amend: bool = False,
        offline: bool = False,
        stop_steps: Mapping[str, int] | None = None,
        models: Sequence[CheckpointRef] = (),
    ) -> None:
        self.workspace = workspace
        self.recipe = workspace.recipe
        self.layout = workspace.layout
        self.runs = list(runs)
        """The runs to make, with all of their ancestors. With none, the graph only prepares the data."""
        self.stop_steps = dict(stop_steps or {})
        """The ancestors that are needed only up to a step. They are neither finished nor exported nor scored."""
        self.models = list(models)
        """Models that exist already, and are only to be scored. A scope that has any has no `runs`."""
        self.amend = amend
        """Whether a started run takes a changed mix for its remaining steps."""
        self.offline = offline
        """Whether inputs may be absent without that being an error, as in commands that only check or show."""
        self.has_architectures = True
        """False if a base is absent and has no `shape`, which only an offline command tolerates."""
        self.slurm = cache(partial(slurm_settings, workspace.recipe))
        """Returns the Slurm settings of a stage, or with None those of the recipe."""
        self.reload()

    @staticmethod
    def for_stages(workspace: Workspace, stages: Sequence[str], amend: bool = False, offline: bool = False) -> "Scope":
        """The scope of the named stages and of as much of their ancestors as they need. With none, of all stages."""
        runs = workspace.runs.needed_for(stages)
        if not workspace.recipe.sources:
            return Scope(workspace, [], offline=offline, models=list(map(CheckpointRef, workspace.runs.bases)))
        # Nothing starts from a stage that fails its gate, and a finished stage can be judged.
        gated = [run.name for run in runs if run.gate and is_finished(workspace, run)]
        return Scope(workspace, runs, amend, offline, workspace.runs.stop_steps(stages, gated))

    def reload(self) -> None:
        """Drops cached answers. A node calls it after changing the tokenizer, a mix or LongRoPE factors."""
        self.lineage = Lineage(self.workspace)
        self.scores = ScoreStore(self.lineage)

    @cached_property
    def readable_sources(self) -> set[str]:
        """The sources whose shards can be read, as of the first time that this is asked."""
        readable = set()
        for name in self.recipe.sources:
            with suppress(MidtrainError):
                self.workspace.shards(name)
                readable.add(name)
        return readable

    def runs_of[Kind: Run](self, kind: type[Kind]) -> list[Kind]:
        """The wanted runs of one kind."""
        return [run for run in self.runs if isinstance(run, kind)]
