"""Sources of preference pairs: their tokens, their drops, and that each stays whole."""

import json
from dataclasses import replace

import pytest

from data_prep.loader.data_loader import DataLoaderConfig
from data_prep.loader.pairs import PairLoader
from data_prep.tokenization.tokenizer import Tokenizer
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import parse_recipe, parse_stage
from tests.support.chats import ASSISTANT, END, TEMPLATE, USER
from tests.support.corpus import EOD, build, words
from tests.support.pairs import TEMPLATES, pair_rows, pair_source


def ids_of(text):
    return [int(word[1:]) for word in text.split()]


def pairs_in(dataset):
    """Returns one epoch's pairs, and the held-out ones."""
    count = sum(dataset.manifest.train_documents)
    stage = parse_stage("prefer", {"dpo": {"data": "pairs", "batch_pairs": count, "pairs": count}}, {"seq_len": 32})
    settings = stage.run_settings("base")
    loader = PairLoader(DataLoaderConfig(settings, 0, {0: list(settings.mix)}, {"pairs": dataset.folder}, {}))
    return loader.pairs(1), loader.held_out_pairs()


def reasons(dataset):
    lines = (line for path in dataset.folder.glob("dropped/*.jsonl") for line in path.read_text().splitlines())
    return {row["id"]: row["reason"] for row in map(json.loads, lines)}


def assert_whole(pairs, rows):
    by_id = {row["id"]: row for row in rows}
    for pair in pairs:
        prompt = ids_of(by_id[pair.id]["prompt"])
        for key, response in (("chosen", pair.chosen), ("rejected", pair.rejected)):
            assert response.tokens.tolist() == [*prompt, *ids_of(by_id[pair.id][key]), EOD]
            assert response.prompt_length == len(prompt)


def test_what_dpo_cannot_learn_from_is_dropped_with_its_reason(tmp_path, tokenizer):
    good = {"prompt": "w1 w2", "chosen": "w3", "rejected": "w4"}
    changes = {
        "good": {},
        "longest": {"rejected": words(range(29))},
        "other rejected": {"rejected": "w5"},
        "swapped": {"chosen": "w4", "rejected": "w3"},
        "copy": {},
        "too long": {"rejected": words(range(30))},
        "null": {"chosen": None},
        "blank": {"rejected": " \n"},
        "no prompt": {"prompt": ""},
        "equal": {"rejected": "w3"},
        "equal as tokens": {"rejected": "w3  "},
    }
    rows = [good | change | {"id": name} for name, change in changes.items()]
    dataset = build(
        tmp_path / "data", tokenizer, **pair_source(tmp_path / "in.jsonl", rows, max_length=32, dedup="exact")
    )
    assert reasons(dataset) == {
        "copy": "duplicate",
        "too long": "too_long",
        **dict.fromkeys(["null", "blank", "no prompt"], "empty"),
        **dict.fromkeys(["equal", "equal as tokens"], "same_responses"),
    }
    pairs, _ = pairs_in(dataset)
    assert {pair.id for pair in pairs} == {"good", "longest", "other rejected", "swapped"}
    assert_whole(pairs, rows)


def test_a_prompt_and_its_response_are_one_text(tmp_path, tokenizer):
    # The prompt's last word goes on in the chosen response, so that token is the responses' first.
    rows = [{"prompt": "w1 w2", "chosen": "3 w4", "rejected": " w5"}]
    dataset = build(tmp_path / "data", tokenizer, **pair_source(tmp_path / "in.jsonl", rows, prompt="{prompt}"))
    ((pair,), _) = pairs_in(dataset)
    assert (pair.chosen.tokens.tolist(), pair.rejected.tokens.tolist()) == ([1, 23, 4, EOD], [1, 2, 5, EOD])
    assert pair.chosen.prompt_length == pair.rejected.prompt_length == 1


def test_no_held_out_prompt_is_trained_on_however_short_and_common(tmp_path, tokenizer):
    rows = [
        {"id": str(n), "prompt": f"w{n % 3}", "chosen": f"w{100 + n}", "rejected": f"w{200 + n}"} for n in range(60)
    ]
    dataset = build(tmp_path / "data", tokenizer, holdout=1, **pair_source(tmp_path / "in.jsonl", rows))
    trained, (held_out,) = pairs_in(dataset)
    assert len(trained) == 40 and held_out.chosen.tokens[0] not in {pair.chosen.tokens[0] for pair in trained}
    assert list(reasons(dataset).values()) == ["heldout_copy"] * 19
    assert_whole([*trained, held_out], rows)


def test_a_held_out_pair_is_not_cut_to_the_amount(tmp_path, tokenizer):
    rows = [{"id": str(n), "prompt": f"w{n}", "chosen": words([n] * 600), "rejected": "w9"} for n in range(4)]
    dataset = build(tmp_path / "data", tokenizer, holdout=100, **pair_source(tmp_path / "in.jsonl", rows))
    _, (held_out,) = pairs_in(dataset)
    assert_whole([held_out], rows)


