"""Whether two final answers are equal. That takes proof: what is not read whole is equal only to the same text."""

import functools
import re
from collections import Counter
from fractions import Fraction
from itertools import permutations

from data_prep.answers.equality import Comparison, require_computable
from data_prep.answers.grammar import NotUnderstood, literal, parse
from data_prep.answers.letter_case import symbols_conflict
from data_prep.answers.letter_order import letter_orders_agree
from data_prep.answers.notation import with_decimal_points
from data_prep.answers.number_words import with_digits
from data_prep.answers.parts import labelled_parts, listed_parts
from data_prep.answers.reading import TEXT, Answer, main_statement, read_answer
from data_prep.answers.relations import without_shared_range
from data_prep.answers.units import NO_UNITS, PERCENT, Units, unit_of, units_agree
from data_prep.answers.wording import (
    changes_value_after,
    changes_value_before,
    content_words,
    same_word_order,
    words_conflict,
)

LONGEST_ANSWER = 2000
LONGEST_STATEMENT = 10 * LONGEST_ANSWER
"""Of an answer together with the reasons that are given for it."""
OPTION = re.compile(r"(\$?)(?:\\(?:text|math)[a-z]* ?\{ ?)?\(([A-E])\)(?: ?\\? ?\})?(?:\\[ ,;]|[ ~])*(?=[-\d\\$])")
"""The label that stands before the value of a multiple-choice answer, as in "(C) 12"."""
LETTER_AS_OPTION = re.compile(r"\$?\\text(?:bf)?\{\(([A-E])\)\\? ?\}(?:\\[ ,;]|[ ~])*[A-Z]\$?")
"""An option whose value is a letter too. Only its type tells the label from the value."""
JOINED_OPTIONS = re.compile(r"[$ ]*(?=[A-F]{2})(A?B?C?D?E?F?)[$ .．。]*")
LISTED_OPTIONS = re.compile(r"[$ ]*[A-F](?:(?: ?[,，、] ?|,? and )[A-F])+[$ .．。]*")
SEQUENCE = re.compile(r"[$ ]*(-?\d+(?: +-?\d+)+)[$ .]*")
"""Numbers that only spaces divide, as in a permutation or a program's output."""
MAX_PERMUTED_VALUES = 4
DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2(?:\d\d){1,2}")
RANGE = re.compile(r"[\d.]+(?: ?- ?[\d.]+)+")
PADDED_DIGITS = re.compile(r"(?<![\d.{])0\d{3,}")
"""A string of digits, such as a code or bits. A shorter one is a padded number, as AIME's 025 is."""
INEQUALITY = re.compile(r"[<>]|\\[lg]eq?\b")
TIMES = re.compile(r" *(?:\\times|\\cdot|[*x]) *")
FACTOR = re.compile(r"(\d+(?:\.\d+)?)(?:\^\{(\d+)\})?")


# A source has many solutions to each problem, and few different answers.
@functools.lru_cache(maxsize=4096)
def same_answer(given: str, reference: str) -> bool:
    """Whether two final answers agree in their option label, their qualifiers, and all values and units."""
    if given.split() == reference.split():
        return True
    if max(len(given), len(reference)) > LONGEST_STATEMENT:
        return False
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
            return not (given_value and says_more_than_a_value(given_value))
    return same_however_read(given_value or given, reference_value or reference)


@functools.lru_cache(maxsize=4096)
def part_not_understood(given: str, reference: str) -> str | None:
    """What keeps two answers that are not `same_answer` from being judged, or None if they really differ."""
    if max(len(given), len(reference)) > LONGEST_STATEMENT:
        return "its length"
    statements = [main_statement(with_digits(answer)) for answer in (given, reference)]
    if max(map(len, statements)) > LONGEST_ANSWER:
        return "its length"
    parts = [part for each in statements for part in labelled_parts(each).values() or [split_option(each)[1] or each]]
    answers = [read_answer(part) for part in parts]
    try:
        for answer in answers:
            if answer.unread:
                return answer.unread[0]
            for value in answer.values:
                require_computable(parse(value))
    except NotUnderstood as error:
        return str(error)
    first, last = answers[0], answers[-1]
    if first.qualifiers != last.qualifiers or words_conflict(first.words, last.words):
        return None
    if bool(first.values) != bool(last.values):
        return " ".join((last if first.values else first).words) or None
    return words_left_out(first, last) or words_left_out(last, first)


