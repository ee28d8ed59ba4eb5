"""Masking personal data and secrets. Patterns are narrow, so that numbers in mathematics and code stay as they are."""

import ipaddress
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from data_prep.documents import Document, Item, each_document
from data_prep.tokenizer import Tokenizer
from recipes.source_steps import MaskPrivate

# No digit, letter or operator on either side, and no decimal point that goes on.
BEFORE, AFTER = r"(?<![\w.+*/=^-])", r"(?![\w+*/=^-]|\.\d| =)"


def passes_luhn(found: str) -> bool:
    digits = [int(digit) for digit in reversed(re.findall(r"\d", found))]
    return sum(sum(divmod(digit * (1 + at % 2), 10)) for at, digit in enumerate(digits)) % 10 == 0


def is_chinese_id(found: str) -> bool:
    return sum((10 if digit in "xX" else int(digit)) << at for at, digit in enumerate(reversed(found))) % 11 == 1


def is_public_address(found: str) -> bool:
    """Versions and section numbers look the same, but their parts are small."""
    try:
        return ipaddress.ip_address(found).is_global and sum(int(part) > 31 for part in found.split(".")) > 1
    except ValueError:
        return False


def has_a_phones_length(found: str) -> bool:
    return 10 <= sum(map(str.isdigit, found)) <= 15


def looks_random(found: str) -> bool:
    return all(re.search(kind, found) for kind in (r"\d", r"[A-Za-z]")) and len(set(found)) >= 8


class Pattern(NamedTuple):
    kind: str
    text: str
    """What its one group matches is masked."""
    confirm: Callable[[str], bool] = bool


SECRET_NAME = r"(?i:password|passwd|secret|token|api_?key|access_key)\w{0,20}[\"']? ?[:=] ?[\"']?"
EMAIL = r"[\w.%+-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,5}(?i:com|org|net|edu|gov|info|[a-z]{2})"
CARD = r"(?:4\d{3}|5[1-5]\d\d|6[025]\d\d)(?:[ -]?\d{4}){3}|3[47]\d\d[ -]?\d{6}[ -]?\d{5}"
PATTERNS = [
    Pattern("secret", r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----([\s\S]{16,20000}?)-----END"),
    Pattern("secret", r"\b((?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})"),
    Pattern("secret", r"\b((?:gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|sk-|[sr]k_live_)[\w-]{20,})", looks_random),
    Pattern("secret", r"://[^\s:/@]{1,64}:([^\s:/@{}$%<>]{6,128})@", lambda found: not found.isalpha()),
    Pattern("secret", SECRET_NAME + r"([\w+/=!@#%^&*-]{10,200})(?![\w(.\[])", looks_random),
    Pattern("email", rf"(?<![\w.%+-])({EMAIL})(?![\w(]|\.\w)", lambda found: not found.startswith("git@")),
    Pattern("card", f"{BEFORE}({CARD}){AFTER}", passes_luhn),
    Pattern("national_id", BEFORE + r"((?!000|666|9)\d{3}-(?!00)\d\d-(?!0000)\d{4})" + AFTER),
    Pattern("national_id", BEFORE + r"([1-8]\d{5}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dxX])" + AFTER, is_chinese_id),
    Pattern("phone", r"(?<![\w)+*/=^-])(\+\d{1,3}(?:[ -]\(?\d{1,5}\)?){2,5})" + AFTER, has_a_phones_length),
    Pattern("phone", BEFORE + r"(\([2-9]\d\d\) ?[2-9]\d\d-\d{4}|[2-9]\d\d-[2-9]\d\d-\d{4})" + AFTER),
    Pattern("phone", r"(?:电话|手机|(?i:\b(?:tel|phone|fax)\b))[^\d\n=$]{0,8}(\d[\d -]{8,16}\d)", has_a_phones_length),
    Pattern("ip", r"(?<![\w.])(\d{1,3}(?:\.\d{1,3}){3})(?!\w|\.\d)", is_public_address),
]
# ASCII, so that a Chinese character next to an address is no part of it.
COMPILED = [(pattern, re.compile(pattern.text, re.ASCII)) for pattern in PATTERNS]


def mask(text: str, kept_kinds: Iterable[str] = ()) -> tuple[str, Counter[str]]:
    counts = Counter[str]()

    def replace(found: re.Match[str]) -> str:
        if not pattern.confirm(found[1]):
            return found[0]
        counts[pattern.kind] += 1
        return f"{text[found.start() : found.start(1)]}MASKED_{pattern.kind.upper()}{text[found.end(1) : found.end()]}"

    for pattern, expression in COMPILED:
        if pattern.kind not in kept_kinds:
            text = expression.sub(replace, text)
    return text, counts


def mask_private(items: Iterable[Item], rule: MaskPrivate, _tokenizer: Tokenizer) -> Iterator[Item]:
    def clean(document: Document) -> Item:
        text, counts = mask(document.text, rule.keep)
        return document.with_text(text).noting(masked=counts.total()) if counts else document

    return each_document(clean, items)
