"""An answer in another notation is not called wrong, and a check that could not fail approves of nothing."""

import shutil

import pytest

from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from data_prep.steps.verifiers.verify_answers import math_fault, qa_fault


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        ("The answer is $45k.", "45000", "46000"),
        (r"\boxed{3i+4j}", r"\langle 3,4\rangle", r"\langle 3,5\rangle"),
        (r"It is \boxed{15} degrees below zero.", "-15", None),
        (r"\boxed{x \neq 2}", r"(-\infty,2)\cup(2,\infty)", r"x \neq 3"),
        (r"\boxed{10}", "1010_2", "1011_2"),
        ("The answer is 1 in 6.", "1/6", None),
        (r"\boxed{y=C_1e^{-x}+C_2e^{x}}", "C_1e^{x}+C_2e^{-x}", None),
        ("The answer is 03/05/2021.", "March 5, 2021", "04/06/2021"),
        ("The answer is 5 March 2021.", "2021-03-05", "6 March 2021"),
        (r"It is \boxed{(\$500)}.", "-500", "-600"),
        ("The answer is 12,34,567.", "1234567", "1234568"),
        ("The answer is 3-1/2 inches.", "7/2", "9/2"),
        (r"\boxed{3.1416}", "3.14", "3.15"),
        (r"\boxed{33\frac13\%}", "33.33", "33.34"),
        (r"\boxed{2, 2}", "2", "3"),
        (r"\boxed{x=2 \text{ (double root)}}", "x=2", None),
    ],
)
def test_a_right_answer_is_not_called_wrong(solution, right, wrong):
    assert math_fault(solution, right)[0] == "unjudged_answer"
    assert not wrong or math_fault(solution, wrong)[0] == "wrong_answer"


def test_a_remainder_belongs_to_its_quotient():
    assert math_fault(r"It is \boxed{7} with a remainder of 2.", "7")[0] == "ambiguous_answer"
    assert math_fault(r"It is \boxed{7} with a remainder of 0.", "7") is None


@pytest.mark.parametrize(
    ("answer", "evidence", "reason"),
    [
        ("efficient", "It is eﬃcient.", "unjudged_answer"),
        ("four", "He had 4 sons.", "unjudged_answer"),
        ("21", "It took twenty-one days.", "unjudged_answer"),
        ("five", "He had 4 sons.", "unsupported_answer"),
    ],
)
def test_an_answer_in_another_spelling_is_not_called_unsupported(answer, evidence, reason):
    assert qa_fault(answer, evidence)[0] == reason


LOOP = "assert isinstance(f(4), list)\nfor n in f(4):\n    assert n < 4"
MUST_RAISE = "assert f(2) == 2\ntry:\n    f(0)\n    raise Exception('no error')\nexcept Exception:\n    pass"
EXCUSED = """import unittest
class T(unittest.TestCase):
    def test_zero(self):
        self.assertEqual(f(0), 0)
    @unittest.expectedFailure
    def test_two(self):
        self.assertEqual(f(2), 4)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
@pytest.mark.parametrize(
    ("result", "tests", "reason"),
    [
        ("list(range(x))", LOOP, None),
        ("list(range(-x))", LOOP, "no_tests"),
        ("4 // x", MUST_RAISE, None),
        ("4 // x if x else 0", MUST_RAISE, "tests"),
        ("-x", EXCUSED, "no_tests"),
    ],
)
def test_a_check_that_could_not_fail_approves_of_nothing(result, tests, reason):
    fault = fault_under_tests(Sandbox(Limits(60, 1 << 30, 1 << 20)), f"def f(x):\n    return {result}", tests)
    assert (fault and fault[0]) == reason
