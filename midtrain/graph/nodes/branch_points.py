"""The nodes of the checkpoints along a run at which other runs start: keeping them, and training only that far."""

from collections.abc import Iterator

from megatron_ext.checkpoint.needed_steps import write_marks
from midtrain.graph.names import KEEP, checkpoints_of, reached, training_up_to
from midtrain.graph.node import Description, Node, RunContext
from midtrain.graph.nodes.train import TrainNode
from midtrain.graph.scope import Scope
from midtrain.scoring.held_steps import hold_for_scoring
from midtrain.workdir.branching.kept import is_kept, is_reached, refuse_unkept
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished, last_saved_step
from midtrain.workdir.stage_record import has_results
from midtrain_common.errors import MidtrainError
from recipes.expand.runs import CheckpointRef, TrainRun


class KeepNode(Node):
    """Marks the checkpoints that the recipe's stages need, for jobs that were submitted with an older recipe.

    It needs nothing, so `submit` runs it at once, also if the branch has to wait hours for its data.
    """

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, KEEP)
        self.job = None

    def is_done(self) -> bool:
        return False

    def is_light(self) -> bool:
        return True

    def run(self, context: RunContext) -> None:
        workspace = self.workspace
        runs = workspace.runs
        # The recipe has not been checked yet. If it has changed a started stage, that still needs its old origin.
        started = {run.stage for run in runs.by_name.values() if has_results(workspace.layout, run.name)}
        for run in runs.training.values():
            if not is_finished(workspace, run):
                # Only an arm ever deletes its last checkpoint.
                readers = runs.readers_of(run.name)
                marks = {(step, reader.stage) for step, reader in readers if step < run.last_step or run.is_arm}
                write_marks(workspace.layout.needed_steps(run.name), marks, workspace.recipe.stages.keys() - started)
        hold_for_scoring(workspace)
        # A running parent may have passed a step since it was checked. From now on it would not.
        for reader in self.scope.runs:
            for origin in reader.origins:
                if origin.step and reader.stage not in started:
                    refuse_unkept(self.scope.lineage, origin, f"stages.{reader.stage}")


class PartialTrainNode(TrainNode):
    """Trains a run up to the last step at which a wanted run starts from it, and no further."""

    def __init__(self, scope: Scope, run: TrainRun, stop_step: int) -> None:
        super().__init__(scope, run)
        self.stop_step = stop_step
        self.model = CheckpointRef(run.name, stop_step)
        self.name = training_up_to(self.model)
        self.job = self.name
        self.provides = ()

    def is_done(self) -> bool:
        return is_reached(self.workspace, self.model)

    def check(self) -> list[str]:
        if self.is_done():
            return []
        return [
            *super().check(),
            f"'{self.spec.name}' is trained only to step {self.stop_step} of {self.spec.last_step}, where the branch "
            f"starts. Name '{self.spec.stage}' too, to finish it.",
        ]

    def check_start(self, lineage: Lineage) -> None:
        if not self.is_done():
            super().check_start(lineage)


class BranchPointNode(Node):
    """Stands for one checkpoint along a run. Once that is saved, nothing that needs it waits for the run's job."""

    def __init__(self, scope: Scope, run: TrainRun, step: int) -> None:
        self.spec = run
        self.model = CheckpointRef(run.name, step)
        stop_step = scope.stop_steps.get(run.name, 0)
        training = training_up_to(CheckpointRef(run.name, stop_step)) if step <= stop_step else checkpoints_of(run.name)
        super().__init__(scope, reached(self.model), [training], run_name=run.name)
        self.job = None

    def is_done(self) -> bool:
        return is_reached(self.workspace, self.model)

    def run(self, context: RunContext) -> None:
        raise MidtrainError(f"'{self.spec.name}' has not reached step {self.model.step}. Run it again to go on.")

    def describe(self) -> Description | None:
        """What asking for a branch alone will train, if its parent has begun and not finished."""
        workspace = self.workspace
        saved_step = last_saved_step(workspace, self.spec)
        if not saved_step or is_finished(workspace, self.spec):
            return None
        waiting = (run for step, run in workspace.runs.readers_of(self.spec.name) if step == self.model.step)
        stages = dict.fromkeys(
            run.stage
            for run in waiting
            if not is_finished(workspace, run) and CheckpointRef(self.spec.name) not in run.origins
        )
        if is_kept(workspace, self.model):
            cost = f"does not train '{self.spec.name}' for that, since the step is kept"
        else:
            cost = f"first trains '{self.spec.name}' from step {saved_step} to there, and no further"
        if self.spec.gate:
            cost += ", and does not wait for its gate"
        notes = [f"'{stage}' starts from {self.model}. `run RECIPE {stage}` {cost}." for stage in stages]
        return Description(None, notes)


def build_nodes(scope: Scope) -> Iterator[Node]:
    if scope.runs:
        yield KeepNode(scope)
    for run in scope.runs_of(TrainRun):
        if stop_step := scope.stop_steps.get(run.name):
            yield PartialTrainNode(scope, run, stop_step)
        for step in sorted(scope.workspace.runs.checkpoints_needed(run.name)):
            yield BranchPointNode(scope, run, step)
