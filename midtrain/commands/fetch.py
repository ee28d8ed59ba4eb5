"""`midtrain fetch`: downloading all that a recipe names, after saying how much it is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from rich.filesize import decimal

from data_prep.remote.settings import downloads_folder
from data_prep.remote.store import is_remote, saved_listing
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from midtrain.console import activity, echo, show_table
from midtrain.scoring.prerequisites import named_files
from midtrain.workdir import hub
from midtrain.workdir.fetching.downloading import Wanted, check_downloads, download_all, missing_bytes, missing_of
from midtrain.workdir.fetching.remote_files import only_drawn, remote_patterns, wanted_files
from midtrain.workdir.fetching.url_models import wanted_model
from midtrain.workdir.offline import absent_data, stand_in_for_bases
from midtrain.workdir.workspace import Workspace, base_key
from midtrain_common.errors import NotFound, error_context
from midtrain_common.faults import with_retries


def fetch(workspace: Workspace, dry_run: bool, update: bool, whole_pools: bool) -> None:
    from huggingface_hub.utils import disable_progress_bars

    with workspace.locked(shared=True):
        with activity("listing"):
            wanted = [*wanted_models(workspace, update), *wanted_data(workspace, update, whole_pools)]
            notes = [
                f"{each.key}: {note}" for each in wanted for note in (each.note, change_note(each, update)) if note
            ]
        downloads = missing_of(wanted)
        size = decimal(missing_bytes(downloads))
        show_sizes(wanted)
        for note in notes:
            echo(f"Note: {note}")
        if downloads:
            files = f"{len(downloads):,} files" if len(downloads) > 1 else "1 file"
            echo(f"To download: {size}, in {files}. The downloads folder is {downloads_folder()}.")
        if dry_run:
            check_downloads(downloads, update)
            return
        download_all(wanted, update)
        # huggingface_hub has only links left to make.
        with disable_progress_bars():
            workspace.fetch_all()
    echo(f"Downloaded {size}." if downloads else "Nothing is left to download.")
    for note in (*stand_in_for_bases(workspace)[1], *absent_data(workspace)):
        echo(f"Note: {note}")


def wanted_models(workspace: Workspace, update: bool) -> Iterator[Wanted]:
    """The large files of the bases and of the steps' models. What is small of a hub model is downloaded at once."""
    recipe = workspace.recipe
    small_locations = {"tokenizer": recipe.tokenizer.path}
    _ = workspace.chat_template
    for name, base in recipe.all_bases.items():
        key = base_key(name)
        small_locations |= {f"{key}.architecture": base.architecture}
        small_locations |= {f"{key}.init": base.init if isinstance(base.init, str) else None}
        with error_context(key):
            if base.path and is_remote(base.path):
                yield with_retries(wanted_model, key, base.path, True, update)
            elif base.path and hub.is_hub_id(base.path):
                yield hub.wanted_weights(key, base.path, workspace.fetch(base.path))
    for key, location in small_locations.items():
        with error_context(key):
            if location and is_remote(location):
                download_all([with_retries(wanted_model, key, location, False, update)], update)
            elif location:
                workspace.fetch(location)
    for model in workspace.data_models:
        yield hub.wanted_weights(model, model, hub.download(model, None, ["config.json"]))


def wanted_data(workspace: Workspace, update: bool, whole_pools: bool) -> Iterator[Wanted]:
    """The remote files of the sources, and of the benchmarks that are given as files."""
    recipe = workspace.recipe
    for name, source in recipe.sources.items():
        if patterns := remote_patterns(source):
            with error_context(f"sources.{name}"):
                wanted = with_retries(wanted_files, f"sources.{name}", patterns, update)
                if source.files and source.max_tokens and not whole_pools:
                    wanted = only_drawn(wanted, source, partial(tokenizer_for_samples, workspace))
            yield wanted
    benchmarks: dict[str, list[str]] = {}
    for key, pattern in named_files(recipe, sources=[]):
        if is_remote(pattern):
            benchmarks.setdefault(key, []).append(pattern)
    for key, patterns in benchmarks.items():
        with error_context(key):
            yield with_retries(wanted_files, key, patterns, update)


def tokenizer_for_samples(workspace: Workspace) -> Tokenizer | None:
    """The recipe's tokenizer, if it can be had before the base's weights. It only counts, so any end token will do."""
    recipe = workspace.recipe
    location = recipe.tokenizer.path or (recipe.base and recipe.base.path)
    with suppress(NotFound):
        if location and not recipe.tokenizer.train and (path := find_tokenizer(workspace.fetch(location))):
            return Tokenizer(TokenizerFile(path, model_eod=0, fast=recipe.tokenizer.fast))
    return None


def change_note(wanted: Wanted, update: bool) -> str:
    """A note if the host no longer has what an earlier fetch found there."""
    if update or not wanted.list_again or not any(map(saved_listing, wanted.listings)):
        return ""
    try:
        now = set(wanted.list_again())
    except NotFound as error:
        return f"what was fetched is kept, and could not be compared with its host: {error}"
    before = {file for files in wanted.listings.values() for file in files}
    if changed := {file.url for file in before ^ now}:
        return (
            f"{len(changed):,} of its files changed on the host since it was fetched, or were added or removed. "
            "It stays as it was, until `midtrain fetch --update`."
        )
    return ""


def show_sizes(wanted: Sequence[Wanted]) -> None:
    rows = [
        [
            each.key,
            f"{len(each.downloads):,}",
            decimal(sum(download.file.size for download in each.downloads)),
            decimal(missing_bytes(each.missing)) if each.missing else "",
        ]
        for each in wanted
        if each.downloads
    ]
    if rows:
        show_table("What the recipe names", ["key", "files", "size", "missing"], rows)
