"""TensorBoard and Weights & Biases. Each of their runs has one writer: the training job, or `add_task_scores`."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from megatron_ext.curves.eval_rows import EvalRow, add_eval_row, read_eval_rows, scalars_of, with_row
from midtrain_common.files import write_bytes
from midtrain_common.locks import locked_file
from recipes.schema.training import Wandb

TENSORBOARD = "tensorboard"
WANDB_FINISH_SECONDS = 60
"""How long the last uploads are waited for. Without a limit, a job that is told to stop would miss its requeue."""


class TensorBoardRun:
    """A folder of TensorBoard's events. It hides those that were logged there before, from `first_step` on.

    `SummaryWriter` writes in a thread, which a full disk ends with a traceback. Here the caller gets the error.
    """

    def __init__(self, folder: Path, first_step: int | None = None) -> None:
        # Imported here, since commands that only read do without protobuf.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self.writer = RecordWriter((folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}").open("xb"))
        self.event_type = Event
        self._write(file_version="brain.Event:2")
        if first_step is not None:
            self._write(step=first_step, session_log={"status": SessionLog.START})

    def _write(self, **fields: object) -> None:
        self.writer.write(self.event_type(wall_time=time.time(), **fields).SerializeToString())
        self.writer.flush()

    def log(self, scalars: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items() if name != "step"]
        self._write(step=int(scalars["step"]), summary={"value": values})

    def close(self) -> None:
        self.writer.close()


def wandb_run_id(stage: Path, file_name: str, first_id: str | None = None) -> str:
    """The id of a run in Weights & Biases. It is kept in the stage's folder, which `--restart` moves aside."""
    path = stage / "wandb" / file_name
    if not path.is_file():
        write_bytes(path, (first_id or uuid.uuid4().hex).encode())
    return path.read_text()


class WandbRun:
    """A run in Weights & Biases, which goes on where the last one with its id ended.

    No fault of theirs stops the work. If the service cannot be used at the start, the run is logged offline.
    """

    def __init__(self, stage: Path, name: str, run_id: str, config: Wandb, echo: Callable[[str], None]) -> None:
        import wandb

        self.echo = echo
        self.run: wandb.Run | None = None
        init = partial(
            wandb.init,
            project=config.project,
            entity=config.entity,
            name=name,
            group=stage.name,
            id=run_id,
            dir=stage,
            settings=wandb.Settings(finish_timeout=WANDB_FINISH_SECONDS),
        )
        with self._reporting_errors(f"The stage is logged to {stage / 'wandb'}, for `wandb sync` to upload"):
            self.run = init(resume="allow")
        with self._reporting_errors("The stage is not logged there"):
            if not self.run:
                # The failed attempt holds on to the run's id.
                wandb.teardown()
                self.run = init(mode="offline")
            # wandb's own step counter only goes up, and a resumed run repeats a few steps.
            self.run.define_metric("*", step_metric="step")

    @contextmanager
    def _reporting_errors(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Those of its helper process and its sockets come through as well as its own.
            self.run = None
            self.echo(f"Note: Weights & Biases failed ({error}). {consequence}. The stage's folder has every figure.")

    def log(self, scalars: Mapping[str, float]) -> None:
        if self.run:
            with self._reporting_errors("It gets no further steps"):
                self.run.log(dict(scalars))

    def close(self) -> None:
        if self.run:
            with self._reporting_errors("It may lack the last steps"):
                self.run.finish()


def add_task_scores(stage: Path, name: str, wandb: Wandb | None, row: EvalRow, echo: Callable[[str], None]) -> None:
    """Adds scores that were computed beside the training to `evals.jsonl` and the dashboards, unless it has them.

    On the dashboards they have runs of their own, `tensorboard/tasks` and `NAME-tasks`, since the job may be writing.
    """
    with locked_file(stage / ".dashboards.lock"):
        rows = read_eval_rows(stage)
        if with_row(rows, row) == rows:
            return
        scalars = scalars_of(stage, row)
        with closing(TensorBoardRun(stage / TENSORBOARD / "tasks")) as board:
            board.log(scalars)
        if wandb:
            with closing(WandbRun(stage, f"{name}-tasks", wandb_run_id(stage, "tasks-run-id"), wandb, echo)) as run:
                run.log(scalars)
        # Last, so that after a kill the dashboards get them again.
        add_eval_row(stage, row)
