"""Text that stands inside JSON, a string literal or HTML, read without the escapes and tags.

Other ways of writing the same text are undone too: decomposed characters, ligatures and fill-in-the-middle order.

How often a text was escaped cannot be known, so every layer comes off at once. That also decodes a `\\n` which the
author wrote, so the result is for comparing texts that were both treated this way, and never for training.
"""

import bisect
import html.entities
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

MOST_LAYERS = 4
"""Of one kind of escape inside the other. Any number of layers of one kind count as one."""
# These commands of LaTeX begin like a tab, a carriage return or a new line, and go on like no word.
LATEX = r"(?:text[a-z]*|times|theta|tfrac|tilde|triangle|right[a-z]*|rangle|rfloor|rceil|neq|nabla|notin)(?![a-z])"
HEX = "[0-9a-fA-F]"
CONTINUATION = rf"(?:\\++x[89ab]{HEX})"
UTF_8 = rf"x[cd]{HEX}{CONTINUATION}|xe{HEX}{CONTINUATION}{{2}}|xf[0-4]{CONTINUATION}{{3}}"
"""A character of several bytes, in a bytes literal."""
# A run of backslashes is tried from its first one only, which keeps the time linear.
BACKSLASH_ESCAPE = re.compile(
    rf"\\(?<!\\\\)\\*+(?:u(?P<high>[dD][89abAB]{HEX}{{2}})\\+u(?P<low>[dD][c-fC-F]{HEX}{{2}})"
    rf"|(?P<bytes>{UTF_8})|(?P<code>u{HEX}{{4}}|U000{HEX}{{5}}|x{HEX}{{2}})|(?!{LATEX})(?P<letter>[nrt\"'/]))"
)
CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
ENTITY = re.compile(rf"&(?:amp;)*(#[0-9]{{1,8}};?|#[xX]{HEX}{{1,8}};?|[A-Za-z][A-Za-z0-9]{{1,31}};)")
ATTRIBUTE = r"""\s++[\w:.@-]++(?:\s*+=\s*+(?:"[^"]{0,2000}+"|'[^']{0,2000}+'|[^\s<>"']++))?"""
TAG = re.compile(rf"<(?:/?[A-Za-z][\w:-]*+(?:{ATTRIBUTE}){{0,40}}+\s*+/?|!--[^<>]*+)>")
# Without one of these, what looks like a tag is a type's parameter, an inequality or a placeholder.
MARKUP = re.compile(r"<(?:/[a-z][\w:-]*+>|[a-z]++ ?/>|(?:[bh]r|wbr|p|li|t[dr])>|(?:img|br|p) \w+=|!--)", re.IGNORECASE)
NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
LIGATURES = "ﬀﬁﬂﬃﬄ"
LIGATURE = re.compile(f"[{LIGATURES}]")
FIM_SENTINEL = re.compile(r"<[|｜]?fim[_▁-](prefix|middle|suffix|begin|hole|end)[|｜]?>")
FIM_PIECES = re.compile(rf"(?s)(?:{FIM_SENTINEL.pattern}(?:[^<]++|(?!{FIM_SENTINEL.pattern})<)*+){{3}}")
FIM_ORDERS = (("prefix", "middle", "suffix"), ("begin", "end", "hole"))
"""The sentinels that stand before a text's first, second and third piece. The latter are DeepSeek's."""
Replace = Callable[[re.Match[str]], str]


def _escaped_character(match: re.Match[str]) -> str:
    if letter := match["letter"]:
        return CONTROLS.get(letter, letter)
    if match["high"]:
        return bytes.fromhex(match["high"] + match["low"]).decode("utf-16-be")
    if match["bytes"]:
        return bytes.fromhex(re.sub(r"[\\x]", "", match["bytes"])).decode(errors="replace")
    code = int(match["code"][1:], 16)
    return "\ufffd" if 0xD800 <= code <= 0xDFFF else chr(code)


def _entity_character(match: re.Match[str]) -> str:
    name = match[1]
    return html.unescape(f"&{name}") if name[0] == "#" else html.entities.html5.get(name, f"&{name}")


