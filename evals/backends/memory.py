"""How many GPUs a copy of the model needs for lm-eval, and how many tokens then fit in a batch.

The figures follow from the tensors' shapes. They depend on the card's whole memory and never on what is free, so that
every worker divides a batch in the same way.
"""

from evals.backends.specs import ScoredModel
from megatron_ext.config.delta_net import DeltaNetSizes
from megatron_ext.config.sizes import LINEAR_ATTENTION
from midtrain_common.errors import MidtrainError

USABLE_SHARE = 0.9
"""The share of a card that transformers may fill. The rest is for CUDA contexts and fragmentation."""
VLLM_SHARE = 0.8
"""vLLM's `gpu_memory_utilization`. The logits that log-likelihoods need come on top of it."""
VLLM_WORKSPACE = 4 << 30
"""The bytes on each GPU that vLLM is taken to need for activations and CUDA graphs."""
LONGEST_EXPECTED_PROMPT = 16_384
"""Under transformers, a copy of the model gets room for one prompt of this many tokens, the suites' longest."""
GB = 1e9


def card_bytes() -> int:
    """Returns the memory of this machine's first GPU, or 0 if it has none."""
    import torch

    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0


def bytes_per_value(model: ScoredModel) -> int:
    return 4 if model.precision == "fp32" else 2


def weight_bytes(model: ScoredModel) -> int:
    return model.architecture.parameters * bytes_per_value(model)


def kv_cache_bytes(model: ScoredModel) -> int:
    """Returns the bytes of one token's keys and values, in all attention layers."""
    sizes = model.architecture
    return 2 * len(sizes.attention_layers) * sizes.num_kv_heads * sizes.head_dim * bytes_per_value(model)


def bytes_per_token(model: ScoredModel, gpus: int, length: int, with_logits: bool) -> float:
    """Returns what each token of a batch takes under transformers, on the fullest of the GPUs that share the layers."""
    sizes = model.architecture
    # One layer's activations, its norms in fp32, and a row of the attention mask.
    in_mlp = 3 * sizes.ffn_hidden_size
    if experts := sizes.experts:
        # The token is copied for each of its experts, and so is the result, twice.
        in_mlp = experts.top_k * 3 * (experts.ffn_hidden_size + sizes.hidden_size)
    values = in_mlp + 8 * sizes.hidden_size + 2 * length
    if LINEAR_ATTENTION in sizes.layer_types:
        # transformers' plain delta rule holds some six fp32 tensors each of a head's keys, values and chunk of 64.
        delta = DeltaNetSizes.of(sizes)
        values += 6 * delta.value_heads * (delta.key_dim + delta.value_dim + 64) * 4 // bytes_per_value(model)
    if with_logits:
        # lm-eval holds the logits, their log-softmax, and the log-softmax of the batch before.
        values += 3 * sizes.vocab_size
    return kv_cache_bytes(model) / gpus + values * bytes_per_value(model)


def rows_that_fit(model: ScoredModel, card: int, length: int, with_logits: bool) -> int:
    """Returns how many sequences of `length` tokens transformers can run at once. It is at least one."""
    free = card * USABLE_SHARE - weight_bytes(model) / model.gpus
    return max(int(free / (length * bytes_per_token(model, model.gpus, length, with_logits))), 1)


def card_needed(model: ScoredModel, gpus: int) -> float:
    """Returns the memory that each of `gpus` cards must have, for the weights and one long sequence."""
    length = model.given_max_length or model.architecture.max_length
    if model.harness.backend == "vllm":
        # vLLM refuses to start unless its cache holds a sequence of the greatest length. GPUs may repeat KV heads.
        cache = length * kv_cache_bytes(model) / min(gpus, model.architecture.num_kv_heads)
        share = model.harness.args.get("gpu_memory_utilization", VLLM_SHARE)
        return (weight_bytes(model) / gpus + cache + VLLM_WORKSPACE) / share
    length = min(length, LONGEST_EXPECTED_PROMPT)
    return (weight_bytes(model) / gpus + length * bytes_per_token(model, gpus, length, False)) / USABLE_SHARE


def can_split(model: ScoredModel, gpus: int) -> bool:
    """Whether the back end can lay the model over so many GPUs: transformers by layers, and vLLM by heads."""
    sizes = model.architecture
    if model.harness.backend == "hf":
        return gpus <= sizes.num_layers
    return sizes.num_heads % gpus == 0 and (sizes.num_kv_heads % gpus == 0 or gpus % sizes.num_kv_heads == 0)


def gpus_per_copy(model: ScoredModel, gpus_on_node: int, card: int) -> int:
    """Returns how many GPUs hold one copy of the model. Without a `card`, CPU workers count as the GPUs."""
    args = model.harness.args
    given = model.harness.gpus or args.get("tensor_parallel_size") or (args.get("parallelize") and gpus_on_node)
    if given:
        if given > gpus_on_node:
            raise MidtrainError(f"lm_eval: it asks for {given} GPUs for each copy, and a node has {gpus_on_node}.")
        return given
    if not card:
        return 1
    possible = [gpus for gpus in range(1, gpus_on_node + 1) if can_split(model, gpus)]
    if not (fitting := [gpus for gpus in possible if card_needed(model, gpus) <= card]):
        raise MidtrainError(
            f"lm_eval: on {possible[-1]} GPUs the model needs about {card_needed(model, possible[-1]) / GB:.0f} GB of "
            f"each, and they have {card / GB:.0f} GB. Ask for more GPUs on a node, lower lm_eval.args.max_length, or "
            "set lm_eval.gpus to try anyway."
        )
    # GPUs that would be left over give the copies more room.
    return max(gpus for gpus in fitting if gpus_on_node // gpus == gpus_on_node // fitting[0])
