"""The text of a field's value. It is the same whichever format, and whichever number type, held the value."""

import math
import re
from decimal import Decimal
from typing import Any

import msgspec

from data_prep.read.formats.rows import BadRecord, LongFloat

# Readers decode with errors="surrogateescape", which turns each byte that is not UTF-8 into U+DC80 to U+DCFF.
ESCAPED_BYTE = re.compile(r"[\udc80-\udcff]")
ENCODED_SURROGATE = re.compile(r"\udced[\udca0-\udcbf][\udc80-\udcbf]")
"""The three escaped bytes of a UTF-16 surrogate that was encoded as if it were a character."""


def number_as_text(number: float | Decimal) -> str | None:
    """A number in its shortest decimal form, or None for NaN and infinity.

    42.0 gives "42", since a column of integers becomes one of floats as soon as it has a gap or a fraction.
    """
    if isinstance(number, LongFloat):
        return number.written
    if not math.isfinite(number):
        return None
    # A whole decimal is how a column holds an integer of over 64 bits, all of whose digits JSON would give.
    is_exact_integer = isinstance(number, Decimal) and number == number.to_integral_value()
    if number and not is_exact_integer and not 1e-20 < abs(float(number)) < 1e21:
        return repr(float(number))
    digits = format(Decimal(str(number or 0)), "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def value_as_text(value: Any) -> str | None:
    """The text of a value that is no list or object, or None for a missing one."""
    if value is None:
        return None
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float | Decimal):
        return number_as_text(value)
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def as_valid_unicode(text: str, place: str) -> str:
    """The text without surrogates, so that it can be encoded. Raises if it holds bytes that were not UTF-8.

    Surrogates that were encoded as if they were characters are joined into pairs, and a lone one becomes U+FFFD.
    """
    try:
        # This encodes the text as `text.encode()` would, and Python keeps the result for whatever encodes it next.
        msgspec.Raw(text)
    except UnicodeEncodeError:
        pass
    else:
        return text
    if invalid := ESCAPED_BYTE.search(ENCODED_SURROGATE.sub("???", text)):
        context = text[max(invalid.start() - 20, 0) : invalid.end() + 20]
        raise BadRecord(place, f"not valid UTF-8 near {context!a}. Save the file as UTF-8.")
    text = ENCODED_SURROGATE.sub(
        lambda match: match[0].encode(errors="surrogateescape").decode(errors="surrogatepass"), text
    )
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
