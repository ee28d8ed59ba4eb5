"""What the checks of our own steps run inside a rank."""

import gzip
import json
from pathlib import Path

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer

from benchmarks.gpu.work import Work
from benchmarks.speed import training_step
from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.config.architecture import Architecture
from megatron_ext.jobs.trial import peak_memory
from megatron_ext.model.parallel import model_parallel
from megatron_ext.training.attention_choice import TIMED_MICRO_BATCHES, choose_kernels, has_choice
from recipes.schema.training import RuntimeConfig

TEXT_VOCAB_SIZE = 8192


def batches_of(work: Work) -> list[PackedBatch]:
    vocab_size = work.model["vocab_size"]
    return training_step.random_batch(vocab_size, work.seq_len, work.micro_batch, work.sequences, work.documents)


def time_step(work: Work, runtime: RuntimeConfig) -> dict:
    architecture = Architecture.from_config(work.config)
    batches = batches_of(work)
    attention = {}
    if has_choice(runtime):
        with model_parallel(runtime) as parallel:
            cu_seqlens = [batch.cu_seqlens for batch in batches[:TIMED_MICRO_BATCHES]]
            attention = choose_kernels(architecture, runtime, parallel, cu_seqlens, {}, print)
        torch.cuda.reset_peak_memory_stats()
    with training_step.midtrain_step(work.config, runtime, attention) as step:
        return training_step.measure(step, architecture, batches, with_profile=True) | {"attention": attention}


def step_memory(work: Work, runtime: RuntimeConfig) -> dict:
    """Returns the peak of two steps as `doctor` counts it, and on a GPU the part of that in torch's tensors."""
    with training_step.midtrain_step(work.config, runtime) as step:
        for _ in range(2):
            step(batches_of(work))
        tensor_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
        return {"peak_bytes": peak_memory(), "tensor_bytes": tensor_bytes}


def text_tokens(path: Path, vocab_size: int) -> np.ndarray:
    """Returns the ids of a text file or of gzipped JSON Lines, by a tokenizer that is trained on it."""
    if path.suffix == ".gz":
        texts = [json.loads(line)["text"] for line in gzip.decompress(path.read_bytes()).splitlines()]
    else:
        texts = [path.read_text()]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size, show_progress=False)
    return np.concatenate([np.array(encoding.ids, np.int32) for encoding in tokenizer.encode_batch(texts)])


def train_on_text(work: Work, runtime: RuntimeConfig, path: Path, steps: int) -> dict:
    """Returns the losses of steps of one sequence each. The rate rises for a tenth of them, and then falls to zero."""
    tokens = text_tokens(path, min(TEXT_VOCAB_SIZE, work.model["vocab_size"]))
    sequences = tokens[: len(tokens) // work.seq_len * work.seq_len].reshape(-1, work.seq_len)
    order = np.resize(np.random.default_rng(0).permutation(len(sequences)), steps)
    rates = np.interp(np.arange(steps), [-1, steps // 10, steps], [0, training_step.LR, 0])
    with training_step.midtrain_step(work.config, runtime) as step:
        losses = [
            step([make_batch([sequences[index]], work.seq_len)], float(lr))
            for index, lr in zip(order, rates, strict=True)
        ]
    return {"loss": losses, "fault": "" if np.isfinite(losses).all() else "A loss is not finite."}
