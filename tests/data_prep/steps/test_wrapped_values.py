"""What only wraps a value stays out of the text: an object around a message, and a column of the JSON type."""

import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from data_prep.read.documents import Document, read_documents
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import FlattenChat
from tests.data_prep.applying import apply_step

PROMPT = {"role": "user", "content": "Go"}
ANSWER = '  "é"\n  x'
REPLY = {"role": "assistant", "reasoning_content": "Think", "content": ANSWER}
THINKING = [{"type": "thinking", "thinking": "Think"}, {"type": "text", "text": ANSWER}]
RESPONSES = {
    "message": REPLY,
    "openai_chat": {"id": "1", "choices": [{"index": 0, "message": REPLY}], "usage": {"total_tokens": 3}},
    "openai_responses": {
        "object": "response",
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Think"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
        ],
    },
    "openai_completion": {"object": "text_completion", "choices": [{"text": f"Think\n\n{ANSWER}"}]},
    "gemini": {
        "candidates": [{"content": {"role": "model", "parts": [{"text": "Think", "thought": True}, {"text": ANSWER}]}}]
    },
    "ollama": {"model": "m", "message": REPLY, "done": True},
    "bedrock": {"output": {"message": {"role": "assistant", "content": THINKING}}, "usage": {"totalTokens": 3}},
}
ENVELOPES = RESPONSES | {
    "no_role": {"reasoning": "Think", "content": ANSWER},
    "apertus": {"text": "", "blocks": [{"type": "thoughts", "text": "Think"}, {"type": "response", "text": ANSWER}]},
}


def flattened(messages, **beside):
    document = Document("a", "chats.jsonl, line 1", "", {"messages": messages, **beside})
    return next(apply_step([document], FlattenChat())).text


@pytest.mark.parametrize("name", ENVELOPES)
def test_a_wrapped_reply_is_read_wherever_it_stands(name):
    envelope = ENVELOPES[name]
    text = f"Go\n\nThink\n\n{ANSWER}"
    assert flattened([PROMPT, {"role": "assistant", "content": envelope}]) == text
    assert flattened([{"type": "user", "message": PROMPT}, {"type": "assistant", "message": envelope}]) == text
    assert flattened([PROMPT], response=envelope) == text


@pytest.mark.parametrize("response", [*RESPONSES.values(), [REPLY]])
def test_a_reply_field_of_json_text_is_read_unless_the_prompt_asks_for_json(response):
    written = json.dumps(response, ensure_ascii=False)
    assert flattened([PROMPT], response=written) == f"Go\n\nThink\n\n{ANSWER}"
    assert flattened([{"role": "user", "content": "As JSON"}], response=written) == f"As JSON\n\n{written}"


def test_chatgpt_export():
    def message(role, content_type, recipient="all", **content):
        return {"author": {"role": role}, "recipient": recipient, "content": {"content_type": content_type, **content}}

    messages = [
        message("user", "multimodal_text", parts=["Go"]),
        message("assistant", "thoughts", thoughts=[{"summary": "Plan", "content": "Think"}]),
        message("assistant", "code", "python", language="python", text='print("4")'),
        message("tool", "execution_output", text="4"),
        message("assistant", "text", parts=["Four"]),
    ]
    assert flattened(messages) == 'Go\n\nPlan\n\nThink\n\npython(print("4"))\n\n4\n\nFour'
    messages[0]["content"]["parts"].append({"content_type": "image_asset_pointer", "asset_pointer": "file-1"})
    with pytest.raises(MidtrainError, match="asset_pointer"):
        flattened(messages)


def test_apertus_tools_calls_and_results():
    blocks = [
        {"type": "tool_calls", "calls": [{"name": "f", "arguments": '{"a": 1}'}], "outputs": []},
        {"type": "tool_outputs", "calls": [], "outputs": [{"name": "f", "output": "4"}]},
        {"type": "response", "text": "Four"},
    ]
    messages = [
        {"role": "developer", "content": {"tools": '[{"name": "f"}]', "formatted_tools": "f()", "has_thinking": False}},
        {"role": "user", "content": {"parts": [{"type": "text", "text": "Go"}], "blocks": [], "has_thinking": False}},
        {"role": "assistant", "content": {"blocks": blocks}},
    ]
    assert flattened(messages) == '[{"name": "f"}]\n\nGo\n\nf({"a": 1})\n\n4\n\nFour'


@pytest.mark.parametrize(
    "data",
    [
        {"role": "engineer", "summary": "Builds things"},
        {"name": "a.txt", "content": "Hi"},
        {"reasoning": "Add", "answer": 4},
        {"question": "Which?", "choices": [{"message": "Hi"}]},
        {"blocks": [{"type": "section", "text": "Hi"}]},
        {"content_type": "text/html", "content": "Hi"},
    ],
)
def test_a_structured_answer_stays_json(data):
    assert flattened([PROMPT, {"role": "assistant", "content": data}]) == f"Go\n\n{json.dumps(data)}"


def test_a_message_that_a_tool_returns_stays_json():
    assert flattened([PROMPT, {"role": "tool", "content": PROMPT}]) == f"Go\n\n{json.dumps(PROMPT)}"


def test_several_replies_are_refused():
    with pytest.raises(MidtrainError, match="2 replies"):
        flattened([PROMPT], response={"choices": [{"message": REPLY}] * 2})


def json_column(*values):
    return pyarrow.array([json.dumps(value) for value in values], pyarrow.json_())


def write_table(path, **columns):
    if path.suffix == ".parquet":
        # Other writers than Arrow leave only Parquet's own type.
        pyarrow.parquet.write_table(pyarrow.table(columns), path, store_schema=False)
    else:
        pyarrow.feather.write_feather(pyarrow.table(columns), path)
    return [str(path)]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_json_column_gives_the_text_of_its_values(tmp_path, name):
    files = write_table(
        tmp_path / name, text=json_column(ANSWER, ["a", "b"], 42.0, None), meta=json_column(*[{"title": "T"}] * 4)
    )
    texts = [document.text for document in read_documents(files, "{meta.title}:{text}")]
    assert texts == [f"T:{ANSWER}", "T:a\nb", "T:42"]


def test_a_json_column_inside_messages_keeps_null_keys_and_floats(tmp_path):
    contents = json_column(ANSWER, [{"type": "tool_use", "name": "f", "input": {"a": 2.0, "b": None}}])
    messages = pyarrow.StructArray.from_arrays([pyarrow.array(["user", "assistant"]), contents], ["role", "content"])
    files = write_table(tmp_path / "a.parquet", id=["a"], messages=pyarrow.ListArray.from_arrays([0, 2], messages))
    (document,) = apply_step(read_documents(files, "{id}"), FlattenChat())
    assert document.text == ANSWER + '\n\nf({"a": 2.0, "b": null})'


def test_a_malformed_json_cell_is_an_error_only_where_it_is_used(tmp_path):
    files = write_table(tmp_path / "a.parquet", text=["Hi"], meta=pyarrow.array(["{"], pyarrow.json_()))
    assert [document.text for document in read_documents(files, "{text}")] == ["Hi"]
    with pytest.raises(MidtrainError, match="malformed"):
        list(read_documents(files, "{meta}"))
