"""Whether two final answers are equal. math-verify parses and compares the formulas, each taken whole."""

import logging
import re
from collections import Counter
from itertools import permutations
from typing import Any

from data_prep.answers.notation import exact_numbers
from data_prep.answers.reading import TEXT, Answer, main_statement, read_answer

LONGEST_ANSWER = 2000
SECONDS = 5
RELATIVE_TOLERANCE = 1e-11
TINY = 1e-3
"""Below it, agreeing to a fixed number of places says too little."""
LARGEST_EXPONENT = 100_000
OPTION = re.compile(r"(\$?)(?:\\(?:text|math)[a-z]* ?\{ ?)?\(([A-E])\)(?: ?\\? ?\})?(?:\\[ ,;]|[ ~])*(?=[-\d\\$])")
"""The label that stands before the value of a multiple-choice answer, as in "(C) 12"."""
DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")


def same_answer(given: str, reference: str) -> bool:
    if given.split() == reference.split():
        return True
    given, reference = main_statement(given), main_statement(reference)
    if max(len(given), len(reference)) > LONGEST_ANSWER:
        return False
    (our_label, our_value), (their_label, their_value) = split_option(given), split_option(reference)
    if our_label and their_label and our_label != their_label:
        return False
    if our_label and their_label and not (our_value and their_value):
        return True
    ours, theirs = read_answer(our_value or given), read_answer(their_value or reference)
    if ours.qualifiers != theirs.qualifiers:
        return False
    if not (ours.values and theirs.values):
        return letters_of(ours) == letters_of(theirs) != ""
    if len(ours.values) == len(theirs.values) <= 4 and any(ours.units) and any(theirs.units):
        # Each unit goes with its own value: 3 hours 20 minutes are not 20 hours 3 minutes.
        return any(
            all(same_quantity(*one, *other) for one, other in zip(order, quantities(theirs), strict=True))
            for order in permutations(quantities(ours))
        )
    return same_quantity(", ".join(ours.values), sum(ours.units, ()), ", ".join(theirs.values), sum(theirs.units, ()))


def split_option(answer: str) -> tuple[str | None, str | None]:
    """The label of the one option that it chooses, if any, and its value, if it has one."""
    if alone := re.fullmatch(r"[$ (]*([A-E])[$ ).]*", TEXT.sub(r"\1", answer)):
        return alone[1], None
    if (option := OPTION.match(answer)) and not re.search(r"\b[A-E]\b", answer[option.end() :]):
        value = option[1] + answer[option.end() :]
        if value.count("}") == value.count("{") and re.search(r"\d", value):
            return option[2], value
    return None, answer


def quantities(answer: Answer) -> list[tuple[str, tuple[str, ...]]]:
    return list(zip(answer.values, answer.units, strict=True))


def letters_of(answer: Answer) -> str:
    return "".join((*answer.words, *answer.values)).casefold()


def same_quantity(given: str, given_units: tuple[str, ...], reference: str, reference_units: tuple[str, ...]) -> bool:
    """A unit may be left out, but not changed. So 25% is both 25 and 0.25."""
    ours, theirs = set(given_units), set(reference_units)
    # "Square units" name no unit, and a price is often given with its period, as in "$5 a day".
    if any("".join(units).isdigit() for units in (ours, theirs)):
        ours, theirs = (set(filter(str.isdigit, units)) for units in (ours, theirs))
    if ours and theirs and ours != theirs and not ({"dollar"} in (ours, theirs) and "dollar" in ours & theirs):
        return False
    if same_formula(given, reference):
        return True
    if "%" in ours - theirs:
        return same_formula(rf"\frac{{{given}}}{{100}}", reference)
    return "%" in theirs - ours and same_formula(given, rf"\frac{{{reference}}}{{100}}")


