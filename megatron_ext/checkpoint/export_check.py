"""Reading an export back through the installed transformers, to see that it serves as it trained."""

from pathlib import Path
from typing import Any

import torch

from data_prep.tokenization.tokenizer import PROBES, Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.config.architecture import Architecture
from megatron_ext.ops.rope import rope_cos_sin
from midtrain_common.errors import MidtrainError

TOLERANCE = 1e-4
POSITIONS = 33


def check_export(folder: Path, architecture: Architecture) -> None:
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
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    expected = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if differing := set(expected.items()) ^ set(architecture.shapes().items()):
        return f"it expects other tensors, such as {min(differing)[0]}."
    return None


def rope_problem(config: Any, architecture: Architecture) -> str | None:
    """Runs a narrow model with the real layer pattern and head size, and looks at what each layer is handed."""
    from transformers import AutoModel

    narrow = {"hidden_size": architecture.head_dim, "num_attention_heads": 1, "num_key_value_heads": 1}
    config.update(narrow | {"intermediate_size": 8, "vocab_size": 8, "pad_token_id": None})
    model = AutoModel.from_config(config, dtype=torch.float32)
    handed: list[tuple[torch.Tensor, ...]] = []
    for layer in model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _module, _args, named: handed.append(named["position_embeddings"]), with_kwargs=True
        )
    for length in (architecture.original_length, architecture.max_length):
        positions = torch.linspace(0, length - 1, POSITIONS).long()
        handed.clear()
        with torch.no_grad():
            model(torch.zeros(1, POSITIONS, dtype=torch.long), position_ids=positions[None], use_cache=False)
        for layer, (kind, theirs) in enumerate(zip(architecture.layer_types, handed, strict=True)):
            ours = rope_cos_sin(
                architecture.ropes[kind], architecture.head_dim, positions, torch.full_like(positions, length)
            )
            # An angle's last bit is worth more the further along it is.
            allowed = TOLERANCE + positions[:, None] * 2.0**-22
            if any(((a.repeat(1, 2) - b[0]).abs() > allowed).any() for a, b in zip(ours, theirs, strict=True)):
                return f"it rotates layer {layer} ({kind}) differently within {length:,} positions."
    return None


def tokenizer_problem(folder: Path) -> str | None:
    from transformers import AutoTokenizer

    if (path := find_tokenizer(folder)) is None:
        return None
    ours, theirs = Tokenizer(TokenizerFile(path)), AutoTokenizer.from_pretrained(folder)
    name = type(theirs).__name__
    for token_id, token in enumerate(theirs.convert_ids_to_tokens(list(range(ours.size)))):
        if (trained := ours.codec.token(token_id)) is not None and token != trained:
            return f"its {name} has {token!r} for id {token_id}, and not {trained!r}."
    if theirs.eos_token_id != ours.eod:
        return f"its {name} ends a text with id {theirs.eos_token_id}, and not {ours.eod}."
    for text, ids in zip(PROBES, ours.codec.encode(PROBES), strict=True):
        if theirs(text)["input_ids"] != [*ours.opening, *ids]:
            return f"its {name} opens or splits {text!r} differently."
    return None
