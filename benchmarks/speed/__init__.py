"""The rows of `python -m benchmarks`, each of which times midtrain beside a peer."""
