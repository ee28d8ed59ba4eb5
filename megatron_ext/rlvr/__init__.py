"""Reinforcement learning with verifiable rewards, as an objective of the training loop.

In each step, `objective` has `weights` copy the model into a sampler, `rollouts` sample and judge groups of responses,
and `loss` turn their rewards into a weight for each token.
"""
