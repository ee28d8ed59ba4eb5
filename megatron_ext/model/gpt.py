"""Megatron's `GPTModel` for an `Architecture`, and its forward and backward passes over packed micro-batches."""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.utils import is_vp_first_stage, is_vp_last_stage
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor, nn

from data_prep.loader.batch import IGNORE_INDEX, PackedBatch, make_batch
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.experts import check_expert_runtime
from megatron_ext.model.experts import moe_runtime_fields
from megatron_ext.model.layers import block_spec
from megatron_ext.model.loss import FusedLinearCrossEntropy, TokenScores, VocabShard, mark_as_backward_root
from megatron_ext.model.packed_seq import make_packed_seq_info, to_device
from megatron_ext.model.parallel import ParallelState
from megatron_ext.model.runtime_fields import transformer_fields
from midtrain_common.errors import MidtrainError
from recipes.schema.training import RuntimeConfig

VOCAB_SIZE_DIVISIBLE_BY = 128


def uses_te(runtime: RuntimeConfig) -> bool:
    """Returns whether the layers run on Transformer Engine, which `auto` never takes. Raises if it is missing."""
    if runtime.backend != "transformer_engine":
        return False
    if not torch.cuda.is_available() or importlib.util.find_spec("transformer_engine") is None:
        raise MidtrainError("backend: transformer_engine needs a GPU and that package. Set backend to auto or torch.")
    return True


def transformer_config(architecture: Architecture, runtime: RuntimeConfig) -> TransformerConfig:
    """Returns Megatron's config: the family's fields for the model, and the recipe's for how it is run."""
    layout = runtime.parallel
    dtype = torch.float32 if runtime.precision == "fp32" else torch.bfloat16
    optional_fields = transformer_fields(runtime, architecture.num_layers)
    # Megatron's own FP8 is Transformer Engine's. The torch back end has it in its linear layers.
    if runtime.precision == "fp8" and uses_te(runtime):
        # Per-tensor current scaling keeps no amax history, so a checkpoint needs nothing from it.
        optional_fields |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
    check_expert_runtime(architecture, runtime)
    if architecture.experts:
        optional_fields |= moe_runtime_fields(layout, uses_te(runtime))
    return TransformerConfig(
        **architecture.spec.transformer_config(architecture),
        **optional_fields,
        gradient_accumulation_fusion=True,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        sequence_parallel=layout.sequence and layout.tensor > 1,
        # Gradients are divided once, by the global batch's token count, however unevenly padding falls on ranks.
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )


class LMHead(nn.Module):
    """The output layer and the loss, in place of calling Megatron's `output_layer`.

    It registers that layer's weight as its own too: with `overlap_param_gather`, a parameter's all-gather is waited for
    when a module that holds it is called.
    """

    def __init__(self, weight: nn.Parameter, vocab: VocabShard, sequence_parallel: bool) -> None:
        super().__init__()
        self.weight = weight
        self.vocab = vocab
        self.sequence_parallel = sequence_parallel

    def forward(
        self, hidden: Tensor, labels: Tensor, z_loss_coeff: float, loss_weights: Tensor | None
    ) -> tuple[Tensor, TokenScores]:
        """Returns the summed loss and each token's scores. `labels` and `loss_weights` are [tokens].

        `hidden` is [tokens, 1, hidden_size], or [tokens / tp, 1, hidden_size] under sequence parallelism.
        """
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        loss, scores = FusedLinearCrossEntropy.apply(
            hidden[:, 0], self.weight, labels, self.vocab, z_loss_coeff, torch.is_grad_enabled(), loss_weights
        )
        return loss, TokenScores(*scores)


class ModelChunk(GPTModel):
    """Consecutive layers that one rank holds. The model's first chunk has the embedding too, and its last the head.

    `vp_stage` is the chunk's index on its rank, or None without virtual pipeline stages.
    """

    def __init__(
        self,
        architecture: Architecture,
        config: TransformerConfig,
        parallel: ParallelState,
        runtime: RuntimeConfig,
        vp_stage: int | None,
    ) -> None:
        first_layer = get_transformer_layer_offset(config, vp_stage)
        layer_indices = range(first_layer, first_layer + get_num_layers_to_build(config, vp_stage))
        vp_size = config.virtual_pipeline_model_parallel_size
        multiple = math.lcm(VOCAB_SIZE_DIVISIBLE_BY, parallel.tp_size)
        super().__init__(
            config,
            block_spec(architecture, layer_indices, uses_te(runtime), use_fp8=runtime.precision == "fp8"),
            vocab_size=math.ceil(architecture.vocab_size / multiple) * multiple,
            max_sequence_length=architecture.max_length,
            pre_process=parallel.is_first_pp_stage and is_vp_first_stage(vp_stage, vp_size),
            post_process=parallel.is_last_pp_stage and is_vp_last_stage(vp_stage, vp_size),
            share_embeddings_and_output_weights=architecture.tied_embeddings,
            # Megatron has one RoPE for all layers, so attention applies its own.
            position_embedding_type="none",
            vp_stage=vp_stage,
        )
        if self.post_process:
            is_tied = architecture.tied_embeddings
            weight = self.shared_embedding_or_output_weight() if is_tied else self.output_layer.weight
            vocab_start = parallel.tp_rank * len(weight)
            vocab = VocabShard(
                start=vocab_start,
                num_real_rows=max(architecture.vocab_size - vocab_start, 0),
                tp_group=parallel_state.get_tensor_model_parallel_group(),
                is_shared_with_embedding=is_tied and self.pre_process,
            )
            self.head = LMHead(weight, vocab, config.sequence_parallel)


