"""Answers in several parts, such as "(a) 1 (b) 2"."""

import re

from data_prep.answers.notation import is_in_brackets

LABEL = re.compile(r"(?<![^\s,;，；.*])(?:(?:[Pp]art )?[(（]?([a-hA-H]|[iv]+|\d)[)）]|[Pp]art (\w):)|([①-⑨])")
LABEL_AS_TEXT = re.compile(r"\\(?:text|math)[a-z]*\{([^{}\w]*\w{1,3}\)[ :]*)\}")
LABEL_ORDERS = (list("abcdefgh"), ["i", "ii", "iii", "iv", "v", "vi"], list("123456789"), list("①②③④⑤⑥⑦⑧⑨"))
AROUND_A_PART = re.compile(r"^(?:[\s:*]|\\[ ,;])+|(?:[\s,;，；、.*]|\\[ ,;\\]|\\q?quad|\band)+$")
SEPARATORS = (r"[,;] +(?:and )?| and ", "[,;]")
"""The second is tried last, since it also stands in 1,000."""


def undelimited(answer: str) -> tuple[str, str]:
    """An answer that is one formula without its dollar signs, and the sign, which is empty for any other answer."""
    formula = re.fullmatch(r"\$((?:\\.|[^$\\])+)\$\.?", answer.strip(), re.DOTALL)
    return (formula[1].strip(), "$") if formula else (answer.strip(), "")


def labelled_parts(answer: str) -> dict[int, str]:
    """The parts of an answer that starts with a label, by their numbers from 0. Empty unless it has several."""
    text, sign = undelimited(answer)
    text = LABEL_AS_TEXT.sub(r" \1 ", text).lstrip("* ")
    # The 2) of the point (1, 2) is no label.
    labels: list[re.Match] = []
    for label in LABEL.finditer(text):
        before = text[labels[-1].end() if labels else 0 : label.start()]
        if sum(map(before.count, "([")) <= sum(map(before.count, ")]")):
            labels.append(label)
    if len(labels) < 2 or labels[0].start():
        return {}
    ends = [*(label.start() for label in labels[1:]), len(text)]
    parts = {
        label[label.lastindex or 0].lower(): AROUND_A_PART.sub("", text[label.end() : end])
        for label, end in zip(labels, ends, strict=True)
    }
    for order in LABEL_ORDERS:
        if len(parts.keys() & order) == len(labels) and all(re.search(r"\w", part) for part in parts.values()):
            return {order.index(name): f"{sign}{part}{sign}" for name, part in parts.items()}
    return {}


def listed_parts(answer: str, count: int) -> list[str]:
    """The members of a list or tuple, in order. Empty unless there are `count` of them."""
    text, sign = undelimited(answer)
    for listed in (text, text.removeprefix("(").removesuffix(")")):
        for separator in SEPARATORS:
            gaps = [gap for gap in re.finditer(separator, listed) if not is_in_brackets(gap)]
            if len(gaps) == count - 1:
                starts = [0, *(gap.end() for gap in gaps)]
                ends = [*(gap.start() for gap in gaps), len(listed)]
                return [f"{sign}{listed[start:end]}{sign}" for start, end in zip(starts, ends, strict=True)]
    return []
