"""Functions that the tests of Olmo Hybrid run inside the ranks. Each takes the rank's reporter first."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import torch
from megatron.core.ssm.gated_delta_net import torch_chunk_gated_delta_rule

from megatron_ext.config.delta_net import DeltaNetSizes
from megatron_ext.model.backends import delta
from megatron_ext.ops import delta_rule
from recipes.schema.training import RuntimeConfig
from tests.support.rank_side import kernel_verdict


def verdict_with_a_leak(reporter, architecture, operation):
    """Returns the kernel check's message in bf16, where this operation takes a sequence for one document."""
    real = getattr(delta_rule, operation)
    with (
        mock.patch.object(delta, "can_try_fla", lambda _: False),
        mock.patch.object(delta_rule, operation, lambda *inputs: real(*inputs[:-1], inputs[-1][[0, -1]])),
    ):
        return kernel_verdict(reporter, architecture, RuntimeConfig(backend="torch"), None)


def stand_in_fla(fault):
    """Returns modules with fla's two functions, made of torch's convolution and Megatron's delta rule."""

    def by_document(function, cu_seqlens, *tensors):
        seqlens = [int(cu_seqlens[-1])] if fault == "ignores documents" else cu_seqlens.diff().tolist()
        documents = zip(*(tensor.split(seqlens, dim=1) for tensor in tensors), strict=True)
        return torch.cat([function(*document) for document in documents], dim=1), None

    def causal_conv1d(x, weight, activation, cu_seqlens):
        def convolve(x):
            padded = torch.nn.functional.pad(x.mT, (weight.shape[1] - 1, 0))
            output = torch.nn.functional.conv1d(padded.float(), weight[:, None].float(), groups=len(weight))
            return getattr(torch.nn.functional, activation)(output).mT.to(x.dtype)

        return by_document(convolve, cu_seqlens, x)

    def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, cu_seqlens):
        if fault == "raises":
            raise RuntimeError("Triton is too old.")
        if fault == "nan in a gradient":
            g.register_hook(lambda grad: grad * torch.nan)
        if use_qk_l2norm_in_kernel:
            q, k = (torch.nn.functional.normalize(states, dim=-1) for states in (q, k))
        return by_document(lambda *inputs: torch_chunk_gated_delta_rule(*inputs)[0], cu_seqlens, q, k, v, g, beta)

    return {
        "fla": SimpleNamespace(__spec__=ModuleSpec("fla", None)),
        "fla.modules.convolution": SimpleNamespace(causal_conv1d=causal_conv1d),
        "fla.ops.gated_delta_rule": SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule),
    }


def choice_of_kernel(_reporter, fault):
    """Returns whether a GPU would get fla's kernel, and the sentence that says so."""
    modules = {"fla": None} if fault == "absent" else stand_in_fla(fault)
    sizes = DeltaNetSizes(key_heads=2, values_per_key=2, key_dim=12, value_dim=20, conv_width=4, max_beta=2)
    with mock.patch.dict(sys.modules, modules), mock.patch.object(delta, "can_try_fla", lambda _: True):
        choice = delta.choose_kernel.__wrapped__(sizes, torch.bfloat16)
    return choice.kernel is delta.fla_kernel, choice.description
