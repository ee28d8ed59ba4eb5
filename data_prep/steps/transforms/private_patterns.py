"""The patterns of `mask_private`: what personal data and secrets look like, and their look-alikes in code.

A pattern finds a shape, and its check then reads the value and what stands around it.
"""

import ipaddress
import re
from collections.abc import Callable
from typing import NamedTuple

CONTEXT_CHARACTERS = 80
# No digit, letter or operator on either side, and no decimal point that goes on.
NUMBER_START = r"(?<![\w.+*/=^-])"
NUMBER_END = r"(?![\w+*/=^-]|\.\d| =)"
COUNTRY_DOMAINS = (
    "a[cdefgilmoqrstuwxz]|b[abdefghijmnorstwyz]|c[acdfghiklmnoruvwxyz]|d[ejkmoz]|e[cegrstu]|f[ijkmor]"
    "|g[adefghilmnpqrstuwy]|h[kmnrtu]|i[delmnoqrst]|j[emop]|k[eghimnprwyz]|l[abcikrstuvy]|m[acdeghklmnopqrstuvwxyz]"
    "|n[acefgilopruz]|om|p[aefghklmnrstwy]|qa|r[eosuw]|s[abcdeghiklmnorstuvxyz]|t[cdfghjklmnortvwz]|u[agksyz]"
    "|v[aceginu]|w[fs]|y[et]|z[amw]"
)
DOMAINS = f"com|org|net|edu|gov|mil|info|biz|dev|app|xyz|tech|online|cloud|email|{COUNTRY_DOMAINS}"
EMAIL = rf"\w[\w.%+-]{{0,63}}@(?:[A-Za-z0-9-]{{1,63}}\.){{1,5}}(?i:{DOMAINS})"
CARD = r"(?:4\d{3}|5[1-5]\d\d|6[025]\d\d)(?:[ -]?\d{4}){3}|3[47]\d\d[ -]?\d{6}[ -]?\d{5}"
# After an assignment, an operator or a call's bracket, but not after the mark of a comment or a list item.
OPERAND = re.compile(r"(?:= ?[(\[]*|[\w)\]](?:[*/%^&(\[]| [*/%^&] )|=.* [-+] |\breturn )$")
# The rest of a name such as SECRET_KEY or secretAccessKey, but not of tokenizer or max_tokens.
ASSIGNED = (
    r"(?P<suffix>_\w{1,20}|(?:Access)?(?i:key)|Value|String|\d)?[\"']? {0,2}(?::=|=>|[:=]) {0,2}(?P<quote>[\"']?)"
)
SUFFIX_OF_NO_SECRET = re.compile(
    r"(?i)_(?:\w*_)?(?:ids?|name|path|file|dir|ur[il]|arn|type|hash|sha\d*|md5|prefix"
    r"|scheme|algorithm|method|encryption|hasher|format|version|field|label|header)$"
)
# Kubernetes' existingSecret and imagePullSecret hold a secret's name.
PREFIX_OF_NO_SECRET = re.compile(
    r"(?i)(?:(?:next|page|continuation|request|change|hash|existing|pull)_?|::\w*|\barn:\S*)$"
)
IN_THOUSANDS = re.compile(r"(?P<lead>[1-9]\d{0,2})(?P<groups>(?: \d{3})+)")
CALLING_CODE = re.compile(
    r"2[07]|3[0-469]|4[013-9]|5[1-8]|6[0-6]|8[1246]|9[0-58]|2[1-69]\d|3[578]\d|42[013]|5[09]\d|6[7-9]\d|8[58]\d|9[679]\d"
)
"""The country codes of two and three digits."""
PHONE_WORD = re.compile(
    r"(?i)phone|\bt[eé]l|fax|mobil|m[oó]vil|\bcell|\bcall|\bring\b|dial|contact|whatsapp|电话|手机|тел"
)
CURRENCY = "[$€£¥₽₹]|(?:USD|EUR|GBP|CHF|RUB|CNY|JPY|INR|SEK|NOK|DKK|PLN|CZK|HUF)\\b"
UNIT_AFTER = re.compile(
    rf"(?:,\d\d?)? ?(?:{CURRENCY}|[%元人円]|(?:dollar|euro|pound|ro?uble|franc|ton|unit|byte|token|view|share)s?\b"
    r"|(?:people|years|km|kg|kWh|Hz|kr|zł|Kč|руб)\b)"
)
QUANTITY_BEFORE = re.compile(
    rf"(?:{CURRENCY}|\b(?i:(?:chang|increas|decreas|gr[eo]w|ris|ros|f[ae]ll|up|down|differ)\w* (?:by|of)"
    r"|total|sum|balance|profit|revenue|income|sales|population|change|growth|gain)(?: (?:is|was|of))?:?) ?$"
)


