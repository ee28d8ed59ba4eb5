"""What follows a solution's final answer: a correction makes it ambiguous, and a check or a note does not."""

import pytest

from data_prep.steps.verifiers.verify_answers import math_fault

ANSWERS = [r"Three rows of 4 make $\boxed{12}$.", "The answer is 12.", "3 * 4 = 12\n#### 12\n", "<answer>12</answer>"]


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize(
    "correction",
    [
        "On second thought, the endpoints count too, which makes it 14.",
        "Edit: with the tip, 14.",
        "Counting the two at the door as well, she has 14 chairs.",
        "Make that 14, not 12.",
        "Recounting gives ten.",
        "Since both ends count, we get 14.",
        "Note that the last post counts too, so the total is 14.",
        "Let me check: 12 * 4 = 48, and we need 56. So $x = 14$.",
        "Hmm, it is really fourteen.",
        "Adding the tip: 12 + 2 = 14.",
        "Check: 12 * 4 = 48, which is not 56.",
        "The correct value would be 14.",
        "So she needs 14 boxes to pack all of the remaining books.",
        "With the tip it is 14. She pays with 2 bills.",
        "Mit dem Trinkgeld sind es 14.",
        "The sign flips, giving $-12$. I hope this helps!",
    ],
)
def test_a_later_different_value_makes_the_answer_ambiguous(answer, correction):
    assert math_fault(f"{answer} {correction}", "12")[0] == "ambiguous_answer"


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize(
    "remark",
    [
        "Check: 12 / 4 = 3, which matches the number of rows.",
        "Wait, let me check: 12 / 4 = 3. Yes, that is right.",
        "Note: if the endpoints were excluded, we would get 10.",
        "So she has 12 chairs in her 3 rows.",
        "```python\nprint(24 // 2)\n```",
        "Let me know if you have 2 more questions!",
        "Would you like me to explain step 2?",
        "Explanation: there are 3 rows of 4 chairs.",
        "**Verification:**\n- 2(12) + 3 = 27\n- 27 - 4 = 23 ✓",
    ],
)
def test_a_check_or_a_note_leaves_the_answer(answer, remark):
    assert math_fault(f"{answer}\n\n{remark}", "12") is None


@pytest.mark.parametrize(
    ("solution", "reference", "is_kept"),
    [
        (r"It is \boxed{12} (or 13 if we count the endpoints).", "12", False),
        ("答案是12。不对，还要加上两个，一共14个。", "12", False),
        (r"The roots are \boxed{2} and 5.", "2", False),
        (r"It is $\boxed{\frac12}$ or 0.5.", "1/2", True),
        ("Answer:\nx = 2\ny = 5", "2", False),
        ("Answer:\nx = 2\ny = 5", "(2, 5)", True),
        (r"So \boxed{B}. Reading it again, I pick C.", "B", False),
        ("The answer is B.\nOption C is wrong, since it ignores friction.", "B", True),
    ],
)
def test_a_value_beside_the_answer_counts(solution, reference, is_kept):
    assert (math_fault(solution, reference) is None) == is_kept
