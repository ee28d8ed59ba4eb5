import gzip
import json
from itertools import islice

import pytest
import torch
import transformers

from tests.support.models import load, mean_loss
from tests.support.shared import DATA, needs_data


@pytest.mark.slow
@needs_data
def test_smollm2_learns_math_and_transformers_agrees(project, pools, monkeypatch):
    """The shipped recipe, cut down to four steps. It downloads the model."""
    monkeypatch.setenv("MIDTRAIN_DATA", str(DATA))
    project.recipe = {
        "extends": "smollm2",
        "workdir": str(project.work),
        "sources": {"novels": None},
        "data": {"holdout_tokens": 0},
        "train": {"batch_tokens": 512, "precision": "fp32"},
        "stages": {"anneal": {"tokens": 2048, "seeds": None, "mix": {"gsm8k": 1}}, "merged": None, "long": None},
        "evals": {"math": {"limit": 8}, "general": None},
    }
    project.run()
    # The rank would keep its 5 GB for the rest of the session.
    pools[1].close()
    before, after = (
        json.loads((project.stage(name) / "evals.json").read_text())["capabilities"]["math"]["loss"]
        for name in ("base", "anneal")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.stage() / "hf")
    with gzip.open(DATA / "benchmarks/gsm8k_test.jsonl.gz") as lines, torch.no_grad():
        texts = ["{question}\n{answer}".format(**json.loads(line)) for line in islice(lines, 8)]
        theirs = mean_loss(
            load(project.stage() / "hf"), [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]
        )
    assert after == pytest.approx(theirs[0].item(), abs=1e-4) and after < before - 0.1
