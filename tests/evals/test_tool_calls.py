"""Tool calls: reading BFCL's files, the prompts, finding the calls in a reply, and judging them."""

import json
from types import SimpleNamespace

import pytest

from data_prep.loader.batch import IGNORE_INDEX
from data_prep.read.tool_call_items import ToolCall, make_item, read_tool_call_items
from evals.measures.base import MeasureContext
from evals.measures.tool_call_rules import judge
from evals.measures.tool_call_syntax import find_calls
from evals.measures.tool_calls import ToolCallLossMeasure, ToolCallsMeasure
from midtrain_common.errors import MidtrainError
from recipes.schema.tool_calls import ToolCallLoss, ToolCalls
from tests.support.corpus import write_jsonl
from tests.support.long_and_tool_items import english_tokenizer, tool_record

FLOATS = {"type": "array", "items": {"type": "float"}}
OBJECTS = {"type": "array", "items": {"type": "dict"}}


def item_with(properties, *allowed, required=()):
    tool = {"name": "f", "parameters": {"type": "dict", "properties": properties, "required": list(required)}}
    return make_item("x_0", {"question": "Go.", "function": [tool], "ground_truth": [{"f": each} for each in allowed]})


@pytest.mark.parametrize(
    ("schema", "options", "right", "wrong"),
    [
        ({"type": "integer"}, [1, 2], [1, 2], [3, 1.0, "1", True, [1]]),
        ({"type": "float"}, [2.0], [2.0, 2], [2.5, "2.0"]),
        ({"type": "boolean"}, [True], [True], [1, "true", False]),
        ({"type": "string"}, ["April 1, 2024", "it's"], ["april-1_2024.", 'IT"S'], ["April 2, 2024", "April 1 2024!"]),
        (
            {"type": "array", "items": {"type": "string"}},
            [["a b", "c"]],
            [["AB", "c"]],
            [["c", "a b"], ("a b", "c"), []],
        ),
        (FLOATS, [[1.0, 2.0]], [[1.0, 2.0]], [[1, 2], [1.0]]),
        (FLOATS | {"type": "tuple"}, [[1.5, 2.5]], [(1.5, 2.5), [1.5, 2.5]], [(2.5, 1.5)]),
        (FLOATS, ["data['x']"], ["data['x']"], ["DATA['x']", [1.0]]),
        (
            {"type": "dict"},
            [{"a": ["x y"], "b": [1, ""]}],
            [{"a": "XY"}, {"a": "xy", "b": 1}],
            [{"b": 1}, {"a": "xy", "c": 1}],
        ),
        (OBJECTS, [[{"a": [1]}, {"a": [2]}]], [[{"a": 1}, {"a": 2}]], [[{"a": 2}, {"a": 1}], [{"a": 1}], [1, 2]]),
    ],
)
def test_an_argument_needs_its_declared_type_and_an_allowed_value(schema, options, right, wrong):
    item = item_with({"p": schema}, {"p": options})
    outcomes = [judge([ToolCall("f", {"p": value})], item) for value in (*right, *wrong)]
    assert outcomes == ["right"] * len(right) + ["wrong_arguments"] * len(wrong)
    assert judge(item.right_calls(), item) == "right"


def test_only_an_optional_parameter_may_be_left_out_and_none_may_be_added():
    properties = dict.fromkeys("abcde", {"type": "integer"})  # noqa: RUF024
    item = item_with(properties, {"a": [1, ""], "b": [1], "c": [1, ""]}, required="a")
    outcomes = {
        keys: judge([ToolCall("f", dict.fromkeys(keys, 1))], item) for keys in ("ab", "abc", "a", "b", "abd", "abz")
    }
    assert [keys for keys, outcome in outcomes.items() if outcome == "right"] == ["ab", "abc"]


def test_parallel_calls_count_in_any_order_and_each_once():
    item = item_with({"p": {"type": "integer"}}, {"p": [1, 2]}, {"p": [1]})
    outcomes = [
        judge([ToolCall("f", {"p": n}) for n in calls], item) for calls in ((1, 2), (2, 1), (2, 2), (1,), (1, 2, 1), ())
    ]
    assert outcomes == ["right", "right", "wrong_arguments", "wrong_tools", "wrong_tools", "no_call"]
    assert judge([ToolCall("g", {"p": 1})] * 2, item) == "wrong_tools"


