"""Hugging Face models as scorers of text. torch is loaded only here, and only when a recipe names a model."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, file_stamps

BATCH = 32
LONGEST = 512


def load(name: str, kind: str) -> tuple[Any, Any]:
    """The tokenizer and the model. They stay loaded until a file in the model's folder changes."""
    return load_version(name, kind, digest(file_stamps(map(str, Path(name).glob("*")))))


@functools.lru_cache(maxsize=2)
def load_version(name: str, kind: str, _version: str) -> tuple[Any, Any]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model, loading = getattr(transformers, kind).from_pretrained(
            name, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise MidtrainError(f"cannot load the model '{name}': {str(error).splitlines()[0]}") from None
    if missing := [key for key in loading["missing_keys"] if not key.startswith("pooler.")]:
        raise MidtrainError(f"'{name}' lacks {min(missing)}, so its scores would be random. Name a trained classifier.")
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def outputs(name: str, kind: str, texts: Sequence[str]) -> Iterator[tuple[list[int], Any, Any]]:
    """In batches of like length: the texts' numbers, their attention mask and the model's output."""
    import torch

    tokenizer, model = load(name, kind)
    order, limit = sorted(range(len(texts)), key=lambda n: len(texts[n])), min(tokenizer.model_max_length, LONGEST)
    for start in range(0, len(order), BATCH):
        numbers = order[start : start + BATCH]
        # Cut first: a tokenizer would read a whole book only to drop most of it.
        batch = [texts[number][: 20 * limit] for number in numbers]
        encoded = tokenizer(batch, padding=True, truncation=True, max_length=limit, return_tensors="pt").to(
            model.device
        )
        with torch.inference_mode():
            yield numbers, encoded["attention_mask"], model(**encoded)


def classify(name: str, label: str | None, texts: Sequence[str]) -> list[float]:
    """A regression model's value, or the probability of a label."""
    config = load(name, kind := "AutoModelForSequenceClassification")[1].config
    columns = {text.casefold(): number for number, text in config.id2label.items()}
    if config.num_labels > 1 and (label or "").casefold() not in columns:
        raise MidtrainError(
            f"'{name}' has the labels {', '.join(config.id2label.values())}. Set 'label' to one of them."
        )
    scores = np.zeros(len(texts))
    for numbers, _, output in outputs(name, kind, texts):
        logits = output.logits.float()
        if config.num_labels > 1:
            shares = logits.sigmoid() if config.problem_type == "multi_label_classification" else logits.softmax(-1)
            logits = shares[:, columns[(label or "").casefold()], None]
        scores[numbers] = logits[:, 0].cpu().numpy()
    return scores.round(4).tolist()


def embed(name: str, texts: Sequence[str]) -> np.ndarray:
    """Unit vectors, from the mean over tokens."""
    vectors = np.zeros((len(texts), load(name, "AutoModel")[1].config.hidden_size), np.float32)
    for numbers, mask, output in outputs(name, "AutoModel", texts):
        vectors[numbers] = (output.last_hidden_state.float() * mask[..., None]).sum(1).cpu().numpy()
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
