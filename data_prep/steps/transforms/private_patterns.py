"""What personal data and secrets look like, and what looks the same in code and mathematics and is not.

A pattern finds a shape, and its check then reads the value and what stands before it on its line.
"""

import ipaddress
import re
from collections.abc import Callable
from typing import NamedTuple

CONTEXT = 80
# No digit, letter or operator on either side, and no decimal point that goes on.
BEFORE, AFTER = r"(?<![\w.+*/=^-])", r"(?![\w+*/=^-]|\.\d| =)"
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
SUFFIX_OF_NO_SECRET = re.compile(r"(?i)_(?:\w*_)?(?:ids?|name|path|file|dir|ur[il]|arn|type|hash|sha\d*|md5|prefix)$")
PREFIX_OF_NO_SECRET = re.compile(r"(?i)(?:(?:next|page|continuation|request|change)_?|::\w*|\barn:\S*)$")


def line_before(found: re.Match[str]) -> str:
    start = found.start("value")
    return found.string[max(start - CONTEXT, 0) : start].rpartition("\n")[2]


def text_after(found: re.Match[str]) -> str:
    return found.string[found.end("value") : found.end("value") + CONTEXT]


def is_operand(found: re.Match[str]) -> bool:
    return bool(OPERAND.search(line_before(found)))


def is_made_of_words(value: str) -> bool:
    in_words = sum(map(len, re.findall(r"(?=.{0,3}[aeiouy])(?:[A-Z][a-z]{2,}|[a-z]{4,})", value)))
    return in_words >= 0.75 * sum(map(str.isalnum, value))


def looks_random(value: str) -> bool:
    """Whether it switches between digits and letters, or to a capital, more often than a name made of words does."""
    if re.fullmatch(r"[0-9a-fA-F-]{32,}", value):
        return len(set(value)) >= 8
    runs = re.findall(r"[A-Za-z0-9]{8,}", value)
    switches = sum(len(re.findall(r"\d(?=\D)|\D(?=\d)|[a-z](?=[A-Z])", run)) for run in runs)
    return switches >= min(max(3, len(value) / 8), 8) and len(set(value)) >= 8 and not is_made_of_words(value)


def has_letters_and_digits(value: str) -> bool:
    return all(re.search(kind, value) for kind in (r"\d", r"[A-Za-z]")) and len(set(value)) >= 8


def is_private_key(found: re.Match[str]) -> bool:
    """Code that reads or writes keys has the same two markers, with code between them."""
    return bool(re.match(r"(?:\W|\\[rn]|(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]*)*+[\w+/]{16}", found["value"]))


def is_issued_key(found: re.Match[str]) -> bool:
    """Names in code start with `hf_` and `sk-` too, but those are made of words."""
    value = found["value"]
    runs = re.findall(r"[A-Za-z0-9]{24,}", value)
    is_name = value.startswith(("hf_", "sk-")) and is_made_of_words(value)
    return looks_random(value) or (any(len(set(run)) >= 10 for run in runs) and not is_name)


def is_url_password(found: re.Match[str]) -> bool:
    return not re.fullmatch(r"[A-Za-z_-]+|[*.]+|\W.*\W", found["value"])


def names_a_secret(found: re.Match[str]) -> bool:
    """Unlike token_id, or the token of a list's next page."""
    before = found.string[max(found.start() - CONTEXT, 0) : found.start()]
    is_variable = not found["quote"] and re.search(
        r"(?i)^_|token|api_?key|passw(?:or)?d(?!\d)|secret(?!\d)", found["value"]
    )
    return not (SUFFIX_OF_NO_SECRET.search(found["suffix"] or "") or PREFIX_OF_NO_SECRET.search(before) or is_variable)


def is_assigned_token(found: re.Match[str]) -> bool:
    return looks_random(found["value"]) and names_a_secret(found)


def is_assigned_password(found: re.Match[str]) -> bool:
    """People choose passwords made of words, so one need not look random. Without quotes it may be an expression."""
    value = found["value"]
    is_reference = re.fullmatch(r"[A-Z\d]+(?:_[A-Z\d]+)+|[/%].*", value)
    is_expression = not found["quote"] and re.search(r"[_*/+=]|^[&@]|^[a-z]+\d+[A-Z][a-z]+$", value)
    is_chosen = has_letters_and_digits(value) and not (is_reference or is_expression)
    return (is_chosen or looks_random(value)) and names_a_secret(found)


def is_email(found: re.Match[str]) -> bool:
    """An @ also multiplies matrices, opens a decorator, and parts a user from a host or a package from its version."""
    user, _, host = found["value"].partition("@")
    before, labels = line_before(found), host.split(".")
    is_login = user in ("git", "hg") or re.search(r"://\S*$|\b(?:ssh|scp|sftp|rsync) (?:-\S+ (?:\S+ )?)*$", before)
    is_path = re.match(r":[\w~/]|/[\w~]+[/.]", text_after(found))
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
    return not (is_mixed_case or 1 in (len(user), len(labels[-2])) or is_operand(found))


def is_number_in_code(found: re.Match[str]) -> bool:
    """An operand, an item of a list, or part of a table of numbers."""
    before, after = line_before(found), text_after(found)
    is_in_table = re.search(r"\b[\dA-F]{4,}\s+$", before) or re.match(r" [\dA-F]{4,}\b|, ?-?\d{8}", after)
    is_item = re.search(r"(?:^\s*|\d,|, |[\"']: ?|[\[{])$", before) and re.match(r"[,;)\]}]", after)
    return bool(is_operand(found) or is_in_table or "#define" in before or (found["value"].isdigit() and is_item))


