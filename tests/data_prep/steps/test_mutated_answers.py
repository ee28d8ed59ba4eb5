"""The verifiers against an adversary, who edits real answers atom by atom.

A mutant may be kept only if Python's own arithmetic, which shares no code with the verifier, finds it equal, or
if it is one of the few in EQUAL_ON_READING.
"""

import cmath
import math
import random
import re
import unicodedata
from collections import Counter

import pytest

from benchmarks.verifiers import math_answers, read_rows
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from tests.support.shared import DATA, needs_data

ATOM = re.compile(r"\\(?:text|mbox) ?\{[^{}]*\}|\\(?:begin|end)\{\w+\}|\\left.|\\right.|\\[a-zA-Z]+|\\.|\S")
INSERTED = [
    *"0127xyeni+-=<>()[]|!',.:;/*^_&?#@~",
    *(r"\{", r"\}", r"\pi ", r"\pm ", r"\neq ", r"\le ", r"\infty ", r"\neg ", r"\sqrt ", r"\sin ", r"\cup ", r"\to "),
    *("^2", "^{-1}", "^x", "^*", "_n", "=1", "1=", "=1=", r"\ldots ", r"\perp ", r"\unknown ", "∓", "½", "′", "∑"),
    *(rf"\text{{ {words} }}" for words in ("not", "or so", "doubled", "reversed", "sine of", "is wrong", "or else")),
]
WRAPPERS = [
    *(r"\{%s\}", "[%s]", "|%s|", "(%s]", "-(%s)", "(%s)^2", "(%s)!", "(%s)'", "f(%s)", "e^{%s}", "x_{%s}", "{}^{%s}"),
    *(rf"\{name}{{%s}}" for name in ("sqrt", "overline", "vec", "hat", "cancel", "phantom", "ln", "dot")),
    *(r"\lfloor %s \rfloor ", r"\langle %s \rangle ", r"\frac{1}{%s}", r"\begin{pmatrix} %s \end{pmatrix}"),
]


def mutant(text, atom, inserted, wrappers, rng):
    """The text with one atom inserted, deleted, replaced or swapped, or with a run of atoms wrapped."""
    spans = [match.span() for match in atom.finditer(text)]
    (start, end), (later_start, later_end) = sorted(rng.choices(spans, k=2))
    match rng.randrange(6):
        case 0:
            place = rng.choice([start, later_end, 0, len(text)])
            return text[:place] + rng.choice(inserted) + text[place:]
        case 1:
            return text[:start] + text[end:]
        case 2:
            return text[:start] + rng.choice(inserted) + text[end:]
        case 3 if start < later_start:
            between = text[later_start:later_end] + text[end:later_start] + text[start:end]
            return text[:start] + between + text[later_end:]
        case 4:
            return text[:start] + rng.choice(wrappers) % text[start:later_end] + text[later_end:]
    return rng.choice(wrappers) % text


TO_PYTHON = [
    (r"\\left|\\right|\\[;, ]|~", " "),
    (r"(?<=\d)(?:,\\! *|\{,\})(?=\d{3})", ""),
    (r"\\!", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"(?<![\d.])(\d+) *\\frac *(?:\{ *(\d+) *\}|(\d)) *(?:\{ *(\d+) *\}|(\d))", r"(\1+\2\3/\4\5)"),
    (r"\\frac *(\d|\\pi)", r"\\frac{\1}"),
    (r"\\sqrt *(\d|[a-z])", r"\\sqrt{\1}"),
]


def as_python(latex):
    """A Python expression for LaTeX that has no list or relation. It may be no valid one."""
    for pattern, replacement in TO_PYTHON:
        latex = re.sub(pattern, replacement, latex)
    latex = re.sub(r"\\(sin|cos|tan|cot|sec) *([a-z])\b", r"\\\1{\2}", latex)
    # The innermost groups go first. An @ marks a function's name.
    group = r" *\{([^{}]*)\}"
    rules = [
        (rf"\\frac{group}(?:{group}| *(\d))", r"((\1)/(\2\3))"),
        (rf"\\sqrt\[(\d)\]{group}", r"((\2)^(1/\1))"),
        (rf"\\sqrt{group}", r"((\1)^(1/2))"),
        (rf"\\(sin|cos|tan|cot|sec|ln){group}", r"(\\\1@(\2))"),
        (rf"\^{group}", r"^(\1)"),
        (r"\{\{([^{}]*)\}\}", r"{\1}"),
        (r"\|([^|{}]*)\|", r"(\\abs@(\1))"),
        (r"\\lfloor([^{}]*?)\\rfloor", r"(\\floor@(\1))"),
        (r"(\d+|\([^()]*\))!", r"(\\factorial@(\1))"),
    ]
    before = None
    while latex != before:
        before = latex
        for pattern, replacement in rules:
            latex = re.sub(pattern, replacement, latex)
    tokens = re.findall(r"\\[a-z]+@?|\d*\.?\d+|\S", latex.translate(str.maketrans("{}[]", "()()")))
    python = ""
    for last, token in zip(["+", *tokens], tokens, strict=False):
        python += "*" if re.search(r"[\w)]$", last) and re.match(r"[\w(\\.]", token) else ""
        python += repr(float(token)) if token[-1].isdigit() else token.strip("\\@").replace("^", "**")
    return python


