"""Numbers that are spelled out, so that a part of one is not taken for a number itself."""

import re

DIGIT = "one|two|three|four|five|six|seven|eight|nine"
TENS = "(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
TEEN = "ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
ORDINAL_DIGIT = "first|second|third|fourth|fifth|sixth|seventh|eighth|ninth"
GAP = r"(?:\s+|[-‐‑])"
SMALL = rf"(?:{TENS}(?:{GAP}(?:{DIGIT}|{ORDINAL_DIGIT})\b)?|{TEEN}|{DIGIT}|zero)\b"
LARGE = r"(?:thousand|(?:m|b|tr|quadr)illion|lakh|crore)\b"
SCALE = rf"(?:hundred\b|dozen\b|{LARGE})"
DENOMINATOR = (
    r"(?:half|halves|(?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]+teen|[a-z]+tie"
    r"|hundred|thousand|[mb]illion)th)s?)\b"
)
AND = rf",?{GAP}(?:and{GAP})?"
# In "one hundred and two hundred", the second scale is no smaller, and so starts another number.
HUNDREDS = (
    rf"(?:(?:{SMALL}{GAP})?hundred\b(?:{AND}(?>{SMALL}|(?:{ORDINAL_DIGIT})\b)(?!{GAP}hundred\b))?"
    # A year, as in "nineteen eighty-four".
    rf"|(?:{TEEN}|twenty){GAP}(?={TENS}|{TEEN}){SMALL}|{SMALL})"
)
WHOLE = rf"(?:(?:{HUNDREDS}{GAP})?(?P<scale>{LARGE})(?:{AND}(?>{HUNDREDS})(?!{GAP}(?P=scale)))?|{HUNDREDS})"
SEQUEL = (
    rf"{GAP}(?:{SCALE}(?:{GAP}{HUNDREDS}(?!{GAP}hundred\b))?"
    rf"|and{GAP}(?:an?|{DIGIT}){GAP}{DENOMINATOR}|point(?:{GAP}{SMALL})+)"
)
ENGLISH = (
    rf"\b(?:(?:minus|negative){GAP})?{WHOLE}(?:{SEQUEL}|{GAP}{DENOMINATOR})*"
    rf"|\b(?:minus|negative) \d|\d(?:{SEQUEL}|{GAP}{DENOMINATOR}(?<=ds|hs)|k\b| ?[bm]n\b)+"
    rf"|\b(?:half|quarter){GAP}(?:of{GAP})?a{GAP}{SCALE}"
)
NUMERAL = "[零〇一二两兩三四五六七八九十廿卅百千万萬亿億壹贰叁肆伍陆柒捌玖拾佰仟]"
CHINESE = rf"(?:[负負]|\d(?=[十百千万萬亿億]))?{NUMERAL}+(?:(?:[点點又]|分之|\d+(?=[十百千万萬])){NUMERAL}+)*"
LARGE_IN_ANY_LANGUAGE = (
    r"(?:(?-i:mil|mila)|mille|tausend|duizend|tysi[ąę]c\w*|ribu|juta|nghìn|triệu|tỷ|mio|mrd|mln|mld|тыс|млн|млрд"
    r"|(?:m|b|tr)il+[ihjy]?(?:[oó]n(?:s|es?|en|i|y|ów)?|oen|ão|ões|ard(?:s|en?|[oiy]|ów)?|ar)"
    r"|(?:тысяч|миллион|миллиард|триллион)\w*|ألف|آلاف|مليون|ملايين|مليار)\b|हज़?ार|लाख|करोड़"
)
SCALED_DIGITS = (
    # Not after a year, as in "in 1990 millions watched".
    rf"\d(?<!\b(?:in|by) \d{{4}})\s?(?:{LARGE_IN_ANY_LANGUAGE})|\d[십백천만억조兆]+|(?<=[$€£])\d[\d.,]*[mb]\b"
)


def compound_numbers(small: str, tens: str, hundreds: str, conjunction: str, half: str) -> str:
    """A pattern for a language's numbers of several words. No word may follow one of its own size, as in a list."""
    link = rf"{GAP}(?:(?:{conjunction}){GAP})?"
    below_100 = rf"(?:(?:{tens})\b(?:{link}(?:{small})\b)?|(?:{small})\b)"
    below_1000 = rf"(?:(?:{below_100}{GAP})?(?:{hundreds})\b(?:{link}{below_100})?|{below_100})"
    large = f"(?:{LARGE_IN_ANY_LANGUAGE})"
    scaled = rf"{large}(?:{link}{below_1000})?"
    return rf"\b(?:{below_1000}|{scaled})(?:{GAP}{scaled}|{link}(?:{half})\b)*"


