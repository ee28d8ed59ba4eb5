"""Rewriting Unicode signs, programmers' spellings and numbers as the LaTeX that the parser reads."""

import re
import unicodedata

SIGNS = str.maketrans(
    dict.fromkeys("−–—‐‑‒﹣", "-")
    | dict.fromkeys("×·⋅∙∗✕", r" \times ")
    | dict.fromkeys("⁄∕", "/")
    | dict.fromkeys("≤⩽", r" \le ")
    | dict.fromkeys("≥⩾", r" \ge ")
    | dict.fromkeys("、和或", ", ")
    | {"÷": r" \div ", "±": r" \pm ", "∓": r" \mp ", "≠": r" \neq ", "≈": r" \approx ", "∞": r"\infty ", "。": ". "}
    | {"∪": r" \cup ", "∩": r" \cap ", "∈": r" \in ", "∅": r"\emptyset ", "°": r"^\circ ", "\u200b": "", "负": "-"}
    | {"∶": ":"}
    | {"万": r" \times 10^{4} ", "亿": r" \times 10^{8} ", "ħ": r"\hbar "}
)
RADICALS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}
GROUP = r"\((?:[^()]|\([^()]*\))*\)"
COMMANDS = (
    r"sqrt|(?:arc)?(?:sin|cos|tan)h?|(?:sec|csc|cot|cis)(?= ?[(\\^]| (?:[a-z]|\d+)$)|log|ln|exp"
    r"|pi|alpha|beta|gamma|delta|epsilon|theta|lambda|mu|rho|sigma|tau|phi|omega"
)
"""The LaTeX commands that are often typed without their backslash."""
WORDS = {
    r"(?:negative|minus) (?=[$\d\\])": "-",
    r"plus\b": "+",
    r"times(?= [$\d\\])": r"\times",
    r"divided by\b": "/",
    r"squared\b": "^{2}",
    r"cubed\b": "^{3}",
    r"factorial\b": "!",
    r"(?:percent(?:age)?|per cent|pct)\b": r"\%",
    r"(?:infinity|inf)\b": r"\infty",
}
SCALES = {"dozen": "12", "hundred": "100", "thousand": "1000", "million": "10^{6}", "billion": "10^{9}"}
SCALES |= {"trillion": "10^{12}", "lakh": "10^{5}", "crore": "10^{7}"}
MICRO_BASES = {"m": "meter", "g": "gram", "s": "second", "L": "liter", "l": "liter", "mol": "mole", "M": "molar"}
MICRO_BASES |= {"A": "amp", "V": "volt", "W": "watt", "J": "joule", "F": "farad", "C": "coulomb", "H": "henry"}
MICRO_BASES |= {"T": "tesla", "N": "newton"}
MU = r"(?:μ|\\mu(?![a-z]) ?)"
MICRO_BASE = rf"({'|'.join(sorted(MICRO_BASES, reverse=True))})(?![a-zA-Z_(])"
TEXT_COMMAND = r"\\(?:text|mathrm)\{ ?"
MICRO_UNIT = re.compile(
    # In a \text{}, or before one, or after a number at the end. But 2μg and μN are forces of friction.
    rf"{TEXT_COMMAND}{MU}{MICRO_BASE} ?\}}|{MU}{TEXT_COMMAND}{MICRO_BASE} ?\}}"
    rf"|(?<=\d)(?:(?:\\[, ;]|[ ~])+|(?!{MU}[gN])){MU}{MICRO_BASE}(?= *(?:$|[$.,/^]|\\\)))"
)
NUMBER = r"(?<![\d.])(?:\d+\.?\d*|\.\d+)"
ANGLE = re.compile(
    rf"({NUMBER}|\\?[a-z]+|{GROUP}) ?(?:\^ ?\{{ ?\\circ ?\}}|\^ ?\\circ|\\degree|\\text\{{ ?degrees\}}|degrees)"
)
TRIGONOMETRIC_CALL = re.compile(
    r"((?<![a-zA-Z])(?:sin|cos|tan|cot|sec|csc)(?:\^\{?\d\}?)? *)"
    rf"({ANGLE.pattern}|{GROUP}|\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})"
)
THOUSANDS = re.compile(
    r"(?<![\d.])(?<!\d,)(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)"
    # India's groups of two. Without a leading zero in one of them they may be a list, as 5,25,125 is.
    r"|[1-9]\d?(?=(?:,\d\d)*,0)(?:,\d\d)+,\d{3})(?!,?\d)"
)
DECIMAL_COMMA = re.compile(r"(?<![\da-zA-Z./^_])(?<!\d,|_\{)(\d{1,3}(?:[. ]\d{3})+|\d+),(\d+)(?![.,]?\d|/\d)")
"""A comma that may be a decimal comma, as in 3,5 and 1.000,5. It may also divide two values."""
RAISED = re.compile("[²³¹⁰-ⁿʰ-ʸˡ-ˣᴬ-ᵡᶜᶠᶻ]+")
LOWERED = re.compile("[₀-ₜᵢ-ᵪ]+")
ITEM = "[①-⒛⓪-⓿❶-➓]"
ITEMS = re.compile(rf"{ITEM}(?:(?:[ ,，、和<>＜＞→]|and)*{ITEM})*")
"""Circled numbers and the like. They name the items of a question, and are no digits."""
BRACED = r"\{(?:[^{}]|\{[^{}]*\})*\}"
FLOOR = re.compile(
    rf"(?<!\\sqrt)\[ *(\\[dt]?frac *{BRACED} *{BRACED}|\\sqrt *{BRACED}|(?:[\w^]+|{GROUP}) */ *\d+) *\](?! *\^)"
)
"""Square brackets that group nothing, around one fraction or root. Contests write the floor so."""
SPACED_NUMBERS = re.compile(r"(?<=[(\[]) *\d[\d.]*(?: +\d[\d.]*)+ *(?=[)\]])")
"""A cycle, or an array as NumPy prints it."""
MODULE = r"\b(?:np|numpy|math|sympy)\."


