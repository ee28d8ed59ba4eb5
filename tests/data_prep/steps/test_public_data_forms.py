"""Answers and chats as public data sets write them."""

import pytest

from data_prep.answers.finding import final_answer
from data_prep.read.documents import Document
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import FlattenChat, RenderQa
from tests.data_prep.applying import apply_step


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        (r"So $\boxed{3}/4$.", "$3/4$"),
        (r"So $\frac{\boxed{3}}{4}$.", r"$\frac{3}{4}$"),
        (r"So $\dfrac{1}{\boxed{3}}$.", r"$\dfrac{1}{3}$"),
        (r"So $3/\boxed{4}$.", "$3/4$"),
        (r"So $\sqrt{\boxed{5}}$.", r"$\sqrt{5}$"),
        (r"So $\boxed{5}^2$.", "$5^2$"),
        ("The answer is:\n- 3", "3"),
        ("The answer is:\n\\[x = 3\\]\nand\n\\[x = 4\\]", r"\[x = 3\], \[x = 4\]"),
        (r"<|begin_of_thought|>\boxed{3}<|end_of_thought|><|begin_of_solution|>\boxed{4}<|end_of_solution|>", "$4$"),
        (r"<|begin_of_thought|>I think \boxed{3} and then let me", None),
        (r"[THINK]I think \boxed{3} and then let me", None),
    ],
)
def test_the_whole_answer_is_found(solution, answer):
    assert final_answer(solution) == answer


def applied(step, **fields):
    return next(iter(apply_step([Document("1", "line 1", "", fields)], step)))


def chat(reply, **keys):
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply, **keys}]


def test_a_redacted_reply_is_dropped():
    assert applied(FlattenChat(), messages=chat("[REMOVED]")).reason == "redacted"


def test_a_redacted_answer_is_dropped():
    assert applied(RenderQa(), question="Why?", answer="[REMOVED]").reason == "redacted"


def test_earlier_turns_beside_the_messages_are_not_lost():
    with pytest.raises(MidtrainError, match="'history'"):
        applied(FlattenChat(), messages=chat("Hello"), history=[["Who?", "Me."]])


def test_chatglms_call_keeps_its_tools_name():
    call = "```python\ntool_call(city='Oslo')\n```"
    assert applied(FlattenChat(), messages=chat(call, metadata="weather")).text == f"Hi\n\nweather\n{call}"