def same_formula(given: str, reference: str) -> bool:
    both = (given, reference)
    if given == reference or (len(given) == 1 and given.lower() == reference.lower()):
        return True
    # As sets, the roots 1, 1, 2 would equal 1, 2.
    if all(re.fullmatch(r"[-\d./, ]+", one) for one in both) and not same_multiplicities(given, reference):
        return False
    # math-verify would take the set {1, 2} for the point or interval (1, 2).
    listed_set, pair = sorted(both, key=lambda one: not one.startswith(r"\{"))
    if re.fullmatch(r"\\\{[^(\[|:<>]*\\\}", listed_set) and re.fullmatch(r"[(\[][^(\[]*,[^(\[]*[)\]]", pair):
        return False
    if all(map(DATE.fullmatch, both)):
        return re.findall(r"[1-9]\d*", given) == re.findall(r"[1-9]\d*", reference)
    if all(re.fullmatch(r"-?\d+", one) for one in both):
        return int(given) == int(reference)
    # Times of day would be read as ratios, and digits above 9 as variables.
    if all(re.fullmatch(r"[012]?\d:[0-5]\d(:\d\d)?|\d+[A-F]+\d[\dA-F]*", one) for one in both):
        return given.lstrip("0") == reference.lstrip("0")
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    try:
        return timeout(SECONDS)(lambda: same_value(parse(given), parse(reference)))()
    except (Exception, TimeoutException):  # The parser and sympy raise plain exceptions at what they cannot read.
        return given.replace(" ", "") == reference.replace(" ", "") and not re.search(
            r"\d +\d", given + "," + reference
        )


def same_multiplicities(given: str, reference: str) -> bool:
    """Whether two lists are as long as each other, and repeat the same values as often."""
    ours, theirs = (Counter(one.replace(" ", "").split(",")) for one in (given, reference))
    return ours.total() == theirs.total() and all(ours[value] == theirs[value] for value in ours.keys() & theirs.keys())


def parse(formula: str) -> Any:
    """Not by math_verify.parse, which settles for a part of what it cannot read whole, and drops letters as units."""
    from latex2sympy2_extended import NormalizationConfig, latex2sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig
    from math_verify.grader import should_treat_as_complex

    config = NormalizationConfig(units=False, malformed_operators=True, boxed="none")
    return latex2sympy(
        exact_numbers(formula),
        is_real=not should_treat_as_complex(formula),
        normalization_config=config,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


def same_value(given: Any, reference: Any) -> bool:
    import sympy
    from math_verify.grader import is_assignment_relation, is_equation, sympy_expr_eq, take_last_relation

    if any(map(is_huge, (given, reference))):
        return given == reference
    # math-verify would take "3x = 6" for 6.
    if is_equation(given) and not is_equation(reference):
        return (is_assignment_relation(given) or not given.free_symbols) and same_value(
            take_last_relation(given).rhs, reference
        )
    if is_equation(reference) and not reference.free_symbols:
        return same_value(given, take_last_relation(reference).rhs)
    is_rounded = given.has(sympy.Float) or reference.has(sympy.Float)
    ours, theirs = sampled_values(given), sampled_values(reference)
    if is_rounded and all(isinstance(one, sympy.Expr) and one.is_number for one in (given, reference)):
        return is_close(ours[0], theirs[0])
    if not sympy_expr_eq(reference, given, 12, 15 if is_rounded else 100, allow_set_relation_comp=True):
        return False
    return all(
        any(is_close(value, other) for other in others)
        for values, others in ((ours, theirs), (theirs, ours))
        for value in values
        if 0 < abs(value) < TINY
    )


def is_huge(expression: Any) -> bool:
    """Whether working it out would take minutes in a single call, which no alarm can interrupt."""
    import sympy

    for node in sympy.postorder_traversal(expression):
        size = node.args[-1] if isinstance(node, sympy.Pow | sympy.factorial) else sympy.S.Zero
        if size.is_number and (value := abs(size.evalf())).is_finite and value > LARGEST_EXPONENT:
            return True
    return False


def sampled_values(expression: Any) -> list[Any]:
    """The value of each member of a list, interval, matrix or relation, with fixed numbers for the variables."""
    import sympy

    if isinstance(expression, sympy.MatrixBase):
        return [value for member in expression for value in sampled_values(member)]
    if not isinstance(expression, sympy.Expr) or expression.is_Matrix:
        return [value for member in expression.args for value in sampled_values(member)]
    point = {symbol: 1 + sympy.Rational(sum(map(ord, str(symbol))) % 97, 101) for symbol in expression.free_symbols}
    value = expression.doit().evalf(30, subs=point)
    # A result without one significant digit is a zero that sympy could not prove.
    return [value] if value.is_number and value.is_finite and abs(value).is_comparable else []


def is_close(one: Any, other: Any) -> bool:
    """To eleven digits. Of a large number, the decimal places count too, as far as a double holds them."""
    difference, size = abs(one - other), max(abs(one), abs(other))
    return bool(difference <= RELATIVE_TOLERANCE * min(size, 100) or difference <= 1e-15 * size)
