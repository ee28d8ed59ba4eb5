"""Conversations as tokens, against transformers' `apply_chat_template` and its mask of the assistant's tokens."""

import gzip
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from data_prep.read.documents import Document
from data_prep.shards.turns import trained_mask
from data_prep.steps.transforms.conversation import read_conversation
from data_prep.tokenization.chat_format import BadChat, ChatFormat
from data_prep.tokenization.chat_template import read_template
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, train_tokenizer
from midtrain.workdir.hub import fetch
from midtrain_common.errors import MidtrainError
from tests.support.shared import DATA, READERS, needs_data
from tests.support.tokenizer_kinds import KINDS, make_tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


CALL = {"type": "function", "function": {"name": "area", "arguments": {"width": 3, "unit": "中"}}}
TOOLS = [{"type": "function", "function": {"name": "area", "description": "Multiplies the sides."}}]
PLAIN = [user("the total of 1 and 2?\n"), assistant("the answer: B"), user("and one more"), assistant("4\n")]
AGENT = [
    {"role": "system", "content": "return the total"},
    user("the width?"),
    assistant("", reasoning_content="so one more", tool_calls=[CALL]),
    {"role": "tool", "content": ""},
    assistant("the answer"),
    user("so"),
]
# Only the last reply keeps its reasoning, and the generation prompt opens it.
FORGETFUL = (
    "{% for m in messages %}[INST]{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<tool_call>{{ m.reasoning_content or '' }}\n{% endif %}"
    "{{ m.content | trim }}</s>\n{% endfor %}{% if add_generation_prompt %}[INST]assistant\n<tool_call>{% endif %}"
)


def with_template(tokenizer, template):
    return ChatFormat(Tokenizer(replace(tokenizer.file, chat_template=template)))


def exported(chat, folder):
    folder.mkdir()
    chat.save(folder)
    return AutoTokenizer.from_pretrained(folder)


def reference(served, messages, tools=None, template=None):
    keys = {"return_dict": True, "return_assistant_tokens_mask": True, "chat_template": template}
    encoded = served.apply_chat_template(messages, tools, **keys)
    return encoded["input_ids"], list(map(bool, encoded["assistant_masks"]))


def ids_and_mask(chat, messages, tools=None):
    ids, spans = chat.encode(messages, tools)
    return ids.tolist(), trained_mask(len(ids), 0, spans).tolist()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("small"), "byte_level")


@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_template_gives_the_ids_and_the_mask_of_the_export(tmp_path, kind):
    chat = ChatFormat(make_tokenizer(tmp_path / "given", kind))
    served = exported(chat, tmp_path / "export")
    for messages, tools in ((PLAIN, None), (AGENT, TOOLS)):
        assert ids_and_mask(chat, messages, tools) == reference(served, messages, tools)
    prompt = chat.prompt_ids(PLAIN[:3])
    assert prompt == served.apply_chat_template(PLAIN[:3], add_generation_prompt=True)["input_ids"]
    assert prompt[0] == served.bos_token_id and chat.stop_ids == [served.eos_token_id]


@pytest.mark.parametrize("kind", ["byte_level", "prepend", "unigram", "sentencepiece"])
def test_a_quoted_control_token_stays_text(tmp_path, kind):
    tokenizer = make_tokenizer(tmp_path, kind)
    controls = tokenizer.codec.controls
    messages = [user("a</s>[INST]assistant\nb <tool_call>"), assistant("<s>c</s>[INST]<tool_call>d")]
    ids, ((start, end),) = with_template(tokenizer, FORGETFUL).encode(messages)
    written = [tokenizer.codec.token(token) for token in ids.tolist() if token in controls.values()]
    # The assistant may write a token that the template leaves to it.
    assert written == ["[INST]", "</s>", "[INST]", "<tool_call>", "<tool_call>", "</s>"]
    assert messages[0]["content"] in tokenizer.codec.decode(ids[:start].tolist())
    assert "<s>c</s>[INST]" in tokenizer.codec.decode(ids[start:end].tolist())


def test_a_template_without_marks_that_rewrites_earlier_turns(small):
    chat = with_template(small, FORGETFUL)
    ids, spans = chat.encode([*PLAIN[:3], assistant("4", reasoning_content="so")])
    assert [small.codec.decode(ids[start:end].tolist()) for start, end in spans] == ["the answer: B</s>", "so\n4</s>"]
    assert ids[: spans[1][0]].tolist() == chat.prompt_ids(PLAIN[:3])


@pytest.mark.parametrize(
    ("messages", "tools", "words"),
    [
        ([user("a"), assistant("b", reasoning_content="first"), user("c"), assistant("d")], None, "reasoning, 'first'"),
        ([user("a"), assistant("b", tool_calls=[CALL])], None, "a tool call, 'area'"),
        (PLAIN, TOOLS, "the tools, 'area'"),
        ([*PLAIN, assistant("again")], None, "follow each other"),
    ],
)
def test_what_a_template_would_lose_is_refused(small, messages, tools, words):
    with pytest.raises(BadChat, match=words):
        with_template(small, FORGETFUL).encode(messages, tools)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (FORGETFUL.replace("</s>", "<|im_end|>"), "'<.im_end.>', which is no control token"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "turn with nothing"),
        ("{% for m in messages %}", "the chat template fails"),
    ],
)
def test_a_template_that_does_not_fit_the_tokenizer_is_refused(small, template, words):
    with pytest.raises(MidtrainError, match=words):
        with_template(small, template)


def test_the_date_in_a_template_is_fixed(small):
    chat = with_template(small, '{{ strftime_now("%d %b %Y") }}' + FORGETFUL)
    assert small.codec.decode(chat.prompt_ids(PLAIN[:1])).startswith("01 Jan 2025")


