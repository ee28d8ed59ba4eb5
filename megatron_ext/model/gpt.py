"""Megatron's GPTModel for one of our architectures."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch
from megatron_ext.config.architecture import Architecture
from megatron_ext.model.layers import block_spec
from megatron_ext.model.loss import FusedLinearCrossEntropy, Scores, Vocabulary
from megatron_ext.model.packed_seq import make_segments, to_device
from megatron_ext.model.parallel import ParallelState
from midtrain_common.errors import MidtrainError
from recipes.schema.training import RuntimeConfig

VOCABULARY_MULTIPLE = 128


def uses_te(execution: RuntimeConfig) -> bool:
    available = torch.cuda.is_available() and importlib.util.find_spec("transformer_engine") is not None
    if execution.backend == "transformer_engine" and not available:
        raise MidtrainError("backend: transformer_engine needs a GPU and that package. Set backend to auto or torch.")
    # In fp32 its attention cannot take packed documents without a length² mask.
    engine = available and execution.backend != "torch" and execution.precision != "fp32"
    if execution.precision == "fp8" and not engine:
        raise MidtrainError("precision: fp8 needs a GPU and Transformer Engine. Set precision to bf16.")
    return engine


def transformer_config(architecture: Architecture, execution: RuntimeConfig) -> TransformerConfig:
    parallel, dtype = execution.parallel, torch.float32 if execution.precision == "fp32" else torch.bfloat16
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=architecture.layers,
        hidden_size=architecture.hidden,
        ffn_hidden_size=architecture.ffn,
        num_attention_heads=architecture.heads,
        num_query_groups=architecture.kv_heads,
        kv_channels=architecture.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=architecture.norm_eps,
        qk_layernorm=architecture.family.qk_norm == "head",
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        gradient_accumulation_fusion=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        context_parallel_size=parallel.context,
        sequence_parallel=parallel.sequence and parallel.tensor > 1,
        # Gradients are divided once, by the whole batch's count, however unevenly padding falls on ranks.
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
        **(recompute if execution.recompute else {}),
        # Current scaling keeps no history, so a checkpoint needs nothing from it.
        **({"fp8": "hybrid", "fp8_recipe": "tensorwise"} if execution.precision == "fp8" else {}),
    )


class LMHead(nn.Module):
    """Holds the output weight too: an overlapped gather waits for a parameter when a module that holds it is called."""

    def __init__(self, weight: nn.Parameter, vocabulary: Vocabulary, sequence_parallel: bool) -> None:
        super().__init__()
        self.weight, self.vocabulary, self.sequence_parallel = weight, vocabulary, sequence_parallel

    def whole(self, hidden: Tensor) -> Tensor:
        if self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True)[:, 0]
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden)[:, 0]

    def forward(self, hidden: Tensor, labels: Tensor, z_loss_coeff: float) -> tuple[Tensor, Scores]:
        settings = (self.vocabulary, z_loss_coeff, torch.is_grad_enabled())
        loss, scores = FusedLinearCrossEntropy.apply(self.whole(hidden), self.weight, labels, settings)
        return loss, Scores(*scores)


class Model(GPTModel):
    def __init__(self, architecture: Architecture, execution: RuntimeConfig, world: ParallelState) -> None:
        multiple = math.lcm(VOCABULARY_MULTIPLE, world.tp_size)
        super().__init__(
            transformer_config(architecture, execution),
            block_spec(architecture, architecture.layers // execution.parallel.pipeline, uses_te(execution)),
            vocab_size=-(-architecture.vocab // multiple) * multiple,
            max_sequence_length=architecture.max_length,
            pre_process=world.first_stage,
            post_process=world.last_stage,
            share_embeddings_and_output_weights=architecture.tied,
            # Megatron has one rotation for all layers, so attention applies its own.
            position_embedding_type="none",
        )
        self.architecture, self.world = architecture, world
        if world.last_stage:
            weight = self.shared_embedding_or_output_weight() if architecture.tied else self.output_layer.weight
            first = world.tp_rank * len(weight)
            group = parallel_state.get_tensor_model_parallel_group()
            vocabulary = Vocabulary(
                first, max(architecture.vocab - first, 0), group, architecture.tied and world.first_stage
            )
            self.head = LMHead(weight, vocabulary, self.config.sequence_parallel)

    def own_part(self, row: PackedBatch) -> slice:
        """The tokens of this context-parallel rank."""
        size = len(row.tokens) // self.world.cp_size
        return slice(self.world.cp_rank * size, (self.world.cp_rank + 1) * size)

    def through(self, row: PackedBatch, finish: Callable[[Tensor], Tensor], wrapper: nn.Module | None = None) -> Tensor:
        """Run this pipeline stage. The last one hands its hidden states to `finish`."""
        return (wrapper or self)(
            to_device(row.tokens[self.own_part(row)]).long()[None],
            None,
            None,
            packed_seq_params=make_segments(row.cu_seqlens, self.architecture, self.own_part(row)),
            output_processor=lambda hidden_states, **_: finish(hidden_states),
        )

    def run(
        self, rows: Sequence[PackedBatch], z_loss_coeff: float = 0.0, trainable: nn.Module | None = None
    ) -> list[Scores]:
        """Scores for this rank's part of each row, on the last pipeline stage.

        With `trainable`, Megatron's data-parallel wrapper of this model, it also leaves the mean loss's gradient.
        """
        scored: list[Scores] = []

        def forward(queue: Iterator[PackedBatch], wrapper: nn.Module) -> tuple[Tensor, Any]:
            row = next(queue)
            labels = row.labels[self.own_part(row)]
            divisor = (labels != IGNORE_INDEX).sum(keepdims=True) + row.filtered_tokens * (self.world.cp_rank == 0)

            def finish(hidden: Tensor) -> Tensor:
                loss, scores = self.head(hidden, to_device(labels).long(), z_loss_coeff)
                scored.append(scores)
                return loss

            return self.through(row, finish, wrapper), lambda loss: (loss, to_device(divisor)[0].int(), {})

        with torch.set_grad_enabled(trainable is not None):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(rows),
                model=[trainable or self],
                num_microbatches=len(rows),
                seq_length=len(rows[0].tokens),
                micro_batch_size=1,
                forward_only=trainable is None,
            )
        return scored
