"""The signatures of a part's documents."""

from data_prep.dedup.candidates import SignatureTask

__all__ = ["SignatureTask"]
