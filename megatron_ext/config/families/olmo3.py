"""OLMo 3: OLMo 2 with a sliding window in three layers of four."""

from megatron_ext.config.families.family import Family

FAMILY = Family(
    model_type="olmo3",
    model_class="Olmo3ForCausalLM",
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 500_000.0, "max_position_embeddings": 2048, "sliding_window": 4096},
    norm_after=True,
    qk_norm="projection",
    full_attention_every=4,
)
