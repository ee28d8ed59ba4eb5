"""Megatron's fused SwiGLU as a GPU runs it. CPU ranks compile nothing, so this has a process of its own."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import torch
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl, weighted_bias_swiglu_impl
from megatron_ext import patches

patches.compile_swiglu_for_static_shapes()
is_dynamic = []

def backend(graph, inputs):
    is_dynamic.append(any(isinstance(value, torch.SymInt) for value in inputs))
    return graph

torch.compiler.set_stance(force_backend=backend)
for tokens, width in [(5, 8), (7, 12), (9, 12)]:
    inputs = torch.randn(tokens, 1, width, requires_grad=True)
    gate, up = inputs.chunk(2, dim=-1)
    outputs = [bias_swiglu_impl(inputs, None), torch.nn.functional.silu(gate) * up]
    grad_output = torch.randn_like(up)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, grad_output) for output in outputs))
assert is_dynamic == [False] * 6, is_dynamic

is_dynamic.clear()
for tokens in range(5, 12):
    output = weighted_bias_swiglu_impl(torch.randn(tokens, 8, requires_grad=True), None, torch.rand(tokens, 1))
    output.backward(torch.ones_like(output))
assert is_dynamic == [False, False, True, True], is_dynamic
"""


@pytest.mark.slow
def test_a_dense_mlp_is_compiled_for_each_shape_and_experts_for_any_number_of_tokens():
    environment = {name: value for name, value in os.environ.items() if name != "TORCHDYNAMO_DISABLE"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
