"""The signs that a text may need decoding, as bits. A text without a step's sign is sure not to be changed by it."""

FIM = 1 << 0
BACKSLASH = 1 << 1
ENTITY = 1 << 2
GARBLED = 1 << 3
SWALLOWED_ESCAPE = 1 << 4
DECOMPOSED = 1 << 5
LIGATURE = 1 << 6
FRACTION = 1 << 7
TERMINAL_CODE = 1 << 8
LINE_NUMBER = 1 << 9
SUBTITLE_CUE = 1 << 10
TAG = 1 << 11
FORUM_TAG = 1 << 12
LINK = 1 << 13
BROKEN_WORD = 1 << 14
"""A hyphen before white space, as at the end of a line in a PDF."""
QUOTED_PRINTABLE = 1 << 15
CONTINUED_WORD = 1 << 16
CITATION = 1 << 17
STRING_PREFIX = 1 << 18
PERCENT_ENCODED = 1 << 19
