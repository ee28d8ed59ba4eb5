"""A tiny recipe that holds every kind of node, and its input files."""

import json
import os
import random

from tests.support.corpus import write_jsonl
from tests.support.harness import write_tasks

REWARD = "def is_even(prompt, response, reference):\n    return sum(response.encode()) % 2 == 0\n"


def text(rng, words, low):
    """Words from `low` on, with a grammar, so that they are not taken for word salad."""
    return " ".join(f"w{rng.randrange(low, low + 10) + 10 * (at % 4)}" for at in range(words))


def write_recipe(folder, workdir):
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    benchmark = [{"text": text(rng, 20, 200)} for _ in range(6)]
    web = [{"text": text(rng, rng.randrange(40, 60), 100)} for _ in range(80)]
    math = [{"text": text(rng, 20, 200)} for _ in range(60)]
    pairs = [{"q": text(rng, 8, 200) + " ", "a": text(rng, 6, 200)} for _ in range(40)]
    preferences = [{"q": text(rng, 3, 300) + " ", "a": text(rng, 2, 300), "b": text(rng, 2, 400)} for _ in range(30)]
    problems = [{"q": text(rng, 4, 500) + " ", "a": number} for number in range(30)]
    (reward := folder / "reward.py").write_text(REWARD)
    # Two files make a pass of two tasks, which go to workers. The repeats and the leak make drop lists.
    write_jsonl(folder / "web-0.jsonl", web[:40])
    write_jsonl(folder / "web-1.jsonl", web[38:])
    model = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    model |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 128}
    choose, _ = write_tasks(folder, count=4)
    lr = {"peak": 1e-2, "warmup": 0, "decay": "constant"}
    search = {"population": 4, "generations": 1, "samples": 1}
    fit_mix = {"anchor": "web", "candidates": ["math"], "for_tokens": 1024, "runs": 5}
    rlvr = {"data": "problems", "reward": {"file": str(reward), "function": "is_even"}}
    rlvr |= {"steps": 2, "prompts": 2, "samples": 3, "max_new_tokens": 2, "k": 2}
    recipe = {
        "workdir": str(workdir),
        "base": {"init": model},
        "tokenizer": {"train": ["web", "math"], "vocab": 320},
        "sources": {
            "web": {"files": str(folder / "web-*.jsonl"), "role": "anchor", "max_epochs": 4},
            "math": {"files": str(write_jsonl(folder / "math.jsonl", [*math, benchmark[0]]))},
            "pairs": {"files": str(write_jsonl(folder / "pairs.jsonl", pairs)), "prompt": "{q}", "text": "{a}"},
            "preferences": {"files": str(write_jsonl(folder / "preferences.jsonl", preferences))}
            | {"prompt": "{q}", "chosen": "{a}", "rejected": "{b}"},
            "problems": {"files": str(write_jsonl(folder / "problems.jsonl", problems))}
            | {"prompt": "{q}", "reference": "{a}"},
        },
        "data": {"holdout_tokens": 120, "task_bytes": 12_000, "dedup": "near"},
        "train": {"seq_len": 32, "batch_tokens": 128, "micro_batch": 2, "precision": "fp32", "lr": lr},
        "stages": {
            "anneal": {
                "tokens": 6 * 128,
                "save_every": "2 steps",
                "eval_every": "3 steps",
                "tasks_every": False,
                "mix": {"web": 1, "math": 1},
            },
            "branch": {
                "from": "anneal@step-5",
                "tokens": 3 * 128,
                "eval_every": "1 steps",
                "tasks_every": "2 steps",
                "mix": {"web": 1},
            },
            "best": {"pick": {"best": "branch", "by": "math", "every": "2 steps"}},
            "merged": {"soup": ["anneal", "best"], "select": "greedy"},
            "long": {
                "from": "merged",
                "tokens": 1024,
                "seq_len": 256,
                "batch_tokens": 512,
                "micro_batch": 1,
                "packing": "best_fit",
                "rope": {"type": "longrope", "factor": 2, "search": search},
                "mix": {"web": 1},
                "gate": {"short_loss": 9, "retrieval": 0},
            },
            "tune": {"from": "long", "sft": {"data": "pairs", "gradient_sequences": 2}, "tokens": 128, "lr": lr},
            "prefer": {"dpo": {"data": "preferences", "batch_pairs": 2, "pairs": 4}, "seq_len": 64, "lr": lr},
            "explore": {"from": "prefer", "rlvr": rlvr, "seq_len": 64, "lr": lr},
            "trial": {"integration": {"mixes": {"plain": {"web": 1}, "both": {"web": 1, "math": 1}}}, "tokens": 128},
            "screen": {"microanneal": {"anchor": "web", "candidates": ["math"]}, "tokens": 128, "seeds": [1]},
            "search": {"fit_mix": fit_mix, "tokens": 256},
            "blend": {"fit_mix": fit_mix | {"method": "merge"}, "tokens": 128},
        },
        "evals": {
            "math": {"loss": [{"files": str(write_jsonl(folder / "benchmark.jsonl", benchmark))}], "tasks": [choose]},
            "general": {"loss": "web", "guard": {"tolerance": 2}},
        },
    }
    # The inputs' times are part of the names of what is made from them.
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe))
    return path