FRENCH = compound_numbers(
    f"dix{GAP}(?:sept|huit|neuf)|une?|deux|trois|quatre|cinq|six|sept|huit|neuf|dix|onze|douze|treize|quatorze|quinze"
    "|seize",
    f"quatre{GAP}vingts?|vingt|trente|quarante|cinquante|soixante|septante|huitante|nonante",
    "cents?",
    "et",
    "demie?",
)
SPANISH = compound_numbers(
    r"un[oa]?|dos|tres|cuatro|cinco|seis|siete|ocho|nueve|diez|once|doce|trece|catorce|quince|dieci\w+|veint\w+",
    "treinta|cuarenta|cincuenta|sesenta|setenta|ochenta|noventa",
    "cien(?:to)?|(?:dos|tres|cuatro|seis|sete|ocho|nove)cient[oa]s|quinient[oa]s",
    "y",
    "medi[oa]",
)
PORTUGUESE = compound_numbers(
    "uma?|dois|duas|três|quatro|cinco|seis|sete|oito|nove|dez|onze|doze|treze|(?:c|qu)atorze|quinze|dezoito"
    "|dez[ea]s?(?:seis|sete|nove)",
    "vinte|trinta|quarenta|cinquenta|sessenta|setenta|oitenta|noventa",
    "cem|cento|(?:duz|trez|quatroc|quinh|seisc|setec|oitoc|novec)ent[oa]s",
    "e",
    "mei[oa]",
)
ITALIAN = compound_numbers(
    r"un[oa]?|due|tre|quattro|cinque|sei|sette|otto|nove|dieci|\w+dici|dici[ao]\w+",
    r"(?:vent|trent|quarant|cinquant|sessant|settant|ottant|novant)\w+",
    r"\w*cento\w*",
    "e",
    "mezz[oa]",
)
GERMAN = compound_numbers(
    r"ein[es]?|zwei|drei|vier|fünf|sechs|sieben|acht|neun|elf|zwölf|\w*zehn",
    r"\w*(?:zwanz|dreiß|vierz|fünfz|sechz|siebz|achtz|neunz)ig",
    r"\w*hundert\w*",
    "und",
    "einhalb",
)
RUSSIAN = compound_numbers(
    r"один|одн[аоу]\w*|дв[ае]|двух|три|тр[её]х|четыр(?:е|[её]х)|(?:пят|шест|сем|вос[еь]м|девят|десят|\w+надцат)[ьи]",
    r"(?:два|три)дцат[ьи]|сорока?|\w+десяти?|девяност[оа]",
    r"ст[оа]|двести|(?:три|четыре)ста|(?:дву|тр[её]|четыр[её])хсот|(?:пят|шест|сем|вос[еь]м|девят)[ьи]сот",
    "с",
    "половиной",
)
SPELLED_NUMBER = re.compile(f"{ENGLISH}|{CHINESE}|{SCALED_DIGITS}", re.IGNORECASE)
OTHER_LANGUAGES = [
    re.compile(pattern, re.IGNORECASE) for pattern in (FRENCH, SPANISH, PORTUGUESE, ITALIAN, GERMAN, RUSSIAN)
]
LONGEST_NUMBER = 100


def cuts_a_number(text: str, start: int, end: int) -> bool:
    """Whether text[start:end] starts or ends in a spelled number, as "two" does in "two hundred", and 二 in 十二."""
    window = (max(start - LONGEST_NUMBER, 0), end + LONGEST_NUMBER)
    patterns = [SPELLED_NUMBER, *(pattern for pattern in OTHER_LANGUAGES if pattern.search(text, start, end))]
    numbers = (number for pattern in patterns for number in pattern.finditer(text, *window))
    return any(number.start() < edge < number.end() for number in numbers for edge in (start, end))


BELOW_20 = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
WORD_VALUES = {word: value for value, word in enumerate(BELOW_20.split())} | {
    f"{stem}ty": 10 * value
    for value, stem in enumerate(("twen", "thir", "for", "fif", "six", "seven", "eigh", "nine"), 2)
}
SCALE_VALUES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
BELOW_100 = rf"(?:{TENS}(?: (?:{DIGIT}))?|{TEEN}|{DIGIT}|zero)"
BELOW_1000 = rf"(?:{BELOW_100} hundred(?: {BELOW_100})?|{BELOW_100})"
CARDINAL = re.compile(rf"(?:{BELOW_1000} (?:thousand|[mb]illion) )*{BELOW_1000}(?: (?:thousand|[mb]illion))?")
STATED_IN_WORDS = re.compile(
    # Before most words, "one" is no number: "one way", "one of them".
    rf"(?P<lead>\A[\s$*]*|\\text\{{ ?|\b(?:is|are|has|have|or|and) )"
    rf"(?!one (?!{SCALE}|and|or)[a-z])(?P<number>{ENGLISH})",
    re.IGNORECASE,
)


def in_digits(stated: re.Match[str]) -> str:
    """A match of STATED_IN_WORDS with digits for its number. A fraction, an ordinal or a year stays as it is."""
    words = [word for word in re.findall(r"\w+", stated["number"].lower()) if word != "and"]
    sign = "-" if words[0] in ("minus", "negative") else ""
    words = words[len(sign) :]
    if not CARDINAL.fullmatch(" ".join(words)):
        return stated[0]
    total = group = 0
    for word in words:
        if word in SCALE_VALUES:
            total += group * SCALE_VALUES[word]
            group = 0
        else:
            group = group * 100 if word == "hundred" else group + WORD_VALUES[word]
    return f"{stated['lead']}{sign}{total + group}"


def with_digits(answer: str) -> str:
    """The answer with digits for the whole numbers that it states in English words."""
    return STATED_IN_WORDS.sub(in_digits, answer)