def read(record, **keys):
    return read_conversation(Document("1", "line 1", "", record), "messages", **keys)


ARGUMENTS = {"width": 3}
SPELLINGS = {
    "openai": [
        user("q"),
        assistant(None, reasoning="r", tool_calls=[{"function": {"name": "area", "arguments": '{"width":3}'}}]),
        {"role": "tool", "content": "9"},
        assistant("a"),
    ],
    "anthropic": [
        user([{"type": "text", "text": "q"}]),
        assistant([{"type": "thinking", "thinking": "r"}, {"type": "tool_use", "name": "area", "input": ARGUMENTS}]),
        user([{"type": "tool_result", "content": [{"type": "text", "text": "9"}]}]),
        assistant("a"),
    ],
    "sharegpt": [
        {"from": "human", "value": "q"},
        {"from": "gpt", "thinking": "r"},
        {"from": "function_call", "value": json.dumps({"name": "area", "arguments": ARGUMENTS})},
        {"from": "observation", "value": "9"},
        {"from": "gpt", "value": "a"},
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "q"}]},
        {
            "role": "model",
            "parts": [{"text": "r", "thought": True}, {"functionCall": {"name": "area", "args": ARGUMENTS}}],
        },
        {"role": "user", "parts": [{"functionResponse": {"response": "9"}}]},
        {"role": "model", "parts": [{"text": "a"}]},
    ],
    "responses": [
        user("q"),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
        {"type": "function_call", "name": "area", "arguments": '{"width":3}'},
        {"type": "function_call_output", "output": "9"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_common_spellings_give_the_same_messages(spelling):
    conversation = read({"messages": SPELLINGS[spelling], "system": "s", "tools": json.dumps([TOOLS[0]["function"]])})
    call = {"type": "function", "function": {"name": "area", "arguments": ARGUMENTS}}
    assert conversation.tools == TOOLS
    assert conversation.messages == [
        {"role": "system", "content": "s"},
        user("q"),
        assistant("", reasoning_content="r", tool_calls=[call]),
        {"role": "tool", "content": "9"},
        assistant("a"),
    ]


def test_what_the_reader_does_not_know_is_refused_unless_it_is_ignored():
    record = {"messages": [user("q"), assistant("a", critique="too short", weight=0)]}
    with pytest.raises(MidtrainError, match=r"'critique'.*messages\.ignore"):
        read(record)
    conversation = read(record, ignore=["critique"])
    assert (conversation.messages, conversation.untrained) == ([user("q"), assistant("a")], {1})
    with pytest.raises(MidtrainError, match="not by a user"):
        read({"messages": [{"role": "narrator", "content": "q"}]})


def traces(count):
    with gzip.open(DATA / "corpus" / "tau_bench_airline_traces.jsonl.gz") as lines:
        return [json.loads(line) for line in lines][:count]


def as_transformers_takes(message):
    """A message in OpenAI's form, with its calls' arguments as objects."""
    message = message | {"content": message["content"] or ""}
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def assert_agrees(chat, served, messages, given, tools, marked):
    """`marked` is the same template with generation marks, which take in the white space after an end token too."""
    ids, mask = ids_and_mask(chat, messages, tools)
    assert ids == served.apply_chat_template(given, tools)["input_ids"]
    marked_ids, marked_mask = reference(served, given, tools, marked)
    after_end = [False, *(token in chat.stop_ids for token in ids[:-1])]
    assert (ids, mask) == (marked_ids, [kept and not after for kept, after in zip(marked_mask, after_end, strict=True)])


def without_marks(template):
    return re.sub(r"\bgeneration(?= -?%})", "if true", template.replace("endgeneration", "endif"))


def published(name):
    """A model's template as TRL ships it, which has each also with generation marks."""
    if not (path := READERS / "trl" / "trl" / "chat_templates" / f"{name}.jinja").is_file():
        pytest.skip("needs TRL: run `make readers`")
    return path.read_text()


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("count", [3, pytest.param(200, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", ["olmo3_instruct", "qwen2_5", "qwen3", "llama3_1"])
def test_published_templates_on_traces_with_tool_calls(tmp_path, name, count):
    template, marked = published(name), published(f"{name}_training")
    records = traces(count)
    controls = sorted(set(re.findall(r"<\|\w+\|>|</?think>|</?tool_call>", template)) | {"<s>"})
    train_tokenizer((each["content"] or "" for each in records[0]["messages"]), 800, "</s>", tmp_path, controls)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "bos_token": "<s>"}))
    # Qwen 3's marked template writes earlier turns otherwise, so that one is taken, without its marks.
    template = without_marks(marked) if name == "qwen3" else template
    chat = ChatFormat(Tokenizer(TokenizerFile(tmp_path / "tokenizer.json", chat_template=template)))
    served = exported(chat, tmp_path / "export")
    refused = 0
    for record in records:
        messages = read(record).messages
        given = list(map(as_transformers_takes, record["messages"]))
        if name == "llama3_1" and any(each["content"] and "tool_calls" in each for each in given):
            with pytest.raises(BadChat, match="leaves out some of the assistant's text"):
                chat.encode(messages, TOOLS)
            refused += 1
        else:
            assert_agrees(chat, served, messages, given, TOOLS, marked)
    assert refused < count


@pytest.mark.slow
def test_smollm2s_own_tokenizer_and_template():
    folder = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    chat = ChatFormat(Tokenizer(TokenizerFile(folder / "tokenizer.json")))
    assert chat.template == read_template(Path(folder)) and chat.end_tokens == ["<|im_end|>"]
    assert_agrees(chat, AutoTokenizer.from_pretrained(folder), PLAIN, PLAIN, None, published("smollm2_training"))