def _composed(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFC", match[0])


def _ligature_letters(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def _in_reading_order(match: re.Match[str]) -> str:
    _, *parts = FIM_SENTINEL.split(match[0])
    pieces = dict(zip(parts[::2], parts[1::2], strict=True))
    order = next((order for order in FIM_ORDERS if set(order) == pieces.keys()), None)
    return "".join(pieces[name] for name in order) if order else match[0]


def _has_fim_sentinel(text: str) -> bool:
    return "<" in text and bool(FIM_SENTINEL.search(text))


def _has_other_forms(text: str) -> bool:
    """Whether it has characters that are more often written in another way."""
    if text.isascii():
        return False
    return any(one in text for one in LIGATURES) or not unicodedata.is_normalized("NFC", text)


def _space(_tag: re.Match[str]) -> str:
    return " "


@dataclass(frozen=True)
class Decoded:
    """A text, with the replacement that made it from `source`. The original has no source."""

    text: str
    source: tuple["Decoded", re.Pattern[str], Replace] | None = None

    def replaced(self, pattern: re.Pattern[str], replace: Replace) -> "Decoded":
        text = pattern.sub(replace, self.text)
        return self if text == self.text else Decoded(text, (self, pattern, replace))

    @cached_property
    def _replacements(self) -> list[tuple[int, int, int, int]]:
        """Each one's start and end here, and then in the source. Worked out only for a text that has a match."""
        assert self.source
        (before, pattern, replace), removed = self.source, 0
        replacements = [(0, 0, 0, 0)]
        for match in pattern.finditer(before.text):
            start, size = match.start() - removed, len(replace(match))
            replacements.append((start, start + size, *match.span()))
            removed += len(match[0]) - size
        return replacements

    def _source_span(self, place: int) -> tuple[int, int]:
        """What became the character at `place`."""
        last = bisect.bisect_right(self._replacements, place, key=lambda replacement: replacement[0]) - 1
        _, end, source_start, source_end = self._replacements[last]
        if place < end:
            return source_start, source_end
        return source_end + place - end, source_end + place - end + 1

    def original_span(self, start: int, end: int) -> tuple[int, int]:
        """Where these characters stand in the text as it was written."""
        if not self.source:
            return start, end
        return self.source[0].original_span(self._source_span(start)[0], self._source_span(end - 1)[1])


def decodings(text: str) -> list[Decoded]:
    """The text without escapes, and then without tags too, each only if that changes it.

    Both are needed for a search, since an attribute of a tag may hold what is looked for.
    """
    if "\\" not in text and "&" not in text and "<" not in text and not _has_other_forms(text):
        return []
    decoded = Decoded(text)
    if _has_fim_sentinel(text):
        decoded = decoded.replaced(FIM_PIECES, _in_reading_order)
    for _ in range(MOST_LAYERS):
        before = decoded
        if "\\" in decoded.text:
            decoded = decoded.replaced(BACKSLASH_ESCAPE, _escaped_character)
        if "&" in decoded.text:
            decoded = decoded.replaced(ENTITY, _entity_character)
        if decoded is before:
            break
    if _has_other_forms(decoded.text):
        decoded = decoded.replaced(NOT_ASCII, _composed).replaced(LIGATURE, _ligature_letters)
    found = [decoded] if decoded.source else []
    has_markup = "<" in decoded.text and MARKUP.search(decoded.text)
    if has_markup and (untagged := decoded.replaced(TAG, _space)) is not decoded:
        found.append(untagged)
    return found


def escaped_stretches(text: str, margin: int) -> list[tuple[int, int]]:
    """The spans that are worth decoding for a search, with `margin` characters around them.

    A JSON string lies on one line, so a long program with a few backslashes need not be searched twice. HTML may run
    through the whole text.
    """
    is_html = ("&" in text and ENTITY.search(text)) or ("<" in text and MARKUP.search(text))
    if is_html or _has_fim_sentinel(text) or _has_other_forms(text):
        return [(0, len(text))]
    stretches: list[tuple[int, int]] = []
    line_end = 0
    while (backslash := text.find("\\", line_end)) >= 0:
        if not (escape := BACKSLASH_ESCAPE.search(text, backslash)):
            break
        start = max(text.rfind("\n", line_end, escape.start()) - margin, 0)
        if (line_end := text.find("\n", escape.end())) < 0:
            line_end = len(text)
        if stretches and start <= stretches[-1][1]:
            start = stretches.pop()[0]
        stretches.append((start, min(line_end + margin, len(text))))
    return stretches


def unescaped(text: str) -> str:
    """The text with backslash escapes and HTML entities decoded, and a space for each HTML tag."""
    return found[-1].text if (found := decodings(text)) else text
