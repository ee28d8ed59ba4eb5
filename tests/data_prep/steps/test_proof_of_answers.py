"""An answer is kept only on proof. What cannot be read whole is dropped under a reason of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from data_prep.read.documents import Document
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from recipes.schema.steps.verifiers import VerifyQa
from tests.data_prep.applying import apply_step


def reason(given, reference):
    fault = math_fault(rf"\boxed{{{given}}}", rf"\boxed{{{reference}}}")
    return fault[0] if fault else None


def misjudged(pairs, expected):
    return [(*pair, reason(*pair)) for pair in pairs if reason(*pair) != expected]


def test_what_is_shown_to_be_equal_is_kept():
    pairs = [
        ("(x+1)^2", "x^2+2x+1"),
        (r"\binom{n}{2}", r"\frac{n(n-1)}{2}"),
        (r"e^{i\pi}", "-1"),
        (r"\sin^2x+\cos^2x", "1"),
        (r"\log_2 8", "3"),
        ("2x+3y=6", r"y=2-\frac23x"),
        ("2x>4", "x>2"),
        (r"\sqrt[3]{-8}", "-2"),
        (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
        (r"\ln|x|+C", r"C+\ln|x|"),
        ("e^{x^3}", r"\exp(x^3)"),
        ("x_1=2, x_2=3", "3, 2"),
        ("x=1+1=2", "2"),
        (r"\sum_{k=1}^n k", r"\sum_{k=1}^{n}k"),
        (r"\textbf{(B) }C", "B"),
        (r"\boldsymbol{5}", "5"),
    ]
    assert misjudged(pairs, None) == []
    assert not math_fault("故选：BD．", "B, D")
    assert not math_fault(r"\boxed{12}", "['12']")


def test_what_is_read_whole_and_differs_is_wrong():
    pairs = [
        (r"\{x\}", "x"),
        ("x=1=2", "2"),
        ("x=1=2", "x=2"),
        ("x=x", "y=2x"),
        ("1<2", "3<4"),
        ("x<3", "-x<-3"),
        ("5+10^{-500}", "5"),
        (r"\cos(10^{-200})", "1"),
        (r"\sqrt{x^2}", "x"),
        (r"\sqrt{(x-100)^2}", "100-x"),
        ("x=2, y=5", "5, 2"),
        ("(1,2), (3,4)", r"(1,2)\cup(3,4)"),
        (r"\textbf{(B) }C", "C"),
        ("dog", "god"),
    ]
    assert misjudged(pairs, "wrong_answer") == []
    assert math_fault("Answer: x is 2 and y is 3", "y is 2 and x is 3")


def test_what_is_not_understood_is_not_judged():
    pairs = [
        ("1/2x", "x/2"),
        ("[5]", "5"),
        ("2{3}", "6"),
        ("5)", "5"),
        ("5*", "5"),
        (r"\overline{5}", "5"),
        (r"\vec a\cdot\vec b", r"\vec a\times\vec b"),
        ("|x^2-30|", "30-x^2"),
        (r"\sqrt2+10^{-700}", r"\sqrt2"),
        (r"\tanh(2000)", "1"),
        (r"\text{sine of } 5", "5"),
        (r"5 \text{ doubled}", "5"),
        (r"5 \text{ twelves}", "5"),
        (r"5 \text{ or so}", "5"),
        (r"5 \text{ apples is wrong}", "5"),
        (r"210\text{ doubled }\text{ ways}", r"210\text{ ways}"),
        ("5 <<7>>", "5"),
        (r"-\text{even}", r"\text{even}"),
        (r"\text{even}^2", r"\text{even}"),
    ]
    assert misjudged(pairs, "unjudged_answer") == []
    assert "could not be judged" in math_fault(r"\boxed{\overline{5}}", "5")[1]


def test_a_costly_formula_ends_without_an_alarm_in_any_thread():
    costly = ["9^{9^{9^9}}", "(2000!)!", "1e999999999", "(" * 900 + "2" + ")" * 900]
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(reason, costly, "1" * 4)) == ["unjudged_answer"] * 4
        assert pool.submit(reason, r"\sqrt8", r"2\sqrt2").result() is None


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("toxic", "It is (toxic).", "It is toxic-free."),
        ("example", "An example: this", "At example.com"),
        ("x", "Let x be", "Take f(x)."),
        ("5", "It is 5%.", "It is √5."),
        ("32.9%", "It is 32.9%.", "It is 32.9%°."),
        ("100% oxygen", "In 100% oxygen", "In 100oxygen % there"),
        ("√5", "It is √5.", "It is 5."),
        ("a-b+c", "So a-b+c.", "So a+b-c."),
        ("didn't", "He did n't go", "He did go"),
        ("did", "He did go", "He did n't go"),
    ],
)
def test_only_a_break_or_punctuation_bounds_a_qa_answer(answer, right, wrong):
    assert find_answer(answer, right)
    assert not find_answer(answer, wrong)


def test_a_qa_answer_without_clear_bounds_is_not_judged():
    contexts = ["A six-time winner", "A winner"]
    documents = [Document("0", "line 1", "text", {"answer": "six", "context": context}) for context in contexts]
    assert [drop.reason for drop in apply_step(documents, VerifyQa())] == ["unjudged_answer", "unsupported_answer"]
