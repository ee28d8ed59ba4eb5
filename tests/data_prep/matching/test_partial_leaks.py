"""Leaks that keep little of an item: a short formula in another spelling, mojibake that lost bytes, a quotation."""

import json
import random
import re

import pytest

from data_prep.decontamination.detector import Detector
from data_prep.decontamination.items import BenchmarkItem

SPELLINGS_OF_FORMULAS = [
    [
        r"Simplify $\frac{\sqrt{2}}{\sqrt{3}} \cdot x^2 - \frac{1}{5}$.",
        r"Simplify \(\dfrac{\sqrt2}{\sqrt3}\times x^{2}-\tfrac15\)",
        r"simplify [tex]{\sqrt 2 \over \sqrt 3} * x^2 - 1/5[/tex]",
        "Simplify (√2/√3) · x² − 1/5",
    ],
    [r"Solve $2x + 1 \le 3\pi - 4$.", r"Solve \[2\,x+1\leq 3\pi-4\]", "Solve 2x + 1 ≤ 3π − 4", "Solve 2x+1 <= 3π-4"],
]
OTHER_FORMULAS = [
    "Simplify (√2/√3) · x² + 1/5",
    "Simplify (2/3) · x² − 1/5",
    "Simplify (√2/√3) · x² − 15",
    "Simplify (√2/√3) · x² − 1/5 + y",
    "Solve 2x + 1 ≥ 3π − 4",
    "Solve 2x + 1 ≤ 3π − 45",
]


@pytest.mark.parametrize(("spellings", "question"), [(each, text) for each in SPELLINGS_OF_FORMULAS for text in each])
def test_a_short_formula_is_found_alone_in_any_spelling_and_another_formula_is_not(spellings, question):
    detector = Detector.of([BenchmarkItem("math", "x", question, "7")])
    texts = [f"Exercise 3. {text}\nShow your work." for text in (*spellings, *OTHER_FORMULAS)]
    assert detector.scan(texts).keys() == set(range(len(spellings)))


def test_a_formula_that_counts_alone_as_it_is_written_does_so_in_a_shorter_spelling():
    detector = Detector.of([BenchmarkItem("math", "x", r"Find $\frac{1}{3} - \frac{2}{9}$.")])
    assert detector.scan(["Find 1/3 − 2/9.", "Find 13 - 29."]).keys() == {0}


@pytest.mark.parametrize("question", ["12 / 4 + 3 - 1 =", "Name Ann's well-known ex-wife!", "What is 2 + 2?"])
def test_a_bare_calculation_or_a_hyphenated_phrase_does_not_count_alone(question):
    assert Detector.of([BenchmarkItem("quiz", "x", question, "5")]).scan([question]) == {}


LOSSES = {
    "cp1252 dropped": lambda text: text.encode().decode("cp1252", "ignore"),
    "cp1252 replaced": lambda text: text.encode().decode("cp1252", "replace"),
    "cp1252 question marks": lambda text: text.encode().decode("cp1252", "replace").replace("\ufffd", "?"),
    "latin-1 dropped": lambda text: re.sub("[\x80-\x9f]", "", text.encode().decode("latin-1")),
    "latin-1 replaced": lambda text: re.sub("[\x80-\x9f]", "?", text.encode().decode("latin-1")),
}
QUESTIONS = ["不同名字的老师什么时候来？", "Сколько яблок осталось у Саши после обеда в среду?"]


@pytest.mark.parametrize("loss", LOSSES)
def test_an_item_is_found_in_mojibake_that_lost_bytes(loss):
    items = [BenchmarkItem("b", "x", question) for question in QUESTIONS]
    detector = Detector.of([*items, BenchmarkItem("b", "short", "老师姓名？", "孙不二")])
    leaks = [f"问题：{QUESTIONS[0]}请回答。", f"Задача. {QUESTIONS[1]} Ответ", "问题：老师姓名？答：孙不二。"]
    others = ["不同名字的老师什么时间来？", "Сколько яблок осталось у Саши после обеда в саду?", "老师姓名？答：王五"]
    found = detector.scan([*map(LOSSES[loss], leaks + others), "同字的师什么时来"])
    assert {text: [hit.item for hit in hits] for text, hits in found.items()} == {0: [0], 1: [1], 2: [2]}


@pytest.mark.parametrize("loss", ["cp1252 dropped", "cp1252 replaced"])
def test_such_mojibake_is_found_inside_json(loss):
    detector = Detector.of([BenchmarkItem("b", "x", question) for question in QUESTIONS])
    assert detector.scan([json.dumps({"text": LOSSES[loss](text)}) for text in QUESTIONS]).keys() == {0, 1}


def words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghiklmnoprstu", k=5)) for _ in range(count))


BOILERPLATE = {
    "licence": f"Copyright 2019 {words(1, 30)} under this License, {words(2, 30)} without warranty {words(3, 30)}",
    "imports": "\n".join(f"from {words(n, 1)}.{words(-n, 1)} import {words(n + 99, 1)}" for n in range(1, 20)),
    "counting": " ".join(map(str, range(100, 200))),
}


def quoting(*texts):
    return [f"{words('before', 400)}\n{text}\n{words('after', 400)}" for text in texts]


@pytest.mark.parametrize("kind", BOILERPLATE)
def test_a_quotation_of_a_scored_file_is_a_leak_and_its_boilerplate_is_not(kind):
    own_text = words("own", 900)
    detector = Detector.of([BenchmarkItem("files", "x", f"{BOILERPLATE[kind]}\n{own_text}")])
    quotations = [own_text[start : start + 330] for start in range(0, 3000, 100)]
    found = detector.scan(quoting(BOILERPLATE[kind], *quotations))
    assert [[hit.method for hit in hits] for hits in found.values()] == [["quotation"]] * 30 and 0 not in found


def test_what_two_scored_files_share_is_boilerplate_and_a_passage_with_two_questions_is_not():
    header, passage = words("header", 90), words("passage", 300)
    items = [BenchmarkItem("b", "file", f"{header} {words(n, 600)}") for n in range(2)]
    for question in (words("first", 10), words("second", 10)):
        items.append(BenchmarkItem("b", "question", f"{passage}\n\n{question}", "yes", (passage, question)))
    assert Detector.of(items).scan(quoting(header, passage[:400])).keys() == {1}


def test_a_long_text_is_quoted_with_the_template_that_stands_inside_it():
    texts = [" <sep> ".join(words(item + n, 4) for n in map(str, range(200))) for item in "abcd"]
    detector = Detector.of(BenchmarkItem("b", "x", text) for text in texts)
    assert len(detector.scan(quoting(*(texts[0][start : start + 400] for start in range(0, 5000, 100))))) == 50
