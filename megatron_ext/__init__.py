"""What midtrain adds to Megatron-core: model families, packed attention, the training loop, checkpoints and soups.

`config/`, `job_specs.py` and `launch/` load without torch, and `checkpoint/` and `ops/` without Megatron. `model/`,
`training/` and `jobs/` import Megatron, which takes seconds, so only ranks import them.
"""
