"""Systems of equations and general solutions, in a form that the grammar reads."""

import re

NAME = re.compile(r"[a-zA-Z]+(?:_\w|_\{\w+\})?")
SYSTEM = re.compile(
    r"(?:(?:\\left)?\\\{ *)?\\begin\{(cases|aligned|array)\}(?:\{[clr]+\})?(.*?)\\end\{\1\}(?: *\\right\.)?", re.DOTALL
)
SOLVED_ROW = re.compile(rf"{NAME.pattern} *=(?:(?!\\text)[^=&,<>])+")
ANY_INTEGER = re.compile(
    r"(?:[,，]|\\[ ,;]|\\q?quad| ){0,5}[(（]?([kmn]) *(?:\\in|∈) *(?:\\math[a-z]+ ?\{Z\}|[Zℤ])[)）]?(?=[$. ]*\Z)"
)
"""The "k ∈ Z" after a general solution."""


def with_systems_listed(text: str) -> str:
    """The text with a list such as x = 1, y = 2 for each solved system that is set in rows."""

    def listed(system: re.Match) -> str:
        rows = [re.sub(r"& *(?==)", "", row).strip(" \n,;.&") for row in system[2].split("\\\\")]
        rows = [row[1:-1].strip(" ,") if row.startswith("{") and row.endswith("}") else row for row in rows if row]
        return ", ".join(rows) if len(rows) > 1 and all(map(SOLVED_ROW.fullmatch, rows)) else system[0]

    return SYSTEM.sub(listed, text)


def without_shared_range(given: str, reference: str) -> tuple[str, str]:
    """Two answers without the "k ∈ Z" that both end in, or else as they are."""
    first, second = (ANY_INTEGER.search(answer) for answer in (given, reference))
    if first and second and first[1] == second[1] and first.start() and second.start():
        return ANY_INTEGER.sub("", given), ANY_INTEGER.sub("", reference)
    return given, reference
