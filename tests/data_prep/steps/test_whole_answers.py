"""A verifier reads all of an answer: each variable, part and digit, and each verdict that its tests print."""

import json
from types import SimpleNamespace

import pytest

from data_prep.read.documents import Document
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from recipes.schema.steps.verifiers import VerifyCode
from tests.data_prep.applying import apply_step

RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a * b\n"
BOTH_PASS = "assert add(2, 2) == 4\n"
SENTINELS = ("<|fim_middle|>", "<|fim_prefix|>", "<|fim_suffix|>")


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\frac12 mv^2", [r"\frac{mv^2}{2}"], [r"\frac12", r"\frac12 mv"]),
        (r"\frac{1}{3} mL^2", ["mL^2/3"], [r"\frac13"]),
        (r"\frac{1}{2}at^2", ["0.5 a t^2"], [r"\frac12"]),
        (r"\frac{3}{2} mg", ["3 g m/2"], ["1.5"]),
        (r"\frac{1}{2} g", ["g/2"], ["0.5"]),
        (r"2\pi hr", [r"2\pi r h"], [r"2\pi"]),
        ("v + at", ["v + t a"], ["v"]),
        ("2bc", ["2 c b"], ["2"]),
        (r"\frac{1}{2} mgy", ["m g y/2"], ["0.5"]),
        (r"16\pi cm^2", [r"16\pi", r"16\pi \text{ cm}^2"], ["16"]),
        (r"\Delta", ["Δ"], [r"\delta"]),
        (r"\Omega", ["Ω"], [r"\omega"]),
        ("v_A", ["v_{A}"], ["v_a"]),
        ("3.10.1", [r"\text{3.10.1}"], ["3.1.1", "0.31"]),
        ("10.0.0.1", [], ["10.0.0.2", "0"]),
        ("①③", ["①、③", "1, 3", r"\textcircled{1}\textcircled{3}"], ["13", "3", "③①", "①②"]),
        ("y''", [], ["y'"]),
        ("1_000", ["1000"], ["1"]),
        ("5㎡", [r"5 \text{ m}^2"], ["10m"]),
        ("7th", ["7"], ["8"]),
        ("(a) 4 (c) 9", ["(c) 9, (a) 4"], ["(a) 9 (c) 4", "(a) 4 (b) 9"]),
        ("❶❷", ["①②"], ["12"]),
        ("2ˣ", ["2^x"], ["2x"]),
        (
            r"(-\infty, 1) \cup (3, +\infty)",
            [r"x<1 \text{ or } x>3", r"3 < x \text{ or } 1 > x", r"\{x \mid x<1 \text{或} x>3\}"],
            [r"x<1 \text{ and } x>3", r"x \le 1 \text{ or } x>3", r"x>1 \text{ or } x<3", r"x<1 \text{ or } y>3"],
        ),
        (r"[0, \frac12) \cup \{2\}", [r"0 \le x < 0.5 \text{ or } x = 2"], [r"0 < x \le 0.5 \text{ or } x = 2"]),
        (
            "(a) 1 (b) 2",
            ["1, 2", r"\text{(a) } 1, \text{(b) } 2", "(b) 2; (a) 1"],
            ["2, 1", "(a) 2 (b) 1", "2", "2ab", "1, 2, 3"],
        ),
        ("(1) (3, 4) (2) 5", ["(3, 4), 5"], ["(4, 3), 5"]),
    ],
)
def test_nothing_of_a_formula_is_passed_over(reference, right, wrong):
    assert [given for given in right + wrong if not math_fault(rf"So $\boxed{{{given}}}$.", reference)] == right
    assert [other for other in right + wrong if not math_fault(rf"\boxed{{{reference}}}", f"${other}$")] == right


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (r"So $x = 2 + \boxed{3}$.", "5", "3"),
        (r"So $\boxed{3} - \sqrt{2}$.", r"3 - \sqrt2", "3"),
        (r"So $2^{\boxed{10}}$.", "1024", "10"),
        (r"So $2^\boxed{10}$.", "1024", "10"),
        (r"So $\frac{1 + \boxed{3}}{\sqrt{2}}$.", r"2\sqrt2", "3"),
        (r"So $\frac{\boxed{1}}{\boxed{2}}$.", "0.5", "1, 2"),
        (r"So $2\boxed{x + 1}$.", "2x + 2", "x + 1"),
        (r"So $\ln \boxed{2}$.", r"\ln 2", "2"),
        (r"So $\boxed{5}!$.", "120", "5"),
        (r"So $\boxed{\frac12} mv^2$.", "mv^2/2", "0.5"),
        (r"It is at $\left(\boxed{3}, 4\right)$.", "(3, 4)", "3"),
        (r"So $\boxed{-3}^2$.", "9", "-3"),
        (r"So x - \boxed{3} in all.", "-3 + x", "3"),
        (r"So \(\boxed{3}\)/4.", "0.75", "3"),
        (r"So $\pm\boxed{3}$.", "3, -3", "3"),
        (r"So $\boxed{25}\frac{\text{miles}}{\text{day}}$.", "25", "26"),
        (r"So $\boxed{5}$. Or else, $(a + b) = \boxed{5}$.", "5", "(5, 5)"),
        ("\\[\n2 +\n\\boxed{3}\n\\]", "5", "3"),
        (r"So $\begin{pmatrix} \boxed{1} & 2 \end{pmatrix}$.", r"\begin{pmatrix} 1 & 2 \end{pmatrix}", "1"),
        (r"So $x \ne \boxed{3}$.", r"x \neq 3", "3"),
        (r"So $\boxed{2}\,\mathrm{i}$.", "2i", "2"),
        (r"It is negative $\boxed{5}$.", "-5", "5"),
        (r"It is $\boxed{5}$ squared.", "25", "5"),
        ("(2) \\boxed{4}\n\n(1) \\boxed{9}", "(1) 9 (2) 4", "(1) 4 (2) 9"),
        ("The answers are:\n(b) 4\n(a) 9", "(a) 9 (b) 4", "(a) 4 (b) 9"),
        (r"It is \boxed{5}!", "5", "120"),
        (r"1. **\boxed{5}** (12 - 7)", "5", "25"),
        (r"Result - $\boxed{5}$ - as above.", "5", "-5"),
        (r"$2 + 3 \Rightarrow \boxed{5}. \quad \blacksquare$", "5", "7"),
        ("(a) \\boxed{2}\n\n(b) \\boxed{2}", "(a) 2\n(b) 2", "2"),
        ("(b) \\boxed{1}\n\n(a) \\boxed{2}", "(a) 2 (b) 1", "(a) 1 (b) 2"),
    ],
)
def test_a_box_stands_for_its_whole_expression(solution, right, wrong):
    assert not math_fault(solution, right)
    assert math_fault(solution, wrong)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("two", "two three-room flats", ["two hundred men", "two and a half", "forty two", "one hundred and two"]),
        ("one", "one second later", ["one third", "one-half", "minus one", "one point five", "one dozen"]),
        ("twenty", "twenty men", ["the twenty-first", "nineteen twenty", "twenty thousand"]),
        ("two hundred", "one hundred and two hundred", ["two hundred and six", "two hundred thousand"]),
        ("million", "a million", ["5 million", "half a million"]),
        ("3", "3 halls", ["3 dozen", "3 and a half", "3千人", "3 fifths", "minus 3", "3k men", "1万3千"]),
        ("二", "有二人", ["十二个人", "二十", "三分之二"]),
        ("三百", "约三百人", ["三百万人", "一千三百", "三百零五"]),
    ],
)
def test_a_part_of_a_spelled_number_is_not_evidence(answer, right, wrong):
    assert [evidence for evidence in (right, *wrong) if find_answer(answer, evidence)] == [right]