NAMES = {letter: 1.1 + ord(letter) / 977 for letter in "abcdfghjklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"}
NAMES |= {"i": 1j, "e": math.e, "pi": math.pi, "infty": math.inf, "abs": abs, "floor": math.floor, "ln": cmath.log}
NAMES |= {name: getattr(cmath, name) for name in ("sin", "cos", "tan")} | {"factorial": lambda x: math.gamma(x + 1)}
NAMES |= {"cot": lambda x: 1 / cmath.tan(x), "sec": lambda x: 1 / cmath.cos(x)}
UNIT = r"\\(?:text|mbox) ?\{(?!.*(?:not|or so|doubled|reversed|sine of|is wrong|or else))[a-z .\n]*\}(?:\^\d)?"


def split_outside_brackets(text, separator):
    pieces = [""]
    for piece in re.split(f"({separator})", text):
        is_outside = len(re.findall(r"[(\[{]", pieces[-1])) == len(re.findall(r"[)\]}]", pieces[-1]))
        if is_outside and re.fullmatch(separator, piece):
            pieces.append("")
        else:
            pieces[-1] += piece
    return pieces


def meaning(latex):
    """A value that two answers share only if they are equal: numbers to nine digits, in lists, tuples and the like."""
    latex = re.sub(r"\\left|\\right|(?<=\d),\\! *|(?<=\d)\{,\}", "", latex)
    latex = re.sub(r"\\[,;]|~", " ", latex).lstrip(" :").rstrip(" .,;:")
    latex = re.sub(r"\\text\{([\dA-Z, ]+)\}", r"\1", latex)
    if latex.count(r"\pm") == 1:
        return meaning(latex.replace(r"\pm", "+") + "," + latex.replace(r"\pm", "-"))
    if matrix := re.fullmatch(r"\\begin\{pmatrix\}(.*)\\end\{pmatrix\}", latex, re.DOTALL):
        return "matrix", *(tuple(map(meaning, row.split("&"))) for row in matrix[1].split("\\\\") if row.strip())
    for separator in ("[,;]", r"\\cup"):
        if len(members := split_outside_brackets(latex, separator)) > 1:
            return frozenset(Counter(meaning(member) for member in members if member.strip()).items())
    if len(sides := split_outside_brackets(latex, "=")) > 1:
        values = frozenset(meaning(side) for side in sides if side.strip())
        if len(values) == len(sides) == 2:
            return "equation", meaning(f"({sides[0]} - ({sides[1]}))^2")
        return values if len(values) > 1 else next(iter(values), "")
    if (inner := re.fullmatch(r"([(\[])(.*)([)\]])", latex)) and len(split_outside_brackets(inner[2], ",")) > 1:
        return inner[1] + inner[3], *map(meaning, split_outside_brackets(inner[2], ","))
    try:
        value = complex(eval(as_python(latex), {"__builtins__": {}}, NAMES))
    except (ArithmeticError, NameError, SyntaxError, TypeError, ValueError, AttributeError):
        return re.sub(r"\\(?:text|mbox)|\\[ ,;!]|[\s{}~]", "", latex)
    return f"{round(value.real, 12) + 0:.9g} {round(value.imag, 12) + 0:.9g}"


def meanings(latex):
    """The meanings of an answer as docs/steps.md allows: without its unit, its base or its name, and as a bare list."""
    latex = re.sub(r"(\\(?:sin|cos|tan)) *(\d+)\^\{\\circ\}", r"\1{\2\\pi/180}", latex.replace("~", " "))
    latex = re.sub(r"(?<=\d), *\\! *|(?<=\d)e0\b", "", re.sub(r"^\((\\langle.*\\rangle) *\)$", r"\1", latex))
    latex = re.sub(r"\\text\{ ?and ?\}|(?<=\d) +(?=\d)", ", ", latex.rstrip(" .,;:"))
    if re.search(r"\d", latex):
        latex = re.sub(rf"\\\$|\\%|\^\{{?\\circ\}}?|_\{{?\d+\}}?$|{UNIT}", " ", latex).strip()
    forms = [latex, re.sub(r"^[a-zA-Z] *(?:=|\\in\b)|^=|= *$", "", latex), re.sub(r"(?<=\d),(?=\d{3}\b)", "", latex)]
    forms += [f"({latex})", re.sub(r"^\\\{(.*,.*)\\\}$", r"\1", latex), re.sub(r"^\[(.*,.*,.*)\]$", r"\1", latex)]
    forms += [re.sub(r"^\\langle(.*,.*)\\rangle$", r"(\1)", latex), re.sub(r"(?<=\d),(?=\d)", ".", latex)]
    forms += re.findall(r"^[( ]*(?:\\text\{)?[( ]*([A-E])\b[)} ]*\d*$", latex)
    return {meaning(form) for form in [*forms, latex.replace(":", "/")]}


