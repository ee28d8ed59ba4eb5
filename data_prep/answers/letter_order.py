"""The order of capital letters in a formula. They name points, choices and matrices, so AB is not BA."""

import re
from itertools import combinations, product

COMMAND = re.compile(r"\\(?:cdot|times)(?![a-zA-Z])|\*|(?P<other>\\[a-zA-Z]+)")
DECORATION = r"(?:'+|[_^](?:\{[^{}]*\}|\w))*"
FACTOR = re.compile(rf"(?P<base>[A-Za-z\d]|\([^()]*\)){DECORATION} *")
PRODUCT = re.compile(f"(?:{FACTOR.pattern})+")


def ordered_pairs(formula: str) -> set[tuple[str, str]]:
    """Each two different capitals that are factors of one product, in their order. One of them may be in brackets."""
    formula = COMMAND.sub(lambda command: "#" if command["other"] else " ", formula)
    pairs = set()
    # The second reading gives the products inside of brackets.
    for reading in (formula, re.sub("[()]", "#", formula)):
        for term in PRODUCT.finditer(reading):
            bases = [factor["base"] for factor in FACTOR.finditer(term[0]) if re.search("[A-Z]", factor["base"])]
            for left, right in combinations(bases, 2):
                if 1 in (len(left), len(right)):
                    letters = (re.findall("[A-Z]", base) for base in (left, right))
                    pairs |= {pair for pair in product(*letters) if pair[0] != pair[1]}
    return pairs


def letter_orders_agree(given: str, reference: str) -> bool:
    """Whether no two capitals stand in one order in one formula, and in the other order in either formula."""
    pairs = ordered_pairs(given) | ordered_pairs(reference)
    return not any(pair[::-1] in pairs for pair in pairs)
