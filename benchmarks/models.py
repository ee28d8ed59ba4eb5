"""The Hugging Face configs of the models that benchmarks use. Their weights are random."""

OLMO2_1B = {
    "model_type": "olmo2",
    "vocab_size": 100_352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
}
OLMO3_7B = {
    "model_type": "olmo3",
    "vocab_size": 100_352,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "sliding_window": 4096,
}
OLMO_HYBRID_7B = {
    "model_type": "olmo_hybrid",
    "vocab_size": 100_352,
    "hidden_size": 3840,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 30,
    "rope_parameters": {"rope_theta": None},
}
OLMOE_1B_7B = {
    "model_type": "olmoe",
    "vocab_size": 50_304,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
}
SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
SHAPES = {"olmo2-1b": OLMO2_1B, "smollm2-135m": SMOLLM2_135M}
