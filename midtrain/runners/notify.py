"""The events that a user's `notify` command is told of. `slurm/notify.sh` calls the command, once for each."""

import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.checkpoint.stage_folder import last_metrics
from midtrain.console import echo
from midtrain.experiments.saved import GuardsFile, read_files
from midtrain.graph.names import export_of
from midtrain.graph.node import HeldBack, Node
from midtrain.graph.nodes.decide import DecisionNode
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import Diverged, MidtrainError
from midtrain_common.files import digest, file_stamps, write_bytes
from midtrain_common.installation import ROOT
from recipes.loading.loader import notify_settings
from recipes.schema.site import EventKind, Notify


@dataclass(frozen=True)
class Event:
    kind: EventKind
    stage: str
    """The stage or run that it is about. It is empty for a failure in the data."""
    message: str
    occasion: object
    """A JSON value that tells it from other events of this kind and stage, and is the same if it is only seen again."""

    @property
    def fields(self) -> list[str]:
        """Its key, kind, stage and message, as notify.sh takes them."""
        text = self.message.replace("\0", "").encode(errors="replace").decode()
        return [digest([self.kind, self.stage, self.occasion]), self.kind, self.stage, text[:10_000]]


def export_stamps(workspace: Workspace, runs: Iterable[str]) -> list[object]:
    """A value that changes when one of the runs is exported anew, as after `--restart`."""
    return list(file_stamps(str(workspace.layout.export(name) / "config.json") for name in runs).values())


def is_export(node: Node) -> bool:
    """Whether the node writes its run's export."""
    return export_of(node.run_name or "") in node.provides


def untold_mark(node: Node) -> Path:
    return node.scope.layout.events / f"{digest(node.name)}.untold"


def stage_finished(node: Node) -> Event | None:
    """The event of a stage whose last seed or arm the node has exported."""
    workspace = node.workspace
    run = workspace.runs.by_name.get(node.run_name or "")
    if not run or not is_export(node):
        return None
    runs = [each for each in workspace.runs.by_name.values() if each.stage == run.stage]
    if not all(is_finished(workspace, each) for each in runs):
        return None
    if len(runs) == 1:
        message = f"'{run.stage}' has finished. Its model is {workspace.layout.export(run.name)}"
    else:
        message = f"All {len(runs)} runs of '{run.stage}' have finished, in {workspace.root}"
    return Event("finished", run.stage, message, export_stamps(workspace, (each.name for each in runs)))


def guard_broken(node: Node) -> Event | None:
    """The event of a run whose guards the node has found broken. An arm's are left to its verdict."""
    if not isinstance(node, DecisionNode):
        return None
    workspace = node.workspace
    name = node.decision.name
    path = node.decision.path
    if path != workspace.layout.guards(name) or not path.is_file() or workspace.runs.is_arm(name):
        return None
    saved = read_files([name], workspace.layout.guards, GuardsFile)[name]
    if not (broken := [guard for guard in saved.guards if not guard.holds]):
        return None
    clauses = [
        f"{guard.label} is {guard.forgetting:.4g} worse than in '{guard.against}', and the tolerance is "
        f"{guard.tolerance:g}"
        for guard in broken
    ]
    occasion = [export_stamps(workspace, [name]), [guard.label for guard in broken]]
    return Event("guard_broken", name, f"'{name}' has broken a guard: {'; '.join(clauses)}.", occasion)


def gate_failed(node: Node, reason: HeldBack) -> Event:
    name = node.run_name or ""
    record = node.scope.layout.gate(name)
    # The message also names the stages that are held back, and one more of those is no new failure.
    occasion = [export_stamps(node.workspace, [name]), record.read_text() if record.is_file() else str(reason)]
    return Event("gate_failed", name, str(reason), occasion)


def node_failed(node: Node, error: Exception) -> Event:
    """The event of a failure. It is a new one if its cause is, or if the node has done any work since."""
    name = node.run_name or ""
    last_row = None
    with suppress(MidtrainError, OSError):
        last_row = last_metrics(node.scope.layout.stage(name)) if name else None
    if isinstance(error, Diverged):
        return Event("diverged", name, str(error), last_row)
    cause = str(error) if isinstance(error, MidtrainError) else f"{type(error).__name__}: {error}"
    return Event("failed", name, f"{node.name} failed: {cause}", [node.name, cause, last_row])


def notify_variables(workspace: Workspace, notify: Notify) -> dict[str, str]:
    """The environment of notify.sh."""
    return {
        "MIDTRAIN_NOTIFY": notify.run,
        "MIDTRAIN_NOTIFY_EVENTS": " ".join(notify.events),
        "MIDTRAIN_NOTIFY_TIMEOUT": str(notify.timeout),
        "MIDTRAIN_WORKDIR": str(workspace.root),
    }


class Notifier:
    """Hears how each node ended, and makes events of that. This class itself tells no one."""

    def is_on(self) -> bool:
        return False

    def send(self, event: Event) -> None:
        raise NotImplementedError

    def begins(self, node: Node) -> None:
        """Marks a node whose end may be an event. The mark outlasts a kill between its last write and `ended`."""
        if self.is_on() and (is_export(node) or isinstance(node, DecisionNode)):
            with suppress(OSError):
                node.scope.layout.events.mkdir(exist_ok=True)
                untold_mark(node).touch()

    def catch_up(self, node: Node) -> None:
        """Tells of a node that a killed process had finished."""
        if self.is_on() and untold_mark(node).exists() and node.is_done():
            self.ended(node)

    def ended(self, node: Node, error: Exception | None = None) -> None:
        if not self.is_on():
            return
        try:
            if isinstance(error, HeldBack) and node.IS_GATE:
                self.send(gate_failed(node, error))
            elif error:
                self.send(node_failed(node, error))
            else:
                if event := stage_finished(node) or guard_broken(node):
                    self.send(event)
                untold_mark(node).unlink(missing_ok=True)
        except (MidtrainError, OSError) as fault:
            echo(f"Note: the notify command could not be told how {node.name} ended: {fault}")


class LocalNotifier(Notifier):
    """Calls the recipe's or the site's command from this process."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.notify = notify_settings(workspace.recipe)

    def is_on(self) -> bool:
        return self.notify is not None

    def send(self, event: Event) -> None:
        self._call_script(*event.fields)

    def send_left_over(self) -> None:
        """Tells the events that a job left behind because its time was up."""
        if self.notify and any(self.workspace.layout.events.glob("*.event")):
            self._call_script()

    def _call_script(self, *arguments: str) -> None:
        assert self.notify
        environment = os.environ | notify_variables(self.workspace, self.notify)
        command = ["/bin/bash", str(ROOT / "slurm" / "notify.sh"), *arguments]
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=False)


class JobNotifier(Notifier):
    """Leaves events for the job's script, which calls the command outside any container.

    An error that ends the job is left to the script altogether, since only it knows of a requeue.
    """

    def __init__(self, workspace: Workspace, settings_file: Path) -> None:
        self.folder = workspace.layout.events
        self.settings_file = settings_file

    def is_on(self) -> bool:
        return self.settings_file.is_file()

    def ended(self, node: Node, error: Exception | None = None) -> None:
        if error is None or isinstance(error, HeldBack):
            super().ended(node, error)

    def send(self, event: Event) -> None:
        key, *lines = event.fields
        write_bytes(self.folder / f"{key}.event", "\n".join(lines).encode())
