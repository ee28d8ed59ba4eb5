"""`DivergenceGuard`, which tells the training loop when the loss has diverged, and which checkpoints to spare."""

from collections import deque

from megatron_ext.checkpoint.stage_folder import MetricsRow, recent_metrics, saved_steps
from megatron_ext.curves.divergence import (
    DIVERGED,
    LOOK_BACK_STEPS,
    DivergenceRecord,
    Rise,
    describe_divergence,
    find_divergence,
    last_divergence,
    last_good_step,
    possible_rises,
    write_divergence,
)
from megatron_ext.job_specs import TrainJob


class DivergenceGuard:
    """Watches a stage's metrics on rank 0. Make it once `metrics.jsonl` is cut back to `resumed_step`."""

    def __init__(self, job: TrainJob, resumed_step: int) -> None:
        self.job = job
        self.config = job.loader_config.settings.divergence
        num_rows = LOOK_BACK_STEPS + self.config.steps if self.config else 0
        self.rows = deque(recent_metrics(job.folder, num_rows), maxlen=num_rows)
        self.last_stop = last_divergence(job.folder)
        """The last stop for a divergence. At the start of a job, the user has made the stage go on after it."""
        if self.last_stop and self.last_stop.step > resumed_step:
            (job.folder / DIVERGED).unlink()
            self.last_stop = None

    def check(self, metrics: MetricsRow) -> Rise | None:
        """Takes the next step's metrics, and returns the rise if the stage should stop for it."""
        self.rows.append(metrics)
        step = metrics["step"]
        # Looking at a thousand steps takes some milliseconds, for which all ranks wait.
        if not self.config or step % max(self.config.steps // 2, 1):
            return None
        # What the user changed gets as many steps to work.
        if self.last_stop and step < self.last_stop.step + self.config.steps:
            return None
        return find_divergence(list(self.rows), self.config)

    def record(self, step: int, rise: Rise) -> DivergenceRecord:
        """Writes `diverged.json`. Call it before `step` is saved, so that no kill leaves that checkpoint without it."""
        job = self.job
        self.last_stop = describe_divergence(job.name, step, rise, saved_steps(job.folder), job.settings_digest)
        write_divergence(job.folder, self.last_stop)
        return self.last_stop

    def steps_to_keep(self) -> set[int]:
        """Returns the checkpoints that a rewind may need. A rise can outlast several saves before the stage stops."""
        steps = {self.last_stop.last_good_step if self.last_stop else None}
        if self.config and self.rows and self.rows[-1]["step"] < self.job.loader_config.settings.steps:
            saved = saved_steps(self.job.folder)
            steps |= {last_good_step(first_step, saved) for first_step in possible_rises(list(self.rows), self.config)}
        return set(filter(None, steps))
