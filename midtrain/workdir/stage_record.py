"""`stage.json`: what a stage was started with, to which the recipe is held from then on."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any

from data_prep.build.builds import sound_copy_of
from megatron_ext.checkpoint.stage_folder import metric_lines, saved_steps
from midtrain.workdir.workspace import PIN, Workspace
from midtrain_common.files import Json, read_json, write_json
from recipes.schema.mix import MixPoint


@dataclass(frozen=True)
class StageRecord:
    identity: str
    definition: Json
    """All that decides the result, but for the mix and the data."""
    mixes: dict[int, list[MixPoint]] = field(default_factory=dict)
    """By the number of steps taken before each came into force."""
    shards: dict[str, str] = field(default_factory=dict)
    """Folders by source, relative to the workdir."""
    written_mix: Json = field(default_factory=dict)
    """The newest mix as the recipe had it, with its buckets."""
    skips: dict[str, dict[int, str]] = field(default_factory=dict)
    """By source, and by the number of steps taken before: the file that lists the documents left out from then on."""
    released_order: bool = False
    """Whether it reads its sources in the order of the first release."""

    @property
    def mix(self) -> list[MixPoint]:
        return self.mixes[max(self.mixes)] if self.mixes else []


def read_pin(workspace: Workspace, name: str) -> StageRecord | None:
    """None for a stage that has not taken a step, and so has nothing to lose."""
    folder = workspace.stage_folder(name)
    if not (folder / PIN).is_file() or not (saved_steps(folder) or (folder / "hf").is_dir() or metric_lines(folder)):
        return None
    saved = read_json(folder / PIN)
    mixes = {int(step): [MixPoint(**point) for point in points] for step, points in saved["mixes"].items()}
    skips = {name: {int(step): file for step, file in own.items()} for name, own in saved.get("skips", {}).items()}
    released_order = saved.get("released_order", True)
    return StageRecord(
        saved["identity"], saved["definition"], mixes, saved["shards"], saved["written_mix"], skips, released_order
    )


def write_pin(workspace: Workspace, name: str, pin: StageRecord) -> None:
    write_json(workspace.stage_folder(name) / PIN, asdict(pin))


def replace_damaged_builds(workspace: Workspace) -> None:
    """Points each stage whose shards are damaged at a sound build of the same documents, if there is one."""
    sound_copy = cache(sound_copy_of)
    for name in (path.parent.name for path in workspace.root.glob(f"stages/*/{PIN}")):
        if pin := read_pin(workspace, name):
            builds = {source: sound_copy(workspace.root / folder) for source, folder in pin.shards.items()}
            shards = {source: str(build.relative_to(workspace.root)) for source, build in builds.items()}
            if shards != pin.shards:
                write_pin(workspace, name, replace(pin, shards=shards))


def differences(then: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for name in {**then, **now}:
            yield from differences(then.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif then != now:
        yield f"{key}: was {json.dumps(then)}, now {json.dumps(now)}"


def mix_as_written(points: list[MixPoint]) -> Json:
    return {f"{100 * point.at:g}%": point.weights | ({"hold": True} if point.hold else {}) for point in points}
