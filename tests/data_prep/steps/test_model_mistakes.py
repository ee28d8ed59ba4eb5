"""Verifiers drop answers that are wrong in the ways in which models go wrong, and keep their right neighbours."""

import pytest

from data_prep.read.documents import Document
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from recipes.schema.steps.verifiers import VerifyCode
from tests.data_prep.applying import apply_step


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\text{CO}", ["CO", r"\mathrm{CO}"], [r"\text{Co}"]),
        (r"\text{COCl}_2", [r"\mathrm{COCl}_2"], [r"\text{CoCl}_2"]),
        (r"\text{Aa}", [r"\mathrm{Aa}"], [r"\text{AA}", r"\text{aa}"]),
        (r"\text{No}", [r"\text{NO}", r"\text{no}"], [r"\text{Yes}"]),
        (
            "(1,3)",
            [r"x>1 \text{ and } x<3", r"x<3 \text{ and } 1<x"],
            [r"x>1 \text{ or } x<3", r"x>3 \text{ and } x<1"],
        ),
        (r"1 \le x < 3", [r"x \ge 1 \text{ and } x<3"], [r"x>1 \text{ and } x<3", r"x \ge 1 \text{ and } y<3"]),
        ("(2,3)", ["x=2, y=3", "y=3, x=2"], ["y=2, x=3", "b=2, a=3"]),
        ("3", [r"3 \text{ factors}"], [r"\text{all multiples of } 3"]),
    ],
)
def test_boxed_answers(reference, right, wrong):
    boxed = r"\boxed{%s}"
    assert [given for given in right + wrong if not math_fault(boxed % given, boxed % reference)] == right
    assert [other for other in right + wrong if not math_fault(boxed % reference, boxed % other)] == right


def test_the_choice_a_is_no_article():
    assert math_fault("The answer is A and C.", "C")
    assert not math_fault("The answer is A and C.", "A, C")


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (r"\boxed{12}. However, this is not among the options, so take 14.", r"\boxed{12}. 14 is not an option."),
        (r"\boxed{12}. Actually, I forgot the tax. The total is 14.", r"Actually, I forgot the tax. So \boxed{12}."),
        (r"\boxed{12}. Wait, it should be 14.", r"\boxed{12}. But it should be checked."),
        ("If the answer is 12, the sum is odd. So there is none.", "If the sum is odd, the answer is 12."),
        ("One might think the answer is 12. The total is 14.", "I think the answer is 12."),
    ],
)
def test_an_answer_that_is_supposed_or_taken_back_does_not_count(wrong, right):
    assert math_fault(wrong, "12")
    assert not math_fault(right, "12")


@pytest.mark.parametrize(
    ("part", "whole"),
    [
        ("deux", "deux cents"),
        ("vingt", "quatre-vingt-dix"),
        ("sept", "dix-sept"),
        ("treinta", "treinta y cinco"),
        ("doscientos", "mil doscientos"),
        ("dois", "dois milhões"),
        ("tre", "tre miliardi"),
        ("zwei", "zwei Millionen"),
        ("пять", "двадцать пять"),
        ("5", "5 Milliarden"),
        ("5", "5 тысяч"),
        ("5", "5만"),
        ("$5", "$5m"),
        ("12 km", "12 km²"),
        ("60 km", "60 km/h"),
        ("CO", "CO₂"),
        ("Co", "CO"),
        ("5 mW", "5 MW"),
        ("The", "The war"),
    ],
)
def test_a_part_of_a_number_or_symbol_is_not_evidence(part, whole):
    assert not find_answer(part, f"Total: {whole}.")
    assert find_answer(whole, f"Total: {whole}.")


@pytest.mark.parametrize(
    ("answer", "evidence"),
    [
        ("deux", "entre deux et trois"),
        ("50", "50 cents"),
        ("5", "5 miles"),
        ("De Gaulle", "de Gaulle"),
        ("uk", "UK"),
        ("1990", "In 1990 millions watched"),
        ("Mila", "At 25 Mila left"),
    ],
)
def test_what_only_resembles_one_is_evidence(answer, evidence):
    assert find_answer(answer, evidence)


@pytest.mark.parametrize(
    "tests",
    [
        "```python\nassert f(1) == 1\n```\nMore:\n```python\nassert f(-2) == 2\n",
        "def run():\n    if f(-2) != 2:\n        return False\n    return True\nassert f(1) == 1\nrun()",
        "def same(x, y):\n    return f(x) == y\nassert f(1) == 1\nsame(-2, 2)",
        "import warnings\nassert f(1) == 1\nif f(-2) != 2:\n    warnings.warn('mismatch')",
        "def test_f():\n    def test_one(x):\n        assert f(x) == 2\n    test_one(-2)",
    ],
)
def test_tests_tell_right_code_from_wrong(tests):
    codes = ("def f(x): return abs(x)", "def f(x): return x")
    documents = [Document(str(number), "line 1", code, {"tests": tests}) for number, code in enumerate(codes)]
    assert [isinstance(item, Document) for item in apply_step(documents, VerifyCode(tests="{tests}"))] == [True, False]


@pytest.mark.parametrize(
    "tests",
    [
        "def test_f():\n    assert f(1) == 1\n    def test_sign():\n        assert f(-2) == 2",
        "import unittest\nclass T(unittest.TestCase):\n    def test_one(self):\n        self.assertEqual(f(1), 1)\n"
        "    def drops_the_sign(self):\n        self.assertEqual(f(-2), 2)",
    ],
)
def test_a_test_that_no_runner_finds_is_noticed(tests):
    document = Document("0", "line 1", "def f(x): return x", {"tests": tests})
    (result,) = apply_step([document], VerifyCode(tests="{tests}"))
    assert not isinstance(result, Document)
    assert result.reason == "no_tests"
