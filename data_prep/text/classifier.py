"""Scoring and embedding text with Hugging Face models. Only this module loads torch, when a model is used."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, file_stamps

BATCH_SIZE = 32
MAX_TOKENS = 512
"""Only so many tokens at the start of a text are read."""
CLASSIFIER = "AutoModelForSequenceClassification"
ENCODER = "AutoModel"


def load_model(name: str, auto_class: str) -> tuple[Any, Any]:
    """The tokenizer and the model of a hub id or folder. They stay loaded until a file in that folder changes."""
    return _load_cached(name, auto_class, digest(file_stamps(map(str, Path(name).glob("*")))))


@functools.lru_cache(maxsize=2)
def _load_cached(name: str, auto_class: str, _version: str) -> tuple[Any, Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model, loading_info = getattr(transformers, auto_class).from_pretrained(
            name, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise MidtrainError(f"cannot load the model '{name}': {str(error).splitlines()[0]}") from None
    if missing := [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]:
        raise MidtrainError(f"'{name}' lacks {min(missing)}, so its scores would be random. Name a trained classifier.")
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def forward_batches(name: str, auto_class: str, texts: Sequence[str]) -> Iterator[tuple[list[int], Any, Any]]:
    """Runs the model on batches of similar length. Yields the texts' indices, their attention mask and the output."""
    import torch

    tokenizer, model = load_model(name, auto_class)
    by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    max_length = min(tokenizer.model_max_length, MAX_TOKENS)
    for start in range(0, len(by_length), BATCH_SIZE):
        indices = by_length[start : start + BATCH_SIZE]
        # Cut first: a tokenizer would read a whole book only to drop most of it.
        batch = [texts[index][: 20 * max_length] for index in indices]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        inputs = inputs.to(model.device)
        with torch.inference_mode():
            yield indices, inputs["attention_mask"], model(**inputs)


def classify(name: str, label: str | None, texts: Sequence[str]) -> list[float]:
    """Each text's score, to 4 decimals: a regression model's output, or else the probability of `label`."""
    _, model = load_model(name, CLASSIFIER)
    config = model.config
    is_regression = config.num_labels <= 1
    column_by_label = {text.casefold(): column for column, text in config.id2label.items()}
    column = 0 if is_regression else column_by_label.get((label or "").casefold())
    if column is None:
        raise MidtrainError(
            f"'{name}' has the labels {', '.join(config.id2label.values())}. Set 'label' to one of them."
        )
    scores = np.zeros(len(texts))
    for indices, _, output in forward_batches(name, CLASSIFIER, texts):
        values = output.logits.float()  # [batch, labels]
        if not is_regression:
            values = values.sigmoid() if config.problem_type == "multi_label_classification" else values.softmax(-1)
        scores[indices] = values[:, column].cpu().numpy()
    return scores.round(4).tolist()


def embed(name: str, texts: Sequence[str]) -> np.ndarray:
    """[texts, hidden] float32: the mean of each text's last hidden states, scaled to length 1."""
    _, model = load_model(name, ENCODER)
    vectors = np.zeros((len(texts), model.config.hidden_size), np.float32)
    for indices, mask, output in forward_batches(name, ENCODER, texts):
        vectors[indices] = (output.last_hidden_state.float() * mask[..., None]).sum(1).cpu().numpy()
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
