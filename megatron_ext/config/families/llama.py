"""Llama 2 and 3, SmolLM2, and others that use LlamaForCausalLM."""

from megatron_ext.config.families.family import Family

FAMILY = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    defaults={"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "max_position_embeddings": 2048},
    fixed={"rope_interleaved": False},
    inert=("pretraining_tp", "is_llama_config"),
)
