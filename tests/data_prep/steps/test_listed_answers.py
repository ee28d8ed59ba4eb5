"""Answers as datasets store them: in lists, chains, sets and systems, and inside names."""

import pytest

from data_prep.read.documents import Document
from data_prep.steps.transforms.flatten_chat import ChatRecord
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from recipes.schema.steps.transforms import FlattenChat
from recipes.schema.steps.verifiers import VerifyMath, VerifyQa
from tests.data_prep.applying import apply_step


def record(**fields):
    return Document(id="0", text="text", fields=fields, place="line 1")


def is_kept(step, **fields):
    [result] = apply_step([record(**fields)], step)
    return isinstance(result, Document)


@pytest.mark.parametrize("answer", [["$2$", "$3$"], ["2", None, "$3$", "2"], "$2$\n$3$"])
def test_every_listed_reference_counts(answer):
    assert is_kept(VerifyMath(), solution=r"So \boxed{3, 2}.", answer=answer)
    assert not is_kept(VerifyMath(), solution=r"So \boxed{3}.", answer=answer)


def test_every_listed_answer_must_be_in_the_evidence():
    context = "It lies in Oslo, in Norway."
    assert is_kept(VerifyQa(), context=context, answer=["Norway", "Oslo", "Oslo"])
    assert not is_kept(VerifyQa(), context=context, answer=["Oslo", "Sweden"])
    assert not is_kept(VerifyQa(), context=context, answer=[])


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\left[\frac{n^2}{4}\right]", [r"\lfloor n^2/4 \rfloor"], [r"\frac{n^2}{4}"]),
        ("[n/2]", [r"[\frac{n}{2}]"], ["n/2"]),
        (r"\left[\frac{n(n+1)}{2}\right]^2", [r"\frac{n^2(n+1)^2}{4}"], []),
        ("3 1 2", ["3, 1, 2"], ["1 2 3"]),
        ("(1 2 3)", [r"(1\ 2\ 3)"], ["(1 3 2)", "6"]),
        ("a=b=1", ["a = b = 1.0"], ["a=c=1", "a=1"]),
        ("1", ["a=b=1"], []),
        ("c", [], ["a=b=c"]),
        ("a<b<c", ["c>b>a"], ["a>b>c", r"c \ge b>a"]),
        (r"1<x \le 3", [r"3 \geq x>1"], [r"3>x \ge 1"]),
        (r"\{x \mid x>1\}", [r"\{x|x>1\}", r"(1,+\infty)"], [r"\{x|x \ge 1\}", r"\{x \in Z|x>1\}", "1"]),
        ("(-1,2)", [r"\{x \mid -1<x<2\}"], [r"\{x \mid -1<x \le 2\}", r"\{y \mid -1<x<2\}"]),
        (
            r"\left\{\begin{array}{l}{x=1}\\{y=2}\end{array}\right.",
            [r"\begin{cases}x=1\\y=2\end{cases}", "y=2, x=1"],
            [r"\begin{cases}x=2\\y=1\end{cases}", "2"],
        ),
        ("BD", ["B, D", r"\text{D and B}"], ["B", "B, C", "B, C, D", "B or D"]),
        ("D", [r"\textbf{(D) }D"], [r"\textbf{(B) }B"]),
        ("np.sqrt(2)", [r"\sqrt{2}"], ["2"]),
        ("np.log(2)", [r"\ln 2"], [r"\log_{10} 2"]),
        (r"n \equiv 2 \pmod{5}", [r"n \equiv 2 \pmod 5"], [r"n \equiv 2 \pmod 7"]),
        (
            r"\frac{\pi}{3}+k\pi\ (k\in Z)",
            [r"k\pi+\frac{\pi}{3}, k\in\mathbb{Z}"],
            [r"2k\pi+\frac{\pi}{3}, k\in\mathbb{Z}", r"k\pi+\frac{\pi}{3}, k\in\mathbb{N}"],
        ),
    ],
)
def test_forms_of_an_answer(reference, right, wrong):
    assert [answer for answer in right + wrong if not math_fault(rf"\boxed{{{answer}}}", reference)] == right


def test_the_stock_phrase_of_zero_shot_prompts():
    assert not math_fault("So 5+7=12. Therefore, the answer (arabic numerals) is 12.", "12")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("CO", "Both CO2 and CO", "It emits CO2."),
        ("H2O", "It is H2O.", "It is H2O2."),
        ("N1", "The N1 road", "The H1N1 virus"),
        ("3", "It costs USD3.", "An MP3 file"),
        ("5", "It is 5km away.", "A 5G phone"),
        ("Smith", "So says Smith.[12]", "So says Smith12."),
        ("3.5", "It is 3 @.@ 5 long", "It is 3 @.@ 55 long"),
        ("5", "It is 5 long", "It is 3 @.@ 5 long"),
        ("1,000", "Of 1 @,@ 000 men", "Of 21 @,@ 000 men"),
        ("서울", "수도는 서울이다.", "그는 서울대학교에 간다."),
        ("1945년", "전쟁은 1945년에 끝났다", "그는 1945년생 사람"),
    ],
)
def test_an_answer_is_whole_in_its_evidence(answer, right, wrong):
    assert find_answer(answer, right)
    assert not find_answer(answer, wrong)


@pytest.mark.parametrize(
    ("pairs", "text"),
    [
        ([["Name a role.", "Which?"], ["user", "Noted."]], "Name a role.\n\nWhich?\n\nuser\n\nNoted."),
        ([["user", "Hi"], ["model", "Hello"]], "Hi\n\nHello"),
    ],
)
def test_a_prompt_that_is_named_like_a_role_stays(pairs, text):
    assert ChatRecord(record(messages=pairs), FlattenChat()).text() == text