class PackedGPTModel(nn.Module):
    """This rank's shard of the model: a chunk for each virtual pipeline stage.

    Its weights are uninitialized until a checkpoint is loaded.
    """

    def __init__(self, architecture: Architecture, runtime: RuntimeConfig, parallel: ParallelState) -> None:
        super().__init__()
        self.architecture = architecture
        self.runtime = runtime
        self.parallel = parallel
        self.config = transformer_config(architecture, runtime)
        """All chunks and their layers share this one object."""
        vp_size = self.config.virtual_pipeline_model_parallel_size
        vp_stages = range(vp_size) if vp_size else [None]
        self.chunks = [ModelChunk(architecture, self.config, parallel, runtime, stage) for stage in vp_stages]
        for index, chunk in enumerate(self.chunks):
            self.add_module(f"chunk_{index}", chunk)

    @property
    def layers(self) -> list[TransformerLayer]:
        """This rank's decoder layers. Each one's `layer_number` counts from 1 through the whole model."""
        return [layer for chunk in self.chunks for layer in chunk.decoder.layers]

    @property
    def head(self) -> LMHead:
        """The output layer, which only the last pipeline stage has."""
        return self.chunks[-1].head

    def cp_slice(self, batch: PackedBatch) -> slice:
        """Returns the contiguous range of a micro-batch's tokens that this context-parallel rank holds."""
        size = len(batch.tokens) // self.parallel.cp_size
        return slice(self.parallel.cp_rank * size, (self.parallel.cp_rank + 1) * size)

    def _padding_mask(self, module: nn.Module, batch: PackedBatch) -> Tensor:
        """Returns which of a chunk's tokens are padding, [1, tokens], for its routers."""
        mask = to_device(batch.padding_mask()[self.cp_slice(batch)])
        # Megatron divides the mask among the sequence-parallel ranks only in the chunk that has the embedding.
        if self.config.sequence_parallel and not get_attr_wrapped_model(module, "pre_process"):
            mask = mask.chunk(self.parallel.tp_size)[self.parallel.tp_rank]
        return mask[None]

    def forward_stage(self, module: nn.Module, batch: PackedBatch, output_fn: Callable[[Tensor], Tensor]) -> Tensor:
        """Runs one chunk on one micro-batch, through `module`: the chunk or its DDP wrapper.

        It returns the chunk's hidden states, or for the model's last chunk `output_fn` of them, after the final norm.
        """
        cp_slice = self.cp_slice(batch)
        return module(
            input_ids=to_device(batch.tokens[cp_slice]).long()[None],
            position_ids=None,
            attention_mask=None,
            padding_mask=self._padding_mask(module, batch) if self.architecture.experts else None,
            packed_seq_params=make_packed_seq_info(batch.cu_seqlens, self.architecture, cp_slice),
            output_processor=lambda hidden_states, **_: output_fn(hidden_states),
        )

    def forward_backward(
        self,
        micro_batches: Sequence[PackedBatch],
        z_loss_coeff: float = 0.0,
        ddp_chunks: Sequence[nn.Module] = (),
        with_head: bool = True,
    ) -> list[TokenScores]:
        """Runs Megatron's pipeline schedule. The last stage returns the scores of its tokens of each micro-batch.

        Without `ddp_chunks`, the chunks' DDP wrappers, it is forward-only. With them, the gradient of the global
        batch's mean loss is left in each parameter's `main_grad`. A forward-only pass that needs no scores
        may leave out the head.
        """
        all_scores: list[TokenScores] = []
        # Scoring and checks bring any number of micro-batches. A stage's own number is refused if it needs padding.
        padded = list(micro_batches)
        while not self.runtime.can_schedule(len(padded)):
            padded.append(make_batch([], len(micro_batches[0].tokens)))

        def forward_step(data_iterator: Iterator[PackedBatch], module: nn.Module) -> tuple[Tensor, Callable]:
            batch = next(data_iterator)
            labels = batch.labels[self.cp_slice(batch)]
            num_tokens = (labels != IGNORE_INDEX).sum(keepdims=True)
            if self.parallel.cp_rank == 0:
                num_tokens += batch.filtered_tokens

            def summed_loss(hidden: Tensor) -> Tensor:
                if not with_head:
                    return hidden.new_zeros(())
                weights = None if batch.loss_weights is None else to_device(batch.loss_weights[self.cp_slice(batch)])
                loss, scores = self.head(hidden, to_device(labels).long(), z_loss_coeff, weights)
                all_scores.append(scores)
                return loss

            def loss_func(loss: Tensor) -> tuple[Tensor, Tensor, dict]:
                # Under other settings, Megatron's schedule scales the loss after this.
                if self.config.calculate_per_token_loss and self.config.grad_scale_func is None:
                    mark_as_backward_root(loss)
                return loss, to_device(num_tokens)[0].int(), {}

            return self.forward_stage(module, batch, summed_loss), loss_func

        with torch.set_grad_enabled(bool(ddp_chunks)):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(padded) for _ in self.chunks],
                model=list(ddp_chunks or self.chunks),
                num_microbatches=len(padded),
                seq_length=len(micro_batches[0].tokens),
                micro_batch_size=1,
                forward_only=not ddp_chunks,
            )
        return all_scores[: len(micro_batches)]
