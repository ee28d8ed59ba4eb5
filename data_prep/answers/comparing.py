"""Whether two final answers are equal. math-verify parses and compares the formulas, each taken whole."""

import functools
import logging
import re
from collections import Counter
from fractions import Fraction
from itertools import permutations
from typing import Any

from data_prep.answers.letter_case import symbols_conflict
from data_prep.answers.letter_order import letter_orders_agree
from data_prep.answers.notation import exact_numbers, with_decimal_points
from data_prep.answers.number_words import with_digits
from data_prep.answers.parts import (
    Interval,
    chained_bounds,
    labelled_parts,
    listed_parts,
    solved_intervals,
    written_intervals,
)
from data_prep.answers.reading import TEXT, Answer, main_statement, read_answer
from data_prep.answers.relations import chains_conflict, plain_inequality, without_shared_range
from data_prep.answers.units import NO_UNITS, PERCENT, Units, units_agree
from data_prep.answers.wording import same_word_order, words_conflict

LONGEST_ANSWER = 2000
TIMEOUT_SECONDS = 5
RELATIVE_TOLERANCE = 1e-11
TINY = 1e-3
"""For a value below this, agreeing to a fixed number of decimal places says too little."""
LARGEST_EXPONENT = 100_000
OPTION = re.compile(r"(\$?)(?:\\(?:text|math)[a-z]* ?\{ ?)?\(([A-E])\)(?: ?\\? ?\})?(?:\\[ ,;]|[ ~])*(?=[-\d\\$])")
"""The label that stands before the value of a multiple-choice answer, as in "(C) 12"."""
JOINED_OPTIONS = re.compile(r"[$ ]*(?=[A-F]{2})(A?B?C?D?E?F?)[$ .]*")
LISTED_OPTIONS = re.compile(r"[$ ]*[A-F](?:(?: ?[,，、] ?|,? and )[A-F])+[$ .]*")
SEQUENCE = re.compile(r"[$ ]*(-?\d+(?: +-?\d+)+)[$ .]*")
"""Numbers that only spaces divide, as in a permutation or a program's output."""
MAX_PERMUTED_VALUES = 4
DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2(?:\d\d){1,2}")
RANGE = re.compile(r"[\d.]+(?: ?- ?[\d.]+)+")
TUPLE = re.compile(r"\([^()]*,[^()]*\)")
BARE_LIST = re.compile(r"(?!\\\{)[^()\[\]=]*,[^()\[\]=]*")
ASSIGNMENT = re.compile(r" *([a-z]) *= *([^=]+)")
COORDINATE_ORDERS = ("xyz", "abcd", "mn", "pqr")
FUNCTION_VALUE = re.compile(r"([a-zA-Z]\(-?\d+\)) ?=.*")
PADDED_DIGITS = re.compile(r"(?<![\d.{])0\d{3,}")
"""A string of digits, such as a code or bits. A shorter one is a padded number, as AIME's 025 is."""
DOTTED = re.compile(r"\d*(?:\.\d+){2,}")
"""A version, an address or a section's number, which the parser would read as a product of decimals."""
PRIMES = re.compile(r"(?<=[a-zA-Z])'+")
"""The marks of a derivative. The parser reads one and two alike."""
SYMBOL = re.compile(r"\\[a-zA-Z]+|(?!(?<=\d)[eExX][-+]?\d)[a-zA-Z]")
VECTOR = r"\\(?:vec|hat|overrightarrow)\b"
NOT_SCALAR_ALGEBRA = re.compile(
    rf"^0[xbo][\da-fA-F]+$|^\d+ *[Rr] *\d+$|\^\{{?(?:T\b|\\top|\\dagger)|{VECTOR}.*\\times *{VECTOR}"
)
"""What the parser would misread as a product or power of numbers: 0x1F, 7 R 2, a transpose, a cross product."""
INEQUALITY = re.compile(r"[<>]|\\[lg]eq?\b")
TIMES = re.compile(r" *(?:\\times|\\cdot|[*x]) *")
FACTOR = re.compile(r"(\d+(?:\.\d+)?)(?:\^\{(\d+)\})?")


