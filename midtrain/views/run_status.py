"""All that `status` says of one run, and how it prints that."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from megatron_ext.checkpoint.stage_folder import saved_steps
from megatron_ext.curves.divergence import last_good_step, read_divergence, rewind_command
from megatron_ext.curves.rank_times import read_rank_times
from megatron_ext.curves.routing import CollapsingRouter, collapsing_routers
from megatron_ext.curves.spikes import Spike
from midtrain.console import echo, show_fields, show_table
from midtrain.views.progress import HELD_OUT, NewestScore, OddSteps, Progress, newest_scores, read_odd_steps
from midtrain.workdir.steering.history import history, steps_in_words
from midtrain.workdir.workspace import Workspace
from recipes.expand.runs import CheckpointRef, TrainRun

MOST_LISTED = 8
"""Of more spikes, or more stretches of skipped steps, only so many are printed."""


@dataclass
class RunStatus:
    """One entry under `stages` in `status --json`. The field names are its keys."""

    name: str
    state: str
    last_step: int | None = None
    """None for a run that does not train."""
    restarts: int = 0
    process: str | None = None
    """The process that works on it now."""
    progress: Progress | None = None
    odd_steps: OddSteps | None = None
    checkpoints: list[str] = field(default_factory=list)
    """By the names that `from` takes."""
    scores: list[NewestScore] = field(default_factory=list)
    slowest_rank: str | None = None
    collapsing_routers: list[CollapsingRouter] = field(default_factory=list)
    steering: list[str] = field(default_factory=list)
    """A phrase on each amendment and rewind."""
    divergence: str | None = None
    """What the trainer said when it stopped a run that has diverged."""
    commands: list[str] = field(default_factory=list)
    """What to try about the highest spike."""
    rewind_step: int | None = None
    """The checkpoint that the suggested rewind goes back to."""

    def add_details(self, workspace: Workspace, run: TrainRun, recipe_arguments: str) -> None:
        """Reads the rest from the run's folder. `recipe_arguments` stand for the recipe in the commands to try."""
        folder = workspace.layout.stage(run.name)
        saved = saved_steps(folder)
        self.checkpoints = [str(CheckpointRef(run.name, step)) for step in saved]
        self.odd_steps = read_odd_steps(folder)
        # A finished run's own scores have taken their place.
        self.scores = newest_scores(folder) if self.state != "done" else []
        self.slowest_rank = times.describe() if (times := read_rank_times(folder)) else None
        self.collapsing_routers = collapsing_routers(folder)
        self.steering = [
            f"amended after step {change.step}: {change.description}"
            if change.kind == "amendment"
            else f"rewound {change.description}"
            for change in history(workspace, run.name)
        ]
        if divergence := read_divergence(folder):
            self.divergence = divergence.message.replace(" RECIPE ", f" {recipe_arguments} ")
        elif spikes := self.odd_steps["spikes"]:
            spike = max(spikes, key=lambda each: each.excess)
            rewind = rewind_command(run.name, spike.first_step, spike.last_step, saved)
            self.rewind_step = last_good_step(spike.first_step, saved) or 0
            commands = [f"midtrain explain RECIPE {run.name} --step {spike.first_step}", rewind]
            self.commands = [command.replace("RECIPE", recipe_arguments, 1) for command in commands]


def duration(seconds: float) -> str:
    """A time in its two largest units, such as `2d 7h` or `5m 3s`."""
    left = max(round(seconds), 0)
    for size, unit, smaller_size, smaller_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if left >= size:
            return f"{left // size}{unit} {left % size // smaller_size}{smaller_unit}"
    return f"{left}s"


def loss_in_words(progress: Progress) -> str:
    words = f"{progress['loss']:.4f}"
    if trend := progress["trend"]:
        words += f", with a trend of {trend['change']:+.4f} in {trend['steps']} steps"
    return words


def speed_in_words(progress: Progress) -> str:
    utilization = f"{progress['mfu']:.1%} MFU, " if progress["mfu"] else ""
    return f"{utilization}{progress['tokens_per_second']:,.0f} tokens/s"


def spike_in_words(spike: Spike) -> str:
    steps = steps_in_words([(spike.first_step, spike.last_step)])
    ending = "" if spike.has_ended else ", and it is not back yet"
    return f"{steps}: the loss reached {spike.loss:.3f}, {spike.excess:.3f} above its trend{ending}"


def stretches(steps: Sequence[int]) -> list[tuple[int, int]]:
    """The first and the last of each stretch of consecutive steps."""
    groups = ([step for _, step in group] for _, group in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]))
    return [(group[0], group[-1]) for group in groups]


def spike_lines(spikes: Sequence[Spike]) -> list[str]:
    """The highest spikes and the newest, by step."""
    listed = {*sorted(spikes, key=lambda spike: -spike.excess)[: MOST_LISTED - 2], *spikes[-2:]}
    if len(spikes) <= MOST_LISTED:
        return [spike_in_words(spike) for spike in spikes]
    lines = [spike_in_words(spike) for spike in spikes if spike in listed]
    return [f"{len(spikes):,} in all, which --json lists. The highest and the newest:", *lines]


