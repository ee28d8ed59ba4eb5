"""One side of a training-step row, in a process of its own. Prints JSON.

python -m benchmarks.training_step midtrain|transformers MODEL SEQ_LEN MICRO_BATCH BATCH_SEQUENCES DOCUMENTS [--profile]
"""

import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.models import SHAPES
from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.config.architecture import Architecture
from megatron_ext.launch.local import cpu_count, join_group
from megatron_ext.training.peaks import peak_tflops
from recipes.schema.training import OptimizerSettings, RuntimeConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_STEPS, TIMED_STEPS = 2, 5
RATE = 1e-4
# A kernel goes under the first of these that its name matches.
KINDS = {
    "attention": ("sdpa", "flash", "fmha", "cudnn", "dot_do_o", "convert_dq", "attention"),
    "matrix products": ("gemm", "nvjet", "cutlass", "aten::mm", "aten::addmm", "bmm"),
    "optimizer": ("adam", "multi_tensor", "foreach"),
}
Step = Callable[[list[PackedBatch]], float]


def document_lengths(seq_len: int, documents: str, chance: np.random.Generator) -> list[int]:
    """`whole` is one a sequence. `longmino` is OLMo 3's long mix: a third of the tokens in documents of 8K and more."""
    if documents == "whole":
        return [seq_len]
    long, lengths = chance.random() < 1 / 3, [0]
    while sum(lengths) < seq_len:
        length = chance.integers(8192, 65_536) if long else chance.lognormal(6.5, 1.0)
        lengths.append(min(int(length) + 2, seq_len - sum(lengths)))
    return lengths[1:]


def batch(vocab: int, seq_len: int, micro_batch: int, sequences: int, documents: str) -> list[PackedBatch]:
    chance = np.random.default_rng(0)
    layouts = [document_lengths(seq_len, documents, chance) for _ in range(sequences)]
    rows = [make_batch([chance.integers(vocab, size=n) for n in lengths], seq_len, 0) for lengths in layouts]
    return [PackedBatch.join(rows[start : start + micro_batch]) for start in range(0, sequences, micro_batch)]


def midtrain(config: dict, _seq_len: int, measure: Callable[[Step], dict]) -> dict:
    import megatron_ext.model  # noqa: F401 (applies the patches)
    from megatron_ext.model.parallel import model_parallel
    from megatron_ext.training.step import take_step
    from megatron_ext.training.trainer import Trainer

    with tempfile.TemporaryDirectory() as folder:
        join_group(0, 1, 0, f"file://{folder}/store", cpu_count())
        with model_parallel(execution := RuntimeConfig(precision="bf16", backend="torch")) as world:
            trainer = Trainer(Architecture.from_config(config), execution, OptimizerSettings(), world)
            for one in trainer.slices:
                one.state["param"].normal_(0, 0.02) if one.placement.fused.columns else one.state["param"].fill_(1)
            trainer.follow_masters()
            return measure(lambda rows: take_step(trainer, rows, ["text"], 1e-5, RATE, [math.inf] * 2)["loss"])


def transformers(config: dict, seq_len: int, measure: Callable[[Step], dict]) -> dict:
    """fp32 weights under bf16 autocast, and so the same precision as ours. It masks no documents."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if DEVICE == "cuda" else model

    def step(rows: list[PackedBatch]) -> float:
        total = torch.zeros((), device=DEVICE)
        for row in rows:
            ids = torch.from_numpy(row.tokens).view(-1, seq_len).to(DEVICE, non_blocking=True).long()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = forward(ids, labels=ids, use_cache=False).loss / len(rows)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return measure(step)


def profile(step: Step, rows: list[PackedBatch]) -> dict:
    """Seconds of one step, by kind of kernel and for the costliest kernels."""
    activity = getattr(torch.profiler.ProfilerActivity, DEVICE.upper())
    with torch.profiler.profile(activities=[activity]) as recorded:
        step(rows)
    kinds, kernels = Counter[str](), Counter[str]()
    for event in recorded.key_averages():
        seconds = (event.self_device_time_total if DEVICE == "cuda" else event.self_cpu_time_total) / 1e6
        kind = next((kind for kind, words in KINDS.items() if any(w in event.key.lower() for w in words)), "the rest")
        kinds[kind] += seconds
        kernels[event.key[:90]] += seconds
    return {"seconds_by_kind": kinds, "costliest": dict(kernels.most_common(25))}


def main(side: str, model: str, seq_len: str, micro_batch: str, sequences: str, documents: str, *flags: str) -> dict:
    config = SHAPES[model] | {"max_position_embeddings": int(seq_len)}
    architecture = Architecture.from_config(config)
    rows = batch(architecture.vocab, int(seq_len), int(micro_batch), int(sequences), documents)

    def measure(step: Step) -> dict:
        losses, times = [], []
        for _ in range(WARM_STEPS + TIMED_STEPS):
            start = time.perf_counter()
            losses.append(step(rows))
            times.append(time.perf_counter() - start)
        assert losses[-1] < losses[0], f"it does not learn its one batch: {losses}"
        seconds = statistics.median(times[WARM_STEPS:])
        tflops = sum(architecture.flops(np.diff(row.cu_seqlens)) for row in rows) / seconds / 1e12
        found = {"tokens_per_second": int(sequences) * int(seq_len) / seconds, "tflops": tflops, "step_seconds": times}
        if DEVICE == "cuda":
            found |= {"gpu": (name := torch.cuda.get_device_name()), "gb": torch.cuda.max_memory_allocated() / 1e9}
            found |= {"mfu": tflops / peak} if (peak := peak_tflops(name)) else {}
        return found | (profile(step, rows) if "--profile" in flags else {})

    return {"midtrain": midtrain, "transformers": transformers}[side](config, int(seq_len), measure)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])), flush=True)
    # The process group's store outlives its folder, and an orderly exit would wait minutes for that.
    os._exit(0)
