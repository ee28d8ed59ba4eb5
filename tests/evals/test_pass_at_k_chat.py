"""pass@k with prompts in the chat template."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.base import MeasureContext
from evals.measures.pass_at_k import PassAtKMeasure
from recipes.schema.measures import PassAtK
from tests.support.chats import ASSISTANT, END, TEMPLATE, USER
from tests.support.corpus import EOD, write_jsonl


@pytest.mark.slow
def test_a_prompt_is_a_users_turn_and_tests_run_on_the_replys_code(tmp_path, tokenizer):
    files = str(write_jsonl(tmp_path / "problems.jsonl", [{"q": "w7 w8", "test": "assert add(1, 2) == 3"}]))

    def measure(template, **keys):
        config = PassAtK(files=files, prompt="{q}", tests="{test}", k=2, **keys)
        with_template = Tokenizer(replace(tokenizer.file, chat_template=template))
        return PassAtKMeasure.build(config, MeasureContext(with_template, 32, None, {}, None, {})), with_template

    def generate_until(requests):
        (prompt, settings), again = (request.args for request in requests)
        assert prompt == again[0] == [USER, 7, 8, ASSISTANT] and settings["stop_token_ids"] == [END, EOD]
        return [f"Here it is:\n```python\ndef add(a, b):\n    return a {sign} b\n```\nDone." for sign in "+-"]

    chat, with_template = measure(TEMPLATE, chat=True)
    model = SimpleNamespace(runner=SimpleNamespace(training_tokenizer=with_template), generate_until=generate_until)
    result = chat.run(model, SimpleNamespace(path=lambda _: tmp_path / "absent"))
    assert (result["score"], result["pass@1"]) == (1, 0.5)
    other = TEMPLATE.replace("w1", "w3")
    assert measure(other, chat=True)[0].key != chat.key
    assert measure(other)[0].key == measure(TEMPLATE)[0].key and "chat" not in measure(other)[0].key
