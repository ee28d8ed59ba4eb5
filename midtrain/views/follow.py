"""`status --follow`: a line for each thing that happens, and each running stage's progress."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass

from rich.live import Live
from rich.text import Text

from midtrain.console import console
from midtrain.views.run_status import (
    RunStatus,
    duration,
    quiet_in_words,
    skipped_in_words,
    speed_in_words,
    spike_in_words,
)


@dataclass(frozen=True)
class Snapshot:
    """The workdir at one moment."""

    runs: Mapping[str, RunStatus]
    notes: list[str]
    """Sentences on failed jobs and gates."""
    is_busy: bool
    """Whether any job is queued, or any process works on the workdir."""


Look = Callable[[Snapshot], Snapshot]
"""Returns the snapshot that follows the one that it is given."""


def progress_line(status: RunStatus) -> str:
    if not (progress := status.progress):
        return f"{status.name}: {status.state}"
    trend = f" ({trend['change']:+.4f} in {trend['steps']} steps)" if (trend := progress["trend"]) else ""
    return (
        f"{status.name}: step {progress['step']} of {status.last_step}, loss {progress['loss']:.4f}{trend}, "
        f"{speed_in_words(progress)}, {duration(progress['seconds_left'])} left"
    )


def facts(status: RunStatus) -> Iterator[str]:
    """Sentences that stay the same while they are true, so that each is printed once."""
    name = status.name
    if status.odd_steps:
        for spike in status.odd_steps["spikes"]:
            yield f"{name}: a spike at {spike_in_words(spike)}"
    yield from (f"{name}: try `{command}`" for command in status.commands)
    yield from (f"{name}: {phrase}" for phrase in status.steering)
    yield from (f"{name}: saved {checkpoint}" for checkpoint in status.checkpoints)
    for score in status.scores:
        change = "" if score["since_previous"] is None else f" ({score['since_previous']:+.4f})"
        yield f"{name}: at step {score['step']}, {score['name']} is {score['value']:.4f}{change}"
    if status.divergence:
        yield status.divergence


def run_news(before: RunStatus, now: RunStatus) -> Iterator[str]:
    known = set(facts(before))
    yield from (fact for fact in facts(now) if fact not in known)
    if now.odd_steps:
        skipped_before = set(before.odd_steps["skipped_steps"] if before.odd_steps else ())
        if skipped := [step for step in now.odd_steps["skipped_steps"] if step not in skipped_before]:
            yield f"{now.name}: skipped {skipped_in_words(skipped)}"
    if now.state != before.state:
        yield quiet_in_words(now) if now.state == "quiet" else f"{now.name}: {now.state}"


def news(before: Snapshot, now: Snapshot, with_progress: bool) -> Iterator[str]:
    for name, status in now.runs.items():
        earlier = before.runs.get(name, RunStatus(name, "to do"))
        if with_progress and status.progress and status.progress != earlier.progress:
            yield progress_line(status)
        yield from run_news(earlier, status)
    yield from (note for note in now.notes if note not in before.notes)


def snapshots(first: Snapshot, look: Look, seconds: float) -> Iterator[tuple[Snapshot, Snapshot]]:
    """Yields each new snapshot after the one before it, until nothing goes on."""
    before = first
    while before.is_busy:
        time.sleep(seconds)
        now = look(before)
        yield before, now
        before = now


def follow(first: Snapshot, look: Look, seconds: float) -> None:
    """Prints what changes. On a terminal the progress is redrawn below that, and in a pipe it is printed too."""
    output = console()
    in_terminal = sys.stdout.isatty()

    def progress_lines(snapshot: Snapshot) -> Text:
        training = (
            status for status in snapshot.runs.values() if status.process or status.state in ("running", "quiet")
        )
        return Text("\n".join(map(progress_line, training)) if in_terminal else "")

    output.print()
    with Live(progress_lines(first), console=output, auto_refresh=False, transient=True) as live:
        for before, now in snapshots(first, look, seconds):
            for line in news(before, now, with_progress=not in_terminal):
                output.print(f"{time.strftime('%H:%M:%S')} {line}", soft_wrap=True)
            live.update(progress_lines(now), refresh=True)
    output.print("Nothing is running or queued.")


def follow_as_json(first: Snapshot, look: Look, seconds: float) -> None:
    """Prints a line for each run, and then one whenever a run's status changes."""
    for status in first.runs.values():
        print(json.dumps(asdict(status)), flush=True)
    for before, now in snapshots(first, look, seconds):
        for name, status in now.runs.items():
            if status != before.runs.get(name):
                print(json.dumps(asdict(status)), flush=True)