@pytest.mark.parametrize(
    "reply",
    [
        'geo.find({"from": "a) \\"b", "n": [-1, true]})\n\nstop({})',
        """I will look for it (or f(x)).\n```python\n[geo.find(from='a) "b', n=[-1, True]), stop()]\n```""",
        """<function_calls>geo.find(from='a) "b', n=[-1, True])\nstop()</function_calls>""",
        '<think>stop()</think><tool_call>\n{"name": "geo.find", "arguments": {"from": "a) \\"b", "n": [-1, true]}}\n'
        '</tool_call>\n<tool_call>\n{"name": "stop", "arguments": {}}\n</tool_call>',
        """[{'name': 'geo.find', 'parameters': {'from': 'a) "b', 'n': [-1, True]}}, {"name": "stop", "args": "{}"}]""",
        '<function=geo.find>{"from": "a) \\"b", "n": [-1, true]}</function><function=stop>{}</function>',
        '{"tool_calls": [{"function": {"name": "geo.find", "args": {"from": "a) \\"b", "n": [-1, true]}}}]} stop{}',
    ],
)
def test_calls_are_read_in_every_syntax(reply):
    calls = [ToolCall("geo.find", {"from": 'a) "b', "n": [-1, True]}), ToolCall("stop", {})]
    assert find_calls(reply, ["geo.find", "stop"]) == find_calls(reply, ["geo.find", "stop"], runs_on=True) == calls


def test_nothing_is_evaluated_and_a_broken_call_is_a_wrong_one(tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert find_calls(f"f(a={code}, b=2 * 3, c=x)", ["f"]) == [ToolCall("f", {"a": code, "b": "2 * 3", "c": "x"})]
    assert not list(tmp_path.iterdir())
    for broken in ("f(1)", "f(a=1, a=2)", "f(**a)", 'f({"a": 1', "f(a=-'x')", "f(a=" + "[" * 300 + "]" * 300 + ")"):
        assert find_calls(broken, ["f"]) == [ToolCall("f", None)], broken
    assert not find_calls('No tool(s) fit. {"name": "f", "description": "F.", "parameters": {}} <think>f()', ["f"])


def test_a_base_model_is_judged_by_its_first_series_of_calls():
    reply = 'f({"a": 1})\n\n{"result": 2}\n\nThanks. And now?\n\nf({"a": 2})'
    assert [len(find_calls(reply, ["f"], runs_on)) for runs_on in (True, False)] == [1, 2]


def test_the_two_published_files_give_the_items_of_a_joined_one(tmp_path):
    records = [tool_record(n) for n in range(3)]
    joined = read_tool_call_items([str(write_jsonl(tmp_path / "joined.jsonl", records))], [])
    answers = [{"id": record["id"], "ground_truth": record.pop("ground_truth")} for record in reversed(records)]
    files = [str(write_jsonl(tmp_path / "questions.json", records))]
    assert read_tool_call_items(files, [str(write_jsonl(tmp_path / "answers.json", answers))]) == joined
    with pytest.raises(MidtrainError, match="'simple_0' has no ground_truth"):
        read_tool_call_items(files, [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "simple_0"}, "an earlier record has the id 'simple_0'"),
        ({"id": "simple_java_1"}, "Java or JavaScript"),
        ({"question": [[{"role": "user", "content": "A"}]] * 2}, "several turns"),
        ({"ground_truth": [{"other": {}}]}, "calls 'other', which is not among its functions"),
        ({"ground_truth": [{"shop.measure_1": {"size": 1}}]}, "a list of allowed values"),
        ({"ground_truth": ["shop.measure_1(size=1)"]}, "a field is of another type"),
    ],
)
def test_an_item_that_cannot_be_judged_is_refused(tmp_path, change, message):
    path = write_jsonl(tmp_path / "items.jsonl", [tool_record(0), tool_record(1) | change])
    with pytest.raises(MidtrainError, match=f"line 2: .*{message}"):
        read_tool_call_items([str(path)], [])


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The category `multiple` asks again what `simple` does, as BFCL's does."""
    folder = tmp_path_factory.mktemp("tools")
    tokenizer = english_tokenizer(folder)
    records = [tool_record(n, category) for category in ("simple", "multiple") for n in range(3)]
    records.append(tool_record(9, "irrelevance"))
    del records[-1]["ground_truth"]
    files = str(write_jsonl(folder / "items.jsonl", records))

    def build(kind, config_type, limit=None, tokenizer=tokenizer, **keys):
        return kind.build(config_type(files=files, **keys), MeasureContext(tokenizer, 32, limit, {}, None, {}))

    return SimpleNamespace(tokenizer=tokenizer, build=build, records=records)