# A source has many solutions to each problem, and few different answers.
@functools.lru_cache(maxsize=4096)
def same_answer(given: str, reference: str) -> bool:
    """Whether two final answers agree in their option label, their qualifiers, and all values and units."""
    if given.split() == reference.split():
        return True
    given_parts = labelled_parts(given)
    reference_parts = labelled_parts(reference)
    if count := len(reference_parts or given_parts):
        given_parts = given_parts or dict(enumerate(listed_parts(given, count)))
        reference_parts = reference_parts or dict(enumerate(listed_parts(reference, count)))
        return given_parts.keys() == reference_parts.keys() and all(
            same_answer(part, reference_parts[number]) for number, part in given_parts.items()
        )
    given = main_statement(with_digits(given))
    reference = main_statement(with_digits(reference))
    if max(len(given), len(reference)) > LONGEST_ANSWER or symbols_conflict(given, reference):
        return False
    if is_reordered_sequence(given, reference):
        return False
    if same_options(given, reference) or same_options(reference, given):
        return True
    given, reference = without_shared_range(given, reference)
    given_label, given_value = split_option(given)
    reference_label, reference_value = split_option(reference)
    if given_label and reference_label:
        if given_label != reference_label:
            return False
        if not (given_value and reference_value):
            return True
    return same_however_read(given_value or given, reference_value or reference)


def is_reordered_sequence(given: str, reference: str) -> bool:
    """Whether both answers are a SEQUENCE of the same numbers, in different orders."""
    first, second = (match[1].split() if (match := SEQUENCE.fullmatch(text)) else [] for text in (given, reference))
    return first != second and sorted(first) == sorted(second)


def same_options(joined: str, listed: str) -> bool:
    """Whether two answers choose the same several options, the first as "BD" and the second as "B, D"."""
    letters = JOINED_OPTIONS.fullmatch(TEXT.sub(r"\1", joined))
    options = LISTED_OPTIONS.fullmatch(TEXT.sub(r"\1", listed))
    return bool(letters and options and list(letters[1]) == sorted(re.findall("[A-F]", options[0])))


def same_however_read(given: str, reference: str) -> bool:
    """Whether two answers are equal, given that 3,5 may be one number or two.

    An answer without such a comma tells which the other is. If both have one, they must be equal in both readings.
    """
    as_lists = (given, reference)
    as_decimals = (with_decimal_points(given), with_decimal_points(reference))
    verdicts = (same_content(*map(read_answer, reading)) for reading in dict.fromkeys((as_lists, as_decimals)))
    if given != as_decimals[0] and reference != as_decimals[1]:
        return all(verdicts)
    # As a decimal, the list 2,0 would equal one of its values.
    return next(verdicts) if re.search(r"\d,0(?!\d)", f"{given} {reference}") else any(verdicts)


