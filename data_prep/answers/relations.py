"""Chains of relations, sets and systems of equations, in the one form that the parser compares soundly."""

import re

from data_prep.answers.parts import COMPARISON, SET_BUILDER, interval_of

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


def plain_inequality(formula: str) -> str:
    """The formula with its condition for a set such as {x | x > 1}, and with 1 < x < 3 for 3 > x > 1."""
    if "," in formula:
        return formula
    if SET_BUILDER.match(formula):
        condition = SET_BUILDER.sub("", formula).strip()
        if not interval_of(condition, formula.removeprefix(r"\{").lstrip()[0]):
            return formula
        formula = condition
    pieces = COMPARISON.split(formula)
    signs = pieces[1::2]
    if len(signs) < 2 or not all(sign.startswith((">", r"\g")) for sign in signs):
        return formula
    pieces[1::2] = [sign.replace(">", "<").replace(r"\g", r"\l") for sign in signs]
    return " ".join(reversed(pieces))


def equated_names(formula: str) -> set[str]:
    """The variables that stand alone in a chain of equations, as a and b do in a = b = 1."""
    return {term.strip() for term in formula.split("=") if NAME.fullmatch(term.strip())} if "=" in formula else set()


def chains_conflict(given: str, reference: str) -> bool:
    """Whether a chain such as a = b = 1 equates other variables than the other formula. math-verify reads its ends."""
    if "," in given + reference:
        return False
    for chain, other in ((given, reference), (reference, given)):
        names = equated_names(chain)
        if chain.count("=") > 1 and len(names) > 1:
            return names != equated_names(other) if "=" in other else len(names) > chain.count("=")
    return False
