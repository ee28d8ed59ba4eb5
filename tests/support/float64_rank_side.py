"""The part of float64.py that runs inside a rank."""

import itertools
from functools import partial
from unittest import mock

import torch

from megatron_ext.checkpoint.formats.megatron_names import MOMENT_KINDS
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.model.backends.kernels import TorchAttention
from megatron_ext.training.trainer import NO_DECAY_PATTERNS, Trainer

real_attention = TorchAttention.forward
FAULTS = {
    "the epsilon of queries and keys": mock.patch("megatron_ext.ops.delta_rule.L2_NORM_EPS", 1.1e-6),
    "the epsilon of the output norm": mock.patch("megatron_ext.model.delta_net.OUTPUT_NORM_EPS", 1.01e-5),
    "softplus's threshold": mock.patch(
        "torch.nn.functional.softplus", partial(torch.nn.functional.softplus, threshold=5)
    ),
    "attention's scale": mock.patch.object(
        TorchAttention, "forward", lambda self, query, *others: real_attention(self, query * 1.0001, *others)
    ),
    "no decay of A_log": mock.patch.dict(NO_DECAY_PATTERNS, embedding=(*NO_DECAY_PATTERNS["embedding"], "*A_log")),
}


def record_next_job(_reporter, numbered, folder, fault):
    """Makes the next job save the tensors of each `Step`. `run_job` ends the patches."""
    reader = open_reader(numbered)
    real_step = Trainer.optimizer_step
    step_numbers = itertools.count(1)

    def recorded_step(trainer, *arguments):
        shards = trainer.optimizer_shards
        numbers = torch.cat([shard.param_shard.read(reader, "param", shard.start, shard.end) for shard in shards])
        order = numbers.argsort()[(numbers == 0).sum() :]

        def flat(kind):
            pieces = [shard.main_grad if kind == "grad" else shard.state[kind] for shard in shards]
            return torch.cat(pieces).cpu()[order]

        weights, grads = flat("param"), flat("grad")
        adam_state = {kind: flat(kind) for kind in MOMENT_KINDS} | {"step": torch.tensor(float(trainer.adam_step))}
        real_step(trainer, *arguments)
        torch.save([weights, grads, flat("param"), adam_state], folder / f"step-{next(step_numbers)}.pt")

    mock.patch.object(Trainer, "optimizer_step", recorded_step).start()
    if fault:
        FAULTS[fault].start()
