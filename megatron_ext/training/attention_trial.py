"""Checking and timing attention kernels on one rank, with that rank's heads. Nothing here waits for another rank."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ext.config.architecture import Architecture
from megatron_ext.model.attention import local_heads
from megatron_ext.model.backends.candidates import Candidate
from megatron_ext.model.backends.kernels import AttentionKernel, TorchAttention
from megatron_ext.model.packed_seq import make_packed_seq_info
from megatron_ext.model.parallel import current_device
from recipes.schema.training import ParallelConfig

SHORT_CU_SEQLENS = np.cumsum([0, 1, 7, 13, 43, 2, 150, 40])
SHORT_WINDOW = 4
"""With these, one key too many or too few shows. It would not among a run's own thousands."""
TOLERANCE = 0.02
"""The allowed relative error of the output and of each gradient, against fp32."""
TIMED_ROUNDS = 5


class Outcome(NamedTuple):
    """Either why a kernel may not be used, or its error and the seconds of a forward and a backward pass."""

    problem: str | None = None
    error: float | None = None
    seconds: float | None = None


def output_and_grads(output: Tensor, inputs: Sequence[Tensor], grad_output: Tensor) -> list[Tensor]:
    return [output.detach(), *torch.autograd.grad(output, inputs, grad_output)]


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


@dataclass
class Sample:
    """Random queries, keys and values for one packed sequence."""

    architecture: Architecture
    layout: ParallelConfig
    window: int | None
    cu_seqlens: np.ndarray

    def __post_init__(self) -> None:
        heads, kv_heads = local_heads(self.architecture, self.layout.tensor, self.layout.context)
        rng = torch.Generator(current_device()).manual_seed(0)
        shapes = [
            (self.cu_seqlens[-1], count, self.architecture.head_dim) for count in (heads, kv_heads, kv_heads, heads)
        ]
        # Twice the unit scale, so that attention is far from uniform.
        *self.inputs, self.grad_output = (
            2 * torch.randn(shape, generator=rng, device=current_device(), dtype=torch.bfloat16) for shape in shapes
        )
        self.packed_seq = make_packed_seq_info(self.cu_seqlens, self.architecture, slice(None))

    def results(self, kernel: AttentionKernel) -> list[Tensor]:
        """Returns the kernel's output, and the gradients of the query, the key and the value."""
        query, key, value = inputs = [states.detach().requires_grad_() for states in self.inputs]
        return output_and_grads(kernel(query, key, value, self.packed_seq, self.window), inputs, self.grad_output)

    @cached_property
    def expected(self) -> list[Tensor]:
        """The `results` in fp32, with each document alone. One key-value head is done at a time, to save memory."""
        kv_heads = self.inputs[1].shape[1]
        by_head = []
        for *states, grad_output in zip(*(x.chunk(kv_heads, 1) for x in (*self.inputs, self.grad_output)), strict=True):
            inputs = [tensor.float().requires_grad_() for tensor in states]
            output = TorchAttention(self.window)(*inputs, self.packed_seq)
            by_head.append(output_and_grads(output, inputs, grad_output.float()))
        return [torch.cat(parts, dim=1) for parts in zip(*by_head, strict=True)]

    def error(self, kernel: AttentionKernel) -> float:
        # Where no document has two tokens, the query's and the key's gradients are zero.
        floor = 1e-3 * self.grad_output.float().norm()
        pairs = zip(self.results(kernel), self.expected, strict=True)
        errors = [(actual - expected).norm() / expected.norm().clamp(min=floor) for actual, expected in pairs]
        return torch.stack(errors).max().item()


class AttentionTrial:
    """Tries kernels for the layers that have `window`, on micro-batches with these `cu_seqlens`."""

    def __init__(
        self, architecture: Architecture, layout: ParallelConfig, window: int | None, batches: Sequence[np.ndarray]
    ) -> None:
        self.head_dim = architecture.head_dim
        self.short = Sample(architecture, layout, window and SHORT_WINDOW, SHORT_CU_SEQLENS)
        self.samples = [Sample(architecture, layout, window, cu_seqlens) for cu_seqlens in batches]

    def outcome(self, candidate: Candidate) -> Outcome:
        if obstacle := candidate.obstacle(self.head_dim):
            return Outcome(obstacle)
        try:
            # Unlike Python's max, numpy's keeps a NaN.
            error = float(np.max([sample.error(candidate.kernel) for sample in (self.short, self.samples[0])]))
            if not error <= TOLERANCE:
                return Outcome(f"is off by {error:.2g}, and {TOLERANCE} is allowed", error)
            return Outcome(None, error, self._seconds(candidate.kernel))
        # A kernel that does not suit the GPU, the shape or torch's release fails in many ways.
        except Exception as failure:
            return Outcome(f"failed with {failure!r:.300}")

    def _seconds(self, kernel: AttentionKernel) -> float:
        """Returns the median time for one micro-batch. A first round compiles, and does not count."""
        rounds = []
        for _ in range(1 + TIMED_ROUNDS):
            wait_for_device()
            start = time.perf_counter()
            for sample in self.samples:
                sample.results(kernel)
            wait_for_device()
            rounds.append(time.perf_counter() - start)
        return statistics.median(rounds[1:]) / len(self.samples)
