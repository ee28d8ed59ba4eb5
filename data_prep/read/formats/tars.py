"""Tar archives of WebDataset samples."""

import functools
import io
import sys
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath
from types import ModuleType
from typing import Any, NoReturn, Self

from data_prep.read.formats.json_files import parse_json
from data_prep.read.formats.rows import MOST_CHARACTERS, TEXT_SUFFIXES, TOO_LONG, Rows, Skipped, as_text
from data_prep.read.inputs import InputFile


@functools.cache
def tar_iterators() -> ModuleType:
    """webdataset's module for tars. The package would load torch if it could, which costs each worker seconds."""
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from webdataset import tariterators
    finally:
        if hide_torch:
            del sys.modules["torch"]
    return tariterators


class WholeHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end, and would lose the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        follows_end_mark, archive.at_end_mark = getattr(archive, "at_end_mark", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.at_end_mark = type(error).__name__ == "EOFHeaderError"
            if archive.at_end_mark or (follows_end_mark and type(error).__name__ == "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"the archive is cut short or damaged ({error})") from None


def read_webdataset(file: InputFile) -> Rows:
    """Neighbouring members that share a name up to its first dot are one sample."""
    skipped: list[Skipped] = []
    extensions_by_key: dict[str, frozenset[str]] = {}
    samples = tar_iterators().group_by_keys(sample_members(file, skipped), handler=refuse_twins)
    for number, sample in enumerate(samples, 1):
        key, _ = sample.pop("__key__"), sample.pop("__url__")
        if key in extensions_by_key and extensions_by_key[key].isdisjoint(sample):
            raise ValueError(f"the members of '{key}' lie apart. Make the archive with tar --sort=name")
        extensions_by_key[key] = frozenset(sample)
        yield number, partial(sample_fields, key, sample)
    yield from skipped


def refuse_twins(error: Exception) -> NoReturn:
    """webdataset's error handler."""
    name, is_twin, _ = str(error.args[0] if error.args else "").partition(": duplicate file name")
    if is_twin:
        raise ValueError(f"two members in a row are named {name}")
    raise error


def sample_members(file: InputFile, skipped: list[Skipped]) -> Iterator[dict[str, Any]]:
    """The members as webdataset's own iterator gives them. That one passes over links and damage without a word."""
    # With ignore_zeros, reading goes on past an end mark: to an archive that was joined on, and to gzip's checksum.
    with (
        file.open() as stream,
        tarfile.open(fileobj=stream, mode="r|*", tarinfo=WholeHeader, ignore_zeros=True) as archive,
    ):
        while member := archive.next():
            path = PurePosixPath(member.name)
            if member.isdir():
                continue
            if reason := why_skipped(member, path):
                skipped.append(Skipped(f"{file.url}, member {path}", "tar_member", reason))
            elif member.size > 4 * MOST_CHARACTERS:
                raise ValueError(f"{member.name}: {TOO_LONG}")
            elif content := archive.extractfile(member):
                yield {"fname": str(path), "data": content.read(), "__url__": file.url}


def why_skipped(member: tarfile.TarInfo, path: PurePosixPath) -> str | None:
    if not member.isfile():
        return f"it is a link to {member.linkname}" if member.linkname else "it is no regular file"
    if any(part.startswith(".") and part != ".." for part in path.parts):
        return "it is hidden"
    extension = tar_iterators().base_plus_ext(str(path))[1]
    if not extension:
        return "its name has no extension, which would name its field"
    if any(name.startswith("__") and name.endswith("__") for name in (path.parts[0], extension)):
        return "WebDataset keeps such names for metadata"
    return None


def sample_fields(key: str, members: dict[str, bytes]) -> dict[str, Any]:
    texts = {extension: as_text(io.BytesIO(content)).read() for extension, content in members.items()}
    fields: dict[str, Any] = {"id": key}
    if "json" in texts:
        texts["json"] = parse_json(texts["json"])
        fields |= texts["json"] if isinstance(texts["json"], dict) else {}
    fields |= texts
    plain = [extension for extension in texts if f".{extension}".endswith(TEXT_SUFFIXES)]
    # Of notes.txt and notes.old.txt, neither is `text`: the other would be lost uncounted.
    if len(plain) == 1 and (plain == ["txt"] or "text" not in fields):
        fields["text"] = texts[plain[0]]
    return fields
