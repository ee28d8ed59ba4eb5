"""Runs inside the ranks: choosing among fake attention kernels, and FlexAttention on a CPU."""

import contextlib
import os
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.nn.attention import flex_attention

from megatron_ext.model.backends import candidates, flex
from megatron_ext.model.backends.candidates import Candidate
from megatron_ext.model.backends.kernels import TorchAttention
from megatron_ext.model.packed_seq import make_packed_seq_info
from megatron_ext.model.parallel import model_parallel
from megatron_ext.ops.reference import PlainLayer
from megatron_ext.training import attention_choice, attention_trial, kernel_check
from midtrain_common.errors import MidtrainError
from recipes.schema.training import RuntimeConfig

PATCHES = contextlib.ExitStack()
CALLS = Counter()


def sound(query, key, value, packed_seq, window):
    return TorchAttention(window)(query.float(), key.float(), value.float(), packed_seq).to(query.dtype)


def crashing(*_):
    raise RuntimeError("no kernel image")


def wrong_when_long(query, key, value, packed_seq, window):
    is_short_sample = len(query) == attention_trial.SHORT_CU_SEQLENS[-1]
    return sound(query, key, value, packed_seq, window) * (1 if is_short_sample else 1.1)


FAKES = {
    "sound": sound,
    "crashing": crashing,
    "wide window": lambda *inputs: sound(*inputs[:-1], inputs[-1] and inputs[-1] + 1),
    "wrong gradient": lambda query, key, *rest: sound(query, 2 * key - key.detach(), *rest),
    "not a number": lambda *inputs: sound(*inputs) * torch.nan,
    "wrong when long": wrong_when_long,
}


def plant(_reporter, fakes_by_rank):
    """Replaces candidates by fakes, each a fault and the seconds that it adds to a stopped clock."""
    PATCHES.close()
    CALLS.clear()
    clock = [0.0]

    def fake(name, fault, seconds):
        def kernel(*inputs):
            CALLS[name] += 1
            clock[0] += seconds
            return FAKES[fault](*inputs)

        return Candidate(kernel, generations=None)

    if fakes_by_rank:
        fakes = {name: fake(name, *spec) for name, spec in fakes_by_rank[torch.distributed.get_rank()].items()}
        PATCHES.enter_context(mock.patch.dict(candidates.CANDIDATES, fakes))
        PATCHES.enter_context(mock.patch.object(attention_choice, "has_choice", lambda _: True))
        stopped = SimpleNamespace(**vars(time) | {"perf_counter": lambda: clock[0]})
        PATCHES.enter_context(mock.patch.object(attention_trial, "time", stopped))


def calls(_reporter):
    return dict(CALLS)


def choices(_reporter, architecture, pool, earlier):
    """Returns every rank's choice, and what was logged. An error's message stands in place of the choices."""
    runtime = RuntimeConfig(attention=pool)
    log = []
    with model_parallel(runtime) as parallel:
        try:
            batches = [np.array([0, 20, 32])]
            choice = attention_choice.choose_kernels(architecture, runtime, parallel, batches, earlier, log.append)
        except MidtrainError as error:
            return str(error), log
        return parallel.all_gather_object(choice), log


def verdict(_reporter, architecture, choice):
    with model_parallel(RuntimeConfig()) as parallel:
        try:
            return kernel_check.check_kernels(architecture, RuntimeConfig(), parallel, attention=choice)
        except MidtrainError as error:
            return str(error)


def flex_blocks(_reporter, seqlens, window):
    """Returns our partial and full blocks, and those that torch finds in a mask that is written out."""
    cu_seqlens = np.cumsum([0, *seqlens]).tolist()
    documents = torch.repeat_interleave(torch.tensor([*seqlens, -sum(seqlens) % flex.BLOCK]))

    def sees(_batch, _head, query, key):
        return (documents[query] == documents[key]) & (key <= query) & (query - key < (window or len(documents)))

    def listed(mask):
        lists = [(mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)]
        lists += [(mask.q_num_blocks, mask.q_indices), (mask.full_q_num_blocks, mask.full_q_indices)]
        return [[row[:n].tolist() for n, row in zip(ns[0, 0], rows[0, 0], strict=True)] for ns, rows in lists]

    theirs = flex_attention.create_block_mask(sees, None, None, len(documents), len(documents), "cpu")
    return listed(flex.block_mask(cu_seqlens, window)), listed(theirs)


def flex_errors(_reporter, architecture, seqlens, layer, is_compiled):
    """Returns the relative errors against the reference model: of the output, and uncompiled of the gradients.

    Only the compiled kernel reads the mask's blocks, and on a CPU it has no backward pass.
    """
    cu_seqlens = np.cumsum([0, *seqlens])
    packed_seq = make_packed_seq_info(cu_seqlens, architecture, slice(None))
    rng = torch.Generator().manual_seed(0)
    heads = (architecture.num_heads, architecture.num_kv_heads, architecture.num_kv_heads)
    inputs = [torch.randn(cu_seqlens[-1], count, architecture.head_dim, generator=rng) for count in heads]
    inputs = [states.requires_grad_(not is_compiled) for states in inputs]
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(type(architecture), "rope_of", lambda *_: None))
        if is_compiled:
            # On CPUs, the patches turn torch.compile off.
            patches.enter_context(mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"))
        else:
            patches.enter_context(mock.patch.object(flex, "compiled_kernel", lambda: flex_attention.flex_attention))
            patches.enter_context(mock.patch.object(flex_attention, "_validate_device", lambda *_: None))
        by_document = zip(*(states.flatten(1).split(seqlens) for states in inputs), strict=True)
        expected = torch.cat([PlainLayer(architecture, {}, layer).attend(*states) for states in by_document])
        actual = flex.attend(*inputs, packed_seq, architecture.window_of(layer)).flatten(1)
        pairs = [(actual, expected)]
        if is_compiled:
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1, "one graph serves every window"
        else:
            pairs += zip(*(torch.autograd.grad(output.square().sum(), inputs) for output in pairs[0]), strict=True)
    return [((ours - plain).norm() / plain.norm()).item() for ours, plain in pairs]
