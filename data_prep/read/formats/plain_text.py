"""Plain text files, each of which is one document."""

import re
from functools import partial
from itertools import islice

from data_prep.read.formats.rows import MAX_CHARACTERS, NOT_UTF8, Rows, as_text
from data_prep.read.inputs import InputFile

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".tex", ".py")
PIECE_CHARACTERS = 1 << 16
LFS_POINTER = re.compile(r"version https://git-lfs\S+\noid sha256:[0-9a-f]{64}\nsize \d+\n?")


def read_plain_text(file: InputFile) -> Rows:
    """One row, whose field `text` is the whole file."""
    with file.open_checked() as stream:
        # Asked for all at once, Python would allocate that much for the smallest file.
        pieces = iter(partial(as_text(stream).read, PIECE_CHARACTERS), "")
        text = "".join(islice(pieces, MAX_CHARACTERS // PIECE_CHARACTERS + 1))
    if "\0" in text:
        raise ValueError(NOT_UTF8)
    if LFS_POINTER.fullmatch(text):
        raise ValueError("it is a Git LFS pointer, and not the file itself. Run `git lfs pull`")
    yield 1, partial(dict, text=text)
