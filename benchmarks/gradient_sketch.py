"""The error of cosines between sketched gradients: MIDTRAIN_DATA=DATA python -m benchmarks.gradient_sketch.

SmolLM2-135M's gradients on four texts are compared whole, and then through the sketch of an integration test.
"""

import gzip
import json
import os
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_ext.ops.sketch import count_sketch
from midtrain.experiments.conflicts import SKETCH_SIZE

MODEL = "HuggingFaceTB/SmolLM2-135M"
FIELDS = {
    "corpus/chapters_en": "text",
    "corpus/wikitext2_articles": "text",
    "benchmarks/gsm8k_train": "answer",
    "benchmarks/mbpp": "code",
}
TOKENS = 128
SEEDS = 5


def first_text(name: str, field: str) -> str:
    with gzip.open(Path(os.environ["MIDTRAIN_DATA"], f"{name}.jsonl.gz"), "rt") as file:
        return json.loads(file.readline())[field]


def cosines(vectors: list[list[Tensor]]) -> np.ndarray:
    """Returns the cosine of each pair of vectors, which are given in pieces."""

    def product(first: list[Tensor], second: list[Tensor]) -> float:
        return sum(float(ours.double() @ theirs.double()) for ours, theirs in zip(first, second, strict=True))

    norms = [product(vector, vector) ** 0.5 for vector in vectors]
    pairs = combinations(range(len(vectors)), 2)
    return np.array([product(vectors[a], vectors[b]) / norms[a] / norms[b] for a, b in pairs])


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    gradients = []
    for name, field in FIELDS.items():
        ids = torch.tensor([tokenizer(first_text(name, field))["input_ids"][:TOKENS]])
        grads = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
        gradients.append([grad.flatten() for grad in grads])
    exact = cosines(gradients)
    sketched = [cosines([[count_sketch(each, SKETCH_SIZE, seed)] for each in gradients]) for seed in range(SEEDS)]
    errors = np.array(sketched) - exact
    print(json.dumps({"cosines": exact.tolist(), "rms": np.mean(errors**2) ** 0.5, "largest": np.abs(errors).max()}))


if __name__ == "__main__":
    main()