def reasons(codes, tests=None, special_tokens=()):
    documents = [Document("0", "line 1", code, {"tests": tests}) for code in codes]
    tokenizer = SimpleNamespace(file=SimpleNamespace(special_tokens=special_tokens))
    step = VerifyCode(tests="{tests}", time="60s") if tests else VerifyCode()
    return [getattr(item, "reason", None) for item in apply_step(documents, step, tokenizer)]


@pytest.mark.parametrize(
    "tests",
    [
        BOTH_PASS + "for a, b, c in [(1, 2, 3)]:\n    print(f'{a}+{b}: {add(a, b) == c}')",
        BOTH_PASS + "print('%s, %s' % (1, abs(add(1, 2) - 3) < 1e-9), 'done')",
        BOTH_PASS + "same = add(1, 2) == 3\nline = 'same: {}'.format(same)\nprint(line)",
        BOTH_PASS + "def show(name, holds):\n    print(name + str(holds))\nshow('sum', add(1, 2) == 3)",
        BOTH_PASS + "print('yes' if add(1, 2) == 3 else 'no')",
        BOTH_PASS + "print(f'differs: {add(1, 2) != 3}', 'odd' if add(2, 2) % 2 == 1 else 'even')",
        BOTH_PASS + "if add(1, 2) != 3:\n    print('expected 3')",
        BOTH_PASS + "seen = {}\nseen['a'] = [add(1, 2) == 3]\nfor name, same in seen.items():\n    print(name, same)",
        json.dumps([BOTH_PASS, "assert add(1, 2) == 3"]),
        BOTH_PASS + str(["assert add(1, 2) == 3"]),
        f"Run these:\n```python\n{BOTH_PASS}```\n```bash\npytest -q\n```\nassert add(1, 2) == 3",
    ],
)
def test_a_printed_or_wrapped_check_counts(tests):
    assert reasons([RIGHT, WRONG], tests) == [None, "tests"]


def test_infilled_code_is_checked_in_its_own_order():
    infilled = "<|fim_prefix|>def f(x):\n    <|fim_suffix|> + 1\n<|fim_middle|>"
    codes = [infilled + middle for middle in ("return x", "return y", "return (x")]
    assert reasons(codes, special_tokens=SENTINELS) == [None, "lint", "syntax"]
    assert reasons(codes[:1]) == ["syntax"]
