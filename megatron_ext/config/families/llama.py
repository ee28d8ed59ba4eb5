"""Llama 2 and 3, SmolLM2, and other models that use LlamaForCausalLM."""

from megatron_ext.config.families.base import ModelSpec


class Llama(ModelSpec):
    """Pre-norm layers with grouped-query attention and a SwiGLU MLP, which is what `ModelSpec` itself describes."""

    model_type = "llama"
    hf_class = "LlamaForCausalLM"
    config_defaults = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "max_position_embeddings": 2048}
    fixed_fields = {**ModelSpec.fixed_fields, "rope_interleaved": False}
    inert_fields = (*ModelSpec.inert_fields, "pretraining_tp", "is_llama_config")


SPEC = Llama()
