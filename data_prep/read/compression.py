"""Decompressing input files. A file's name says how it is compressed, and its first bytes must agree."""

import io
import lzma
import re
from collections.abc import Buffer
from typing import IO, Any, cast

import pyarrow
from backports import zstd
from isal import igzip, isal_zlib

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
MAGIC_BYTES = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    # The second form is a skippable frame, with which pzstd starts.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zip": re.compile(rb"PK\x03\x04"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
}
ZSTD_WINDOW_LOG = 31
"""The largest window accepted, which `zstd --long=31` writes. A frame takes only as much memory as its own window."""
XZ_READ_BYTES = 1 << 16
GZIP_ERROR = cast("type[Exception]", isal_zlib.error)
DECOMPRESSION_ERRORS = (EOFError, GZIP_ERROR, lzma.LZMAError, zstd.ZstdError)


def detect_compression(head: bytes) -> str | None:
    """The compression that a file's first bytes show, if any. It serves error messages, and never selects a reader."""
    return next((name for name, magic in MAGIC_BYTES.items() if magic.match(head)), None)


def refuse_misnamed(head: bytes, named_compression: str | None) -> None:
    """Raises ValueError if a file that starts with `head` has another compression than its name says."""
    actual = detect_compression(head)
    if actual in (None, named_compression):
        return
    suffix = next((suffix for suffix, name in COMPRESSION_BY_SUFFIX.items() if name == actual), None)
    claim = f"its name says {named_compression}" if named_compression else "its name does not say so"
    remedy = f"Make its name end in {suffix}, or decompress it" if suffix else "Unpack it"
    raise ValueError(f"it is compressed with {actual}, but {claim}. {remedy}")


def refuse_compressed_twice(decompressed_head: bytes) -> None:
    """Raises ValueError if the decompressed content of a file is itself compressed."""
    if inner := detect_compression(decompressed_head):
        raise ValueError(f"it is compressed twice, the first time with {inner}. Decompress it once")


class XzReader(io.RawIOBase):
    """The content of all streams of an xz file. The format allows zero bytes after each stream.

    `lzma.LZMAFile` would take such padding, or a damaged later stream, for the end of the file.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        content = b""
        while len(target) and not content:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._skip_padding()
                if not compressed:
                    break
                self._decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._decompressor.needs_input:
                compressed = self._file.read(XZ_READ_BYTES)
                if not compressed:
                    raise EOFError("the xz stream is cut short")
            content = self._decompressor.decompress(compressed, len(target))
        target[: len(content)] = content
        return len(content)

    def _skip_padding(self) -> bytes:
        """The first bytes of the next stream, or none at the end of the file."""
        rest = self._decompressor.unused_data.lstrip(b"\0")
        while not rest and (block := self._file.read(XZ_READ_BYTES)):
            rest = block.lstrip(b"\0")
        return rest


def decompressed(file: IO[bytes], compression: str) -> "io.BufferedReader[Any]":
    """A stream of the content of all of a file's frames. Reading it raises if a frame is damaged or ends early."""
    if compression == "gzip":
        # Unlike Arrow's reader, this one accepts the zero bytes with which some tools pad a file.
        return cast("io.BufferedReader[Any]", igzip.IGzipFile(fileobj=file, mode="rb"))
    if compression == "zstd":
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_LOG}
        return cast("io.BufferedReader[Any]", zstd.ZstdFile(file, options=options))
    if compression == "xz":
        return io.BufferedReader(XzReader(file))
    return io.BufferedReader(pyarrow.CompressedInputStream(file, compression))
