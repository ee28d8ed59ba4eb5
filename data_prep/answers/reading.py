"""Reading a stated answer whole: all of its values, their units, and the words that change what they say."""

import re
from dataclasses import dataclass

from data_prep.answers.notation import plain_operators, plain_signs, without_separators

# Each unit's spellings. One of a single letter counts only where it cannot be a variable.
UNIT_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, dm decimeter, m meter metre, km kilometer kilometre,
    nm nanometer nanometre, micrometer micrometre micron, microgram, microsecond, decade, century centurie,
    inch inche, ft foot feet, yd yard, mi mile, acre, hectare, mg milligram, g gm gram, kg kilogram, lb pound,
    oz ounce, ton tonne, ml milliliter millilitre, l liter litre, gal gallon, quart, pint, cup, ms millisecond,
    s sec second, min minute, h hr hour, day, week, month, yr year, mph, kph kmph, degree deg, rad radian, celsius,
    fahrenheit, dollar usd, cent, euro, yuan, rupee, hz hertz, khz, mhz, ghz, j joule, kj kilojoule, cal calorie,
    kcal kilocalorie, ev, kev, mev, n newton, w watt, kw kilowatt, kwh, v volt, mv millivolt, ohm, pa pascal,
    kpa kilopascal, atm, mol mole, kb, mb, gb, am, pm, bc bce, north, south, east, west,
    毫米, 厘米, 米, 千米 公里, 克, 千克 公斤, 秒, 分钟, 小时, 天, 元
