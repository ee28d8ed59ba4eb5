"""The Hugging Face configs of the models that benchmarks use. Their weights are random."""

OLMO2_1B = {
    "model_type": "olmo2",
    "vocab_size": 100_352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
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