def same_content(given: Answer, reference: Answer) -> bool:
    """Whether two answers have the same qualifiers, no conflicting words, and the same values with the same units."""
    if given.qualifiers != reference.qualifiers or words_conflict(given.words, reference.words):
        return False
    if not (given.values and reference.values):
        return letters_of(given) == letters_of(reference) != ""
    # Roots may be listed with either word, but "x < 1 or x > 2" is not "x < 1 and x > 2".
    conjunctions = [{"and", "or"}.intersection(answer.words) for answer in (given, reference)]
    if all(conjunctions) and conjunctions[0] != conjunctions[1] and any(map(INEQUALITY.search, given.values)):
        return False
    for bounds, other in ((given, reference), (reference, given)):
        if "and" in bounds.words and len(other.values) == 1 and (chain := chained_bounds(bounds.values)):
            return same_quantity(chain, NO_UNITS.union(*bounds.units), other.values[0], other.units[0])
    for inequalities, union in ((given, reference), (reference, given)):
        if (solved := solved_intervals(inequalities.values)) and (written := written_intervals(union.values)):
            return "and" not in inequalities.words and same_intervals(solved, written)
    given_by_label = by_label(given)
    reference_by_label = by_label(reference)
    if given_by_label and given_by_label.keys() == reference_by_label.keys():
        return all(same_quantity(*given_by_label[label], *reference_by_label[label]) for label in given_by_label)
    if not same_word_order(given.words, reference.words):
        return False
    if (given.is_ordered or reference.is_ordered) and len(given.values) == len(reference.values):
        pairs = zip(quantities(given), quantities(reference), strict=True)
        return all(same_quantity(*first, *second) for first, second in pairs)
    if len(given.values) == len(reference.values) <= MAX_PERMUTED_VALUES and any(given.units) and any(reference.units):
        # Each unit goes with its own value: 3 hours 20 minutes are not 20 hours 3 minutes.
        return any(
            all(same_quantity(*first, *second) for first, second in zip(order, quantities(reference), strict=True))
            for order in permutations(quantities(given))
        )
    given_units = NO_UNITS.union(*given.units)
    reference_units = NO_UNITS.union(*reference.units)
    return same_quantity(as_one_formula(given), given_units, as_one_formula(reference), reference_units)


def same_intervals(given: list[Interval], reference: list[Interval]) -> bool:
    """Whether two unions have the same intervals, in any order."""

    def is_among(interval: Interval, others: list[Interval]) -> bool:
        return any(
            interval.brackets == other.brackets
            and same_formula(interval.low.strip(), other.low.strip())
            and same_formula(interval.high.strip(), other.high.strip())
            for other in others
        )

    return all(is_among(each, reference) for each in given) and all(is_among(each, given) for each in reference)


def as_one_formula(answer: Answer) -> str:
    """The answer's values as a list, or as a tuple if their order counts."""
    listed = ", ".join(answer.values)
    return f"({listed})" if answer.is_ordered else listed


def by_label(answer: Answer) -> dict[str, tuple[str, Units]]:
    """Each value with its units by its label, or nothing unless there are several, each with a label of its own."""
    labelled = dict(zip(answer.labels, quantities(answer), strict=True))
    return labelled if len(labelled) == len(answer.values) > 1 and all(labelled) else {}


def split_option(answer: str) -> tuple[str | None, str | None]:
    """The label of the one multiple-choice option that the answer names, or None, and its value, or None."""
    if label_alone := re.fullmatch(r"[$ (]*([A-E])(?:\) *\1)?[$ ).]*", TEXT.sub(r"\1", answer)):
        return label_alone[1], None
    if (option := OPTION.match(answer)) and not re.search(r"\b[A-E]\b", answer[option.end() :]):
        value = option[1] + answer[option.end() :]
        if value.count("}") == value.count("{") and re.search(r"\d", value):
            return option[2], value
    return None, answer


def quantities(answer: Answer) -> list[tuple[str, Units]]:
    return list(zip(answer.values, answer.units, strict=True))


def letters_of(answer: Answer) -> str:
    """An answer without a formula as one string, such as "nosolution". Only a unit's symbol keeps its case."""
    return "".join(answer.words) + "".join(answer.values).casefold()


def same_quantity(given: str, given_units: Units, reference: str, reference_units: Units) -> bool:
    """Whether two formulas with units are equal. A unit may be left out, but not changed. 25% is both 25 and 0.25."""
    if not units_agree(given_units, reference_units):
        return False
    if same_formula(given, reference):
        return True
    if PERCENT in given_units - reference_units:
        return same_formula(rf"\frac{{{given}}}{{100}}", reference)
    return PERCENT in reference_units - given_units and same_formula(given, rf"\frac{{{reference}}}{{100}}")