"""
UNITS = {spelling: names.split()[0] for names in UNIT_SPELLINGS.split(",") for spelling in names.split()}
# These count only as words, such as in \text{}: in a formula, "mA" and "ns" are products.
PREFIXED_UNIT = re.compile("[pnmkMGT](?:[AVWJNF]|Pa|Hz|eV|mol)|[pn][smg]")
POWERS = {"square": "2", "sq": "2", "cubic": "3", "平方": "2", "立方": "3"}
COMPOUNDS = {"mph": ["mi", "h"], "kph": ["km", "h"]}
SHORT_WORDS = re.compile("an|as|at|be|by|he|if|in|is|it|my|no|of|on|or|so|sq|to|up|us|we|and|are|the|odd|yes|for")
QUALIFIERS = re.compile(
    r"\b(?:not|cannot|never|neither|except|[a-z]+ than|at least|at most|up to|between|below zero"
    r"|half|halves|twice|root|power|mod|undefined"
    r"|(?:third|quarter|fourth|fifth|tenth|hundredth|thousandth)s?(?= *(?:[.$]|$| of))"
    r"|(?:over|under|above|below|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|tember"
    r"|ober|ember)?(?= \$?\d)|or (?:more|less|fewer))\b|n't|\\[lc]?dots|\.\.\.|(?<=[a-z])'+(?=\()"
    r"|不是|不等于|大于|小于|至少|至多"
)
TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)) *\{([^{}]*)\}")
MATH = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(.+?)(?<!\\)\$(?!\d)", re.DOTALL)
SPACING = re.compile(r"(?<!\\)\\(?:[,;:! ]|q?quad|displaystyle|left(?![a-z])|right(?![a-z])|boxed)|~|\s")
LETTERS = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}(?:\{[clr|]+\})?|\\[a-zA-Z]+|[^\W\d_]+(?:'[a-z]+)?")
# Letters that are words, and not variables, stand between these marks from the private use area.
OPEN, CLOSE = "\ue000", "\ue001"
WORD = rf"{OPEN}[^{CLOSE}]*{CLOSE}"
POWER = r" *\^\{-?\d\}"
PHRASE = re.compile(rf"(/? *{WORD}(?:{POWER})?(?:(?:[ /.-]|\\cdot|\\times(?= *{OPEN}))*{WORD}(?:{POWER})?)*)")
REASON = re.compile(r"(?<=[\d$)}]),? (?:because|since|which|as|when|where|i\.e\.)(?= )| \((?=[a-z]{2,} )(?!or |and )")
SENTENCE_END = re.compile(r"(?:(?<=[.!])|(?<=\.\$)) +(?=[A-Z][a-z']*[ ,:]|<)")


@dataclass(frozen=True)
class Answer:
    values: tuple[str, ...]
    """Formulas, in the order given."""
    units: tuple[tuple[str, ...], ...]
    """Those of each value."""
    words: tuple[str, ...]
    qualifiers: frozenset[str]


def unit_of(word: str) -> str | None:
    word = word.lower()
    return UNITS.get(word) or (UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def is_word(letters: str, before: str, after: str, context: str) -> bool:
    """Whether the letters are a word or a unit, as in "3 eggs" and "3cm", and not variables, as in "3xyz"."""
    if letters.startswith("\\") or before.endswith(("_", "_{", "^", "^{")):
        return False
    if not letters.isascii() or "'" in letters:
        return True
    if len(letters) == 1:
        if context == "text":
            return bool(unit_of(letters))
        is_article = letters in "aAI" and re.match(" [a-z]{2}", after)
        is_unit = letters in "mgshL" and re.search(rf"\d $|(?:{CLOSE}|\d [a-z]+)/$", before)
        return context == "prose" and bool(is_article or (is_unit and re.match(r" *$|[./^,]| [a-z]{2}", after)))
    if context == "text":
        return not letters.isupper() or bool(unit_of(letters))
    if before[-1:].isdigit():
        # "2mg" and "3mv" may be products, but hardly "5cm".
        is_ordinal = re.fullmatch(r"1st|2nd|3rd|\dth", before[-1] + letters)
        return bool(is_ordinal or (unit_of(letters) and letters not in ("mg", "mv", "pa")))
    if unit_of(letters) or (SHORT_WORDS.fullmatch(letters.lower()) and not (context == "math" and letters.isupper())):
        return True
    is_spoken = re.search("[aeiou]|[^x]y$", letters.lower()) and not letters.isupper()
    return (
        bool(is_spoken)
        and len(letters) >= (4 if context == "math" else 3)
        and not re.fullmatch("a[bx].|abc.+", letters)
    )


def mark_words(text: str, context: str) -> str:
    def marked(found: re.Match) -> str:
        before, after = text[: found.start()], text[found.end() :]
        return f"{OPEN}{found[0]}{CLOSE}" if is_word(found[0], before, after, context) else found[0]

    return LETTERS.sub(marked, text)


def with_words_marked(answer: str) -> str:
    """Without the delimiters of mathematics and of text, which have then done their work."""

    def marked(text: str, context: str) -> str:
        pieces = TEXT.split(text)
        return "".join(
            mark_words(plain_operators(piece), "text" if number % 2 else context) for number, piece in enumerate(pieces)
        )

    pieces, position = [], 0
    for found in MATH.finditer(answer):
        pieces += [marked(answer[position : found.start()], "prose"), marked(found[found.lastindex or 0], "math")]
        position = found.end()
    return "".join([*pieces, marked(answer[position:], "prose")])


def units_in(phrase: str) -> list[str]:
    """Sorted, and with powers as digits, so that "square centimeters" and "cm^2" are alike."""
    units = re.findall(r"\^\{-?(\d)", phrase)
    for word in re.findall(rf"{OPEN}(.*?){CLOSE}", phrase):
        for name in re.fullmatch("(平方|立方)?(.*)", word.lower()).groups(""):  # type: ignore[union-attr]
            if unit := POWERS.get(name) or unit_of(name):
                units += COMPOUNDS.get(unit, [unit])
            elif name and PREFIXED_UNIT.fullmatch(word):
                units.append(word)
    return [unit for unit in units if unit != "1"]


def split_signs(formula: str) -> tuple[str, list[str]]:
    """The formula, and those of its units that are written as signs."""
    units = []
    signs = {
        "dollar": r"\\?\$",
        "euro": "€",
        "lb": "£",
        "yuan": "¥",
        "rupee": "₹",
        "celsius": r"\^ ?\{?\\circ\}? *C\b",
        "fahrenheit": r"\^ ?\{?\\circ\}? *F\b",
        "degree": r"(?:\^ ?\{\\circ\}|\^ ?\\circ|\\degree)(?= *(?:,|$))",
        "%": r"\\?%(?= *$)",
    }
    for unit, sign in signs.items():
        formula, count = re.subn(sign, "", formula)
        units += [unit] if count else []
    if based := re.fullmatch(r"(-?\d[\dA-F.]*)_\{?(\d+)\}?", formula.strip()):
        formula, units = based[1], [*units, f"base {based[2]}"]
    return formula.strip(), units


def trimmed(formula: str) -> str:
    """Without the punctuation of the sentence around it."""
    formula = re.sub(r"^(?:[\s,;:\"*`&]|\.(?!\d))+|[\s,;:.\"*`&]+$", "", formula)
    if formula.count("(") + formula.count("[") != formula.count(")") + formula.count("]"):
        formula = formula.removesuffix("(").removeprefix(")").strip()
        formula = formula if "(" in formula or "[" in formula else formula.removesuffix(")")
    return formula


def main_statement(answer: str) -> str:
    """Without a reason given for it, or later sentences that offer no other value."""
    first, *later = SENTENCE_END.split(answer)
    others = [sentence for sentence in later if re.match(r"(?:Or|And|Also|Actually|No|Wait|Maybe)\b", sentence)]
    statement = " ".join([first, *others])
    return statement if MATH.fullmatch(statement) else REASON.split(statement)[0]


def read_answer(stated: str) -> Answer:
    text = without_separators(plain_signs(re.sub(r"<\|\w+\|>.*|<<.*?>>", "", stated)))
    text = re.sub(r"\b([ap])\.m\b\.?", r"\1m", text, flags=re.IGNORECASE)
    text = main_statement(re.sub(" +", " ", SPACING.sub(" ", text)).strip())
    qualifiers = frozenset(QUALIFIERS.findall(TEXT.sub(r"\1", text).lower()))
    # "It is 5!" exclaims, where "5!" alone is a factorial.
    text = re.sub(r"^([A-Z][a-z]+ .*)!$", r"\1", text)
    pieces = [*PHRASE.split(with_words_marked(text)), ""]
    values, units, words = [], [], re.findall(rf"{OPEN}(.*?){CLOSE}", "".join(pieces).lower())
    for piece, phrase in zip(pieces[::2], pieces[1::2], strict=True):
        formula, signs = split_signs(trimmed(piece))
        is_subject = re.match(rf" *{OPEN}(?:is|are|equals){CLOSE}", phrase) and not re.search(r"\d|[=<>]", formula)
        if re.search(r"[^\W_]", formula) and not is_subject:
            # The parser would multiply numbers that only spaces divide.
            values.append(", ".join(formula.split()) if re.fullmatch(r"[\d. ]+", formula) else formula)
            units.append(tuple(sorted({*signs, *units_in(phrase)})))
        elif "%" in signs and units:
            units[-1] += ("%",)
    return Answer(tuple(values), tuple(units), tuple(words), qualifiers)
