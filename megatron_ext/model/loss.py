"""The output layer fused with vocab-parallel cross-entropy and z-loss. Logits exist for a chunk of tokens at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from data_prep.loader.batch import IGNORE_INDEX
from megatron_ext.model.fused import max_and_sum_exp, scaled_softmax
from megatron_ext.ops.accumulate import accumulate_weight_grad

CHUNK_LOGITS = {"cuda": 1 << 29, "cpu": 1 << 25}
"""The most logits in one chunk. A GPU wants large matrix products, and a CPU wants the chunk near its cache."""


class TokenScores(NamedTuple):
    """Each is [tokens] in fp32, and zero where the label is IGNORE_INDEX."""

    cross_entropy: Tensor
    z_loss: Tensor
    """Already multiplied by `z_loss_coeff`."""
    is_greedy: Tensor
    """One where the label is the most likely token."""


@dataclass(frozen=True)
class VocabShard:
    """The rows of the output weight that this tensor-parallel rank holds."""

    start: int
    """The token id of the first row."""
    num_real_rows: int
    """Rows after these are alignment padding, and take no probability."""
    tp_group: Any
    is_shared_with_embedding: bool
    """Whether this rank's embedding is the same parameter."""

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.tp_group.size() > 1:
            dist.all_reduce(tensor, op, self.tp_group)
        return tensor


def score_chunk(
    logits: Tensor,
    labels: Tensor,
    vocab: VocabShard,
    z_loss_coeff: float,
    needs_grad: bool,
    loss_weights: Tensor | None,
) -> tuple[TokenScores, Tensor | None]:
    """Returns a chunk's scores and, if `needs_grad`, the gradient of its summed losses with respect to the logits.

    `logits` and the gradient are [tokens, vocab / tp], and `labels` is [tokens]. Padding's logits are overwritten.
    `loss_weights`, [tokens], multiply the losses in that sum, and leave the scores as they are.
    """
    loss_mask = labels != IGNORE_INDEX
    local_labels = labels - vocab.start
    label_is_local = loss_mask & (local_labels >= 0) & (local_labels < logits.shape[1])
    label_column = local_labels.clamp(0, logits.shape[1] - 1)[:, None]
    # Not -inf, since a rank may hold nothing but padding.
    logits[:, vocab.num_real_rows :].fill_(-1e30)
    local_max, local_sum_exp = max_and_sum_exp(logits)
    logits_max = vocab.all_reduce(local_max.clone(), dist.ReduceOp.MAX)
    local_label_logit = logits.gather(1, label_column)[:, 0].float()
    partial_sums = torch.stack([local_sum_exp * (local_max - logits_max).exp(), local_label_logit * label_is_local])
    sum_exp, label_logit = vocab.all_reduce(partial_sums)
    log_z = logits_max + sum_exp.log()
    scores = TokenScores(
        cross_entropy=(log_z - label_logit) * loss_mask,
        z_loss=z_loss_coeff * log_z.square() * loss_mask,
        is_greedy=((label_logit >= logits_max) & loss_mask).float(),
    )
    if not needs_grad:
        return scores, None
    # The gradient is softmax * scale - one_hot(label).
    scale = loss_mask * (1 + 2 * z_loss_coeff * log_z)
    # The label's entry is computed in fp32: in bf16, a probability near one would lose its distance from one.
    grad_at_label = (local_label_logit - log_z).exp() * scale - label_is_local.float()
    if loss_weights is not None:
        scale = scale * loss_weights
        grad_at_label = grad_at_label * loss_weights
    grad_logits = scaled_softmax(logits, log_z, scale)
    return scores, grad_logits.scatter_(1, label_column, grad_at_label.to(logits.dtype)[:, None])