def words_left_out(answer: Answer, other: Answer) -> str | None:
    """A phrase that the other answer lacks, and that may change the value beside it. None if there is none."""
    if not answer.values:
        return None
    shared = set(content_words(other.words))
    for index, phrase in enumerate(answer.phrases):
        joins_values = 0 < index < len(answer.values) and phrase[-1:] == ("or",)
        if "or" in phrase and not joins_values and phrase not in other.phrases:
            return " ".join(phrase)
        if shared.issuperset(content_words(word.lower() for word in phrase if not unit_of(word))):
            continue
        may_lead = index < len(answer.values) and not changes_value_before([word.lower() for word in phrase])
        is_singular = answer.values == ("1",) and len(phrase) == 1 and not phrase[0].endswith("ed")
        may_follow = index > 0 and (is_singular or not changes_value_after(phrase))
        if not (may_lead or may_follow or phrase == ("remainder",)):
            return " ".join(phrase)
    return None


def says_more_than_a_value(text: str) -> bool:
    """Whether an option's text may deny the option, or go on to another."""
    answer = read_answer(text)
    return bool(answer.qualifiers or "or" in answer.words or (answer.values and part_not_understood(text, "0")))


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
    if given.unread or reference.unread:
        return given == reference
    if words_left_out(given, reference) or words_left_out(reference, given):
        return False
    if not (given.values and reference.values):
        return letters_of(given) == letters_of(reference) != ""
    # Roots may be listed with either word, but "x < 1 or x > 2" is not "x < 1 and x > 2".
    conjunctions = [{"and", "or"}.intersection(answer.words) for answer in (given, reference)]
    if all(conjunctions) and conjunctions[0] != conjunctions[1] and any(map(INEQUALITY.search, given.values)):
        return False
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


def as_one_formula(answer: Answer) -> str:
    """The answer's values as a list, or as a tuple if their order counts."""
    if "and" in answer.words and all(map(INEQUALITY.search, answer.values)):
        return r" \land ".join(answer.values)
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
    if lettered := LETTER_AS_OPTION.fullmatch(answer):
        return lettered[1], None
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
    """Whether two LaTeX formulas without units are equal. Forms that only look like arithmetic are settled first."""
    both = (given, reference)
    if literal(given) == literal(reference):
        return True
    # An option's label may have either case, but R and r are two variables.
    if all(re.fullmatch("[a-jA-J]", formula) for formula in both):
        return given.lower() == reference.lower()
    # A name such as AB, a word, a sequence of bases or a Roman numeral is no product.
    if all(re.fullmatch("[A-Z]{2,}|[a-zA-Z]{3,}", formula) for formula in both) or not letter_orders_agree(*both):
        return False
    if set(PADDED_DIGITS.findall(given)) != set(PADDED_DIGITS.findall(reference)):
        return False
    # A date or a range such as 10-15 is no difference.
    if any(map(DATE.fullmatch, both)):
        return all(map(DATE.fullmatch, both)) and re.findall(r"[1-9]\d*", given) == re.findall(r"[1-9]\d*", reference)
    if any(map(RANGE.fullmatch, both)):
        ends = (formula.replace(" ", "").split("-") for formula in both)
        is_alike = all(map(RANGE.fullmatch, both)) and given.count("-") == reference.count("-")
        return is_alike and all(map(same_formula, *ends))
    if (given_factors := written_factors(given)) and (reference_factors := written_factors(reference)):
        return given_factors == reference_factors
    # A time of day is no ratio.
    if all(re.fullmatch(r"[012]?\d:[0-5]\d(:\d\d)?", formula) for formula in both):
        return given.lstrip("0") == reference.lstrip("0")
    try:
        trees = parse(given), parse(reference)
        # The points depend on the answer, so that no answer can be made to fit them.
        return Comparison(*trees, seed=f"{given} {reference}").same(*trees)
    except NotUnderstood:
        return False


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