EQUAL_ON_READING = {
    *("2b=0", r"\pi b=0", r"|\cos 58^\circ|", "|2^{2005}|", r"\lfloor 2^{2005} \rfloor", r"\{3 \pm 2 \sqrt{2}\}"),
    *(r"\frac{1_777}{1492}", r"\$18.9\overline{0}", r"-\frac1~2", r"\frac 1~3"),
    *(r"25 \text{km} \,", r"25 \, :", r"10\;"),
}
"""The long run's mutants that equal their originals in ways that `meanings` cannot compute. Model-labelled."""


def wrongly_kept_mutants(references, count, seed):
    """The mutants that are kept, as the answer or as the reference, though they are not shown to be equal."""
    rng = random.Random(seed)
    wrongly_kept = []
    for _ in range(count):
        reference = rng.choice(references)
        given = mutant(reference, ATOM, INSERTED, WRAPPERS, rng)
        # A brace without its partner ends the box elsewhere.
        if not re.fullmatch(r"[^{}]*", without_groups(given)):
            continue
        pair = (given, reference) if rng.random() < 0.75 else (reference, given)
        if given.strip() in EQUAL_ON_READING:
            continue
        if not math_fault(*(rf"\boxed{{{each}}}" for each in pair)) and meanings(given).isdisjoint(meanings(reference)):
            wrongly_kept.append(pair)
    return wrongly_kept


def without_groups(latex):
    latex = re.sub(r"\\.", "", latex)
    while (shorter := re.sub(r"\{[^{}]*\}", "", latex)) != latex:
        latex = shorter
    return latex


QA_ATOM = re.compile(r"[^\W\d]+|\S")
QA_INSERTED = [*"7xs+-=<>/*^_&#@~±√°′", "²", "₂", "non-", "-like", ".com", "'t", "++", "(x)", "^2", "un"]
QA_WRAPPERS = ["f(%s)", "|%s|x", "{%s}", "√(%s)", "anti-%s", "%s-free", "e^%s", "%s/2", "x_%s", "a.%s"]


def words_of(text):
    """The words of a text, where a sign is a part of its word. Only punctuation and case are passed over."""
    text = unicodedata.normalize("NFC", text.casefold())
    text = re.sub(r"(?<=\w)(?:[-–]| [-–] )(?=\w)", "", text)
    return [re.sub(r"[.,;:!?()\[\]\"'“”‘’]", "", word) for word in text.split()]


def is_supported(answer, evidence):
    """Whether the answer, apart from its spaces, is a run of the evidence's words, or is one beside a unit or range."""
    beside_a_number = r"(?<=\d)(?:%|°[CF]?|[-–]\d+)|[$£€](?=\d)", r"\d+[-–](?=\d)", r"['’]s\b"
    for text in (evidence, *(re.sub(pattern, "", evidence) for pattern in beside_a_number)):
        words = words_of(text)
        runs = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
        if "".join(words_of(answer)) in runs:
            return True
    return False


def wrongly_supported_mutants(answers, count, seed):
    """The mutants that are found in the real answer, or that the real answer is found in, though words differ."""
    rng = random.Random(seed)
    pairs = []
    for _ in range(count):
        answer = rng.choice(answers)
        pairs.append(rng.sample([answer, mutant(answer, QA_ATOM, QA_INSERTED, QA_WRAPPERS, rng)], 2))
    return [
        (answer, stated)
        for answer, stated in pairs
        if find_answer(answer, f"Ogg wrote {stated} there.") and not is_supported(answer, f"Ogg wrote {stated} there.")
    ]


@needs_data
@pytest.mark.parametrize("count", [500, pytest.param(60_000, marks=pytest.mark.exhaustive)])
def test_no_mutant_of_a_math_answer_is_kept_unless_it_is_equal(count):
    references = [*math_answers(DATA), *map(str, range(-20, 200))]
    assert wrongly_kept_mutants(references, count, seed=0) == []


@needs_data
@pytest.mark.parametrize("count", [1000, pytest.param(30_000, marks=pytest.mark.exhaustive)])
def test_no_mutant_of_a_qa_answer_is_found_unless_it_has_the_same_words(count):
    answers = sorted({row["answers"][0]["text"] for row in read_rows(DATA, "xquad_en")})
    assert wrongly_supported_mutants(answers, count, seed=0) == []
