"""Reading an export back through the installed transformers, to see that it serves as it trained."""

from pathlib import Path
from typing import Any

import torch

from data_prep.tokenization.tokenizer import SAMPLE_TEXTS, Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.checkpoint.formats.hf_convolutions import joined_shapes
from megatron_ext.checkpoint.formats.hf_names import has_fused_experts, stored_shapes
from megatron_ext.config.architecture import HEAD, Architecture
from megatron_ext.config.sizes import LINEAR_ATTENTION
from megatron_ext.ops.rope import rope_cos_sin
from midtrain_common.errors import MidtrainError

ROPE_TOLERANCE = 1e-4
NUM_POSITIONS = 33
"""How many positions, spread over the context, RoPE is compared at."""


def check_export(folder: Path, architecture: Architecture) -> None:
    """Refuses an export whose tensor shapes, RoPE or tokenizer transformers reads differently from midtrain."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        problem = shape_problem(config, architecture) or rope_problem(config, architecture) or tokenizer_problem(folder)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if problem:
        raise MidtrainError(
            f"transformers {transformers.__version__} would not serve this model as it was trained: {problem} "
            "The checkpoint is safe. Install the release in midtrain's constraints.txt, and run again."
        )


def shape_problem(config: Any, architecture: Architecture) -> str | None:
    """Returns how the tensors that transformers expects differ from the export's, or None if they do not."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if HEAD in expected:
        # Whatever a family's files call the head, later releases rename it so as they load it.
        expected[architecture.spec.stored_name(HEAD)] = expected.pop(HEAD)
    exported = stored_shapes(architecture, has_fused_experts(expected))
    if differing := set(joined_shapes(expected).items()) ^ set(joined_shapes(exported).items()):
        return f"it expects other tensors, such as {min(differing)[0]}."
    return None


def rope_problem(config: Any, architecture: Architecture) -> str | None:
    """Returns which layer transformers gives other RoPE cosines or sines than training did, or None if none.

    It runs a one-head model with the real layer types and head size, and records what each layer is given.
    """
    from transformers import AutoModel

    one_head = {"hidden_size": architecture.head_dim, "num_attention_heads": 1, "num_key_value_heads": 1}
    config.update(one_head | {"intermediate_size": 8, "vocab_size": 8, "pad_token_id": None})
    options = {}
    if architecture.experts:
        # The default, a grouped product, refuses some head sizes.
        options["experts_implementation"] = "eager"
        config.update({"moe_intermediate_size": 8, "num_experts": 1, "num_experts_per_tok": 1})
    if LINEAR_ATTENTION in architecture.layer_types:
        config.update({"linear_num_key_heads": 1, "linear_num_value_heads": 1})
    model = AutoModel.from_config(config, dtype=torch.float32, **options)
    cos_sin_by_layer: list[tuple[torch.Tensor, ...] | None] = []
    for layer in model.layers:
        layer.register_forward_pre_hook(
            lambda _module, _args, kwargs: cos_sin_by_layer.append(kwargs["position_embeddings"]), with_kwargs=True
        )
    for length in (architecture.original_length, architecture.max_length):
        positions = torch.linspace(0, length - 1, NUM_POSITIONS).long()
        document_lengths = torch.full_like(positions, length)
        # An angle's rounding error grows with its position.
        tolerance = ROPE_TOLERANCE + positions[:, None] * 2.0**-22
        cos_sin_by_layer.clear()
        with torch.no_grad():
            model(torch.zeros(1, NUM_POSITIONS, dtype=torch.long), position_ids=positions[None], use_cache=False)
        for layer, (layer_type, served) in enumerate(zip(architecture.layer_types, cos_sin_by_layer, strict=True)):
            rope = architecture.rope_of(layer)
            # A layer that its family exempts is handed the tables like any other, and does not use them.
            if not architecture.spec.has_rope(architecture, layer) or not (rope or served):
                continue
            if not (rope and served):
                return f"it {'rotates' if served else 'does not rotate'} layer {layer} ({layer_type})."
            trained = rope_cos_sin(rope, architecture.head_dim, positions, document_lengths)
            # transformers' tables are [1, tokens, rotary_dim], and hold each frequency twice.
            for trained_table, served_table in zip(trained, served, strict=True):
                if ((trained_table.repeat(1, 2) - served_table[0]).abs() > tolerance).any():
                    return f"it rotates layer {layer} ({layer_type}) differently within {length:,} positions."
    return None


def tokenizer_problem(folder: Path) -> str | None:
    """Returns how transformers' reading of the export's tokenizer differs from midtrain's, or None if it does not."""
    from transformers import AutoTokenizer

    if (path := find_tokenizer(folder)) is None:
        return None
    ours = Tokenizer(TokenizerFile(path))
    theirs = AutoTokenizer.from_pretrained(folder)
    name = type(theirs).__name__
    for token_id, token in enumerate(theirs.convert_ids_to_tokens(list(range(ours.size)))):
        if (trained := ours.codec.token(token_id)) is not None and token != trained:
            return f"its {name} has {token!r} for id {token_id}, and not {trained!r}."
    if theirs.eos_token_id != ours.eod:
        return f"its {name} ends a text with id {theirs.eos_token_id}, and not {ours.eod}."
    for text, ids in zip(SAMPLE_TEXTS, ours.codec.encode(SAMPLE_TEXTS), strict=True):
        if theirs(text)["input_ids"] != [*ours.opening, *ids]:
            return f"its {name} opens or splits {text!r} differently."
    return None
