"""lm-eval, in processes of its own: it takes seconds to import, and must not meet the trainer's patches.

Only `jobs` may be imported elsewhere.
"""
