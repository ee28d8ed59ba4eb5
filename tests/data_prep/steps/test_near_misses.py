"""An answer that may be right is not called wrong, and a wrong one of the same form still is."""

import pytest

from data_prep.steps.verifiers.verify_answers import math_fault


def reason(solution, reference):
    return (math_fault(solution, reference) or ["kept"])[0]


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("12", "B"),
        ("B", "12"),
        ("twice", "2"),
        ("William Shakespeare", "Shakespeare"),
        (r"\text{True}", r"\text{Yes}"),
        ("Kylar pays $64 for the 16 glasses.", "64"),
        ("1 hour 30 minutes", "90"),
        ("1.5 km", "1500 m"),
        (r"5 \text{N} \cdot \text{m}", r"5 \text{J}"),
        ("4 ohms", r"4 \Omega"),
        ("C_{10}^{3}", "120"),
        (r"\sin^2 x + C", r"-\cos^2 x + C"),
        (r"(x,y)\in\{(2,1),(1,2)\}", "(1,2),(2,1)"),
        ("(1,2)", r"\begin{pmatrix}1\\2\end{pmatrix}"),
    ],
)
def test_answers_of_different_sorts_are_not_judged(answer, reference):
    assert reason(f"<answer>{answer}</answer>", reference) == "unjudged_answer"


@pytest.mark.parametrize(
    ("answer", "may_equal", "differs_from"),
    [
        ("2.83", r"2\sqrt{2}", r"2\sqrt{3}"),
        ("0.33", "1/3", "0.343"),
        ("0.33", "0.333", "0.336"),
        (r"\frac{\sqrt3}{3} \approx 0.577", r"\frac{\sqrt3}{3}", r"\frac{\sqrt3}{2}"),
        (r"60^\circ", r"\frac{\pi}{3}", r"\frac{\pi}{6}"),
        (r"\log 2", r"\ln 2", r"\ln 3"),
        (r"v=\sqrt{2g}\sqrt{h}", r"\sqrt{2gh}", r"\sqrt{gh}"),
        (r"2\ln x", r"\ln(x^2)", r"\ln(x^3)"),
        ("C", "12", "**B**."),
        ("AC", "12", "ACD"),
    ],
)
def test_a_doubt_spares_only_what_may_be_equal(answer, may_equal, differs_from):
    assert reason(rf"\boxed{{{answer}}}", may_equal) == "unjudged_answer"
    assert reason(rf"\boxed{{{answer}}}", differs_from) == "wrong_answer"


def test_an_exclamation_mark_is_read_only_where_it_has_one_meaning():
    reasons = [reason("The answer is 3!", reference) for reference in ("3", "6", "3!", "4")]
    assert reasons == ["unjudged_answer", "unjudged_answer", "kept", "wrong_answer"]
    for answer in ("**3**!", "$3$!", "$3!", "3 eggs!", "3.0!"):
        assert [reason(f"The answer is {answer}", reference) for reference in "36"] == ["kept", "wrong_answer"], answer
    assert [reason("The answer is $3!$.", reference) for reference in "36"] == ["wrong_answer", "kept"]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"1 \over 2", "0.5", "2"),
        (r"1 + 3 \over 2", "2", "2.5"),
        (r"{6 \over 1 + 2} + 1", "3", "9"),
        (r"x = -{\pi \over 4}", r"-\pi/4", r"\pi/4"),
        (r"\sqrt{1 \over 4}", "1/2", "1/4"),
        (r"{5 \choose 2}", "10", "2.5"),
    ],
)
def test_plain_tex_divides_its_whole_group(answer, right, wrong):
    assert [reason(rf"\boxed{{{answer}}}", reference) for reference in (right, wrong)] == ["kept", "wrong_answer"]


def test_plain_tex_with_an_unclear_group_is_not_judged():
    for answer in (r"2{1 \over 2}", r"{1 \over 2 \over 2}", r"x = 2 \over 2", r"2 \over 1 + 1"):
        assert reason(rf"\boxed{{{answer}}}", "1") == "unjudged_answer", answer


def test_a_box_that_is_extended_or_answers_a_mended_problem_is_not_kept():
    assert reason(r"The solutions are $\boxed{(2,3)}$ and its permutations.", "(2,3)") == "ambiguous_answer"
    assert reason(r"It is $\boxed{7}$ and all its multiples.", "7") == "ambiguous_answer"
    assert reason(r"It cannot be solved as stated. If the side were 5, it is \boxed{10}.", "10") == "ambiguous_answer"
    assert reason(r"It is $\boxed{7}$, and its multiples are not prime.", "7") == "kept"
    assert reason(r"If she had 5 more, she would have \boxed{10}.", "10") == "kept"
