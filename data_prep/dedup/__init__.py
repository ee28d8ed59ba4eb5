"""Exact and near-duplicate detection across a source's parts."""
