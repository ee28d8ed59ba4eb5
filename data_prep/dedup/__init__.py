"""Exact and near-duplicate detection, within a source and across sources.

`search` runs the passes. Signatures (`minhash`) give pairs of similar documents (`candidates`). For near-dedup, the
texts of each pair (`candidate_texts`) are then aligned (`alignment`), to tell a copy from another question on the same
passage (`differences`, `line_kinds`).
"""
