"""The checks of `make gpu`. docs/gpu.md describes them."""