def same_formula(given: str, reference: str) -> bool:
    """Whether two LaTeX formulas without units are equal. What math-verify would misread is settled first."""
    given, reference = both = (plain_inequality(given), plain_inequality(reference))
    if given == reference:
        return True
    if chains_conflict(given, reference):
        return False
    # An option's label may have either case, but R and r are two variables.
    if all(re.fullmatch("[a-jA-J]", formula) for formula in both):
        return given.lower() == reference.lower()
    # A name such as AB, a sequence of bases or a Roman numeral would be read as a product.
    if all(re.fullmatch("[A-Z]{2,}", formula) for formula in both):
        return False
    if any(map(NOT_SCALAR_ALGEBRA.search, both)) or not letter_orders_agree(given, reference):
        return re.sub("[ {}]", "", given) == re.sub("[ {}]", "", reference)
    if any(set(form.findall(given)) != set(form.findall(reference)) for form in (PADDED_DIGITS, DOTTED, PRIMES)):
        return False
    if differ_in_case(given, reference):
        return False
    # A date or a range such as 10-15 would be read as arithmetic.
    if any(map(DATE.fullmatch, both)):
        return all(map(DATE.fullmatch, both)) and re.findall(r"[1-9]\d*", given) == re.findall(r"[1-9]\d*", reference)
    if any(map(RANGE.fullmatch, both)):
        ends = (formula.replace(" ", "").split("-") for formula in both)
        is_alike = all(map(RANGE.fullmatch, both)) and given.count("-") == reference.count("-")
        return is_alike and all(map(same_formula, *ends))
    if (given_factors := written_factors(given)) and (reference_factors := written_factors(reference)):
        return given_factors == reference_factors
    # math-verify would compare only the right sides of f(2) = 5 and f(3) = 5.
    if len({call[1] for call in map(FUNCTION_VALUE.fullmatch, both) if call and "," not in call[0]}) > 1:
        return False
    # math-verify would let a list in any order equal a point.
    for point, listed in (both, both[::-1]):
        if TUPLE.fullmatch(point) and BARE_LIST.fullmatch(listed):
            return same_formula(point, f"({listed})")
        if TUPLE.fullmatch(point) and (coordinates := named_coordinates(listed)):
            return same_formula(point, f"({', '.join(coordinates)})")
    if not ratios_agree(given, reference):
        return False
    # As sets, the roots 1, 1, 2 would equal 1, 2.
    if all(re.fullmatch(r"[-\d./, ]+", formula) for formula in both) and not same_multiplicities(given, reference):
        return False
    # math-verify would take the set {1, 2} for the point or interval (1, 2).
    listed_set, pair = sorted(both, key=lambda formula: not formula.startswith(r"\{"))
    if re.fullmatch(r"\\\{[^(\[|:<>]*\\\}", listed_set) and re.fullmatch(r"[(\[][^(\[]*,[^(\[]*[)\]]", pair):
        return False
    if all(re.fullmatch(r"-?\d+", formula) for formula in both):
        return int(given) == int(reference)
    # Times of day would be read as ratios, and digits above 9 as variables.
    if all(re.fullmatch(r"[012]?\d:[0-5]\d(:\d\d)?|\d+[A-F]+\d[\dA-F]*", formula) for formula in both):
        return given.lstrip("0") == reference.lstrip("0")
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    try:
        return timeout(TIMEOUT_SECONDS)(lambda: same_value(parse(given), parse(reference)))()
    except (Exception, TimeoutException):  # The parser and sympy raise plain exceptions at what they cannot read.
        has_spaced_numbers = any(re.search(r"\d +\d", formula) for formula in both)
        return given.replace(" ", "") == reference.replace(" ", "") and not has_spaced_numbers


def named_coordinates(formula: str) -> list[str]:
    """The values of a list such as y = 2, x = 3, in the order of their names. Empty if those have no usual order."""
    assignments = [ASSIGNMENT.fullmatch(piece) for piece in formula.split(",")]
    values = {match[1]: match[2] for match in assignments if match}
    names = "".join(sorted(values))
    is_point = len(values) == len(assignments) > 1 and any(names in order for order in COORDINATE_ORDERS)
    return [values[name] for name in names] if is_point else []


