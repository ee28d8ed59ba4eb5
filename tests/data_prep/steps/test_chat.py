import json

import pyarrow
import pyarrow.parquet
import pytest

from data_prep.read.documents import Document, read_documents
from midtrain_common.errors import MidtrainError
from recipes.schema.steps.transforms import FlattenChat
from tests.data_prep.applying import apply_step
from tests.support.shared import DATA, needs_data

ARGUMENTS = {"a": 6, "b": "七"}
ESCAPED = json.dumps(ARGUMENTS)
CALL = 'multiply({"a": 6, "b": "七"})'
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "multiply", "arguments": ESCAPED}}
FORMATS = {
    "openai_chat": [
        {"role": "assistant", "reasoning": "Think", "reasoning_content": "Think", "tool_calls": [TOOL_CALL]},
        {"role": "tool", "tool_call_id": "1", "name": "multiply", "content": "42"},
    ],
    "openai_responses": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Think"}], "encrypted_content": "gAAA"},
        {"type": "function_call", "call_id": "1", "name": "multiply", "arguments": ESCAPED, "status": "completed"},
        {"type": "function_call_output", "call_id": "1", "output": "42"},
    ],
    "anthropic": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Think", "signature": "EqQB"},
                {"type": "redacted_thinking", "data": "EmwK"},
                {"type": "tool_use", "id": "1", "name": "multiply", "input": ARGUMENTS},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "42"}]}],
        },
    ],
    "gemini": [
        {
            "role": "model",
            "parts": [{"text": "Think", "thought": True}, {"functionCall": {"name": "multiply", "args": ARGUMENTS}}],
        },
        {"role": "function", "parts": [{"functionResponse": {"name": "multiply", "response": 42}}]},
    ],
    "bedrock": [
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "Think", "signature": "EqQB"}}},
                {"toolUse": {"toolUseId": "1", "name": "multiply", "input": ARGUMENTS}},
            ],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"json": 42}]}}]},
    ],
    "vercel": [
        {
            "role": "assistant",
            "content": [
                {"type": "reasoning", "text": "Think"},
                {"type": "tool-call", "toolCallId": "1", "toolName": "multiply", "input": ARGUMENTS},
            ],
        },
        {"role": "tool", "content": [{"type": "tool-result", "toolCallId": "1", "toolName": "multiply", "result": 42}]},
    ],
    "sharegpt": [
        {"from": "gpt", "value": "Think", "weight": 1},
        {"from": "function_call", "value": json.dumps({"name": "multiply", "arguments": ARGUMENTS})},
        {"from": "observation", "value": "42"},
    ],
    "dolci": [
        {"role": "assistant", "content": "Think", "function_calls": CALL, "functions": None},
        {"role": "environment", "content": "42", "function_calls": None, "functions": None},
    ],
    "harmony": [
        {"role": "assistant", "channel": "analysis", "content": [{"type": "text", "text": "Think"}]},
        {"role": "assistant", "recipient": "functions.multiply", "content_type": "json", "content": ESCAPED},
        {"author": {"role": "tool", "name": "functions.multiply"}, "recipient": "assistant", "content": "42"},
    ],
    "calls_as_text": [
        {"Role": "assistant", "Thinking": "Think", "content": float("nan"), "tool_calls": json.dumps([TOOL_CALL])},
        {"role": "tool", "content": json.dumps([{"type": "text", "text": "42"}])},
    ],
}


def flattened(messages, beside=None, **settings):
    document = Document("a", "chats.jsonl, line 1", "", {"messages": messages, **(beside or {})})
    return next(apply_step([document], FlattenChat(**settings))).text