def line_before(match: re.Match[str]) -> str:
    """The end of the line up to the matched value."""
    start = match.start("value")
    return match.string[max(start - CONTEXT_CHARACTERS, 0) : start].rpartition("\n")[2]


def text_after(match: re.Match[str]) -> str:
    return match.string[match.end("value") : match.end("value") + CONTEXT_CHARACTERS]


def is_operand(match: re.Match[str]) -> bool:
    """Whether the value stands in an expression of code or mathematics."""
    return bool(OPERAND.search(line_before(match)))


def is_made_of_words(value: str) -> bool:
    """Whether most of the value's letters form pronounceable words, as an identifier's do."""
    letters_in_words = sum(map(len, re.findall(r"(?=.{0,3}[aeiouy])(?:[A-Z][a-z]{2,}|[a-z]{4,})", value)))
    return letters_in_words >= 0.75 * sum(map(str.isalnum, value))


def is_name_with_acronyms(value: str) -> bool:
    """Whether the value is two or more long words, with only acronyms and short numbers beside them."""
    long_word = r"(?=.{0,3}[aeiouyAEIOU])[A-Z][a-z]{4,}+"
    has_only_name_parts = re.fullmatch(rf"(?:{long_word}|[A-Z]{{1,5}}(?![a-z])|\d{{1,4}}(?!\d)|[_-])++", value)
    return bool(has_only_name_parts) and len(re.findall(long_word, value)) >= 2


def looks_random(value: str) -> bool:
    """Whether it switches between digits and letters, or to a capital, more often than a name made of words does."""
    if re.fullmatch(r"[0-9a-fA-F-]{32,}", value):
        return len(set(value)) >= 8
    runs = re.findall(r"[A-Za-z0-9]{8,}", value)
    switches = sum(len(re.findall(r"\d(?=\D)|\D(?=\d)|[a-z](?=[A-Z])", run)) for run in runs)
    return switches >= min(max(3, len(value) / 8), 8) and len(set(value)) >= 8 and not is_made_of_words(value)


def has_letters_and_digits(value: str) -> bool:
    return all(re.search(kind, value) for kind in (r"\d", r"[A-Za-z]")) and len(set(value)) >= 8


def is_private_key(match: re.Match[str]) -> bool:
    """Whether base64 follows the BEGIN marker. Code that handles keys has both markers, with code between them."""
    return bool(re.match(r"(?:\W|\\[rn]|(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]*)*+[\w+/]{16}", match["value"]))


def is_issued_key(match: re.Match[str]) -> bool:
    """Whether a value with a vendor's prefix is a key. Names in code start with `hf_` too, but are made of words."""
    value = match["value"]
    runs = re.findall(r"[A-Za-z0-9]{24,}", value)
    is_name = value.startswith(("hf_", "sk-")) and is_made_of_words(value)
    return looks_random(value) or (any(len(set(run)) >= 10 for run in runs) and not is_name)


def is_url_password(match: re.Match[str]) -> bool:
    """Whether a URL's password is a real one, and no word or placeholder."""
    return not re.fullmatch(r"[A-Za-z_-]+|[*.]+|\W.*\W", match["value"])


