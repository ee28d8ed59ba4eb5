"""A response is kept only if its final answer is clear, and code only if its tests fail on a stub."""

import shutil

import pytest

from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from evals.measures.pass_at_k import MathProblem


@pytest.mark.parametrize(
    ("solution", "reference"),
    [
        (r"x=2 and x=\boxed{5}", "5"),
        (r"So $x_1 = 2$, $x_2 = \boxed{5}$.", "5"),
        (r"The roots are $2$, $3$, or $\boxed{5}$.", "5"),
        (r"It is 2 cm or \boxed{5} cm.", "5"),
        (r"We get $(x-2)(x-5)$, so $x=\boxed{5}$ and $x=2$.", "5"),
        (r"The first root is \boxed{2}. The other is \boxed{5}.", "5"),
        (r"The result is not \boxed{5}.", "5"),
        (r"It is \boxed{5}, which is impossible.", "5"),
        ("The answer is yes. Looking again, 91 = 7 * 13, so no.", "yes"),
        (r"\boxed{\text{Yes}}. I take that back.", "yes"),
        ("The answer is 12.\nDisregard the above.", "12"),
        (r"The roots are \boxed{5}, 2 and 3.", "5"),
        (r"The answer is \boxed{A} and C.", "A"),
        (r"\boxed{\text{even}}. On closer inspection it is odd.", "even"),
        ("The answer is 12 because 3 * 4 = 12, but with the tip it is 14.", "12"),
        (r"If the answer were \boxed{12}, we would have a contradiction.", "12"),
        ("- x = 2\n- x = \\boxed{5}", "5"),
        (r"x=2或x=\boxed{5}", "5"),
        (r"It takes \boxed{5} hours and 20 minutes.", "5"),
        (r"Case 1: \boxed{2}. Case 2: so \boxed{5}.", "5"),
        (r"Is it \boxed{12}?", "12"),
        (r"So $x$ is less than $\boxed{12}$.", "12"),
        (r"All values except \boxed{12} work.", "12"),
        (r"It is the square root of \boxed{12}.", "12"),
        (r"She eats half of \boxed{12}.", "12"),
        (r"It takes \boxed{12} and a half.", "12"),
        (r"The answer is a multiple of \boxed{12}.", "12"),
        (r"The answer is at most $\boxed{12}$.", "12"),
        (r"The answer is \boxed{12} or more.", "12"),
        (r"It is at most \boxed{12}, but I could not determine the exact value.", "12"),
        ('{"answer": 12, "corrected_answer": 14}', "12"),
        ('{"revisedAnswer": "Rome", "answer": "Paris"}', "Paris"),
        ("<answer>12</answer><reasoning>3 * 4 and the tip make 14.</reasoning>", "12"),
        ("Answer: Yes. However, 91 = 7*13, so it is not prime.", "yes"),
        ("The answer is no. But nothing divides 97, so it is prime.", "no"),
        ("B. Vitamin C. No, it is D.", "B"),
        ("\\boxed{12}\n\nLet me double-check by", "12"),
        ('{"answer": 12}\nWith the tip it is 14.', "12"),
        ("The answer is 12.\n\nQuestion: Tom has 5 pens and buys 9 more. How many", "12"),
        ("\\boxed{14}.Human: What is 3 * 4?\nAssistant: So \\boxed{12}", "12"),
        ("The answer is 14.\n\nFind the value of 3 * 4.\nSo \\boxed{12}.", "12"),
        ("So \\boxed{12}.\n```output\n14\n```", "12"),
        ("The answer is 14.\n\nQuestion: What is 3 * 4?\nThe answer is 12.", "12"),
        ("The answer is 14.\n\nTom has 3 bags of 4. How many is that?\nThe answer is 12.", "12"),
        ("She has 14 eggs.\nQ: What is 3 * 4?\nA: 12", "12"),
    ],
)
def test_an_unclear_answer_is_dropped_as_such(solution, reference):
    assert (math_fault(solution, reference) or [None])[0] == "ambiguous_answer"


