"""An equal number with another sense is not kept, and one in another notation is not called wrong."""

import pytest

from data_prep.sandbox.instrumented_tests import miswritten_check
from data_prep.steps.verifiers.verify_answers import math_fault, qa_fault


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (r"It is $\boxed{30^\circ \text{ north of east}}$.", "30° north of east", "30° east of north"),
        (r"It is $\boxed{30^\circ}$ south of west.", "30° south of west", "30° west of south"),
        (r"It is $\boxed{30^\circ}$ south of west.", "30", "30° south"),
        ("The answer is 3 km east and 4 km north.", "4 km north, 3 km east", "3 km north, 4 km east"),
        (r"He makes a loss of $\boxed{\$20}$.", "loss of $20", "profit of $20"),
        (r"It first rose. In all, it decreases by $\boxed{20\%}$.", "20% decrease", "20% increase"),
        (r"It moves at $\boxed{5}$ m/s to the left.", "5 m/s left", "5 m/s right"),
        (r"It turns $\boxed{90}$ degrees counter-clockwise.", "90 counterclockwise", "90 clockwise"),
        (r"By the right triangle, she has $\boxed{5}$ apples.", "5 apples left", "6 apples left"),
        ("The loss is\n\\[\n\\boxed{20}\n\\]", "20", "profit of 20"),
    ],
)
def test_the_sense_of_a_value_counts(solution, right, wrong):
    assert math_fault(solution, right) is None
    assert math_fault(solution, wrong)


@pytest.mark.parametrize(
    ("answer", "perhaps", "wrong"),
    [
        ("16:30", r"4:30 \text{ p.m.}", r"5:30 \text{ p.m.}"),
        ("1.250", "1250", "125"),
        (r"x=\frac{\pi}{2}+k\pi", r"x=\frac{\pi}{2}+n\pi", r"x=\frac{\pi}{2}+2n\pi"),
        (r"(1+t, 2t)", r"(1+s, 2s)", r"(1+s, 3s)"),
    ],
)
def test_another_notation_is_not_called_wrong(answer, perhaps, wrong):
    assert math_fault(rf"So $\boxed{{{answer}}}$.", perhaps)[0] == "unjudged_answer"
    assert math_fault(rf"So $\boxed{{{answer}}}$.", wrong)[0] == "wrong_answer"


def test_an_answer_in_escapes_is_not_called_unsupported():
    evidence = "It was sold to Smith &amp; Sons in May."
    assert qa_fault("Smith & Sons", evidence)[0] == "unjudged_answer"
    assert qa_fault("Smith & Co", evidence)[0] == "unsupported_answer"


@pytest.mark.parametrize(
    ("condition", "can_fail"),
    [
        ("all([f(x) == y] for x, y in cases)", False),
        ("all([(f(x) == y, 'why') for x, y in cases])", False),
        ("any((f(x), y) for x, y in cases)", False),
        ("all(f(x) == y for x, y in cases)", True),
        ("all([f(x) == y for x, y in cases])", True),
        ("all([word for word in f(x)] for x in cases)", True),
    ],
)
def test_all_of_what_is_always_true_cannot_fail(condition, can_fail):
    assert (miswritten_check(f"assert {condition}") is None) == can_fail
