"""Checkpoints, tokenizers and configs that are named by a URL.

A plain HTTP host lists no folder. So the names that a format may have are asked for, and its index gives the rest.
"""

import posixpath
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from data_prep.remote.hosts import Hosts
from data_prep.remote.store import RemoteFile, copy_path, public_url, saved_listing, split_query
from data_prep.remote.transfer import Download
from data_prep.tokenization.tokenizer import FILE_NAMES, SETTINGS_FILES
from megatron_ext.checkpoint.formats import olmo_trainer
from megatron_ext.checkpoint.formats.dcp_index import data_files
from megatron_ext.checkpoint.formats.hf_files import INDEX_SUFFIX, PICKLED, SAFETENSORS
from megatron_ext.checkpoint.generation_config import GENERATION_CONFIG
from megatron_ext.checkpoint.identify import OLMO_CORE_TENSORS
from megatron_ext.checkpoint.record import RECORD, TOKENIZER, listed_files
from midtrain.workdir.fetching.downloading import Wanted, download_all, download_unasked
from midtrain_common.errors import MidtrainError, NotFound
from midtrain_common.files import read_foreign_json

CONFIG = "config.json"
DCP_INDEX = ".metadata"
WEIGHT_INDEXES = (SAFETENSORS + INDEX_SUFFIX, PICKLED + INDEX_SUFFIX)
TEMPLATE_NAMES = ("tool_use", "rag")
"""The names of further chat templates that are asked for: those that transformers documents."""
TOKENIZER_FILES = list(
    dict.fromkeys(file.replace("*", name) for file in (*FILE_NAMES, *SETTINGS_FILES) for name in TEMPLATE_NAMES)
)
SMALL_FILES = [CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES]
FILE_SUFFIXES = (".json", ".model")
"""A URL with one of these names a config or a tokenizer, and any other a folder."""


class RemoteFolder:
    """A folder on a host, in which files are looked up by name."""

    def __init__(self, url: str, hosts: Hosts, update: bool) -> None:
        self.url = url
        self.hosts = hosts
        self.update = update
        self.found: dict[str, RemoteFile] = {}

    def url_of(self, name: str) -> str:
        address, query = split_query(self.url)
        return f"{address}/{name}{query}"

    def take(self, names: Iterable[str]) -> list[str]:
        """Adds those of the files that the host has to `found`, and returns their names."""
        names = list(names)
        unknown = [name for name in names if name not in self.found]
        files = self.hosts.look_up_all([self.url_of(name) for name in unknown])
        self.found |= {name: file for name, file in zip(unknown, files, strict=True) if file}
        return [name for name in names if name in self.found]

    def take_first(self, names: Sequence[str]) -> bool:
        """Takes the first of the files that the host has, and returns whether it has one."""
        return any(self.take([name]) for name in names)

    def require(self, names: Iterable[str]) -> None:
        names = sorted(set(names))
        if outside := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
            raise MidtrainError(f"the index at {public_url(self.url)} points outside its folder, to {outside[0]}.")
        if absent := sorted(set(names) - set(self.take(names))):
            raise NotFound(f"the checkpoint is not whole: its host has no {public_url(self.url_of(absent[0]))}.")

    def download(self, name: str) -> Path:
        """Downloads an index that was taken, and returns its copy."""
        download = Download(self.found[name])
        download_all([Wanted(name, [download])], self.update)
        with download.path.open("rb") as index:
            is_page = index.read(100).lstrip().startswith(b"<")
        if is_page:
            # A reader would take the folder for that format from now on.
            download.path.unlink()
            raise MidtrainError(
                f"the host answers with a web page for {public_url(self.url_of(name))}. It may want a login, or it "
                "does so for files that it lacks. Download the checkpoint by other means, and name its folder."
            )
        return download.path