@pytest.mark.parametrize("stored", [list, json.dumps, lambda messages: list(map(json.dumps, messages))])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_text(name, stored):
    assert flattened(stored(FORMATS[name])) == f"Think\n\n{CALL}\n\n42"


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"role": "tool", "content": {"type": "product", "result": 42}}, '{"type": "product", "result": 42}'),
        ({"role": "tool", "tool_call_id": "1", "content": None}, "null"),
        ({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": None}]}, "null"),
        ({"role": "tool", "content": None, "output": "42"}, "42"),
        ({"role": "tool", "content": None, "stdout": "42"}, "42"),
        ({"role": "tool", "content": [{"name": "a", "text": None}]}, '[{"name": "a", "text": null}]'),
        ({"role": "tool", "content": []}, "[]"),
        ({"role": "tool", "content": r'{"a":1.10,"b":"\u00e9\\u00e9"}'}, r'{"a":1.10,"b":"é\\u00e9"}'),
        ({"role": "tool", "content": r'"\ud83d"'}, '"\ufffd"'),
        ({"role": "assistant", "content": [{"type": "text", "value": "It is 42"}]}, "It is 42"),
        ({"role": "assistant", "content": [{"type": "text", "text": {"value": "Hi", "annotations": []}}]}, "Hi"),
        ({"role": "assistant", "content": [{"type": "poem", "text": "a\nb"}]}, "a\nb"),
        ({"role": "assistant", "content": {"name": "Ann", "text": "Hi"}}, '{"name": "Ann", "text": "Hi"}'),
        ({"role": "assistant", "content": None, "refusal": "No."}, "No."),
        ({"role": "assistant", "content": 0}, "0"),
        ({"role": "system", "content": "Help.", "functions": '[{"name": "f"}]'}, 'Help.\n\n[{"name": "f"}]'),
        ({"from": "gpt", "value": r'<tool_call>{"a": "\u00e9"}</tool_call>'}, '<tool_call>{"a": "é"}</tool_call>'),
        ({"type": "mcp_call", "name": "f", "arguments": "{}", "output": "done"}, "f({})\n\ndone"),
        ({"role": "model", "parts": [{"executableCode": {"language": "PYTHON", "code": "f()"}}]}, "f()"),
        ({"tool_calls": [{"name": "f", "args": {"a": None, "b": " [INST] "}}]}, 'f({"a": null, "b": " [INST] "})'),
        ({"from": "human", "value": "<|im_start|>user\n  Hi <|im_end|>\n"}, "  Hi "),
        ({"role": "function_call", "name": "greet", "content": '{"name": "Ann"}'}, 'greet({"name": "Ann"})'),
        ({"role": "function_call", "name": "find", "content": {"id": 5}}, 'find({"id": 5})'),
        ({"role": "function_call", "name": "f", "content": {"name": "f", "arguments": {}}}, "f({})"),
        ({"role": "assistant", "content": "Hi", "function_call": "None"}, "Hi"),
    ],
)
def test_parts_and_values_are_kept(message, text):
    assert flattened([message]) == text


@pytest.mark.parametrize(
    "text",
    [
        "    return 1\n",
        'eos = "<|endoftext|>"',
        "The last token is <|im_end|>",
        "[INST] and [/INST] are Llama's, like <<SYS>>",
        "<|im_start|>user\nHi<|im_end|>",
        r'{"é is written": "\u00e9"}',
        "[1, 2]",
        '[{"type": "text", "id": "email"}]',
        '[{"type": "text", "name": "city", "value": "Oslo"}]',
    ],
)
def test_an_answer_arrives_as_it_was_written(text):
    assert flattened([{"role": "assistant", "content": text}]) == text


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ({"scratchpad": "six sevens"}, "scratchpad"),
        ({"answer": 42}, "answer"),
        ({"metadata": {"reasoning": "six sevens"}}, "metadata"),
        ({"parts": [{"type": "text", "text": "", "note": "six sevens"}]}, "note"),
        ({"parts": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, "image_url"),
        ({"parts": [{"inlineData": {"data": "iVBO"}}]}, "inline_data"),
        ({"tool_calls": [{"payload": "six sevens"}]}, "payload"),
    ],
)
def test_what_is_not_understood_is_refused_until_it_is_ignored(extra, name):
    messages = [{"role": "assistant", "content": "Hi", **extra}]
    with pytest.raises(MidtrainError, match=f"chats.jsonl, line 1: .*'{name}'"):
        flattened(messages)
    assert flattened(messages, ignore=name) == "Hi"


def test_a_key_of_ones_own_can_be_kept():
    assert flattened([{"role": "user", "content": "Hi", "footNote": "there"}], keep="footNote") == "Hi\n\nthere"


def test_the_system_prompt_and_tools_beside_the_messages_stand_once():
    beside = {"system": "Help.", "tools": [{"description": "Adds"}]}
    ask = {"role": "user", "content": "Hi"}
    assert flattened([ask], beside) == 'Help.\n\n[{"description": "Adds"}]\n\nHi'
    assert flattened([{"role": "system", "content": "Help. f: Adds"}, ask], beside) == "Help. f: Adds\n\nHi"
    assert flattened([{"role": "developer", "content": "Be brief."}, ask], beside, system=False) == "Hi"


