"""Reading a stated answer whole: all of its values, their units, and the words that change what they say."""

import re
from dataclasses import dataclass
from typing import Literal

from data_prep.answers.notation import plain_brackets, plain_operators, plain_signs, with_radians, without_separators
from data_prep.answers.relations import NAME, with_systems_listed
from data_prep.answers.units import (
    NEVER_VARIABLES,
    NO_UNITS,
    ONE_LETTER_UNITS,
    PERCENT,
    POWER_WORDS,
    SYMBOLS,
    TAKES_A_POWER,
    Units,
    common_unit,
    named_unit,
    unit_of,
    units_in,
)
from data_prep.answers.wording import FILLER, SYNONYMS, stem

SHORT_WORDS = re.compile("an|as|at|be|by|he|if|in|is|it|my|no|of|on|or|so|sq|to|up|us|we|and|are|the|odd|yes|for|per")
QUALIFIERS = re.compile(
    r"\b(?:not|cannot|never|neither|except|[a-z]+ than|at least|at most|up to|between|below zero"
    r"|(?:anything|everything|all) but|none of|extraneous|rejected"
    r"|half|halves|twice|root|power|mod|undefined|(?:multiples? of|(?:divisors|factors) of|divisible by)(?= +\$?\d)"
    r"|(?:third|quarter|fourth|fifth|tenth|hundredth|thousandth)s?(?= *(?:[.$]|$| of))"
    r"|(?<!\\)(?:over|under|above|below|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust"
    r"|tember|ober|ember)?(?= \$?\d)|or (?:more|less|fewer))\b|n't|\\[lc]?dots|\.\.\.|(?<=[a-z])'+(?=\()"
    r"|不是|不等于|大于|小于|至少|至多"
)
TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)) *\{([^{}]*)\}")
MATH = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(.+?)(?<!\\)\$(?!\d)", re.DOTALL)
# A tilde that opens an answer says "about", or "not".
SPACING = re.compile(
    r"(?<!\\)\\(?:[,;:! ]|q?quad|(?:display|text)style|(?:left|right|[bB]igg?[lr]?)(?![a-z])|boxed)|(?<=[^\s$])~|\s"
)
EMPHASIS = re.compile(r"(?<![\w)}*])(\*{1,3}|`|\")(?=[^\s*])([^*`\"]+)\1(?![\w(*])")
"""Markdown's marks and quotation marks, in pairs."""
LETTERS = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}(?:\{[clr|]+\})?|\\[a-zA-Z]+|[^\W\d_]+(?:'[a-z]+)?")
# Letters that are words, and not variables, stand between these marks from the private use area.
OPEN = "\ue000"
CLOSE = "\ue001"
WORD = rf"{OPEN}[^{CLOSE}]*{CLOSE}"
POWER = r" *\^\{-?\d\}"
PHRASE = re.compile(rf"(/? *{WORD}(?:{POWER})?(?:(?:[ /.-]|\\cdot|\\times(?= *{OPEN}))*{WORD}(?:{POWER})?)*)")
BOLD_LETTER = r"\\(?:mathbf|boldsymbol|bm) ?\{([a-zA-Z])\}"
BOLD_CROSS_PRODUCT = re.compile(rf"{BOLD_LETTER} ?\\times ?{BOLD_LETTER}")
REASON = re.compile(
    r"(?<=[\d$)}]),? (?:because|since|which|as|when|where|i\.e\.)(?= )"
    r"|,? because(?= )| \((?=[a-z]{2,} )(?!or |and )"
)
FORMULA_BEFORE = re.compile(r"(?:[}+=]|[^a-z ] ?\)|\\[a-zA-Z]+ ?\d*|[_^]\w|(?<![\w'/])[b-zB-HJ-Z]| -) *\Z")
NUMBER_BEFORE = re.compile(
    r"(?:10\^\{-?\d+\}|\d ?\\[dt]?frac\{\d+\}\{\d+\}|\\(?:times|cdot|approx) ?\d*|\d [a-zA-Z]) *\Z"
)
"""What ends as a formula does, but is a measured number or one of its units."""
SENTENCE_END = re.compile(r"(?:(?<=[.!])|(?<=\.\$)) +(?=[A-Z][a-z']*[ ,:]|<)")
CALCULATOR_NOTE = re.compile(r"<<[^<>=]*=([^<>=]*)>>(?=\1)|<\|\w+\|>\s*\Z")
"""GSM8K's note before the result that it repeats, or a control token at the end."""
EXCLAMATION = re.compile(r"( [a-z]{3,}|\d\*\*|\d\$|\d\.\d+|^\$\d[\d,]*)!\Z")
"""A closing mark that is no factorial: after a word, a finished formula or bold number, a decimal or a price."""
QUOTED = r"'[^']*'|\"[^\"]*\""
PRINTED_LIST = re.compile(rf"\[(?:{QUOTED})(?:, ?(?:{QUOTED}))*\]")
"""A list of answers as Python or JSON prints it."""
CURRENCIES = {"euro": "€", "gbp": "£", "yuan": "¥", "rupee": "₹"}
NO_NOUNS = frozenset({"total", "left", "each", "only", "exactly", "more", "unit", "altogether", "respectively"})
"""After a number, these do not say what is counted."""
Context = Literal["prose", "math", "text"]
"""Where letters stand: outside of mathematics, inside it, or in a `\\text{}`."""


@dataclass(frozen=True)
class Answer:
    """A stated answer, taken apart."""

    values: tuple[str, ...]
    """Formulas, in the order given."""
    units: tuple[Units, ...]
    """The units of each value."""
    labels: tuple[str, ...]
    """The word that names each value, as in "12 boys and 8 girls" or "Ann 5, Bob 3". It may be empty."""
    words: tuple[str, ...]
    qualifiers: frozenset[str]
    """Words that change what the values say, such as "not" or "at least"."""
    is_ordered: bool
    """Whether the order of the values counts, since words relate them, as in "3 to 5"."""
    phrases: tuple[tuple[str, ...], ...]
    """The words before the first value, and those after each value."""
    unread: tuple[str, ...]
    """The signs that belong to no value, unit or word, and are no punctuation."""


def ends_in_formula(text: str) -> bool:
    """Whether the text ends in algebra, such as a fraction, a variable or an operator, and not in a plain number."""
    return bool(FORMULA_BEFORE.search(text[-40:]) and not NUMBER_BEFORE.search(text[-40:]))


def is_product(letters: str, before: str, after: str, context: Context) -> bool:
    """Whether letters that could spell a word or a unit stand where variables do, as those of ½mv² and v + at."""
    unit = common_unit(letters)
    lower = letters.lower()
    if lower in NEVER_VARIABLES or lower in ("or", "and", "in", "to", "is", "of", "if") or len(letters) > 4:
        return False
    if after.startswith("_") or (after.startswith("^") and not TAKES_A_POWER.fullmatch(unit or "")):
        return lower != "unit"
    if not unit and re.search("[a-z][A-Z]", letters):
        return True
    if len(letters) == 4 or (len(letters) == 3 and (named_unit(letters) or SHORT_WORDS.fullmatch(lower))):
        return False
    follows_formula = ends_in_formula(before)
    follows_number = before.rstrip()[-1:].isdigit()
    is_term = bool(re.match(r" *(?:[+}]|\\(?:sin|cos|tan|sqrt|pi))", after))
    if SHORT_WORDS.fullmatch(lower):
        # Between two values it is a word, as in "x at 3".
        is_last = not after.strip(" .") and lower not in ("no", "up")
        ends_formula = follows_formula or (follows_number and context == "math")
        return is_term or before.rstrip().endswith("+") or (is_last and ends_formula)
    # Symbols are known in a careless case, but not where variables are as likely.
    is_careless = (
        bool(unit) and len(letters) == 2 and letters not in SYMBOLS and (lower == "bc" or not named_unit(letters))
    )
    is_in_formula = context == "math" or before[-1:].isdigit()
    return follows_formula or is_term or (is_careless and letters.islower() and is_in_formula)


def is_word(letters: str, before: str, after: str, context: Context) -> bool:
    """Whether the letters are a word or a unit, as in "3 eggs" and "3cm", and not variables, as in "3xyz"."""
    if letters.startswith("\\") or before.endswith(("_", "_{", "^", "^{")):
        return False
    if not letters.isascii() or "'" in letters:
        return True
    if len(letters) == 1:
        if context == "text":
            return letters in ONE_LETTER_UNITS or bool(letters == "a" and re.match(" [a-z]{2}", after))
        is_article = letters in "aAI" and re.match(r" (?!(?:and|or)\b)[a-z]{2}", after)
        if ends_in_formula(before):
            return context == "prose" and bool(is_article)
        is_unit = letters in "mgshL" and re.search(rf"\d $|(?:{CLOSE}|\d [a-z]+)/$", before)
        return context == "prose" and bool(is_article or (is_unit and re.match(r" *$|[./^,]| [a-z]{2}", after)))
    if context == "text":
        return not letters.isupper() or bool(common_unit(letters))
    if is_product(letters, before, after, context):
        return False
    if before[-1:].isdigit():
        # "2mg" and "3mV" may be products, but hardly "5cm".
        is_ordinal = re.fullmatch(r"1st|2nd|3rd|\dth", before[-1] + letters)
        return bool(is_ordinal or (common_unit(letters) and letters.lower() not in ("mg", "mv", "pa")))
    if common_unit(letters) or (
        SHORT_WORDS.fullmatch(letters.lower()) and not (context == "math" and letters.isupper())
    ):
        return True
    is_pronounceable = re.search("[aeiou]|[^x]y$", letters.lower()) and not letters.isupper()
    return (
        bool(is_pronounceable)
        and len(letters) >= (4 if context == "math" else 3)
        and not re.fullmatch("a[bx].|abc.+", letters)
    )


def mark_words(text: str, context: Context) -> str:
    """The text with each word between OPEN and CLOSE. Variables and commands stay unmarked."""

    def marked(match: re.Match) -> str:
        before = text[: match.start()]
        after = text[match.end() :]
        return f"{OPEN}{match[0]}{CLOSE}" if is_word(match[0], before, after, context) else match[0]

    return LETTERS.sub(marked, text)


def with_words_marked(answer: str) -> str:
    """The answer with its words marked, and without the delimiters of mathematics and of text."""

    def marked(text: str, context: Context) -> str:
        # The odd pieces are what stood in a \text{}.
        pieces = TEXT.split(text)
        return "".join(
            mark_words(plain_operators(piece), "text" if number % 2 else context) for number, piece in enumerate(pieces)
        )

    pieces = []
    position = 0
    for match in MATH.finditer(answer):
        pieces += [marked(answer[position : match.start()], "prose"), marked(match[match.lastindex or 0], "math")]
        position = match.end()
    return "".join([*pieces, marked(answer[position:], "prose")])


def phrase_tokens(phrase: str) -> list[str]:
    """The marked words of a phrase, with its slashes and its exponents, as `units_in` takes them."""
    pieces = re.findall(rf"{OPEN}(.*?){CLOSE}|\^\{{(-?\d)|(/)", phrase)
    return [word or slash or f"^{exponent}" for word, exponent, slash in pieces]


def counted_noun(tokens: list[str]) -> Units:
    """A lone word after a number as its unit, so that 5 apples are not 5 oranges."""
    if len(tokens) != 1 or not re.fullmatch("[a-zA-Z]{3,}", tokens[0]) or SHORT_WORDS.fullmatch(tokens[0].lower()):
        return NO_UNITS
    word = tokens[0].lower()
    is_direction = any(synonyms.fullmatch(word) for synonyms in SYNONYMS)
    return NO_UNITS if is_direction or word.removesuffix("s") in NO_NOUNS else frozenset({(stem(word), 1)})


def label_in(phrase: str, index: int) -> str:
    """The first (0) or last (-1) word of a phrase that is no unit and no word such as "and", or an empty string."""
    words = [word.lower() for word in re.findall(rf"{OPEN}(.*?){CLOSE}", phrase) if not unit_of(word)]
    words = [word for word in words if not (SHORT_WORDS.fullmatch(word) or FILLER.fullmatch(word))]
    return words[index] if words else ""


def only_lists(word: str) -> bool:
    """Whether a word between two values leaves their order free: "and", "or", or a unit."""
    return word.lower() in ("and", "or", "per", *POWER_WORDS) or bool(unit_of(word))


def split_signs(formula: str) -> tuple[str, Units]:
    """The formula without the units that are written as signs, such as $ or %, and those units."""
    units = []
    signs = {
        "dollar": r"(?<![\w.})\\])\\?\$|\\?\$(?= *(?:, |$))",
        **{unit: rf"(?<![\w.}})]){sign}|{sign}(?= *(?:, |$))" for unit, sign in CURRENCIES.items()},
        "celsius": r"\^ ?\{?\\circ\}? *C$",
        "fahrenheit": r"\^ ?\{?\\circ\}? *F$",
        "degree": r"(?:\^ ?\{\\circ\}|\^ ?\\circ|\\degree)(?= *(?:,|$))",
        "%": r"\\?%(?= *$)",
    }
    for unit, sign in signs.items():
        formula, count = re.subn(sign, "", formula)
        if count:
            units.append(unit)
    based = re.fullmatch(r"(-?\d[\dA-F.]*)_(\d\d?|\{\d\d?\})", formula.strip())
    if based and int(max(based[1]), 16) < (base := int(based[2].strip("{}"))):
        formula = based[1]
        units.append(f"base {base}")
    return formula.strip(), frozenset((unit, 1) for unit in units)


def trimmed(formula: str) -> str:
    """The formula without the punctuation of the sentence around it."""
    return re.sub(r"^(?:[\s,;:]|\.(?!\d))+|[\s,;:.]+$", "", formula)


def main_statement(answer: str) -> str:
    """The answer without a reason given for it, and without later sentences that offer no other value.

    Nothing is taken out of one formula, such as a box.
    """
    if re.fullmatch(r"\$(?:\\.|[^$\\])+\$", answer, re.DOTALL):
        return answer
    first, *later = SENTENCE_END.split(answer)
    others = [sentence for sentence in later if re.match(r"(?:Or|And|Also|Actually|No|Wait|Maybe)\b", sentence)]
    statement = " ".join([first, *others])
    return statement if MATH.fullmatch(statement) else REASON.split(statement)[0]


def read_answer(stated: str) -> Answer:
    """Takes a final answer apart into formulas and the phrases of words between them, which hold their units."""
    if PRINTED_LIST.fullmatch(stated):
        stated = re.sub(r"\\(?=\\[a-z])", "", ", ".join(item[1:-1] for item in re.findall(QUOTED, stated)))
    stated = EXCLAMATION.sub(r"\1", stated)
    text = with_systems_listed(EMPHASIS.sub(r"\2", CALCULATOR_NOTE.sub("", stated)))
    # The marker before an answer may have opened its bold type.
    text = re.sub(r"\*\*(?=\.?\Z)|\A\*\* ", "", text)
    text = without_separators(plain_signs(text))
    text = re.sub(r"\b([ap])\.m\b\.?", r"\1m", text, flags=re.IGNORECASE)
    text = main_statement(re.sub(" +", " ", SPACING.sub(" ", text)).strip())
    text = with_radians(plain_brackets(text))
    # Bold type is taken off below, and only it says that these are vectors.
    text = BOLD_CROSS_PRODUCT.sub(r"\\vec{\1} \\times \\vec{\2}", text)
    text = re.sub(r"\\(?:boldsymbol|bm|mathsf|mathtt)(?= ?\{)", "", text)
    # "min" is a minute only after its number.
    text = re.sub(r"((?:^|[,;]|\band) *(?:\\text\{ ?)?)[Mm]in\b", r"\1minimum", text)
    qualifiers = frozenset(QUALIFIERS.findall(TEXT.sub(r"\1", text).lower()))
    # "It is 5!" exclaims, where "5!" alone is a factorial.
    text = re.sub(r"^([A-Z][a-z]+ .*)!$", r"\1", text)
    # A denominator of units in brackets, as in J/(kg K), would end their phrase.
    marked = re.sub(rf"(?<={CLOSE}) */ *\(( *{OPEN}[^()]*)\)", r"/\1", with_words_marked(text))
    marked = re.sub(rf"\(((?: *{WORD})+) *\)", r" \1 ", marked)
    words = [unit_of(word) or word.lower() for word in re.findall(rf"{OPEN}(.*?){CLOSE}", marked)]
    pieces = [*PHRASE.split(marked), ""]
    values: list[str] = []
    units = []
    labels_before = []
    labels_after = []
    noun = NO_UNITS
    words_between: list[str] = []
    is_ordered = False
    phrases = pieces[1::2]
    words_by_value: list[list[str]] = [[]]
    unread = re.findall(r"\A *([,;/]|\.(?!\d))", marked)
    subject = ""
    for previous_phrase, piece, phrase in zip(["", *phrases[:-1]], pieces[::2], phrases, strict=True):
        formula, signs = split_signs(trimmed(piece))
        is_subject = re.match(rf" *{OPEN}(?:is|are|equals){CLOSE}", phrase) and not re.search(r"\d|[=<>]", formula)
        if is_subject and formula:
            if subject or (values and not NAME.fullmatch(formula)):
                unread.append(formula)
            subject = formula
        elif re.search(r"[^\W_]", formula):
            if NAME.fullmatch(subject) and not re.search("[=<>,]", formula):
                formula = f"{subject} = {formula}"
            subject = ""
            words_by_value.append([])
            is_ordered = is_ordered or not all(map(only_lists, words_between))
            values.append(", ".join(formula.split()) if re.fullmatch(r"[\d. ]+", formula) else formula)
            units.append(signs | units_in(phrase_tokens(phrase)))
            labels_before.append(label_in(previous_phrase, -1))
            labels_after.append(label_in(phrase, 0))
            noun = counted_noun(phrase_tokens(phrase))
        elif signs == {PERCENT} and units and not formula:
            units[-1] |= {PERCENT}
        elif formula or signs:
            unread.append(trimmed(piece))
        # Only a unit after a value has an exponent.
        has_stray_exponent = "^" in phrase and not (units and units[-1])
        # In a tuple, words are units or are not understood.
        divides_a_tuple = phrase and formula.count("(") > formula.count(")") and not (units and units[-1])
        if has_stray_exponent or divides_a_tuple:
            unread.append(re.sub(f"[{OPEN}{CLOSE}]", "", phrase))
        words_by_value[-1] += re.findall(rf"{OPEN}(.*?){CLOSE}", phrase)
        if values:
            words_between += re.findall(rf"{OPEN}(.*?){CLOSE}", phrase)
    if units == [NO_UNITS]:
        units = [noun]
    labels = labels_after if all(labels_after) else labels_before
    return Answer(
        values=tuple(values),
        units=tuple(units),
        labels=tuple(labels),
        words=tuple(words),
        qualifiers=qualifiers,
        is_ordered=is_ordered,
        phrases=tuple(map(tuple, words_by_value)),
        unread=(*unread, subject) if subject else tuple(unread),
    )
