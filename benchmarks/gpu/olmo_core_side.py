"""The peer, inside a rank: a step of OLMo-core's own train module, compiled on a GPU."""

import os
import sys
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.gpu.rank_side import batches_of
from benchmarks.gpu.work import Work
from benchmarks.speed import training_step
from data_prep.loader.batch import PackedBatch
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.delta_net import DeltaNetSizes

# OLMo-core imports cached_path, which needs two clouds' clients and an older huggingface_hub. A step reads no file.
for module_name in ("cached_path", "cached_path.schemes", "cached_path.schemes.scheme_client"):
    s3_client = type("S3Client", (), {"recoverable_errors": ()})
    sys.modules[module_name] = mock.MagicMock(SchemeClient=object, S3Client=s3_client)

from olmo_core.config import DType  # noqa: E402
from olmo_core.distributed.parallel import DataParallelType  # noqa: E402
from olmo_core.float8 import AOFloat8LinearConfig, Float8Config  # noqa: E402
from olmo_core.nn import attention, feed_forward, transformer  # noqa: E402
from olmo_core.nn.attention.recurrent import GatedDeltaNetConfig  # noqa: E402
from olmo_core.optim import AdamWConfig  # noqa: E402
from olmo_core.train import train_module  # noqa: E402

WITHOUT_DOCUMENT_MASKS = ("torch", "te")
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "FS_LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def obstacle(work: Work, backend: str) -> str | None:
    """Returns why OLMo-core cannot do the work with that attention back end here, if it cannot."""
    if work.model["model_type"] in ("olmoe", "olmo_hybrid") and not torch.cuda.is_available():
        return "OLMo-core's experts and Gated DeltaNet need a GPU."
    if backend == "torch" and work.seq_len > 16_384:
        return "Its torch attention would build a mask of [tokens, tokens] for the window."
    try:
        attention.AttentionBackendName(backend).assert_supported()
    except RuntimeError as error:
        return str(error)
    return None


def model_config(sizes: Architecture, backend: str) -> Any:
    """Returns OLMo-core's config of the same model."""
    common = {
        "d_model": sizes.hidden_size,
        "vocab_size": sizes.vocab_size,
        "n_layers": sizes.num_layers,
        "n_heads": sizes.num_heads,
        "qk_norm": True,
        "attn_backend": attention.AttentionBackendName(backend),
    }
    ffn_size = sizes.config["intermediate_size"]
    if experts := sizes.experts:
        return transformer.TransformerConfig.llama_like_moe(
            **common, num_experts=experts.num_experts, top_k=experts.top_k, expert_hidden_size=ffn_size, dropless=True
        )
    if any(windows := [sizes.window_of(layer) for layer in range(sizes.num_layers)]):
        common["sliding_window"] = attention.SlidingWindowAttentionConfig(
            pattern=[window or -1 for window in windows],
            force_full_attention_on_first_layer=False,
            force_full_attention_on_last_layer=False,
        )
    config = transformer.TransformerConfig.llama_like(
        **common,
        block_name=transformer.TransformerBlockType.reordered_norm,
        feed_forward=feed_forward.FeedForwardConfig(hidden_size=ffn_size, bias=False),
    )
    if len(sizes.attention_layers) == sizes.num_layers:
        return config
    delta = DeltaNetSizes.of(sizes)
    mixer = GatedDeltaNetConfig(delta.key_heads, head_dim=delta.key_dim, expand_v=delta.value_dim / delta.key_dim)
    blocks = {
        "full_attention": replace(config.block, sequence_mixer=replace(config.block.sequence_mixer, rope=None)),
        "linear_attention": replace(config.block, name=transformer.TransformerBlockType.default, sequence_mixer=mixer),
    }
    return replace(config, block=blocks, block_pattern=list(sizes.layer_types))


def peer_batch(micro_batches: list[PackedBatch], work: Work) -> dict:
    """Returns a global batch as OLMo-core's collator does."""
    tokens = np.concatenate([batch.tokens for batch in micro_batches])
    batch = {"input_ids": torch.from_numpy(tokens).view(-1, work.seq_len).long()}
    if work.documents == "whole":
        return batch
    lengths = np.concatenate([np.diff(batch.cu_seqlens) for batch in micro_batches])
    sequence_ends = np.flatnonzero(lengths.cumsum() % work.seq_len == 0) + 1
    rows = [torch.from_numpy(row).int() for row in np.split(lengths, sequence_ends[:-1])]
    doc_lens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return batch | {"doc_lens": doc_lens, "max_doc_lens": doc_lens.amax(1).tolist()}


def time_step(work: Work, backend: str, precision: str) -> dict:
    """Times a step. A back end that cannot mask documents gets whole ones, and is credited with their FLOPs."""
    if backend in WITHOUT_DOCUMENT_MASKS:
        work = replace(work, documents="whole")
    os.environ.update(ONE_RANK, NUM_NODES="1")
    sizes = Architecture.from_config(work.config)
    config = model_config(sizes, backend)
    if config.num_params != sizes.parameters:
        raise ValueError(f"The peer's model has {config.num_params} parameters, and ours {sizes.parameters}.")
    module = train_module.TransformerTrainModuleConfig(
        rank_microbatch_size=work.micro_batch * work.seq_len,
        max_sequence_length=work.seq_len,
        optim=AdamWConfig(lr=training_step.LR, betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        compile_model=torch.cuda.is_available(),
        float8_config=Float8Config(ao=AOFloat8LinearConfig.recommended()) if precision == "fp8" else None,
        dp_config=train_module.TransformerDataParallelConfig(
            name=DataParallelType.fsdp, param_dtype=DType.bfloat16, reduce_dtype=DType.float32
        ),
        z_loss_multiplier=training_step.Z_LOSS_COEFF,
        max_grad_norm=1.0,
    ).build(config.build(init_device="meta"))
    # The module reports its metrics to a trainer, of which a step needs nothing else.
    module._trainer = mock.MagicMock()
    losses = []
    module.record_ce_loss = lambda loss, *_: losses.append(loss)

    def step(micro_batches: list[PackedBatch]) -> float:
        module.train_batch(peer_batch(micro_batches, work))
        module.optim_step()
        module.zero_grads()
        return losses[-1].item()

    return training_step.measure(step, sizes, batches_of(work), with_profile=True) | {"documents": work.documents}