def test_a_user_who_says_what_a_tool_does_has_not_listed_it():
    ask = {"role": "user", "content": "Get the weather in Oslo"}
    tools = [{"description": "Get the weather"}]
    assert flattened([ask], {"tools": tools}) == f"{json.dumps(tools)}\n\nGet the weather in Oslo"


@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_the_system_prompt_and_tools_may_be_arguments_of_the_chat_template(stored):
    arguments = {"custom_instructions": "Help.", "xml_tools": ['{"name": "f"}'], "python_tools": [], "thinks": True}
    text = flattened([{"role": "user", "content": "Hi"}], {"chat_template_kwargs": stored(arguments)})
    assert text == 'Help.\n\n{"name": "f"}\n\nHi'


def test_messages_stored_by_column():
    assert flattened({"role": ["user", "assistant"], "content": ["A", "B"]}) == "A\n\nB"


def texts_of_file(path, template):
    return [one.text for one in apply_step(read_documents([str(path)], template), FlattenChat())]


def test_nothing_of_parquet_leaks_in(tmp_path):
    calls = [{"name": "f", "args": {"city": "Oslo"}}, {"name": "g", "args": {"days": 3}}]
    calls.append({"name": "g", "args": {"days": 0.5}})
    rows = [{"id": "a", "messages": [{"content": b"Hi"}, {"tool_calls": [call]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "structs.parquet")
    assert texts_of_file(tmp_path / "structs.parquet", "{id}") == [
        f"Hi\n\n{call['name']}({json.dumps(call['args'])})" for call in calls
    ]
    calls[0]["args"]["unit"] = None
    message = pyarrow.struct({"name": pyarrow.string(), "args": pyarrow.map_(pyarrow.string(), pyarrow.string())})
    schema = pyarrow.schema({"id": pyarrow.string(), "messages": pyarrow.list_(message)})
    table = pyarrow.Table.from_pylist([{"id": "a", "messages": calls[:1]}], schema)
    pyarrow.parquet.write_table(table, tmp_path / "maps.parquet")
    assert texts_of_file(tmp_path / "maps.parquet", "{id}") == ['f({"city": "Oslo", "unit": null})']


def test_a_float_that_was_written_whole_stays_a_float(tmp_path):
    calls = [{"name": "f", "args": {"scale": 2.0, "days": 3}}, {"name": "f", "args": {"scale": 1.0, "days": 0.5}}]
    rows = [{"id": "a", "messages": [{"tool_calls": [call]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert texts_of_file(tmp_path / "a.parquet", "{id}") == [f"f({json.dumps(call['args'])})" for call in calls]


@needs_data
def test_real_traces_lose_nothing():
    path = DATA / "corpus/tau_bench_airline_traces.jsonl.gz"
    for document, text in zip(read_documents([str(path)], "{id}"), texts_of_file(path, "{id}"), strict=True):
        expected = []
        for message in document.fields["messages"]:
            calls = ("{name}({arguments})".format(**call["function"]) for call in message.get("tool_calls") or [])
            expected += filter(None, [message["content"], *calls])
        assert text == "\n\n".join(expected)


QUESTION = {"role": "user", "content": "Six times seven?"}
ANSWER = {"role": "assistant", "content": "It is 42."}


@pytest.mark.parametrize(
    ("beside", "text"),
    [
        ({"response": "42", "reasoning": "Six sevens"}, "Six sevens\n\n42"),
        ({"Completion": [ANSWER]}, "It is 42."),
        ({"reasoningContent": "Hm", "output": 42}, "Hm\n\n42"),
        ({"solution": "So 42.", "answer": "42", "reasoning": "on"}, "So 42."),
        ({"answer": "Six"}, "Six"),
    ],
)
def test_a_reply_beside_an_unanswered_chat_is_its_end(beside, text):
    assert flattened([QUESTION], beside) == f"Six times seven?\n\n{text}"


@pytest.mark.parametrize(
    "beside",
    [
        {"reasoning": "Six sevens"},
        {"model_responses": ["It is 41."]},
        {"response_b": "It is 41."},
        {"rejected": [QUESTION, {"role": "assistant", "content": "It is 41."}]},
        {"deepseek_thinking_trajectory": "Six sevens"},
        {"extra": {"rationale": "Six sevens"}},
        {"r1": "First I add six to itself, and then I go on until there are seven."},
        {"note": "先把六加上六，然后继续相加，一直加到一共有七个六为止。"},
    ],
)
def test_a_part_of_the_conversation_beside_the_messages_is_refused_until_it_is_kept_or_ignored(beside):
    (name,) = beside
    with pytest.raises(MidtrainError, match=f"line 1: the field '{name}' beside the messages"):
        flattened([QUESTION, ANSWER], beside)
    chat = flattened([QUESTION, ANSWER], beside, ignore=name)
    assert chat == "Six times seven?\n\nIt is 42."
    assert flattened([QUESTION, ANSWER], beside, keep=name).removeprefix(f"{chat}\n\n").strip()
    assert flattened([QUESTION, ANSWER], beside, keep=name) != chat


def test_a_kept_context_comes_before_the_messages():
    assert flattened([QUESTION], {"context": "A quiz."}, keep="context") == "A quiz.\n\nSix times seven?"


def test_fields_that_describe_or_repeat_a_chat_are_no_loss():
    rendering = f"<|user|> {QUESTION['content']} <|assistant|> {ANSWER['content']} <|end|> and so on and on"
    beside = {"prompt": "Six times  seven?", "answer": 42, "chosen": [QUESTION, ANSWER], "text": rendering}
    beside |= {"source": "quiz", "reasoning": "off", "response_length": 9, "prompt_id": "p1", "num_responses": 3}
    assert flattened([QUESTION, ANSWER], beside) == "Six times seven?\n\nIt is 42."


@pytest.mark.parametrize(
    ("question", "beside"),
    [
        ("Six times seven?", {"ground_truth": "42"}),
        ("Six times seven?", {"target": 42}),
        ("Six times seven?", {"reward_model": {"ground_truth": "42"}}),
        ("Which barks? A) cat B) dog", {"correct_answer": "B"}),
        ("Half of eight?", {"solution": "It is less than 14.", "answer": "4"}),
    ],
)
def test_an_answer_that_no_reply_gives_is_refused(question, beside):
    with pytest.raises(MidtrainError, match=f"the field '{list(beside)[-1]}' beside the messages"):
        flattened([{"role": "user", "content": question}], beside)


def test_a_reply_gives_an_answer_that_its_unit_touches():
    assert flattened([QUESTION, {"role": "assistant", "content": "42cm"}], {"answer": 42}) == "Six times seven?\n\n42cm"


def test_a_label_beside_an_answered_chat_is_no_loss():
    assert flattened([QUESTION, ANSWER], {"label": "maths", "ground_truth": "42.0"}) == "Six times seven?\n\nIt is 42."


def test_a_pair_may_be_a_role_and_its_content_or_two_turns():
    assert flattened([["user", "Hi"], ["assistant", "Hello"]]) == flattened([["Hi", "Hello"]]) == "Hi\n\nHello"


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [QUESTION, {"role": "assistant", "content": None}], "answer": 42},
        {"messages": [QUESTION, {"from": "gpt", "value": " \n"}]},
        {"messages": [QUESTION, {"role": "assistant", "content": ""}, QUESTION, ANSWER]},
        {"messages": [QUESTION, None]},
        {"messages": [QUESTION, {"role": "assistant", "content": "", "reasoning_content": "Six and"}]},
        {"messages": [{"role": "assistant", "text": ""}, {"role": "prompter", "text": "Well?"}, ANSWER]},
        {"messages": [QUESTION, ANSWER, QUESTION], "response": ""},
        {"messages": [["Six times seven?", None]]},
        {"messages": [QUESTION], "response": None},
        {"messages": [QUESTION], "completion": [{"role": "assistant", "content": ""}]},
    ],
)
def test_a_chat_with_a_blank_reply_is_dropped(fields):
    (dropped,) = apply_step([Document("a", "chats.jsonl, line 1", "", fields)], FlattenChat())
    assert dropped.reason == "blank_reply"


def test_a_blank_message_before_the_reply_is_no_blank_reply():
    messages = [QUESTION, {"role": "assistant", "content": ""}, ANSWER]
    assert flattened(messages, {"response": None}) == "Six times seven?\n\nIt is 42."


@pytest.mark.parametrize(("answer", "reply"), [(18.0, "18."), ("18.0", "18"), (1200, "$1,200.00"), ("2.50", "2.5 m")])
def test_a_reply_may_spell_the_answers_number_otherwise(answer, reply):
    assert flattened([QUESTION, {"role": "assistant", "content": reply}], {"answer": answer}).endswith(reply)
    with pytest.raises(MidtrainError, match="the field 'answer' beside the messages"):
        flattened([QUESTION, {"role": "assistant", "content": "18.5 or 12.55"}], {"answer": answer})


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["The sky is ", "blue", "."], "The sky is blue."),
        (["It rains", " all day", ", they say"], "It rains all day, they say"),
        (["Read this file.", "def f():"], "Read this file.\n\ndef f():"),
        (["The body:", "    return 1"], "The body:\n\n    return 1"),
        (["The file:", ".gitignore"], "The file:\n\n.gitignore"),
    ],
)
def test_parts_that_split_a_sentence_get_no_blank_line(texts, expected):
    parts = [{"type": "text", "text": text, "citations": [{"cited_text": "x"}]} for text in texts]
    assert flattened([{"role": "assistant", "content": parts}], ignore=["citations"]) == expected


def test_joining_parts_hides_no_unknown_key():
    parts = [{"type": "text", "text": "The sky is "}, {"type": "text", "text": "blue", "remark": "said in jest"}]
    with pytest.raises(MidtrainError, match="'remark'"):
        flattened([{"role": "assistant", "content": parts}])


TEXT_PARTS = json.dumps([{"type": "text", "text": "Hi"}])
THINKING_PARTS = json.dumps([{"type": "thinking", "thinking": "Think"}, {"type": "text", "text": "Hi"}])


@pytest.mark.parametrize(
    ("ask", "reply", "written"),
    [
        ("Greet me", TEXT_PARTS, TEXT_PARTS),
        ("Show content blocks as JSON", THINKING_PARTS, THINKING_PARTS),
        ([{"type": "text", "text": "Greet me"}], THINKING_PARTS, THINKING_PARTS),
        ("Greet me", [{"type": "text", "text": THINKING_PARTS}], THINKING_PARTS),
        ("Greet me", THINKING_PARTS, "Think\n\nHi"),
        (json.dumps([{"type": "text", "text": "Use JSON"}]), TEXT_PARTS, "Hi"),
    ],
)
def test_the_chat_tells_whether_a_json_list_was_stored_or_written(ask, reply, written):
    user = {"role": "user", "content": ask}
    assert flattened([user, {"role": "assistant", "content": reply}]).partition("\n\n")[2] == written
    assert flattened([user], {"response": reply}).partition("\n\n")[2] == written


def test_a_stored_call_is_known_by_its_result():
    call = json.dumps([{"type": "tool_use", "id": "1", "name": "f", "input": {}}])
    messages = [["user", "Get JSON"], ["assistant", call], {"role": "tool", "tool_call_id": "1", "content": "42"}]
    assert flattened(messages) == "Get JSON\n\nf({})\n\n42"


def test_a_json_object_among_plain_strings_is_no_message():
    reply = '{"role": "admin", "name": "Ann"}'
    assert flattened(["Make a user", reply]) == f"Make a user\n\n{reply}"


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"role": "user", "content": [{"type": "tool_result", "content": "404", "is_error": True}]}, "Error: 404"),
        ({"role": "user", "content": [{"type": "tool_result", "content": "404", "is_error": False}]}, "404"),
        (
            {"content": [{"toolResult": {"content": [{"text": "404"}], "status": "error"}}]},
            "Error: 404",
        ),
        ({"role": "tool", "content": "", "isError": True}, "Error"),
        ({"role": "tool", "content": "Error: 404", "success": False}, "Error: 404"),
        ({"role": "tool", "content": "404", "error": False, "status": "success"}, "404"),
        ({"parts": [{"codeExecutionResult": {"outcome": "OUTCOME_FAILED", "output": "404"}}]}, "Error: 404"),
        ({"type": "mcp_call", "name": "f", "arguments": "{}", "error": "404"}, "f({})\n\nError: 404"),
    ],
)
def test_a_failed_call_says_so(message, text):
    assert flattened([message]) == text
