"""The node that scores a run's checkpoints while it trains, on the measurements that its own job cannot make."""

import statistics
from collections.abc import Iterator
from contextlib import suppress

from evals.score_files import scoring_progress
from megatron_ext.checkpoint.needed_steps import remove_mark
from megatron_ext.checkpoint.stage_folder import recent_metrics
from midtrain.console import echo
from midtrain.graph.names import training_up_to
from midtrain.graph.node import Description, HeldBack, Node, Resources, RunContext
from midtrain.graph.nodes.train import TrainNode
from midtrain.graph.scope import Scope
from midtrain.scoring.evaluator import Evaluator
from midtrain.scoring.held_steps import FOR_TASKS, task_steps, waiting_task_steps
from midtrain.workdir.branching.kept import is_kept, is_reached
from midtrain_common.errors import MidtrainError, Stopped
from midtrain_common.files import write_json
from recipes.expand.runs import CheckpointRef, TrainRun

RECENT_STEPS = 50
FIRST_WAIT_SECONDS = 900
"""How long the job waits while the run has taken no step, so that its speed is unknown."""
SAVE_SECONDS = 120
LONGEST_WAIT_SECONDS = 4 * 3600
"""The job looks at least this often, since the training may have become faster, or have ended."""


class TaskCurveNode(Node):
    """Scores the checkpoints at a run's `task_steps`. Nothing needs it, so its failure holds nothing back.

    On Slurm it has a job of its own, which scores what has been saved and gives its GPUs up until the next checkpoint
    is due. Where there is only one set of ranks, it lets the run train from one of those steps to the next.
    """

    def __init__(self, scope: Scope, run: TrainRun) -> None:
        self.training = TrainNode(scope, run)
        resources = Resources(scope.recipe.train, nodes=scope.recipe.lm_eval.nodes)
        super().__init__(scope, f"tasks-{run.name}", self.training.needs, resources=resources, run_name=run.name)
        self.spec = run
        self.beside = training_up_to(CheckpointRef(run.name))

    def _waiting(self) -> list[CheckpointRef]:
        return [CheckpointRef(self.spec.name, step) for step in waiting_task_steps(self.workspace, self.spec)]

    def is_done(self) -> bool:
        return not self._waiting()

    def progress(self) -> int:
        return scoring_progress(self.scope.layout.scores(self.spec.name))

    def describe(self) -> Description | None:
        if self.is_done():
            return None
        steps = task_steps(self.scope.recipe, self.spec)
        note = (
            f"stages.{self.spec.stage}: its tasks are also scored every {steps.step:,} steps, on a checkpoint that is "
            "kept until then. tasks_every changes that."
        )
        return Description(None, [note])

    def run(self, context: RunContext) -> None:
        if context.come_back:
            while saved := [model for model in self._waiting() if is_kept(self.workspace, model)]:
                self._score(saved[0], context)
            if waiting := self._waiting():
                context.come_back(self._seconds_until(waiting[0]))
            return
        while waiting := self._waiting():
            if not is_reached(self.workspace, waiting[0]):
                self.training.stop_step = waiting[0].step
                with self.workspace.claim(self.training.claim, context.claim_timeout):
                    self.training.run(context)
            try:
                self._score(waiting[0], context)
            except Stopped:
                raise
            except MidtrainError as error:
                echo(f"Note: {error}")
                raise HeldBack(str(error)) from error

    def _score(self, model: CheckpointRef, context: RunContext) -> None:
        """Scores one checkpoint, and lets it go. A failure is recorded for `status` and the report."""
        assert model.step
        failure_path = self.scope.layout.task_failure(model.name)
        try:
            Evaluator(self.scope.scores, context.ranks).complete(model)
        except Stopped:
            raise
        except Exception as error:
            message = (
                f"The tasks of '{model}' failed: {error}\nThe training is not stopped by that, and keeps the "
                "checkpoints that wait for them. `run` or `submit` tries again."
            )
            with suppress(OSError):
                write_json(failure_path, {"message": message})
            if isinstance(error, MidtrainError):
                # Its type and its cause decide whether a Slurm job is tried again.
                error.args = (message,)
            elif not context.come_back:
                raise MidtrainError(message) from error
            raise
        failure_path.unlink(missing_ok=True)
        remove_mark(self.scope.layout.needed_steps(model.name), model.step, FOR_TASKS)
        echo(f"{model}: its tasks are scored.")

    def _seconds_until(self, model: CheckpointRef) -> int:
        """About how long the training needs to save that checkpoint, at its recent speed."""
        assert model.step
        if not (recent := recent_metrics(self.training.folder, RECENT_STEPS)):
            return FIRST_WAIT_SECONDS
        speed = statistics.median(row["tokens_per_second"] for row in recent)
        seconds = max(model.step - recent[-1]["step"], 0) * self.spec.settings.batch_tokens / speed
        return round(min(seconds + SAVE_SECONDS, LONGEST_WAIT_SECONDS))


def build_nodes(scope: Scope) -> Iterator[Node]:
    for run in scope.runs_of(TrainRun):
        if task_steps(scope.recipe, run) and run.name not in scope.stop_steps:
            yield TaskCurveNode(scope, run)
