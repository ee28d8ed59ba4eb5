"""Dense Qwen 3: Llama with a QK-norm on each head."""

from megatron_ext.config.families.family import Family

FAMILY = Family(
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "max_position_embeddings": 32768,
        "head_dim": 128,
        "num_key_value_heads": 32,
    },
    qk_norm="head",
    fixed={"use_sliding_window": False},
    inert=("sliding_window", "max_window_layers"),
)