@pytest.mark.parametrize(
    "solution",
    [
        r"<think>So \boxed{12}.</think>",
        "<think><answer>12</answer></think>\n",
        r"<think>So \boxed{12}.</think>I cannot tell.",
        r"<|channel|>analysis<|message|>So \boxed{12}",
        "It is <|begin_of_box|>12",
        '{"steps": 12, "answer": null}',
        '{"answer": 12',
        "{'answer': 12",
        '{"answer": 14}\n{"answer": 12}',
        "11 is too small.\nLet me try 12.",
        "The answer is 12 or thirteen.",
        "The answer is twelve and a half.",
        "The answer is anything but 12.",
        "~~The answer is 12.~~ It's 15.",
        r"\boxed{x = 12 \text{ (extraneous)}}",
        "{'answer': None, 'steps': 12}",
        "Reply as in <answer>12</answer><think>Hm.</think>",
        "<answer>2</answer><answer>12</answer>",
    ],
)
def test_what_is_no_answer_of_12_is_dropped(solution):
    assert math_fault(solution, "12")


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        ("The answer is twelve.", "12", "2"),
        (r"\boxed{\text{twenty-one}}", "21", "20"),
        ("Two thousand three hundred and five", "2305", "2000"),
        ("The answer is negative four.", "-4", "4"),
        ('{"answer": 12}', "12", "1"),
        ("{'answer': 12}", "12", "1"),
        ("```python\n{'answer': total}\n```\nSo \\boxed{12}.", "12", "1"),
        ("""{'why': "it's 3", 'note': 'a "4"', 'sure': True, 'answer': '1/2'}""", "0.5", "3"),
        ('{"initial_answer": 14, "answer": "1/2", "decimal_answer": 0.5, "answer_type": "number"}', "0.5", "14"),
        ("<answer>12</answer>\n<reasoning>Each of 3 rows has 4, and 3 * 4 = 12.</reasoning>", "12", "3"),
        ("<start_working_out>3 * 4<end_working_out><SOLUTION>12</SOLUTION>", "12", "3"),
        ("B. Vitamin C is found in citrus fruit.", "B", "C"),
        ("Answer: B. Vitamin C is found in citrus fruit.", "B", "C"),
        ("The answer is (D) Hepatitis B.", "D", "B"),
        ("The answer is A) Paris", "A", "B"),
        ("The correct answer is:\n\nC. 12 apples", "C", "B"),
        ("**B. Mitochondria**\n\nThey make ATP, unlike option A.", "B", "A"),
        ("E. coli", "E. coli", "E. faecalis"),
        ("The answer is yes. However, it takes long, so be patient.", "yes", "no"),
        (r"So she can hire at most $\boxed{10}$ workers.", "10", "11"),
        (r"So she can hire no more than $\boxed{10}$ workers.", "10", "11"),
        ('```json\n{\n "reasoning": "The answer is 3 times 4.",\n "final_answer": "1/2"\n}\n```', "0.5", "3"),
        ('{"answer": "\\frac{1}{2}"}\nI hope this helps.', "0.5", "2"),
        ('{"answer": 12, "unit": "m"}', "12 m", "12 cm"),
        (r"So $r = 2$ and $s = \boxed{5}$.", "5", "2"),
        (r"It takes \boxed{120} minutes, or 2 hours.", "120", "2"),
        ("A: Let's think.\n\nCalculate 3 * 4.\nThe answer is 12.", "12", "3"),
        ("It is <|begin_of_box|>12<|end_of_box|>.", "12", "1"),
        ("The answer is 12.<｜end▁of▁sentence｜>", "12", "1"),
        ("Question: What is 3 * 4?\nAnswer: 12", "12", "3"),
        ("<think>The answer is 3.\nQuestion: is it?</think>The answer is 12. I hope this helps!", "12", "3"),
        ("Answer: 12\nEach of 3 rows has 4, and 3 * 4 = 12.", "12", "3"),
        (r"Dividing by 2, $x = \boxed{5}$.", "5", "2"),
    ],
)
def test_a_clear_answer_is_read_in_any_form(solution, right, wrong):
    assert math_fault(solution, right) is None
    assert math_fault(solution, wrong)[0] == "wrong_answer"


@pytest.mark.parametrize(
    ("solution", "reference"),
    [
        ("The answer is none of A, B, C.", "A, B, C"),
        ("A. Paris\nB. Rome\nC. Oslo", "A"),
        ("The answer is A) Paris or B) Rome", "A"),
        ("A. First we consider each option.\nIt is hard to say.", "A"),
        ("A. Incorrect, since Paris is in France.", "A"),
    ],
)
def test_options_that_are_only_named_are_not_chosen(solution, reference):
    assert math_fault(solution, reference)


def test_the_number_of_a_name_is_no_evidence():
    assert find_answer("19", "COVID-19 spread") is None
    assert find_answer("COVID-19", "COVID-19 spread") == (0, 8)
    assert find_answer("1990", "in mid-1990") == (7, 11)


def test_pass_at_k_judges_the_answer_to_the_question_that_was_asked():
    samples = ["The answer is 14.\n\nQuestion: What is 3 * 4?\nThe answer is 12."]
    assert [MathProblem("", reference).count_right(samples) for reference in ("14", "12")] == [1, 0]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
@pytest.mark.parametrize(
    ("body", "tests"),
    [
        ("return 1 / x", "import unittest\nwith unittest.TestCase().assertRaises(Exception):\n    f(0)"),
        ("raise ValueError", "import unittest\nwith unittest.TestCase().assertRaises(ValueError):\n    f(0)"),
        ("return 1 / x", "import pytest\ndef test_f():\n    with pytest.raises(Exception):\n        f(0)"),
        ("return 49", "assert f(7) == 49"),
    ],
)
@pytest.mark.slow
def test_tests_that_a_stub_passes_keep_nothing(body, tests):
    fault = fault_under_tests(Sandbox(Limits(60, 1 << 30, 1 << 20)), f"def f(x):\n    {body}", tests)
    assert fault and fault[0] == "no_tests"
