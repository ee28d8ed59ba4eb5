"""Tokenizers, read from their own files. `Tokenizer` turns texts into documents' ids, through a `Codec`."""
