"""Tar archives of WebDataset samples. Neighbouring members that share a name up to its first dot are one sample."""

import functools
import re
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath
from types import ModuleType
from typing import Any, NoReturn, Self

from data_prep.read.formats.json_files import parse_json
from data_prep.read.formats.plain_text import TEXT_SUFFIXES
from data_prep.read.formats.rows import MAX_CHARACTERS, TOO_LONG, Rows, Skipped, bytes_as_text
from data_prep.read.inputs import InputFile

HIDDEN = re.compile(r"(?:\A|/)\.(?!\.(?:/|\Z))")
"""A part of a path that starts with a dot, and is not `..`."""


@functools.cache
def tar_iterators() -> ModuleType:
    """The module `webdataset.tariterators`, imported without torch, which would cost each worker seconds."""
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from webdataset import tariterators
    finally:
        if hide_torch:
            del sys.modules["torch"]
    return tariterators


class StrictTarInfo(tarfile.TarInfo):
    """A member's header that raises if it is missing or damaged, unless an end mark came just before.

    tarfile would take such a header for the end of the archive, and lose the rest in silence.
    """

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        follows_end_mark = archive.at_end_mark
        archive.at_end_mark = False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # tarfile does not export these two types: a block of zeros, and no block at all.
            archive.at_end_mark = type(error).__name__ == "EOFHeaderError"
            if archive.at_end_mark or (follows_end_mark and type(error).__name__ == "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"the archive is cut short or damaged ({error})") from None


class StrictTarFile(tarfile.TarFile):
    """An archive that is read with `StrictTarInfo`."""

    tarinfo = StrictTarInfo
    at_end_mark = False


@contextmanager
def open_tar(file: InputFile) -> Iterator[tarfile.TarFile]:
    """Opens an archive to be streamed."""
    with file.open() as stream:
        try:
            # With ignore_zeros, reading goes on past an end mark: to an archive joined on, and to gzip's checksum.
            archive = StrictTarFile.open(fileobj=stream, mode="r|*", ignore_zeros=True)
        except tarfile.ReadError:
            file.check_compression()
            raise
        with archive:
            yield archive


def read_webdataset(file: InputFile) -> Rows:
    """A row for each sample, and then the members that belong to no sample."""
    skipped: list[Skipped] = []
    extensions_by_key: dict[str, frozenset[str]] = {}
    samples = tar_iterators().group_by_keys(sample_members(file, skipped), handler=explain_duplicate_name)
    for number, sample in enumerate(samples, 1):
        key = sample.pop("__key__")
        del sample["__url__"]
        # A key that comes again with the same extensions is another sample, as in archives that were joined.
        if key in extensions_by_key and extensions_by_key[key].isdisjoint(sample):
            raise ValueError(f"the members of '{key}' lie apart. Make the archive with tar --sort=name")
        extensions_by_key[key] = frozenset(sample)
        yield number, partial(sample_fields, key, sample)
    yield from skipped


def explain_duplicate_name(error: Exception) -> NoReturn:
    """The error handler for webdataset. It raises every error, and rewords the one for two members of one name."""
    name, is_duplicate, _ = str(error.args[0] if error.args else "").partition(": duplicate file name")
    if is_duplicate:
        raise ValueError(f"two members in a row are named {name}")
    raise error


def sample_members(file: InputFile, skipped: list[Skipped]) -> Iterator[dict[str, Any]]:
    """The members that belong to samples, in the form that `group_by_keys` takes. The rest are added to `skipped`.

    webdataset's own iterator would pass over links and damage without a word.
    """
    with open_tar(file) as archive:
        while member := archive.next():
            # tarfile would keep every member's header until the end.
            archive.members.clear()  # type: ignore[attr-defined]
            if member.isdir():
                continue
            path = without_idle_parts(member.name)
            if reason := why_skipped(member, path):
                skipped.append(Skipped(f"{file.url}, member {path}", "tar_member", reason))
            elif member.size > 4 * MAX_CHARACTERS:
                raise ValueError(f"{member.name}: {TOO_LONG}")
            else:
                yield {"fname": path, "data": content_of(member, archive), "__url__": file.url}


def without_idle_parts(name: str) -> str:
    """A member's name without `./` and doubled slashes. Few names have any, and making a path is slow."""
    return str(PurePosixPath(name)) if "./" in name or "//" in name or name.endswith(("/", ".")) else name


def content_of(member: tarfile.TarInfo, archive: Any) -> bytes:
    """The bytes of the regular file whose header was just read. `extractfile` costs more than a small one's reading."""
    content = archive.extractfile(member).read() if member.issparse() else archive.fileobj.read(member.size)
    if len(content) < member.size:
        raise tarfile.ReadError("the archive is cut short")
    return content


def why_skipped(member: tarfile.TarInfo, path: str) -> str | None:
    """The reason why a member belongs to no sample, or None if it belongs to one."""
    if not member.isfile():
        return f"it is a link to {member.linkname}" if member.linkname else "it is no regular file"
    if HIDDEN.search(path):
        return "it is hidden"
    extension = tar_iterators().base_plus_ext(path)[1]
    if not extension:
        return "its name has no extension, which would name its field"
    if "__" in path and any(name.startswith("__") and name.endswith("__") for name in (path.split("/")[0], extension)):
        return "WebDataset keeps such names for metadata"
    return None


def sample_fields(key: str, content_by_extension: dict[str, bytes]) -> dict[str, Any]:
    """A sample's fields: `id`, the keys of its JSON member, each member by its extension, and `text`."""
    members: dict[str, Any] = {extension: bytes_as_text(content) for extension, content in content_by_extension.items()}
    fields: dict[str, Any] = {"id": key}
    if "json" in members:
        members["json"] = parse_json(members["json"])
        if isinstance(members["json"], dict):
            fields |= members["json"]
    fields |= members
    text_extensions = [extension for extension in members if f".{extension}".endswith(TEXT_SUFFIXES)]
    # Of notes.txt and notes.old.txt, neither is `text`: the other would be lost uncounted.
    if len(text_extensions) == 1 and (text_extensions == ["txt"] or "text" not in fields):
        fields["text"] = members[text_extensions[0]]
    return fields