def is_card(found: re.Match[str]) -> bool:
    """One in ten of all numbers passes Luhn's check."""
    digits = [int(digit) for digit in reversed(re.findall(r"\d", found["value"]))]
    passes_luhn = sum(sum(divmod(digit * (1 + at % 2), 10)) for at, digit in enumerate(digits)) % 10 == 0
    is_named = re.search(r"(?i)(?<!dis)card|visa|amex|credit|debit|\bcc|\bpan\b|卡", line_before(found))
    return passes_luhn and bool(is_named or not is_number_in_code(found))


def is_chinese_id(found: re.Match[str]) -> bool:
    digits = [10 if digit in "xX" else int(digit) for digit in reversed(found["value"])]
    return sum(digit << at for at, digit in enumerate(digits)) % 11 == 1


def is_no_subtraction(found: re.Match[str]) -> bool:
    return not is_operand(found) or bool(re.search(r"(?i)phone|tel|fax|mobile|call|ssn|social", line_before(found)))


def is_phone(found: re.Match[str]) -> bool:
    value = found["value"]
    is_date = re.match(r"(?:19|20)\d\d-[01]\d-[0-3]\d\b", value)
    return 10 <= sum(map(str.isdigit, value)) <= 15 and not is_date and is_no_subtraction(found)


def is_public_address(found: re.Match[str]) -> bool:
    """Versions and section numbers look the same, but their parts are small, or what stands before them tells."""
    try:
        address = ipaddress.ip_address(found["value"])
    except ValueError:
        return False
    before = line_before(found)
    is_version = re.search(r"(?i)(?:\b(?:ver|build|release|section)|version)\W{0,8}$|(?:[=<>~]=|[a-z]-)$", before)
    is_user_agent = re.search(r"(?:^|[\s\"'])[A-Z][a-z]+/$", before)
    is_object_id = address.packed[0] <= 2 and re.search(r"(?i)(?<![a-z])oid|identifier", before)
    is_svg_path = re.search(r"\d[CcLlHhVvSs]-?\d*\.\d", before + text_after(found))
    is_network = address.packed[-1] == 0 or address.is_multicast
    is_something_else = is_version or is_user_agent or is_object_id or is_svg_path or is_network
    return address.is_global and sum(part > 31 for part in address.packed) > 1 and not is_something_else


class Pattern(NamedTuple):
    kind: str
    expression: re.Pattern[str]
    """What its group `value` matches is masked."""
    confirm: Callable[[re.Match[str]], bool]


def pattern(kind: str, before: str, value: str, after: str, confirm: Callable[[re.Match[str]], bool] = bool) -> Pattern:
    # ASCII, so that a Chinese character next to an address is no part of it.
    return Pattern(kind, re.compile(f"{before}(?P<value>{value}){after}", re.ASCII), confirm)


SECRET_VALUE, END_OF_VALUE = r"[\w+/=!@#%^&*-]{10,2000}+", r"(?![\w(\[]|\.\w|::|<\w)"
PATTERNS = [
    pattern("secret", r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----", r"[\s\S]{16,20000}?", "-----END", is_private_key),
    pattern(
        "secret", r"\b", r"(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|(?<!-)eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}", ""
    ),
    pattern(
        "secret",
        r"\b",
        r"(?:gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|sk-|[sr]k_live_)[\w-]{20,}",
        "",
        is_issued_key,
    ),
    pattern("secret", r"://[^\s:/@]{1,64}:", r"[^\s:/@{}$%<>\[\]\"']{6,128}", "@", is_url_password),
    pattern("secret", f"(?i:password|passwd|secret){ASSIGNED}", SECRET_VALUE, END_OF_VALUE, is_assigned_password),
    pattern("secret", f"(?i:token|api[_-]?key|access_?key){ASSIGNED}", SECRET_VALUE, END_OF_VALUE, is_assigned_token),
    pattern("secret", r"Bearer ", r"[\w+/=.~-]{20,400}+", "", lambda found: looks_random(found["value"])),
    # In a string literal, the n of a \n before an address is no part of it.
    pattern("email", r"(?<![\w.%+])(?:(?<=\\)[nrt])?", EMAIL, r"(?![\w(\[@]|\.\w|-\w)", is_email),
    pattern("card", BEFORE, CARD, AFTER, is_card),
    pattern("national_id", BEFORE, r"(?!000|666|9)\d{3}-(?!00)\d\d-(?!0000)\d{4}", AFTER, is_no_subtraction),
    pattern("national_id", BEFORE, r"[1-8]\d{5}(?:19|20)\d\d[01]\d[0-3]\d{4}[\dxX]", AFTER, is_chinese_id),
    pattern("phone", r"(?<![\w)+*/=^-])", r"\+[1-9]\d{0,2}(?:[ -]\(?\d{1,5}\)?){2,5}", AFTER, is_phone),
    pattern("phone", BEFORE, r"\([2-9]\d\d\) ?[2-9]\d\d-\d{4}|[2-9]\d\d-[2-9]\d\d-\d{4}", AFTER, is_no_subtraction),
    pattern("phone", r"(?:电话|手机|(?i:\b(?:tel|phone|fax)\b))[^\d\n=$]{0,8}", r"\d[\d -]{8,16}\d", "", is_phone),
    pattern("ip", r"(?<![\w.])", r"\d{1,3}(?:\.\d{1,3}){3}", r"(?!\w|\.\d)", is_public_address),
]