def names_a_secret(match: re.Match[str]) -> bool:
    """Whether the assigned name is a secret's, unlike `token_id` or `next_token`, and the value is no variable."""
    before = match.string[max(match.start() - CONTEXT_CHARACTERS, 0) : match.start()]
    is_variable = not match["quote"] and re.search(
        r"(?i:^_|token|api_?key|passw(?:or)?d(?!\d)|secret(?!\d))|[a-z](?:Password|Secret)\d$", match["value"]
    )
    return not (SUFFIX_OF_NO_SECRET.search(match["suffix"] or "") or PREFIX_OF_NO_SECRET.search(before) or is_variable)


def is_assigned_token(match: re.Match[str]) -> bool:
    return looks_random(match["value"]) and not is_name_with_acronyms(match["value"]) and names_a_secret(match)


def is_assigned_password(match: re.Match[str]) -> bool:
    """Whether the value is a password, and no constant's name or expression. It need not look random."""
    value = match["value"]
    is_reference = re.fullmatch(r"[A-Z\d]+(?:_[A-Z\d]+)+|[/%].*", value)
    is_expression = not match["quote"] and re.search(r"[_*/+=]|^[&@]|^[a-z]+\d+[A-Z][a-z]+$", value)
    is_chosen = has_letters_and_digits(value) and not (is_reference or is_expression)
    return (is_chosen or looks_random(value)) and names_a_secret(match)


def is_email(match: re.Match[str]) -> bool:
    """Whether it is an address. An @ also multiplies matrices, opens a decorator, and precedes a host or version."""
    user, _, host = match["value"].partition("@")
    before = line_before(match)
    labels = host.split(".")
    is_login = user in ("git", "hg") or re.search(r"://\S*$|\b(?:ssh|scp|sftp|rsync) (?:-\S+ (?:\S+ )?)*$", before)
    is_path = re.match(r":[\w~/]|/[\w~]+[/.]", text_after(match))
    if (is_login and "=" not in before[-1:]) or is_path or (before.endswith("\\") and len(user) == 1):
        return False
    # SSH names its ciphers as aes256-gcm@openssh.com.
    if labels[0] in ("self", "cls", "this", "openssh", "libssh") or re.fullmatch(r"v?\d\d?x?", labels[0]):
        return False
    if labels[-1].lower() in ("com", "org", "edu", "gov") or re.search(
        r"(?i)mail|contact|author|user|login|\bto=|<$", before
    ):
        return True
    # Any other ending could be an attribute, as in q@k.mT or x@layer.bn.
    is_mixed_case = not (labels[-1][1:].islower() or host.isupper())
    return not (is_mixed_case or 1 in (len(user), len(labels[-2])) or is_operand(match))


def is_number_in_code(match: re.Match[str]) -> bool:
    """Whether the value is an operand, an item of a list, or part of a table of numbers."""
    before = line_before(match)
    after = text_after(match)
    is_in_table = re.search(r"\b[\dA-F]{4,}\s+$", before) or re.match(r" [\dA-F]{4,}\b|, ?-?\d{8}", after)
    is_item = re.search(r"(?:^\s*|\d,|, |[\"']: ?|[\[{])$", before) and re.match(r"[,;)\]}]", after)
    return bool(is_operand(match) or is_in_table or "#define" in before or (match["value"].isdigit() and is_item))


def is_card(match: re.Match[str]) -> bool:
    """Whether it is a card number. One in ten of all numbers passes Luhn's check, so the context must fit too."""
    digits = [int(digit) for digit in reversed(re.findall(r"\d", match["value"]))]
    passes_luhn = sum(sum(divmod(digit * (1 + position % 2), 10)) for position, digit in enumerate(digits)) % 10 == 0
    is_named = re.search(r"(?i)(?<!dis)card|visa|amex|credit|debit|\bcc|\bpan\b|卡", line_before(match))
    return passes_luhn and bool(is_named or not is_number_in_code(match))


def is_chinese_id(match: re.Match[str]) -> bool:
    """Whether the 18 digits have the check digit of a Chinese resident's id (ISO 7064, MOD 11-2)."""
    digits = [10 if digit in "xX" else int(digit) for digit in reversed(match["value"])]
    return sum(digit << position for position, digit in enumerate(digits)) % 11 == 1


