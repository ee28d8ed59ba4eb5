"""Why two answers that were read whole, and are not shown to be equal, may be the same answer after all.

Calling an answer wrong takes proof too. Nothing here keeps a document: it only withholds that verdict.
"""

import re
from collections.abc import Callable

from data_prep.answers.comparing import DATE, quantities, same_answer, same_formula, same_quantity, split_option
from data_prep.answers.equality import STRUCTURES, is_equation, solutions
from data_prep.answers.evaluation import inexact, same_number, sample_points
from data_prep.answers.grammar import Node, NotUnderstood, parse
from data_prep.answers.number_words import with_digits
from data_prep.answers.reading import TEXT, Answer, main_statement, read_answer
from data_prep.answers.units import NO_UNITS
from data_prep.answers.wording import content_words

OTHER_READINGS: dict[str, tuple[str, str | Callable[[re.Match], str]]] = {
    "a logarithm without a base": (r"(?<![a-z])log(?![a-z_])", "ln"),
    "degrees, which may be radians in the other": (r"\^\{?\\circ\}?|°| degrees", r" \\cdot \\frac{\\pi}{180}"),
    "an approximation beside the value": (r"(?<=[\w})]) *(?:\\approx|≈) *-?[\d.]*\d", ""),
    "an exclamation mark or a factorial": (r"(?<=\d)!\Z", ""),
    "a time on the 24-hour clock": (
        r"(?<![\d:])(?:1[3-9]|2[0-3])(?=:[0-5]\d(?!\d))",
        lambda hour: str(int(hour[0]) - 12),
    ),
    "a point that may separate thousands": (
        r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3})+(?![\d,]|\.\d)",
        lambda number: number[0].replace(".", ""),
    ),
    "commas that may group digits, as in India": (
        r"(?<![\d.,])\d\d?(?:,\d\d)+,\d{3}(?!\d)",
        lambda number: number[0].replace(",", ""),
    ),
    "a hyphen that may join a mixed number": (r"(?<![\d.])(\d+)-(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    "brackets that may make an amount negative": (r"\((\\?[$€£] ?[\d,.]+)\)", r"-\1"),
    "a number that may be written in another base": (
        r"(?<![\w.])(\d{1,40})_\{?([2-9])\}?(?!\d)",
        lambda number: str(sum(int(digit) * int(number[2]) ** place for place, digit in enumerate(number[1][::-1]))),
    ),
}
"""For each notation with a second meaning, the pattern and the replacement that give that meaning."""
EXCLAIMED_NUMBER = re.compile(r"\d[\d,]*!")
OPTIONS = re.compile(r"\W*(?:[A-H]\W*)+")
DECIMAL = re.compile(r"-?\d*\.(\d+)")
ARBITRARY_CONSTANT = re.compile(r"[cC]_.+")
CONSTANT_OF_INTEGRATION = re.compile(r"\+ *[cC]\Z")
PARAMETERS = frozenset("klmnst")
"""The letters that a general solution chooses freely, as in π/2 + kπ."""


def may_exclaim(solution: str, given: str, reference: str) -> bool:
    """Whether a match rests on reading "the answer is 3!" as a factorial, where it may as well exclaim."""
    statement = main_statement(given)
    if not EXCLAIMED_NUMBER.fullmatch(statement) or "!" in reference:
        return False
    return bool(re.search(rf"\bis:?\s+{statement}(?!\.)", solution)) and same_answer(statement, reference)


def near_miss(given: str, reference: str) -> str | None:
    """What may make two answers the same, though they are not `same_answer`. None if they really differ."""
    statements = [main_statement(with_digits(answer)) for answer in (given, reference)]
    for notation, (pattern, replacement) in OTHER_READINGS.items():
        reread = [re.sub(pattern, replacement, statement) for statement in statements]
        if reread != statements and same_answer(*reread):
            return notation
    (given_label, given_value), (reference_label, reference_value) = map(split_option, statements)
    if (given_label and reference_label) or all(OPTIONS.fullmatch(TEXT.sub(r"\1", each)) for each in statements):
        return None
    if not (given_value and reference_value):
        return "an option's letter against a value"
    first, second = read_answer(given_value), read_answer(reference_value)
    if not (first.values and second.values):
        return unlike_wording(first, second)
    if sum(bool(DATE.fullmatch(value)) for value in (first.values[0], second.values[0])) == 1:
        return "a date against another notation"
    if first.qualifiers != second.qualifiers:
        return "a root, which may be a solution" if first.qualifiers ^ second.qualifiers == {"root"} else None
    if doubt := unlike_quantities(first, second) or unlike_quantities(second, first):
        return doubt
    formulas = ", ".join(first.values), ", ".join(second.values)
    try:
        return unlike_formulas(*formulas) or unlike_formulas(*reversed(formulas))
    except NotUnderstood as error:
        return str(error)


def unlike_wording(first: Answer, second: Answer) -> str | None:
    """The doubt about two answers of which at least one has only words."""
    if first.values or second.values:
        return "words against a value"
    fewer, more = sorted((set(content_words(answer.words)) for answer in (first, second)), key=len)
    is_reworded = fewer <= more or len(more) > 1
    return "other words, which may mean the same" if is_reworded and first.qualifiers == second.qualifiers else None


