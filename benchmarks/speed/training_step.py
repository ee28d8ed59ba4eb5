"""Times training steps of midtrain or of a plain transformers loop, on one device, and prints the result as JSON.

python -m benchmarks.speed.training_step SIDE MODEL SEQ_LEN MICRO_BATCH BATCH_SEQUENCES DOCUMENTS [--profile]

SIDE is `midtrain` or `transformers`, MODEL is a key of `benchmarks.models.SHAPES`, and
DOCUMENTS is `whole`, `web` or `longmino`.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from benchmarks.models import SHAPES
from data_prep.loader.batch import PackedBatch, make_batch
from megatron_ext.config.architecture import Architecture
from megatron_ext.launch.local import init_process_group
from megatron_ext.throughput import peak_tflops
from midtrain_common.processes import cpu_count
from recipes.schema.training import OptimizerSettings, RouterSettings, RuntimeConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARMUP_STEPS = 2
TIMED_STEPS = 5
LR = 1e-4
Z_LOSS_COEFF = 1e-5
# A kernel counts under the first category that has a part of its name.
KERNEL_CATEGORIES = {
    "attention": ("sdpa", "flash", "fmha", "cudnn", "dot_do_o", "convert_dq", "attention"),
    "matrix products": ("gemm", "nvjet", "cutlass", "aten::mm", "aten::addmm", "bmm"),
    "optimizer": ("adam", "multi_tensor", "foreach"),
}
StepFunction = Callable[[list[PackedBatch]], float]
"""Trains on a list of micro-batches, and returns the loss."""


def document_lengths(seq_len: int, documents: str, rng: np.random.Generator) -> list[int]:
    """Returns the lengths of the documents in one sequence.

    `whole` is a single document, and `web` has log-normal lengths with a median of 665. `longmino` imitates OLMo 3's
    long mix: a third of the tokens are in documents of 8K and more.
    """
    if documents == "whole":
        return [seq_len]
    is_long = documents == "longmino" and rng.random() < 1 / 3
    lengths: list[int] = []
    while sum(lengths) < seq_len:
        length = rng.integers(8192, 65_536) if is_long else rng.lognormal(6.5, 1.0)
        lengths.append(min(int(length) + 2, seq_len - sum(lengths)))
    return lengths


def random_batch(vocab_size: int, seq_len: int, micro_batch: int, batch_size: int, documents: str) -> list[PackedBatch]:
    """Returns the micro-batches of one global batch of random tokens."""
    rng = np.random.default_rng(0)
    layouts = [document_lengths(seq_len, documents, rng) for _ in range(batch_size)]
    sequences = [
        make_batch([rng.integers(vocab_size, size=length) for length in lengths], seq_len) for lengths in layouts
    ]
    return [PackedBatch.join(sequences[start : start + micro_batch]) for start in range(0, batch_size, micro_batch)]


@contextmanager
def midtrain_step(
    config: dict, runtime: RuntimeConfig, attention: dict[str, str] | None = None
) -> Iterator[Callable[..., float]]:
    """Yields midtrain's `StepFunction`, which also takes a learning rate. This process must be a rank."""
    from megatron_ext.config.experts import router_losses
    from megatron_ext.model.attention import use_attention
    from megatron_ext.model.parallel import model_parallel
    from megatron_ext.ops.skip_step import SkipThresholds
    from megatron_ext.training.step import train_step
    from megatron_ext.training.trainer import Trainer

    architecture = Architecture.from_config(config)
    with model_parallel(runtime) as parallel:
        losses = router_losses(architecture, RouterSettings())
        trainer = Trainer(architecture, runtime, OptimizerSettings(), parallel, losses)
        use_attention(trainer.model, attention or {})
        rng = torch.Generator(DEVICE).manual_seed(0)
        for shard in trainer.optimizer_shards:
            if shard.param_shard.parameter.dim() >= 2:
                shard.state["param"].normal_(0, 0.02, generator=rng)
            else:
                shard.state["param"].fill_(1)
        trainer.copy_main_params_to_model()

        def step(micro_batches: list[PackedBatch], lr: float = LR) -> float:
            return train_step(trainer, micro_batches, ["text"], Z_LOSS_COEFF, lr, SkipThresholds())["loss"]

        yield step


