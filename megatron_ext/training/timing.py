"""Where a step's time goes: each rank's own compute, which names the slowest rank, and torch's profiler."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from megatron_ext.curves.rank_times import RankTimes, write_rank_times
from megatron_ext.job_specs import TrainJob
from megatron_ext.model.delta_net import GatedDeltaNet
from megatron_ext.model.gpt import PackedGPTModel
from midtrain_common.files import partial_name
from midtrain_common.processes import Reporter

TIMED_EVERY = 10
REPORTED_EVERY = 100
NOTABLE_RATIO = 1.1
"""From this ratio to the median on, a slowest rank other than the last one named is named in the log."""


def modules_without_collectives(model: PackedGPTModel) -> Iterator[nn.Module]:
    """Yields modules whose forward pass waits for no other rank. Tensor parallelism leaves only attention's kernel."""
    for layer in model.layers:
        attention = layer.self_attention
        is_recurrent = isinstance(attention, GatedDeltaNet)
        yield attention.core if is_recurrent else attention.core_attention.kernel
        if model.parallel.tp_size == 1:
            yield from (module for name, module in attention.named_children() if name.startswith("linear_"))
            # The time of experts tells of how many tokens they were sent, and not of their rank's speed.
            if not layer.is_moe_layer:
                yield from (layer.mlp.linear_fc1, layer.mlp.linear_fc2)


class Stopwatch:
    """Sums the device's time between pairs of marks. On a GPU a mark is an event, for which the host does not wait."""

    def __init__(self) -> None:
        self.on_gpu = torch.cuda.is_available()
        self.marks: list[Any] = []

    def mark(self, *_hook_arguments: object) -> None:
        if self.on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self.marks.append(event)
        else:
            self.marks.append(time.perf_counter())

    def seconds(self) -> float:
        """Call it once the device has passed all marks, as it has when the step's metrics are read."""
        pairs = zip(self.marks[::2], self.marks[1::2], strict=True)
        return sum(start.elapsed_time(end) / 1000 if self.on_gpu else end - start for start, end in pairs)


class RankTimer:
    """Times this rank's own work. Whole steps take equally long on all ranks, since they wait for the slowest."""

    def __init__(self, job: TrainJob, model: PackedGPTModel, reporter: Reporter, first_step: int) -> None:
        self.job = job
        self.model = model
        self.parallel = model.parallel
        self.reporter = reporter
        self.first_step_of_job = first_step
        self.named: tuple[int | None, int | None] | None = None
        """The notably slow rank and the starved rank, as the log last had them."""
        self._begin_period(first_step)

    def _begin_period(self, first_step: int) -> None:
        self.first_step = first_step
        self.start_time = time.monotonic()
        self.compute_seconds = 0.0
        self.data_seconds = 0.0

    def add_data_wait(self, step: int, seconds: float) -> None:
        # Nothing can read a job's first batch ahead.
        if step > self.first_step_of_job:
            self.data_seconds += seconds

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        """Times the compute of the step in the block, if it is one of the sample. A job's first step compiles."""
        if self.parallel.world_size == 1 or (step - self.first_step_of_job) % TIMED_EVERY != 1:
            yield
            return
        stopwatch = Stopwatch()
        with ExitStack() as hooks:
            for module in modules_without_collectives(self.model):
                # It comes after Megatron's hook, which waits for the all-gather of the module's parameters.
                hooks.enter_context(module.register_forward_pre_hook(stopwatch.mark))
                hooks.enter_context(module.register_forward_hook(stopwatch.mark))
            yield
        # A rank with more layers than the others is not therefore a slow one.
        self.compute_seconds += stopwatch.seconds() / len(self.model.layers)

    def report(self, step: int, is_last: bool) -> None:
        """Writes `ranks.json` and names the slowest rank, if a period or the job ends. All ranks must call it."""
        # All ranks time the same steps, so they agree on whether there is anything to report.
        if not self.compute_seconds or not (is_last or step % REPORTED_EVERY == 0):
            return
        data_wait = self.data_seconds / (time.monotonic() - self.start_time)
        by_rank = self.parallel.all_gather_object((socket.gethostname(), self.compute_seconds, data_wait))
        hosts, compute_seconds, data_waits = zip(*by_rank, strict=True)
        times = RankTimes(self.first_step, step, list(hosts), list(compute_seconds), list(data_waits))
        self._begin_period(step + 1)
        if self.parallel.rank == 0:
            write_rank_times(self.job.folder, times)
            notable = (times.slowest if times.ratio >= NOTABLE_RATIO else None, times.starved)
            if is_last or notable != self.named:
                self.reporter.echo(f"{self.job.name}: {times.describe()}.")
                self.named = notable


@contextmanager
def tracing(job: TrainJob, step: int, rank: int, reporter: Reporter) -> Iterator[None]:
    """Records a trace of the block, if the stage's `profile` names this rank."""
    profile = job.loader_config.settings.profile
    if not profile or rank not in profile.ranks:
        yield
        return
    # By default it records the CPU, and the GPU where there is one.
    with torch.profiler.profile(record_shapes=True) as profiler, torch.profiler.record_function(f"step {step}"):
        yield
    path = job.folder / "traces" / f"step-{step}-rank-{rank}.json.gz"
    path.parent.mkdir(exist_ok=True)
    # torch compresses a file whose name ends in .gz.
    tmp_path = partial_name(path).with_suffix(".partial.gz")
    profiler.export_chrome_trace(str(tmp_path))
    tmp_path.replace(path)
    reporter.echo(f"{job.name}: the trace of step {step} is {path}.")
