"""Filters and transforms. Each takes a stream of documents, and passes on those already dropped."""