def score_in_chunks(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    vocab: VocabShard,
    z_loss_coeff: float,
    grad_weight: Tensor | None,
    loss_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the `TokenScores` stacked as [3, tokens], and the summed loss's gradient with respect to `hidden`.

    `hidden` is [tokens, hidden_size], and `weight` is [vocab / tp, hidden_size]. The weight's gradient is added to
    `grad_weight`, in fp32. If that is None, no gradient is computed, and the second result is uninitialized.
    """
    max_tokens = max(CHUNK_LOGITS[hidden.device.type] // len(weight), 1)
    chunk_tokens = 1 << (max_tokens.bit_length() - 1)
    scores = torch.empty(len(TokenScores._fields), len(hidden), device=hidden.device)
    grad_hidden = torch.empty_like(hidden)
    for start in range(0, len(hidden), chunk_tokens):
        chunk = slice(start, start + chunk_tokens)
        chunk_weights = None if loss_weights is None else loss_weights[chunk]
        # The logits get no name here, so that they are freed before the gradients' matrix products.
        chunk_scores, grad_logits = score_chunk(
            hidden[chunk] @ weight.T, labels[chunk], vocab, z_loss_coeff, grad_weight is not None, chunk_weights
        )
        scores[:, chunk] = torch.stack(chunk_scores)
        if grad_logits is not None and grad_weight is not None:
            torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            accumulate_weight_grad(hidden[chunk], grad_logits, grad_weight)
    return scores, grad_hidden


class FusedLinearCrossEntropy(torch.autograd.Function):
    """Returns the sum of cross-entropy and z-loss over all labelled tokens, and the stacked `TokenScores`.

    With `loss_weights`, each token's losses enter the sum times its weight.

    So that logits are computed only once, `forward` already computes both gradients for an incoming gradient of 1, and
    adds the weight's to `weight.main_grad`. A `forward` that `needs_grad` must therefore be followed by its `backward`.
    For any other incoming gradient, `backward` computes the logits again and corrects `main_grad`, up to the fp32
    rounding error of the unscaled gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Any,
        labels: Tensor,
        vocab: VocabShard,
        z_loss_coeff: float,
        needs_grad: bool,
        loss_weights: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        main_grad = weight.main_grad if needs_grad else None
        scores, ctx.grad_hidden = score_in_chunks(hidden, weight, labels, vocab, z_loss_coeff, main_grad, loss_weights)
        ctx.save_for_backward(hidden, labels, loss_weights)
        ctx.weight = weight
        ctx.vocab = vocab
        ctx.z_loss_coeff = z_loss_coeff
        ctx.is_backward_root = False
        ctx.mark_non_differentiable(scores)
        losses = scores[:2] if loss_weights is None else scores[:2] * loss_weights
        return losses.sum(), scores

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grad_loss = grad_outputs[0]
        weight = ctx.weight
        grad_hidden = ctx.grad_hidden
        ctx.grad_hidden = None
        if not ctx.is_backward_root and (loss_scale := grad_loss.item()) != 1:
            hidden, labels, loss_weights = ctx.saved_tensors
            unscaled_grad_weight = torch.zeros_like(weight.main_grad)
            score_in_chunks(hidden, weight, labels, ctx.vocab, ctx.z_loss_coeff, unscaled_grad_weight, loss_weights)
            weight.main_grad.add_(unscaled_grad_weight, alpha=loss_scale - 1)
            grad_hidden *= loss_scale
        if ctx.vocab.is_shared_with_embedding:
            # The embedding's own gradient arrives later, and triggers the reduction.
            return grad_hidden, None, None, None, None, None, None
        # Megatron's DDP reduces a parameter once some gradient has come for it. With this flag, it ignores the values.
        weight.grad_added_to_main_grad = True
        return grad_hidden, torch.empty_like(weight), None, None, None, None, None


def mark_as_backward_root(loss: Tensor) -> None:
    """Declares that the backward pass starts at this very tensor, with a gradient of 1.

    If it is `FusedLinearCrossEntropy`'s own output, `backward` then need not read its incoming gradient, which would
    make the host wait for the GPU. For a loss that was scaled or added to on the way, this does nothing.
    """
    if hasattr(loss.grad_fn, "is_backward_root"):
        loss.grad_fn.is_backward_root = True  # type: ignore[union-attr]