def greek_command(letter: str) -> str:
    """The LaTeX command for a Greek letter."""
    name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return f"\\{name.capitalize() if letter.isupper() else name} "


def listed_items(items: re.Match) -> str:
    """Circled numbers as a tuple, since a question may ask for their order."""
    numbers = [str(int(unicodedata.numeric(item))) for item in re.findall(ITEM, items[0])]
    return f"({', '.join(numbers[::-1] if re.search('[<＜]', items[0]) else numbers)})"


def spelled_unit(sign: re.Match) -> str:
    """LaTeX for a unit that is one character, such as ㎡."""
    letters = unicodedata.normalize("NFKC", sign[0])
    return re.sub(r"([^\W\d]+)(\d?)", lambda unit: rf"\text{{{unit[1]}}}{unit[2] and '^'}{unit[2]}", letters)


def plain_signs(text: str) -> str:
    """The text with LaTeX for its Unicode signs, such as ², √ and π, and with words for units such as µm."""
    # NFKC makes plain digits and letters of these, which would run together with their neighbours.
    text = LOWERED.sub(r"_{\g<0>}", RAISED.sub(r"^{\g<0>}", text.replace("º", "°")))
    text = re.sub("[㎀-㏟]", spelled_unit, text)
    text = re.sub(r"\\textcircled\{([1-9])\}", lambda match: chr(ord("①") + int(match[1]) - 1), text)
    text = re.sub("(?<=[Ⅰ-ⅻ])(?=[Ⅰ-ⅻ])", ", ", ITEMS.sub(listed_items, text))
    text = re.sub("[¼-¾⅐-⅞]", lambda match: as_fraction(*unicodedata.normalize("NFKC", match[0]).split("⁄")), text)
    text = unicodedata.normalize("NFKC", text).translate(SIGNS).replace(r"\varnothing", r"\emptyset")
    text = re.sub(r"\\text\{ ?(?:negative|minus) ?\} ?(?=\d|\\[dt]?frac|\\sqrt)", "-", text, flags=re.IGNORECASE)
    text = MICRO_UNIT.sub(lambda match: rf" \text{{micro{MICRO_BASES[match[match.lastindex or 0]]}}}", text)
    text = re.sub(r"\\(?:colon|ratio)(?![a-z])", ":", text)
    text = re.sub("[α-ωΑ-ΡΣ-Ω]", lambda match: greek_command(match[0]), text)
    text = re.sub(
        rf"([√∛∜]) *({GROUP}|\{{[^{{}}]*\}}|\d+(?:\.\d+)?|\\?[a-z]+)",
        lambda match: f"{RADICALS[match[1]]}{{{match[2]}}}",
        text,
    )
    return re.sub(r"(?<=\d)\^\{(?:\\[a-z]+\{(st|nd|rd|th)\}|st|nd|rd|th)\}", "", text)