def answered(measure, tokenizer, replies, max_length=10**6):
    """Returns the result for these replies, and the requests' arguments."""
    seen = []

    def generate_until(requests):
        seen.extend(request.args for request in requests)
        return replies

    runner = SimpleNamespace(training_tokenizer=tokenizer)
    return measure.run(SimpleNamespace(runner=runner, max_length=max_length, generate_until=generate_until), None), seen


def test_a_plain_prompt_is_flattened_chats_and_never_shows_its_own_request_or_tool(lab):
    measure = lab.build(ToolCallsMeasure, ToolCalls, limit=2, num_fewshot=4)
    replies = ['shop.measure_0({"size": 0.5})', "Hm.", "shop.measure_0(size=1)", "shop.measure_1(size=1.5)", "No."]
    result, requests = answered(measure, lab.tokenizer, replies)
    assert result["ids"] == ["simple_0", "simple_1", "multiple_0", "multiple_1", "irrelevance_9"]
    assert (result["items"], result["by_category"]) == (
        [1, 0, 0, 1, 1],
        {"simple": 0.5, "multiple": 0.5, "irrelevance": 1},
    )
    assert result["faults"] == {"no_call": 0.2, "wrong_tools": 0, "wrong_arguments": 0.2}
    for number, (ids, _) in zip((0, 1, 0, 1, 9), requests, strict=True):
        prompt = lab.tokenizer.codec.decode(ids)
        *examples, tools, request, end = prompt.split("\n\n")
        assert (len(examples), end) == (12, "") and request.startswith(f"Measure it at {number}.")
        assert json.loads(tools)[0]["parameters"]["properties"]["size"] == {"type": "number"}
        assert prompt.count(f"measure_{number}") == prompt.count(f"at {number}.") == 1
        shown = int(examples[1].split()[3][0])
        assert examples[2] == f'shop.measure_{shown}({{"size": {shown}.5}})'
    with pytest.raises(MidtrainError, match="only 4 other items can be examples for 'simple_0'"):
        lab.build(ToolCallsMeasure, ToolCalls, num_fewshot=5)
    with pytest.raises(MidtrainError, match="5 of 5 prompts do not fit in the model's 600 tokens"):
        answered(measure, lab.tokenizer, replies, max_length=600)


def scored_text(measure, tokenizer):
    """Returns, for each item, the text of the labels that its loss is on."""
    labels = {}
    for row in measure.rows():
        for label, item in zip(row.labels.tolist(), row.source_ids.tolist(), strict=True):
            labels.setdefault(item, []).extend([label] * (label != IGNORE_INDEX))
    return [tokenizer.codec.decode(labels[item]) for item in sorted(labels)]


def test_the_loss_is_on_the_right_calls_alone(lab):
    measure = lab.build(ToolCallLossMeasure, ToolCallLoss, num_fewshot=1)
    assert scored_text(measure, lab.tokenizer) == [f'shop.measure_{n}({{"size": {n}.5}})' for n in range(3)] * 2


TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TURNS.replace(
    "CALLS", "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)
CALL = '{"name": "shop.measure_0", "arguments": {"size": 0.5}}'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "start", "reply"),
    [
        (WITH_TOOLS, '[{"type": "function", "function": {"name": "shop.measure_0"', f"<tool_call>{CALL}</tool_call>"),
        (TURNS.replace("CALLS", ""), "<|im_start|>user\nYou can call the functions below.", f"[{CALL}]"),
    ],
)
def test_a_chat_has_its_tools_and_control_tokens_whatever_its_template(lab, tmp_path, template, start, reply):
    tokenizer = english_tokenizer(tmp_path, chat_template=template)
    measure = lab.build(ToolCallsMeasure, ToolCalls, limit=1, tokenizer=tokenizer, chat=True)
    result, ((ids, settings), *_) = answered(measure, tokenizer, [reply, f"{reply} Or maybe {reply}", reply])
    prompt = tokenizer.codec.decode(ids)
    assert prompt.startswith(start) and prompt.endswith("<|im_start|>assistant\n") and '"Measures."' in prompt
    end_of_turn = tokenizer.codec.token_id("<|im_end|>")
    assert ids.count(end_of_turn) == 1 and end_of_turn in settings["stop_token_ids"]
    assert result["items"] == [1, 0, 0] and measure.key != lab.build(ToolCallsMeasure, ToolCalls, 1, num_fewshot=0).key
    loss = lab.build(ToolCallLossMeasure, ToolCallLoss, limit=1, tokenizer=tokenizer, chat=True)
    assert scored_text(loss, tokenizer) == [f"{reply}<|im_end|>"] * 2