def transformers_step(config: dict, seq_len: int) -> StepFunction:
    """Returns a transformers step with fp32 weights under bf16 autocast, as precise as ours. It masks no documents."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), LR, (0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if DEVICE == "cuda" else model

    def step(micro_batches: list[PackedBatch]) -> float:
        total_loss = torch.zeros((), device=DEVICE)
        for batch in micro_batches:
            input_ids = torch.from_numpy(batch.tokens).view(-1, seq_len).to(DEVICE, non_blocking=True).long()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = forward(input_ids, labels=input_ids, use_cache=False).loss / len(micro_batches)
            loss.backward()
            total_loss += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total_loss.item()

    return step


def category_of(kernel: str) -> str:
    for category, name_parts in KERNEL_CATEGORIES.items():
        if any(part in kernel.lower() for part in name_parts):
            return category
    return "the rest"


def profile(step: StepFunction, micro_batches: list[PackedBatch]) -> dict:
    """Returns the seconds of one step, by category of kernel and for the costliest kernels."""
    activity = getattr(torch.profiler.ProfilerActivity, DEVICE.upper())
    with torch.profiler.profile(activities=[activity]) as profiler:
        step(micro_batches)
    seconds_by_category = Counter[str]()
    seconds_by_kernel = Counter[str]()
    for event in profiler.key_averages():
        seconds = (event.self_device_time_total if DEVICE == "cuda" else event.self_cpu_time_total) / 1e6
        seconds_by_category[category_of(event.key)] += seconds
        seconds_by_kernel[event.key[:90]] += seconds
    return {"seconds_by_kind": seconds_by_category, "costliest": dict(seconds_by_kernel.most_common(25))}


def measure(
    step: StepFunction, architecture: Architecture, micro_batches: list[PackedBatch], with_profile: bool
) -> dict:
    """Returns the speed of a step on one batch, and on a GPU its memory."""
    losses = []
    step_seconds = []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        losses.append(step(micro_batches))
        step_seconds.append(time.perf_counter() - start)
    assert losses[-1] < losses[0], f"it does not learn its one batch: {losses}"
    seconds = statistics.median(step_seconds[WARMUP_STEPS:])
    tflops = sum(architecture.flops(np.diff(batch.cu_seqlens)) for batch in micro_batches) / seconds / 1e12
    tokens = sum(len(batch.tokens) for batch in micro_batches)
    result = {"tokens_per_second": tokens / seconds, "tflops": tflops, "step_seconds": step_seconds}
    if DEVICE == "cuda":
        result |= {"gpu": torch.cuda.get_device_name(), "gb": torch.cuda.max_memory_allocated() / 1e9}
        if peak := peak_tflops(torch.cuda.get_device_name()):
            result["mfu"] = tflops / peak
    return result | profile(step, micro_batches) if with_profile else result


def main(side: str, model: str, seq_len: str, micro_batch: str, batch_size: str, documents: str, *flags: str) -> dict:
    config = SHAPES[model] | {"max_position_embeddings": int(seq_len)}
    architecture = Architecture.from_config(config)
    micro_batches = random_batch(architecture.vocab_size, int(seq_len), int(micro_batch), int(batch_size), documents)
    if side == "transformers":
        return measure(transformers_step(config, int(seq_len)), architecture, micro_batches, "--profile" in flags)
    with tempfile.TemporaryDirectory() as folder:
        init_process_group(0, 1, 0, f"file://{folder}/store", cpu_count())
        with midtrain_step(config, RuntimeConfig()) as step:
            return measure(step, architecture, micro_batches, "--profile" in flags)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])), flush=True)
    # The process group's store outlives its folder, and an orderly exit would wait minutes for that.
    os._exit(0)
