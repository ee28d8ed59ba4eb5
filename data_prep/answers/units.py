"""Units of measurement in a final answer: their spellings, and whether two answers' units agree."""

import re
from collections import Counter
from collections.abc import Sequence

Units = frozenset[tuple[str, int]]
"""A value's units, each as its symbol and its exponent: m/s² is {("m", 1), ("s", -2)}."""
NO_UNITS: Units = frozenset()
PERCENT = ("%", 1)
DOLLAR = ("dollar", 1)
UNNAMED = "unit"
"""The symbol of "square units", which have a power but no name."""


def by_spelling(table: str) -> dict[str, str]:
    """For each spelling in a comma-separated table, the first of its entry."""
    return {spelling: entry.split()[0] for entry in table.split(",") for spelling in entry.split()}


SI_PREFIXES = by_spelling("f femto, p pico, n nano, µ micro, m milli, c centi, d deci, k kilo, M mega, G giga, T tera")
SI_BASES = by_spelling(
    "m meter metre, g gram, s sec second, L liter litre, A amp ampere, V volt, W watt, J joule, N newton, F farad,"
    " C coulomb, H henry, T tesla, K kelvin, S siemen, M molar, Pa pascal, Hz hertz, eV electronvolt, mol mole,"
    " ohm, Wh, cal calorie, B byte, b bit, bar"
)
OTHER_UNITS = by_spelling(
    "inch inche, ft foot feet, yd yard, mi mile, acre, hectare, lb, pound, oz ounce, ton, tonne, gal gallon, quart,"
    " pint, cup, min minute, h hr hour, day, week, month, yr year, decade, century centurie, mph, kph kmph, psi, atm,"
    " degree deg, rad radian, celsius, fahrenheit, dollar usd, cent, euro, yuan 元, rupee, am, pm, bc bce,"
    " north, south, east, west, µm micron, g gm 克, mm 毫米, cm 厘米, m 米, km 千米 公里, kg 千克 公斤, s 秒, min 分钟,"
    " h 小时, day 天"
)
SYMBOLS = {
    f"{prefix}{base}": f"{prefix}{base}"
    for prefix in ("", *set(SI_PREFIXES.values()))
    for base in set(SI_BASES.values())
}
SYMBOLS |= {f"{prefix}l": f"{prefix}L" for prefix in ("", "m", "c", "d", "k")}
SYMBOLS |= {"um": "µm", "ug": "µg", "uL": "µL", "Cal": "kcal", "mb": "MB", "Nm": "Nm"}
"""Symbols as they are written, since their case matters: a mg is no Mg."""
COMMON_SYMBOLS = {
    symbol.lower(): symbol
    for symbol in by_spelling(
        "mm, cm, dm, km, nm, mg, kg, mL, ms, Hz, kHz, MHz, GHz, kJ, cal, kcal, eV, keV, MeV, kW, kWh, mV, Pa, kPa, mol,"
        " kB, MB, GB"
    )
}
"""By their lower case. These are known in a careless case too, such as KM, where that is no other unit's symbol."""
NAMES = {name: symbol for name, symbol in SI_BASES.items() if len(name) > 2}
NAMES |= {
    f"{prefix_name}{name}": f"{prefix}{symbol}"
    for prefix_name, prefix in SI_PREFIXES.items()
    if len(prefix_name) > 1
    for name, symbol in NAMES.items()
}
NAMES |= OTHER_UNITS
ONE_LETTER_UNITS = frozenset("mgshlLJNWV")
"""In `\\text{}`, these are units, and any other single letter is a variable."""
NEVER_VARIABLES = frozenset({"mm", "cm", "km", "kg", "oz", "hz"})
"""In lower case. These short symbols are units after a formula too, where any other is a product of variables."""
TAKES_A_POWER = re.compile(r"[µnmcdk]?[mM]|m?s|inch|ft|yd|mi|h|min|kg|mol|L|K")
"""The symbols that are written with an exponent."""
POWER_WORDS = {"square": 2, "sq": 2, "cubic": 3, "平方": 2, "立方": 3}
PER_WORDS = frozenset({"/", "per", "a", "an", "each", "every"})
COMPOUNDS = {"mph": {"mi": 1, "h": -1}, "kph": {"km": 1, "h": -1}, "Nm": {"N": 1, "m": 1}}
COMPASS_POINTS = frozenset({"north", "south", "east", "west"})
CHINESE_POWER = re.compile("(平方|立方)(.+)")


def named_unit(word: str) -> str | None:
    """The symbol of a unit that is spelled out or abbreviated, in any case and perhaps as a plural."""
    word = word.lower()
    return NAMES.get(word) or (NAMES.get(word.removesuffix("s")) if len(word) > 2 else None)


def common_unit(word: str) -> str | None:
    """The symbol of a unit whose letters are hardly a product of variables, as those of "mA" or "ns" may be."""
    lower = word.lower()
    plural = COMMON_SYMBOLS.get(lower.removesuffix("s")) if len(word) > 2 else None
    return named_unit(word) or COMMON_SYMBOLS.get(lower) or plural


def unit_of(word: str) -> str | None:
    """The symbol of the unit that a word names, or None."""
    return SYMBOLS.get(word) or common_unit(word)


def units_in(tokens: Sequence[str]) -> Units:
    """The units in a phrase, given as its words, its slashes, and its exponents such as "^-2".

    Whatever follows a slash or "per" is in the denominator, as both mol and K are in J/mol K.
    """
    exponents = Counter[str]()
    sign = 1
    pending_power = 1
    last_unit = None
    for token in tokens:
        if chinese := CHINESE_POWER.fullmatch(token):
            pending_power = POWER_WORDS[chinese[1]]
            token = chinese[2]
        if token.startswith("^"):
            if last_unit:
                exponents[last_unit] += sign * (int(token[1:]) - 1)
            else:
                exponents[UNNAMED] += int(token[1:])
        elif token in PER_WORDS:
            sign = -1
        elif token.lower() in POWER_WORDS:
            pending_power = POWER_WORDS[token.lower()]
        elif last_unit := unit_of(token):
            for symbol, exponent in COMPOUNDS.get(last_unit, {last_unit: 1}).items():
                exponents[symbol] += sign * pending_power * exponent
            pending_power = 1
    # North of east is another bearing than east of north, so several points are one unit, in their order.
    if len(points := [symbol for symbol in exponents if symbol in COMPASS_POINTS]) > 1:
        exponents[" ".join(points)] = 1
        for point in points:
            del exponents[point]
    if pending_power > 1:
        exponents[UNNAMED] += pending_power
    return frozenset((symbol, exponent) for symbol, exponent in exponents.items() if exponent)


def units_agree(given: Units, reference: Units) -> bool:
    """Whether two values may have the same units. A unit may be left out, but not changed."""
    if not given or not reference or given == reference:
        return True
    both = (given, reference)
    if any(dict(units).keys() == {UNNAMED} for units in both):
        return sum(exponent for _, exponent in given) == sum(exponent for _, exponent in reference)
    # A price is often given with its period, as in "$5 a day".
    if {DOLLAR} in both and DOLLAR in given & reference:
        return True
    # The word "pound" stands for the weight and for the money.
    differing = {symbol for symbol, _ in given ^ reference}
    return differing in ({"pound", "lb"}, {"pound", "gbp"})