def differ_in_case(given: str, reference: str) -> bool:
    """Whether one formula has a symbol that the other has only in the other case. math-verify takes Δ for δ."""
    first, second = (set(SYMBOL.findall(formula)) for formula in (given, reference))
    return not {symbol.lower() for symbol in first - second}.isdisjoint(symbol.lower() for symbol in second - first)


def written_factors(formula: str) -> list[tuple[Fraction, int]]:
    """The bases and exponents of a product of numbers. Empty for any other formula, and for scientific notation.

    Two plain factors may be rows and columns, and keep their order. Those of a factorization are sorted.
    """
    terms = TIMES.split(formula)
    factors = [match for match in map(FACTOR.fullmatch, terms) if match]
    if len(terms) < 2 or len(factors) < len(terms) or terms[-1].startswith("10^"):
        return []
    if len(factors) == 2 and "^" not in formula:
        return [(Fraction(factor[1]), 1) for factor in factors]
    exponents = Counter[Fraction]()
    for factor in factors:
        exponents[Fraction(factor[1])] += int(factor[2] or 1)
    return sorted(exponents.items())


def ratios_agree(given: str, reference: str) -> bool:
    """Whether a ratio such as 3:1 meets only a ratio or a written fraction. The parser would take it for 3."""
    for formula, other in ((given, reference), (reference, given)):
        # In a set such as {x : x > 0}, the colon is no ratio.
        if ":" in formula and ":" not in other and r"\{" not in formula:
            return formula.count(":") == len(re.findall(r"/|\\[dt]?frac", other))
    return True


def same_multiplicities(given: str, reference: str) -> bool:
    """Whether two lists are as long as each other, and repeat the same values as often."""
    first, second = (Counter(formula.replace(" ", "").split(",")) for formula in (given, reference))
    return first.total() == second.total() and all(first[value] == second[value] for value in first & second)


def parse(formula: str) -> Any:
    """The formula as a sympy expression, read whole.

    math_verify.parse would settle for a part of what it cannot read, and would drop letters as units.
    """
    from latex2sympy2_extended import NormalizationConfig, latex2sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig
    from math_verify.grader import should_treat_as_complex

    # After a space, an i would not be taken for the imaginary unit.
    formula = re.sub(r"(?<=\d) +(?=i\b)", "", formula)
    config = NormalizationConfig(units=False, malformed_operators=True, boxed="none")
    return latex2sympy(
        exact_numbers(formula),
        is_real=not should_treat_as_complex(formula),
        normalization_config=config,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


def same_value(given: Any, reference: Any) -> bool:
    """Whether two sympy expressions are equal. A rounded or tiny value is compared by its relative error."""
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
    given_values = sampled_values(given)
    reference_values = sampled_values(reference)
    if is_rounded and all(isinstance(side, sympy.Expr) and side.is_number for side in (given, reference)):
        return is_close(given_values[0], reference_values[0])
    if not sympy_expr_eq(reference, given, 12, 15 if is_rounded else 100, allow_set_relation_comp=True):
        return False
    return all(
        any(is_close(value, other) for other in others)
        for values, others in ((given_values, reference_values), (reference_values, given_values))
        for value in values
        if 0 < abs(value) < TINY
    )


def is_huge(expression: Any) -> bool:
    """Whether evaluating the expression would take minutes in a single call, which no alarm can interrupt."""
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


def is_close(first: Any, second: Any) -> bool:
    """Whether two numbers agree to eleven digits. A large one's decimal places count too, as far as a double goes."""
    difference = abs(first - second)
    size = max(abs(first), abs(second))
    return bool(difference <= RELATIVE_TOLERANCE * min(size, 100) or difference <= 1e-15 * size)
