"""Steps on weighted losses, which tests run inside the ranks."""

from unittest import mock

import torch

from data_prep.loader.responses import PackedResponses
from megatron_ext.checkpoint.reader import StateDictReader, open_reader
from megatron_ext.model.parallel import model_parallel
from megatron_ext.training.weighted_step import response_log_probs, weighted_grads
from tests.support.rank_side import new_trainer


def grads_beside(trainer, expected_grads):
    """Returns the name, the gradient and the expected gradient of each parameter shard of every rank."""
    tensors = {name: torch.from_numpy(grad) for name, grad in expected_grads.items()}
    expected = StateDictReader(trainer.model.architecture, tensors)
    rows = [
        (
            shard.param_shard.mapping.key,
            shard.main_grad.cpu().numpy().copy(),
            shard.param_shard.read(expected, "param", shard.start, shard.end).numpy(),
        )
        for shard in trainer.optimizer_shards
    ]
    return [row for rank_rows in trainer.parallel.all_gather_object(rows) for row in rank_rows]


def log_probs_and_grads(_reporter, checkpoint, runtime, responses, weights, expected_grads):
    """Returns every rank's log-probabilities, and `grads_beside`. A micro-batch has several chunks of logits."""
    with (
        model_parallel(runtime) as parallel,
        mock.patch.dict("megatron_ext.model.loss.CHUNK_LOGITS", cpu=1 << 13, cuda=1 << 13),
    ):
        trainer = new_trainer(open_reader(checkpoint), runtime, parallel)
        packed = PackedResponses(responses, 32)
        log_probs = response_log_probs(trainer, packed)
        weighted_grads(trainer, packed, weights)
        return parallel.all_gather_object(log_probs), grads_beside(trainer, expected_grads)