def take_checkpoint(folder: RemoteFolder) -> None:
    """Takes the files that midtrain reads of the checkpoint in a folder, whatever its format."""
    if folder.take([f"{OLMO_CORE_TENSORS}/{DCP_INDEX}"]):
        names = data_files(folder.download(f"{OLMO_CORE_TENSORS}/{DCP_INDEX}").parent)
        folder.require([CONFIG, *(f"{OLMO_CORE_TENSORS}/{name}" for name in names)])
        # Adam's step count may be only here.
        folder.take(["train/rank0.pt"])
    elif folder.take([DCP_INDEX]):
        folder.require(data_files(folder.download(DCP_INDEX).parent))
        folder.take(["common.pt", "metadata.json", *(f"{TOKENIZER}/{name}" for name in TOKENIZER_FILES)])
    elif folder.take([CONFIG]) and folder.take_first([WEIGHT_INDEXES[0], SAFETENSORS, WEIGHT_INDEXES[1], PICKLED]):
        for index in folder.found.keys() & WEIGHT_INDEXES:
            folder.require(read_foreign_json(folder.download(index)).get("weight_map", {}).values())
    elif folder.take([olmo_trainer.CONFIG]) and folder.take_first(olmo_trainer.WEIGHT_FILES):
        folder.take_first(olmo_trainer.OPTIMIZER_FILES)
        folder.take([olmo_trainer.TRAINER_STATE])
    else:
        raise NotFound(
            f"{public_url(folder.url)} holds no checkpoint, or its host allows no access. Give the folder that has "
            f"{OLMO_CORE_TENSORS}/{DCP_INDEX} (OLMo-core), {olmo_trainer.CONFIG} and the weights (the OLMo trainer), "
            f"{CONFIG} and safetensors (Hugging Face), or {DCP_INDEX} (Megatron)."
        )
    folder.take(SMALL_FILES)
    if folder.take([RECORD]):
        folder.require(listed_files(folder.download(RECORD).parent))


def split_location(url: str) -> tuple[str, str]:
    """The URL of the folder that a location is or lies in, without a last slash, and the name of its file if any."""
    address, query = split_query(url)
    if address.endswith(FILE_SUFFIXES):
        folder, name = posixpath.split(address)
        return folder + query, name
    return address.rstrip("/").removesuffix(f"/{OLMO_CORE_TENSORS}") + query, ""


def list_model(url: str, weights: bool, update: bool) -> list[RemoteFile]:
    """Asks the host for a checkpoint's files, or without `weights` for only those of a tokenizer or a config."""
    folder_url, name = split_location(url)
    with Hosts() as hosts:
        folder = RemoteFolder(folder_url, hosts, update)
        if weights:
            take_checkpoint(folder)
        elif not folder.take([name] if name else SMALL_FILES):
            raise NotFound(f"there is no tokenizer or config at {public_url(url)}, or its host allows no access.")
        elif name:
            # A tokenizer's settings lie beside it.
            folder.take(SMALL_FILES)
    return list(folder.found.values())


def listing_name(url: str, weights: bool) -> str:
    folder_url, name = split_location(url)
    return f"{'checkpoint' if weights else f'settings {name}'} at {folder_url}"


def present_files(files: Sequence[RemoteFile]) -> list[RemoteFile]:
    """The versions that the host now has of these files."""
    with Hosts() as hosts:
        return list(filter(None, hosts.look_up_all([file.url for file in files])))


def wanted_model(key: str, url: str, weights: bool, update: bool = False) -> Wanted:
    """The files at a location. Once it has been fetched they stay the same, unless `update` is set."""
    name = listing_name(url, weights)
    saved = saved_listing(name) or []
    files = list_model(url, weights, update) if update or not saved else saved
    # A reader finds a checkpoint's files by looking into its folder.
    gone = {file.url for file in saved} - {file.url for file in files}
    return Wanted(
        key, list(map(Download, files)), {name: files}, partial(present_files, files), [*map(copy_path, gone)]
    )


def fetch_model(url: str, weights: bool, may_download_weights: bool) -> Path:
    """The local copy of a checkpoint, or without `weights` of a tokenizer or a config.

    A checkpoint is here whole or not at all, since what it holds shows only in its large files.
    """
    folder_url, name = split_location(url)
    if weights and not may_download_weights:
        if not saved_listing(listing_name(url, weights)) or wanted_model(url, url, weights).missing:
            raise NotFound(f"{public_url(url)} is not downloaded, or not whole. Run `midtrain fetch`.")
    else:
        download_unasked(wanted_model(public_url(url), url, weights))
    return copy_path(folder_url) / name
