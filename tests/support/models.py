"""Tiny reference models, made and run by transformers alone.

They are "awkward": their sizes divide badly and their norm weights are far from 1, so that mistakes show.
"""

import copy

import torch
import transformers

from tests.support.corpus import EOD, write_word_tokenizer

FAMILIES = ["llama", "olmo2", "olmo3", "qwen3"]
"""The families that every test of the model runs on. test_dense_families.py has the other dense ones."""
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3}
FAMILY_FIELDS = {
    "olmo3": {"sliding_window": 8},
    "qwen2": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "smollm3": {"tie_word_embeddings": True, "bos_token_id": None},
    "phi3": {"hidden_size": 128, "original_max_position_embeddings": 32},
    "gpt_neox": {"hidden_size": 96, "num_attention_heads": 4},
    "olmoe": EXPERTS | {"head_dim": 6, "intermediate_size": 20},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 24, "norm_topk_prob": True, "tie_word_embeddings": True},
}
transformers.logging.disable_progress_bar()


def awkward_config(family, **changes):
    sizes = {
        "vocab_size": 1003,
        "hidden_size": 48,
        "head_dim": 16,
        "intermediate_size": 72,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32,
        "tie_word_embeddings": family == "llama",
        "eos_token_id": EOD,
        "pad_token_id": None,
    }
    fields = sizes | FAMILY_FIELDS.get(family, {}) | changes
    if family == "gpt_neox":
        del fields["head_dim"], fields["num_key_value_heads"]
    # transformers fills in the RoPE parameters that it is given.
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))


def save_awkward(folder, family, seed=0, dtype=torch.float32, **changes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(awkward_config(family, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.normal_(1, 0.3)
            else:
                parameter.normal_(0, 0.17)
    model.to(dtype).save_pretrained(folder)
    write_word_tokenizer(folder)
    return folder


def read_whole(reader, name, kind="param"):
    """Returns a whole tensor, or its Adam moment, from a `CheckpointReader`."""
    return reader.read(reader.all_rows(name), kind)


def load(folder, dtype=torch.float32):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **plain)


def logits_alone(model, documents):
    """Returns the logits of all documents, [tokens, vocab], with each document run alone."""
    with torch.no_grad():
        return torch.cat([model(torch.as_tensor(document)[None]).logits[0] for document in documents])


def mean_loss(model, documents, z_loss_coeff=0.0):
    """Returns the mean cross-entropy, and the same plus z-loss, over documents that each run alone."""
    entropy = z_loss = count = 0
    for ids in (torch.as_tensor(document, dtype=torch.long) for document in documents):
        logits = model(ids[None]).logits[0, :-1].float()
        entropy = entropy + torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")
        z_loss = z_loss + logits.logsumexp(-1).square().sum()
        count += len(ids) - 1
    return entropy / count, (entropy + z_loss_coeff * z_loss) / count
