"""A model's architecture, read from its Hugging Face config. Needs no torch."""
