"""Resolves a location in a recipe, which is a path, a URL or a Hugging Face hub id, to a local path."""

import re
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from data_prep.remote.faults import explain, patiently
from data_prep.remote.hosts import Hosts
from data_prep.remote.store import is_remote
from data_prep.remote.transfer import Download
from data_prep.tokenization.tokenizer import CHAT_TEMPLATES
from megatron_ext.checkpoint.generation_config import GENERATION_CONFIG
from midtrain.workdir.fetching.downloading import Wanted
from midtrain.workdir.fetching.url_models import fetch_model
from midtrain_common.errors import NotFound
from midtrain_common.files import Json, digest, read_foreign_json, read_json, write_json

SMALL_FILES = [
    "config.json",
    GENERATION_CONFIG,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    *CHAT_TEMPLATES,
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
PICKLED_FILES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
"""They are downloaded only of a model that has no safetensors."""


def is_hub_id(location: str) -> bool:
    """Whether a location has the form `owner/model@revision`, and neither exists here nor lies in a folder here."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", location) or location.endswith((".json", ".model")):
        return False
    is_in_local_folder = "/" in location and Path(location).parent.is_dir()
    return not Path(location).exists() and not is_in_local_folder


def fetch(location: str, weights: bool, commits_folder: Path | None = None, pin: bool = False) -> Path:
    """The local path of a location. Of a hub model, it downloads the small files, and the weights if asked to.

    `commits_folder` holds the commit of each hub id, so that a workdir keeps its model when the hub's moves on, and
    needs no network. With `pin`, the commit that is fetched is written there. A workdir that may not be written
    gets the weights at a URL only if they have been fetched.
    """
    if is_remote(location):
        return fetch_model(location, weights, may_download_weights=pin or not commits_folder)
    if not is_hub_id(location):
        return Path(location).absolute()
    name, _, revision = location.partition("@")
    record_path = commits_folder / f"{digest(location)}.json" if commits_folder else None
    record = read_json(record_path) if record_path and record_path.is_file() else {}
    if record and is_whole(record) and (record["weights"] or not weights):
        if record_path and pin and not record.get("generation_config"):
            # The first release did not fetch this file. Without a network, the run goes on as it began.
            with suppress(NotFound):
                download(name, record["commit"], [GENERATION_CONFIG])
                write_json(record_path, record | {"generation_config": True})
        return Path(record["folder"])
    patterns = SMALL_FILES + WEIGHT_FILES if weights else SMALL_FILES
    folder = download(name, record.get("commit") or revision or None, patterns)
    if weights and not any(folder.glob(WEIGHT_FILES[0])):
        patterns = SMALL_FILES + PICKLED_FILES
        folder = download(name, folder.name, patterns)
    if record_path and pin:
        record = {"id": location, "commit": folder.name, "folder": str(folder), "weights": weights}
        files = sorted(path.name for pattern in patterns for path in folder.glob(pattern) if path.parent == folder)
        write_json(record_path, record | {"generation_config": True, "files": files})
    return folder


def is_whole(record: Json) -> bool:
    """Whether a pinned snapshot still has its files. A scratch file system deletes old ones, and leaves the folder."""
    folder = Path(record["folder"])
    return folder.is_dir() and all((folder / name).is_file() for name in record.get("files", ()))


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Downloads the matching files of a hub model into the Hugging Face cache, and returns the snapshot's folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    has_weights = any("safetensors" in pattern or pattern in PICKLED_FILES for pattern in patterns)
    request = partial(snapshot_download, name, revision=revision, allow_patterns=patterns)
    try:
        # Small files come at once, and their bar would only litter a command's output.
        with nullcontext() if has_weights else disable_progress_bars():
            return Path(patiently(request, is_first=True))
    except Exception as error:  # The errors of its HTTP library come through as well as its own.
        reason = explain(error, name)
        raise NotFound(f"'{name}' is no folder here, and could not be fetched from the hub: {reason}") from None


def cache_of(snapshot: Path) -> Path:
    """The cache that holds a snapshot. Its files are links to blobs, which repositories may share."""
    return snapshot.parents[2]


def wanted_weights(key: str, location: str, snapshot: Path) -> Wanted:
    """The weights of a hub model's snapshot, as blobs of the cache, where `download` then finds them.

    huggingface_hub would start each of these files anew after a kill, and take a cut one for whole.
    """
    folder = f"hf://{location.partition('@')[0]}@{snapshot.name}"
    try:
        with Hosts() as hosts:
            files = hosts.glob(f"{folder}/{WEIGHT_FILES[0]}") or hosts.glob(f"{folder}/{PICKLED_FILES[0]}")
    except NotFound as error:
        # `download` may still find them in the cache.
        return Wanted(key, [], note=f"its weights could not be compared with the hub's: {error}")
    downloads = []
    for file in files:
        link = snapshot / file.url.rpartition("/")[2]
        blob = snapshot.parents[1] / "blobs" / file.checksum.partition(":")[2]
        downloads.append(Download(file, link.resolve() if link.exists() else blob))
    return Wanted(key, downloads)


def read_config(path: Path) -> Json:
    """A Hugging Face config, given its file or the model's folder."""
    return read_foreign_json(path / "config.json" if path.is_dir() else path)
