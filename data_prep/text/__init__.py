"""Normalizing, hashing and scoring text, for filters, dedup and decontamination."""
