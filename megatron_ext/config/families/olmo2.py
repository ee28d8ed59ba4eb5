"""OLMo 2: norms after each block's branches, and QK-norm across all heads."""

from megatron_ext.config.families.family import Family

FAMILY = Family(
    model_type="olmo2",
    model_class="Olmo2ForCausalLM",
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 10_000.0, "max_position_embeddings": 2048},
    norm_after=True,
    qk_norm="projection",
)
