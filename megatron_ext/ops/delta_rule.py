"""Gated DeltaNet's two operations along the sequence, in plain torch: the short convolution and the gated delta rule.

Both take a packed sequence, and nothing passes from one document to the next. Megatron's own torch delta rule refuses
`cu_seqlens`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from megatron_ext.config.delta_net import L2_NORM_EPS

CHUNK = 64
"""The tokens that update the recurrent state together, as matrix products."""


def positions_in_documents(cu_seqlens: Tensor, num_tokens: int) -> Tensor:
    """Returns each token's position in its document, [tokens]."""
    tokens = torch.arange(num_tokens, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return tokens - cu_seqlens[torch.searchsorted(cu_seqlens, tokens, right=True) - 1]


def short_convolution(inputs: Tensor, weight: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Returns the SiLU of a causal convolution of each channel. `inputs` is [tokens, channels].

    `weight` is [channels, width], and its last column is for the current token.
    """
    num_tokens = len(inputs)
    positions = positions_in_documents(cu_seqlens, num_tokens)[:, None]
    output = torch.zeros_like(inputs, dtype=torch.float32)
    for lag, tap in enumerate(reversed(weight.float().unbind(1))):
        earlier = pad(inputs, (0, 0, lag, 0))[:num_tokens]
        output = output + earlier.masked_fill(positions < lag, 0) * tap
    return silu(output).to(inputs.dtype)


def l2_normalize(states: Tensor) -> Tensor:
    states = states.float()
    return states * torch.rsqrt(states.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def in_chunks(states: Tensor) -> Tensor:
    """Turns [tokens, heads, size] into [chunks, heads, CHUNK, size] in fp32, with zeros after the last token."""
    padded = pad(states.float(), (0, 0, 0, 0, 0, -len(states) % CHUNK))
    return padded.unflatten(0, (-1, CHUNK)).transpose(1, 2)


def pairwise_decay(log_decay: Tensor) -> Tensor:
    """Turns [..., CHUNK, 1] into [..., CHUNK, CHUNK]: how much of what token j wrote is left at token i, or 0 if j > i.

    Each entry is a sum of its own, since a difference of running sums would round badly and could not take -inf.
    """
    is_after = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=log_decay.device).tril(-1)
    return torch.where(is_after, log_decay, 0).cumsum(-2).exp().tril()


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, cu_seqlens: Tensor
) -> Tensor:
    """Returns each token's reading of the recurrent state, in the shape of `value`, [tokens, heads, value_dim].

    `query` and `key` are [tokens, heads, key_dim], and are normalized here. `log_decay` and `beta` are [tokens, heads].
    This is the chunked form of Yang et al., "Gated Delta Networks" (2024), section 3.3.
    `reference_delta_net.py` states the recurrence.
    """
    num_tokens, num_heads, key_dim = key.shape
    dtype = value.dtype
    # A decay to zero at a document's first token resets the state.
    is_first = positions_in_documents(cu_seqlens, num_tokens) == 0
    log_decay = in_chunks(log_decay.masked_fill(is_first[:, None], -torch.inf)[..., None])
    beta = in_chunks(beta[..., None])
    query = in_chunks(l2_normalize(query) * key_dim**-0.5)
    key = in_chunks(l2_normalize(key))
    decay = pairwise_decay(log_decay)
    decay_from_start = log_decay.cumsum(-2).exp()
    # What a token writes depends on what those before it in the chunk wrote: a triangular system. Its solution has a
    # part from the values, and a part that multiplies the state at the chunk's start.
    interactions = beta * (key @ key.mT) * decay
    targets = beta * torch.cat([in_chunks(value), key * decay_from_start], dim=-1)
    solution = torch.linalg.solve_triangular(interactions, targets, upper=False, unitriangular=True)
    from_values, from_state = solution.split([value.shape[-1], key_dim], dim=-1)
    keys_at_end = key.mT * decay[..., -1:, :]
    state = key.new_zeros(num_heads, key_dim, value.shape[-1])
    states = []
    writes = []
    for values, erasers, keys, state_decay in zip(
        from_values, from_state, keys_at_end, decay_from_start[..., -1:, :], strict=True
    ):
        states.append(state)
        writes.append(values - erasers @ state)
        state = state * state_decay + keys @ writes[-1]
    output = (query * decay_from_start) @ torch.stack(states) + (query @ key.mT * decay) @ torch.stack(writes)
    return output.transpose(1, 2).flatten(0, 1)[:num_tokens].to(dtype)