def unlike_quantities(answer: Answer, other: Answer) -> str | None:
    """The doubt that comes of the answer's further numbers or of its units, or None."""
    if len(answer.values) > len(other.values) == 1:
        if content_words(answer.words) and any(
            same_quantity(*quantity, *quantities(other)[0]) for quantity in quantities(answer)
        ):
            return "a sentence with several values"
        if all(answer.units) and len(set(answer.units)) == len(answer.units):
            return "an amount in several units"
        if answer.is_ordered:
            return "words that may make one value of several"
    units, other_units = (NO_UNITS.union(*each.units) for each in (answer, other))
    if not (units and other_units) or units == other_units:
        return None
    # 12 m are not 12 cm, but 5 N m are 5 J.
    is_one_changed_unit = len(units) == len(other_units) and answer.values == other.values
    return None if is_one_changed_unit else "different units, which are not converted"


def unlike_formulas(formula: str, other: str) -> str | None:
    """The doubt that comes of the first formula's notation, or None."""
    tree, other_tree = parse(formula), parse(other)
    if all(map(CONSTANT_OF_INTEGRATION.search, (formula, other))):
        return "a constant of integration"
    if renames_a_parameter(formula, other):
        return "a parameter, which may have any name"
    # As in 5 J, 4 Ω and C_5^2. The name that an equation opens with is no part of its value.
    value, other_value = (each.parts[-1] if is_equation(each) else each for each in (tree, other_tree))
    for name in sorted(value.variables() - other_tree.variables()):
        if name.lstrip("\\")[0].isupper():
            return f"{name}, which may be a unit or a notation and no variable"
    if sum(bool(ARBITRARY_CONSTANT.fullmatch(name)) for name in value.variables()) > 1:
        return "arbitrary constants, which may have any names"
    if doubt := unlike_sorts(formula, other):
        return doubt
    if tree.kind != other_tree.kind and {tree.kind, other_tree.kind} <= set(STRUCTURES):
        is_vector = tree.kind == "matrix" and 1 in (len(tree.parts), len(tree.parts[0].parts))
        if is_vector or (tree.name == r"\in" and tree.parts[0].kind == "()"):
            return "values that are arranged in different ways"
    if value.kind in STRUCTURES or any(node.kind in (*STRUCTURES, "infinity") for node in other_value.walk()):
        return None
    if rounds(formula.rpartition("=")[2].strip(), other_value):
        return "a decimal that rounds the other value"
    has_a_domain = value.variables() and any(node.kind in ("root", "ln") for node in value.walk())
    if has_a_domain and not same_formula(*(side.rpartition("=")[2] for side in (formula, other))):
        return "roots or logarithms that agree where they are real" if agree_where_real(value, other_value) else None
    return None


def unlike_sorts(formula: str, other: str) -> str | None:
    """The doubt if the first formula differs from the other in its sort, and in none of its values."""
    tree, other_tree = parse(formula), parse(other)
    if tree.kind == "list" and all(same_formula(member, other) for member in formula.split(",")):
        return "a value that is listed more than once"
    if tree.name == r"\ne" and solutions(other_tree):
        return "an excluded value against a set"
    # As in 45k, and in 3i + 4j for a vector.
    if tree.kind not in STRUCTURES and tree.variables() and not other_tree.variables():
        numbers, other_numbers = (re.findall(r"[1-9]+", each) for each in (formula, other))
        if numbers == other_numbers and not same_formula(re.sub("[a-z]", "", formula), other):
            return "letters that may be a scale or a direction, and no variables"
    return None


def renames_a_parameter(formula: str, other: str) -> bool:
    """Whether two formulas are the same but for the name of one of the PARAMETERS."""
    names, other_names = parse(formula).variables(), parse(other).variables()
    if not (len(names - other_names) == len(other_names - names) == 1 and names ^ other_names <= PARAMETERS):
        return False
    (name,), (other_name,) = names - other_names, other_names - names
    return same_formula(re.sub(rf"(\\[a-zA-Z]+)|{name}", lambda match: match[1] or other_name, formula), other)


def rounds(decimal: str, exact: Node) -> bool:
    """Whether the text is a decimal that rounds a value, which may be a decimal with more places."""
    if not (places := DECIMAL.fullmatch(decimal)) or exact.variables():
        return False
    # A number that fits into these places is not rounded by them.
    if all(
        node.kind in ("number", "-") and (node.number * 10 ** len(places[1])).denominator == 1 for node in exact.walk()
    ):
        return False
    point = sample_points(set(), "")[0]
    difference = inexact(point.value(parse(decimal))) - inexact(point.value(exact))
    return bool(0 < abs(difference) <= 0.5 * 10 ** -len(places[1]))


def agree_where_real(first: Node, second: Node) -> bool:
    """Whether two formulas agree wherever all their parts are real, as √g √h and √(gh) do."""
    nodes = [*first.walk(), *second.walk()]
    points = [
        point
        for point in sample_points(first.variables() | second.variables(), "")
        if all(point.has_value(node) and not point.value(node).imag for node in nodes)
    ]
    return bool(points) and all(same_number(point.value(first), point.value(second)) for point in points)
