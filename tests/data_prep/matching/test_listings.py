"""Text is found between what a viewer puts around its lines: numbers, colours and the times of subtitles."""

import json

import pytest

from data_prep.text.escapes import escaped_spans, unescaped

LINES = ["def area(a, h):", "    # Half of 2 sides", "    half = a / 2", "    return half * h"]
LAYOUTS = [
    "{n:6}\t{line}",
    "{n:6}→{line}",
    "{n}:{line}",
    "{n} | {line}",
    "\x1b[1;32m{line}\x1b[0m",
    "{n}\n00:00:0{n},000 --> 00:00:0{n},900\n{line}\n",
    "00:0{n}.000 --> 00:0{n}.900 align:start\n{line}\n",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_listing_is_compared_by_its_lines(layout: str) -> None:
    text = "\n" + "\n".join(layout.format(n=n, line=line) for n, line in enumerate(LINES, 1))
    for written in (text, json.dumps(text)[1:-1]):
        assert unescaped(written).split() == " ".join(LINES).split()
        assert escaped_spans(written, 0) == [(0, len(written))]


@pytest.mark.parametrize("text", ["x\n3\t4\n7\t1\n9\t2", "At\n1:30\n2:30\n3:30", "a --> b"])
def test_other_numbers_stay(text: str) -> None:
    assert unescaped(text) == text


def test_a_description_is_text_of_its_page() -> None:
    page = """<meta name="viewport" content="wide"><meta name="description" content="Is Al's 3?"><p>Sign in</p>"""
    assert unescaped(page).split() == ["Is", "Al's", "3?", "Sign", "in"]
