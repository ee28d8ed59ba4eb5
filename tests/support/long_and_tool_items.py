"""Small files in the formats of SQuAD, HotpotQA and BFCL, and a tokenizer that can spell anything."""

import json
import random

from data_prep.tokenization.tokenizer import TRAINED_EOD, Tokenizer, TokenizerFile, train_tokenizer
from evals.measures.probe_tasks import ADJECTIVES, FILLER, NOUNS
from tests.support.corpus import write_jsonl

CHAT_CONTROLS = ["<|im_start|>", "<|im_end|>"]


def sentences(seed, count):
    rng = random.Random(seed)
    return " ".join(
        f"The {rng.choice(ADJECTIVES)} {rng.choice(NOUNS)} lies near a {rng.choice(NOUNS)}." for _ in range(count)
    )


def english_tokenizer(folder, **settings):
    folder.mkdir(exist_ok=True)
    train_tokenizer([sentences(0, 300), *FILLER, "\n\n"], 600, TRAINED_EOD, folder, CHAT_CONTROLS)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": TRAINED_EOD, **settings}))
    return Tokenizer(TokenizerFile(folder / "tokenizer.json"))


def write_ruler_inputs(folder):
    """Returns the keys of `ruler` that name its inputs. Each question's answer stands in its passage."""
    articles = [
        {
            "title": f"Article {article}",
            "paragraphs": [
                {
                    "context": f"{sentences(n, 4)} Code {n} is Z{n}Q. It is of article {article}.",
                    "qas": [
                        {"id": f"no{n}", "question": "Why?", "answers": [], "is_impossible": True},
                        {"id": f"q{n}", "question": f"What is code {n}?", "answers": [{"text": f"Z{n}Q"}] * 2},
                    ],
                }
                for n in range(3 * article, 3 * article + 3)
            ],
        }
        for article in range(6)
    ]
    (folder / "squad.json").write_text(json.dumps({"version": "v2.0", "data": articles}))
    hotpot = [
        {
            "_id": f"h{n}",
            "question": f"What is code {n}?",
            "answer": f"Z{n}Q",
            "context": [[f"First {n}", [sentences(n, 2), f" Code {n} is Z{n}Q."]], [f"Second {n}", [sentences(-n, 3)]]],
        }
        for n in range(100, 112)
    ]
    (folder / "hotpot.json").write_text(json.dumps(hotpot))
    essays = write_jsonl(folder / "essays.jsonl", [{"text": sentences(1000 + n, 40)} for n in range(3)])
    return {
        "text": [{"files": str(essays)}],
        "squad": str(folder / "squad.json"),
        "hotpotqa": str(folder / "hotpot.json"),
    }


def tool_record(number, category="simple"):
    properties = {"size": {"type": "float"}, "unit": {"type": "string"}}
    return {
        "id": f"{category}_{number}",
        "question": [[{"role": "user", "content": f"Measure it at {number}. {sentences(2000 + number, 2)}"}]],
        "function": [
            {
                "name": f"shop.measure_{number}",
                "description": "Measures.",
                "parameters": {"type": "dict", "properties": properties, "required": ["size"]},
            }
        ],
        "ground_truth": [{f"shop.measure_{number}": {"size": [number + 0.5], "unit": ["cm", ""]}}],
    }
