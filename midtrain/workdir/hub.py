"""Turning a folder's name or a hub id into a folder."""

import re
from contextlib import nullcontext, suppress
from pathlib import Path

from megatron_ext.checkpoint.generation_config import GENERATION_CONFIG
from midtrain_common.errors import NotFound
from midtrain_common.files import Json, digest, read_foreign_json, read_json, write_json

SMALL_FILES = [
    "config.json",
    GENERATION_CONFIG,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def is_hub_id(location: str) -> bool:
    """A name such as owner/model@revision, unless it is a path here, or lies in a folder here."""
    looks_like_one = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", location) and not location.endswith(
        (".json", ".model")
    )
    return (
        bool(looks_like_one)
        and not Path(location).exists()
        and not ("/" in location and Path(location).parent.is_dir())
    )


def fetch(location: str, weights: bool, pins: Path | None = None, pin: bool = False) -> Path:
    """`pins` remembers the commit, so that a run keeps its model when the hub's moves on, and needs no network."""
    if not is_hub_id(location):
        return Path(location).absolute()
    name, _, revision = location.partition("@")
    record = pins / f"{digest(location)}.json" if pins else None
    pinned = read_json(record) if record and record.is_file() else {}
    if pinned and Path(pinned["folder"]).is_dir() and pinned["weights"] >= weights:
        if record and pin and not pinned.get("generation_config"):
            # The first release did not fetch it. Without a network, the run goes on as it began.
            with suppress(NotFound):
                download(name, pinned["commit"], [GENERATION_CONFIG])
                write_json(record, pinned | {"generation_config": True})
        return Path(pinned["folder"])
    folder = download(name, pinned.get("commit") or revision or None, SMALL_FILES + WEIGHT_FILES * weights)
    if record and pin:
        fetched = {"weights": weights, "generation_config": True}
        write_json(record, {"id": location, "commit": folder.name, "folder": str(folder), **fetched})
    return folder


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        # Small files come at once, and their bar would only litter a command's output.
        with nullcontext() if any("safetensors" in one for one in patterns) else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # Its HTTP library's errors come through as well as its own.
        reason = str(error).strip().splitlines()[0]
        raise NotFound(f"'{name}' is no folder here, and could not be fetched from the hub: {reason}") from None


def read_config(path: Path) -> Json:
    return read_foreign_json(path / "config.json" if path.is_dir() else path)