def skipped_in_words(steps: Sequence[int]) -> str:
    ranges = stretches(steps)
    which = "the newest at" if len(ranges) > MOST_LISTED else "at"
    return f"{len(steps):,} of the updates, {which} {steps_in_words(ranges[-MOST_LISTED:])}"


def router_lines(routers: Sequence[CollapsingRouter]) -> list[str]:
    """The routers with the most uneven loads, the worst first."""
    return [
        f"layer {router['layer']}'s router: load entropy {router['now']:.2f}, from {router['at_start']:.2f}"
        for router in sorted(routers, key=lambda router: router["now"])[:MOST_LISTED]
    ]


def collapse_in_words(status: RunStatus) -> str:
    """A note without figures, so that `--follow` prints it once."""
    return (
        f"{status.name}: a router is collapsing onto few experts. A broader mix or a higher "
        "train.router.balance_loss spreads the tokens."
    )


def fields_of(status: RunStatus, progress: Progress) -> Iterator[tuple[str, Sequence[str]]]:
    """The labelled lines under a run's name. Of a finished run, only what may still be acted on."""
    is_done = status.state == "done"
    if not is_done:
        process = f", by {status.process}" if status.process else ""
        yield "last step", [f"{duration(time.time() - progress['logged_at'])} ago{process}"]
        yield "loss", [loss_in_words(progress)]
        yield "speed", [speed_in_words(progress), *filter(None, [status.slowest_rank])]
    if odd_steps := status.odd_steps:
        yield "spikes", spike_lines(odd_steps["spikes"]) or ([] if is_done else ["none"])
        if odd_steps["skipped_steps"]:
            yield "skipped", [skipped_in_words(odd_steps["skipped_steps"])]
        if (first := odd_steps["searched_from"]) > 1:
            yield "not searched", [f"the steps before {first}, since the stage has no spikes.jsonl"]
    yield "collapsing", router_lines(status.collapsing_routers)
    yield "steered", status.steering
    yield "checkpoints", [", ".join(status.checkpoints) or "none"]


def show_scores(status: RunStatus) -> None:
    """Prints the capabilities, and then the held-out losses under one heading, which leaves room for long names."""

    def row(score: NewestScore) -> list[str]:
        changes = (
            "" if change is None else f"{change:+.4f}" for change in (score["since_previous"], score["since_first"])
        )
        return [score["name"].removeprefix(HELD_OUT), str(score["step"]), f"{score['value']:.4f}", *changes]

    rows = [row(score) for score in status.scores if not score["name"].startswith(HELD_OUT)]
    if held_out := [row(score) for score in status.scores if score["name"].startswith(HELD_OUT)]:
        rows += [["Held-out loss:"], *held_out]
    header = ["", "step", "score", "since previous", "since first"]
    show_table(f"{status.name}: the newest scores along the way", header, rows)


def show_details(status: RunStatus) -> None:
    """Prints what the table of stages has no room for."""
    if (progress := status.progress) and status.odd_steps:
        title = f"{status.name}: {status.state}, at step {progress['step']} of {status.last_step}"
        show_fields(title, fields_of(status, progress))
    if progress and status.rewind_step is not None:
        lost_steps = progress["step"] - status.rewind_step
        echo(f"  To see the highest spike's batch, and to take the last {lost_steps:,} steps again without it:")
        for command in status.commands:
            echo(f"    {command}")
    if status.divergence:
        echo(status.divergence)
    if status.state == "quiet":
        echo(quiet_in_words(status))


def show_runs(statuses: Sequence[RunStatus]) -> None:
    """Prints the longest parts first, and ends with the runs under way and the table of all."""
    finished = [status for status in statuses if status.state == "done"]
    unfinished = [status for status in statuses if status.state != "done"]
    for status in finished:
        show_details(status)
    for status in unfinished:
        if status.scores:
            show_scores(status)
    for status in unfinished:
        show_details(status)
    show_run_table(statuses)


def quiet_in_words(status: RunStatus) -> str:
    progress = status.progress
    silence = f"for {duration(time.time() - progress['logged_at'])}" if progress else "yet"
    return f"{status.name} has gone quiet: {status.process or 'its job'} runs, and has logged no step {silence}."


def row_of(status: RunStatus) -> list[str]:
    row = [status.name, status.state]
    if not (progress := status.progress):
        return row if status.last_step is None else [*row, f"0/{status.last_step}"]
    return [
        *row,
        f"{progress['step']}/{status.last_step}",
        f"{progress['loss']:.4f}",
        f"{progress['tokens_per_second']:,.0f}",
        f"{progress['mfu']:.0%}" if progress["mfu"] else "",
        duration(progress["seconds_left"]) if progress["step"] != status.last_step else "",
        str(status.restarts or ""),
    ]


def show_run_table(statuses: Sequence[RunStatus]) -> None:
    header = ["stage", "state", "step", "loss", "tokens/s", "MFU", "time left", "restarts"]
    rows = [dict(zip(header, row_of(status), strict=False)) for status in statuses]
    filled = [heading for heading in header if any(row.get(heading) for row in rows)]
    if rows:
        show_table("Stages", filled, ([row.get(heading, "") for heading in filled] for row in rows), 2)