def test_a_step_may_drop_a_pair_and_not_edit_it(tmp_path, tokenizer):
    rows = [{"id": "mail", "prompt": "w1", "chosen": "w2 anna.berg@gmail.com", "rejected": "w3"}, *pair_rows(1)]
    source = pair_source(tmp_path / "in.jsonl", rows)
    assert list(reasons(build(tmp_path / "a", tokenizer, **source, steps=[{"length": {"min": 7}}]))) == ["mail"]
    with pytest.raises(MidtrainError, match="line 1: a step changed its text"):
        build(tmp_path / "b", tokenizer, **source, steps=["mask_private"])


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def chat_tokenizer(tokenizer):
    return Tokenizer(replace(tokenizer.file, chat_template=TEMPLATE))


CONTEXT = said("w10", "w11 w12", "w13")
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("w20 w21", "w30"))
WHOLE = {"prompt": "w13", "chosen": [*CONTEXT, GOOD], "rejected": [*CONTEXT, BAD]}
AS_OLMO_3 = {
    key: [message | {"country": "Peru", "tool_calls": None} for message in WHOLE[key]] for key in ("chosen", "rejected")
}


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (WHOLE, {"prompt": None}),
        (WHOLE, {"chat": True}),
        (AS_OLMO_3, {"prompt": None}),
        ({key: json.dumps(value) for key, value in WHOLE.items()}, {"prompt": None}),
        (WHOLE | {"chosen": [*CONTEXT, GOOD | {"mood": "calm"}]}, {"prompt": None, "messages": {"ignore": "mood"}}),
        ({"prompt": CONTEXT, "chosen": [GOOD], "rejected": [BAD]}, {"prompt": "{prompt}", "chat": True}),
        ({"prompt": CONTEXT, "chosen": "w20 w21", "rejected": "w30"}, {"prompt": "{prompt}", "chat": True}),
    ],
)
def test_of_two_conversations_only_the_last_replies_are_responses(tmp_path, chat_tokenizer, row, keys):
    ((pair,), _) = pairs_in(
        build(tmp_path / "data", chat_tokenizer, **pair_source(tmp_path / "in.jsonl", [row], **keys))
    )
    prompt = [USER, 10, ASSISTANT, 11, 12, END, USER, 13, ASSISTANT]
    assert (pair.chosen.tokens.tolist(), pair.rejected.tokens.tolist()) == ([*prompt, 20, 21, END], [*prompt, 30, END])
    assert pair.chosen.prompt_length == len(prompt)


def test_conversations_that_are_no_pair_are_dropped_or_refused(tmp_path, chat_tokenizer):
    rows = {
        "good": WHOLE,
        "other history": WHOLE | {"rejected": said("w10", "w99", "w13", "w30")},
        "no reply": WHOLE | {"rejected": CONTEXT},
        "blank reply": WHOLE | {"chosen": said("w10", "w11 w12", "w13", " ")},
        "null": WHOLE | {"chosen": None},
        "equal": WHOLE | {"rejected": WHOLE["chosen"]},
        "too long": WHOLE | {"chosen": said("w10", "w11 w12", "w13", "w20 w21 w22")},
    }
    source = pair_source(tmp_path / "in.jsonl", [row | {"id": name} for name, row in rows.items()], max_length=12)
    assert reasons(build(tmp_path / "a", chat_tokenizer, **source | {"prompt": None})) == {
        "other history": "different_prompts",
        **dict.fromkeys(["no reply", "blank reply", "null"], "empty"),
        "equal": "same_responses",
        "too long": "too_long",
    }
    with pytest.raises(MidtrainError, match=r"'chosen' holds messages\. Set chat: true"):
        build(tmp_path / "b", chat_tokenizer, **source)


def recipe_with(source, **sections):
    return parse_recipe({"tokenizer": "t", "sources": {"pairs": {"files": "f", **TEMPLATES, **source}}, **sections})


def test_pairs_are_copies_only_if_they_are_equal():
    assert recipe_with({}, data={"dedup": "near"}).sources["pairs"].dedup == "exact"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"rejected": None}, "both 'chosen' and 'rejected'"),
        ({"text": "{text}"}, "'text' does not apply"),
        ({"dedup": "near"}, "Use dedup: exact"),
        ({"reference": "{answer}"}, "'reference'"),
        ({"chosen": None, "rejected": None, "max_length": 8}, "'max_length' applies to pairs"),
    ],
)
def test_keys_that_do_not_fit_pairs_are_refused(source, message):
    with pytest.raises(MidtrainError, match=message):
        recipe_with(source)