def is_no_subtraction(match: re.Match[str]) -> bool:
    """Whether digits with hyphens are an identifier, and no arithmetic such as 900-300-1200."""
    before = line_before(match)
    is_arithmetic = is_operand(match) or re.search(r"(?i)\b(?:calculate|compute|evaluate|simplify|solve):? $", before)
    return not is_arithmetic or bool(re.search(r"(?i)phone|tel|fax|mobile|call|ssn|social", before))


def is_quantity(match: re.Match[str]) -> bool:
    """Whether a unit, a currency or a word such as "total" stands beside the value."""
    return bool(UNIT_AFTER.match(text_after(match)) or QUANTITY_BEFORE.search(line_before(match)))


def is_grouped_number(match: re.Match[str]) -> bool:
    """Whether groups of three digits are a number, as in +12 500 000 000, and no phone, as in +34 612 345 678."""
    value = match["value"]
    if not (number := IN_THOUSANDS.fullmatch(value.removeprefix("+"))):
        return False
    is_round = value.endswith(" 000 000")
    if is_quantity(match) or is_round:
        return True
    if PHONE_WORD.search(line_before(match)):
        return False
    groups = number["groups"].split()
    has_phone_form = CALLING_CODE.fullmatch(number["lead"]) and len(groups) == 3 and not groups[0].startswith("0")
    return not has_phone_form or groups[-1] == "000"


def is_phone(match: re.Match[str]) -> bool:
    value = match["value"]
    is_date = re.match(r"(?:19|20)\d\d-[01]\d-[0-3]\d\b", value)
    # A North American number has ten digits after its +1.
    min_digits = 11 if value.startswith("+1") else 10
    has_length = min_digits <= sum(map(str.isdigit, value)) <= 15
    return has_length and not is_date and is_no_subtraction(match) and not is_grouped_number(match)


def is_public_address(match: re.Match[str]) -> bool:
    """Whether it is a public host's IPv4 address. A version's parts are small, or what precedes it tells."""
    try:
        address = ipaddress.ip_address(match["value"])
    except ValueError:
        return False
    before = line_before(match)
    is_version = re.search(r"(?i)(?:\b(?:ver|build|release|section)|version)\W{0,8}$|(?:[=<>~]=|[a-z]-)$", before)
    is_user_agent = re.search(r"(?:^|[\s\"'])[A-Z][a-z]+/$", before)
    is_object_id = address.packed[0] <= 2 and re.search(r"(?i)(?<![a-z])oid|identifier", before)
    is_svg_path = re.search(r"\d[CcLlHhVvSs]-?\d*\.\d", before + text_after(match))
    is_network = address.packed[-1] == 0 or address.is_multicast
    # Much of Europe writes a hundred billion as 112.150.200.125.
    is_amount = re.fullmatch(r"\d+(?:\.\d{3}){3}", match["value"]) and is_quantity(match)
    is_something_else = is_version or is_user_agent or is_object_id or is_svg_path or is_network or is_amount
    return address.is_global and sum(part > 31 for part in address.packed) > 1 and not is_something_else


class PrivatePattern(NamedTuple):
    """One shape of private data, and the kind that its placeholder names."""

    kind: str
    hint: str
    """An expression of RE2's that every text with a match has. RE2 is many times faster, but cannot look around."""
    expression: re.Pattern[str]
    """What its group `value` matches is masked."""
    confirm: Callable[[re.Match[str]], bool]
    """Whether a match really is private data."""


def pattern(
    kind: str,
    before: str,
    value: str,
    after: str,
    confirm: Callable[[re.Match[str]], bool] = bool,
    *,
    hint: str | None = None,
) -> PrivatePattern:
    """A pattern for `value` between `before` and `after`, which are not masked. Its hint is by default `value`."""
    # ASCII, so that a Chinese character next to an address is no part of it.
    return PrivatePattern(kind, hint or value, re.compile(f"{before}(?P<value>{value}){after}", re.ASCII), confirm)