def plain_operators(text: str) -> str:
    """The text with LaTeX for operators that are spelled as in code or in words, such as `**` and "million"."""
    text = re.sub(rf"{MODULE}(?=(?:{COMMANDS})\b)", "", re.sub(rf"{MODULE}log(?=\([^,]*$)", "ln", text))
    text = re.sub(r"\\pmod *(\d+|[a-z]\b)", r"\\pmod{\1}", text)
    text = re.sub(r"(?<=[\w)])\*\*(?=[\d(-]|[a-z]\b)|(?<=[\w)]) \*\* ", "^", text)
    text = re.sub(rf"(?<![\\a-zA-Z])sqrt ?({GROUP}|\d+)", r"\\sqrt{\1}", text)
    text = re.sub(rf"(?<![\\a-zA-Z])({COMMANDS})(?![a-zA-Z])", r"\\\1", text)
    text = re.sub(rf"\^ ?({GROUP}|-?\d+(?:\.\d+)?)", r"^{\1}", text)
    for word, sign in WORDS.items():
        text = re.sub(rf"(?<![\\a-zA-Z]){word}", sign.replace("\\", "\\\\"), text, flags=re.IGNORECASE)
    scale = rf"(?<![\\a-zA-Z])({'|'.join(SCALES)})s?\b"
    return re.sub(scale, lambda match: rf"\times {SCALES[match[1].lower()]}", text, flags=re.IGNORECASE)


def plain_brackets(text: str) -> str:
    """The text with floor signs for each FLOOR that has a variable, and with commas between SPACED_NUMBERS."""

    def floored(match: re.Match) -> str:
        has_variable = re.search("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", match[1]))
        return rf"\lfloor {match[1]} \rfloor " if has_variable else match[0]

    return SPACED_NUMBERS.sub(lambda match: ", ".join(match[0].split()), FLOOR.sub(floored, text))


def with_radians(text: str) -> str:
    """The text with radians for the degrees in the argument of a sine or the like."""
    return TRIGONOMETRIC_CALL.sub(lambda call: call[1] + ANGLE.sub(r"(\\frac{\1 \\pi}{180})", call[2]), text)


def is_in_brackets(match: re.Match) -> bool:
    before = match.string[: match.start()]
    return sum(map(before.count, ("(", "[", "\\{"))) > sum(map(before.count, (")", "]", "\\}")))


def without_separators(text: str) -> str:
    """The text without separators of thousands. Within brackets, a plain comma separates values, and stays."""
    text = re.sub(r"(?<=\d)(?:\{,\}|, ?\\! *|\\,|_)(?=\d{3}(?!\d))", "", text).replace("{,}", ".")
    return THOUSANDS.sub(lambda match: match[0] if is_in_brackets(match) else re.sub("[, ]", "", match[0]), text)


def with_decimal_points(text: str) -> str:
    """The text with a point for each comma that may be a decimal comma."""

    def pointed(match: re.Match) -> str:
        if is_in_brackets(match) or THOUSANDS.fullmatch(match[0]):
            return match[0]
        return f"{re.sub('[. ]', '', match[1])}.{match[2]}"

    return DECIMAL_COMMA.sub(pointed, text)


def as_fraction(numerator: object, denominator: object) -> str:
    return rf"\frac{{{numerator}}}{{{denominator}}}"
