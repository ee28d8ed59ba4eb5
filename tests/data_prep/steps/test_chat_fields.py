"""Fields beside a chat's messages that hide a part of it: nested ones, and ones that quote the messages."""

import json

import pytest

from data_prep.read.documents import Document
from data_prep.steps.transforms.flatten_chat import ChatRecord
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import FlattenChat

MESSAGES = [{"role": "user", "content": "What is 6 x 7?"}, {"role": "assistant", "content": "42"}]
CHAT = "What is 6 x 7?\n\n42"
TOOLS = [{"name": "multiply", "description": "Multiplies"}]
PROSE = "I should recall the table of sevens and then go along it one step at a time."


def text_of(fields, **settings):
    document = Document(id="0", text="", fields={"messages": MESSAGES, **fields}, place="line 1")
    return ChatRecord(document, FlattenChat(**settings)).text()


@pytest.mark.parametrize("store", [dict, json.dumps])
@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_tools_inside_another_field_open_the_text(store, tools):
    fields = {"metadata": store({"tools": tools, "split": "train"})}
    assert text_of(fields) == f"{json.dumps(TOOLS)}\n\n{CHAT}"
    assert text_of(fields, ignore=["metadata"]) == text_of(fields, system=False) == CHAT
    assert text_of(fields | {"tools": TOOLS}) == text_of(fields)


@pytest.mark.parametrize("store", [dict, json.dumps])
@pytest.mark.parametrize("key", ["system", "system_message", "reasoning"])
def test_a_short_part_inside_another_field_is_refused(store, key):
    with pytest.raises(MidtrainError, match=r"'extra'.*Be brief"):
        text_of({"extra": store({key: "Be brief."})})


@pytest.mark.parametrize(
    "fields",
    [
        {"cot": "What is 6 x 7? Six sevens make 42."},
        {"notes": f"What is 6 x 7? {PROSE} So 42."},
        {"text": f"<|user|>What is 6 x 7?<|assistant|><think>{PROSE}</think>42"},
    ],
)
def test_reasoning_that_quotes_the_messages_is_refused(fields):
    with pytest.raises(MidtrainError, match="beside the messages"):
        text_of(fields)


def test_a_rendering_may_open_with_its_templates_own_words():
    assert text_of({"text": f"<|system|>{PROSE}<|user|>What is 6 x 7?<|assistant|>42<|end|>"}) == CHAT


@pytest.mark.parametrize(
    "fields",
    [
        {"code": "import os"},
        {"starter": "def f(x):"},
        {"db": "CREATE TABLE t (a int);"},
        {"options": ["red", "blue"]},
        {"test_list": ["assert f"]},
        {"table": {"rows": [["Oslo", 3]]}},
        {"files": {"a.py": "import b"}},
        {"endings": ["he ran home", "he sat down"]},
        {"tip": "Count from zero."},
        {"given": "x^2 = 9"},
        {"extra": json.dumps({"before": "a[0] += 1"})},
        {"材料": "小明有三个苹果。"},
    ],
)
def test_short_content_beside_the_messages_is_refused(fields):
    with pytest.raises(MidtrainError, match="beside the messages"):
        text_of(fields)
    assert text_of(fields, ignore=list(fields)) == CHAT


def test_short_code_can_be_kept():
    assert text_of({"code": "print(a[3])"}, keep=["code"]) == f"{CHAT}\n\nprint(a[3])"


def test_labels_beside_the_messages_are_left_out():
    labels = {
        "area": "Counting & Probability",
        "language_code": "en",
        "link": "https://example.org/a?b=1",
        "source": "forum [2019]; cleaned",
        "ground_truth": "x = 42",
        "scores": [0.5, 1e-7],
        "header": {"user-agent": "Mozilla/5.0 (X11; Linux)"},
    }
    assert text_of(labels) == CHAT


@pytest.mark.parametrize(
    ("system", "role", "first", "is_repeated"),
    [
        ("Yes", "user", "Yes, go on.", False),
        ("Yes", "user", "Yes", False),
        ("Talk like a cat", "user", "Talk like a caterer would.", False),
        ("Yes", "system", "Yes", True),
        ("Be brief.", "user", "Be brief.\n\nGo on.", True),
        ("You are a helpful assistant.", "user", "You are a helpful assistant. Go on.", True),
    ],
)
def test_a_system_prompt_is_left_out_only_if_a_message_repeats_it(system, role, first, is_repeated):
    text = text_of({"system": system, "messages": [{"role": role, "content": first}, *MESSAGES]})
    assert text == (f"{first}\n\n{CHAT}" if is_repeated else f"{system}\n\n{first}\n\n{CHAT}")