SECRET_CHARACTER = r"[\w+/=!@#%^&*-]"
SECRET_VALUE = f"{SECRET_CHARACTER}{{10,2000}}+"
END_OF_VALUE = r"(?![\w(\[]|\.\w|::|<\w)"
ASSIGNED_HINT = rf"\w*[\"']? *(?::=|=>|[:=]) *[\"']?{SECRET_CHARACTER}{{10}}"
PASSWORD_NAME = "(?i:password|passwd|secret)"
TOKEN_NAME = "(?i:token|api[_-]?key|access_?key)"
PATTERNS = [
    pattern(
        "secret",
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----",
        r"[\s\S]{16,20000}?",
        "-----END",
        is_private_key,
        hint="PRIVATE KEY",
    ),
    pattern(
        "secret",
        r"\b",
        r"(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|(?<!-)eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",
        "",
        hint=r"(?:AKIA|ASIA)[A-Z0-9]{8}|AIza|\.eyJ",
    ),
    pattern(
        "secret",
        r"\b",
        r"(?:gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|sk-|[sr]k_live_)[\w-]{20,}",
        "",
        is_issued_key,
    ),
    pattern(
        "secret",
        r"://[^\s:/@]{1,64}:",
        r"[^\s:/@{}$%<>\[\]\"']{6,128}",
        "@",
        is_url_password,
        hint=r"://[^\s:/@]+:[^\s:/@]+@",
    ),
    pattern(
        "secret",
        PASSWORD_NAME + ASSIGNED,
        SECRET_VALUE,
        END_OF_VALUE,
        is_assigned_password,
        hint=PASSWORD_NAME + ASSIGNED_HINT,
    ),
    pattern(
        "secret", TOKEN_NAME + ASSIGNED, SECRET_VALUE, END_OF_VALUE, is_assigned_token, hint=TOKEN_NAME + ASSIGNED_HINT
    ),
    pattern(
        "secret", "Bearer ", r"[\w+/=.~-]{20,400}+", "", lambda match: looks_random(match["value"]), hint="Bearer "
    ),
    # In a string literal, the n of a \n before an address is no part of it.
    pattern(
        "email",
        r"(?<![\w.%+])(?:(?<=\\)[nrt])?",
        EMAIL,
        r"(?![\w(\[@]|\.\w|-\w)",
        is_email,
        hint=r"[\w.%+-]@[A-Za-z0-9-]+\.",
    ),
    pattern("card", NUMBER_START, CARD, NUMBER_END, is_card, hint=r"\d{4}[ -]?\d{4}\d?\d?[ -]?\d{4}"),
    pattern(
        "national_id",
        NUMBER_START,
        r"(?!000|666|9)\d{3}-(?!00)\d\d-(?!0000)\d{4}",
        NUMBER_END,
        is_no_subtraction,
        hint=r"\d{3}-\d\d-\d{4}",
    ),
    pattern(
        "national_id",
        NUMBER_START,
        r"[1-8]\d{5}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dxX]",
        NUMBER_END,
        is_chinese_id,
        hint=r"\d{17}",
    ),
    pattern("phone", r"(?<![\w)+*/=^-])", r"\+[1-9]\d{0,2}(?:[ -]\(?\d{1,5}\)?){2,5}", NUMBER_END, is_phone),
    pattern(
        "phone",
        NUMBER_START,
        r"\([2-9]\d\d\) ?[2-9]\d\d-\d{4}|[2-9]\d\d-[2-9]\d\d-\d{4}",
        NUMBER_END,
        is_no_subtraction,
    ),
    pattern(
        "phone",
        r"(?:电话|手机|(?i:\b(?:tel|phone|fax)\b))[^\d\n=$]{0,8}",
        r"\d[\d -]{8,16}\d",
        "",
        is_phone,
        hint=r"(?:电话|手机|(?i:tel|phone|fax))[^\d\n]{0,8}\d[\d -]{8}",
    ),
    pattern("ip", r"(?<![\w.])", r"\d{1,3}(?:\.\d{1,3}){3}", r"(?!\w|\.\d)", is_public_address),
]
