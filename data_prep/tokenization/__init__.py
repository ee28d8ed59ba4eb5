"""Tokenizers, read from their own files, with the framing of a document."""
