"""DPO's steps, which tests run inside the ranks."""

from contextlib import nullcontext
from unittest import mock

import numpy as np

from data_prep.loader.responses import Response
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.model.parallel import model_parallel
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.training import dpo
from megatron_ext.training.trainer import Trainer
from tests.support.weighted_side import grads_beside


def planted(fault):
    real_weights, real_margins, real_pack = dpo.token_weights, dpo.margins_of, dpo.pack

    def without_eod(response):
        return Response(response.tokens[:-1], response.prompt_length)

    faults = {
        "no reference": ("margins_of", lambda policy, reference, beta: real_margins(policy, 0 * reference, beta)),
        "constant weights": ("token_weights", lambda packed, margins, beta: real_weights(packed, 0 * margins, beta)),
        "weights not divided by lengths": (
            "token_weights",
            lambda *arguments: [weights * np.size(weights) for weights in real_weights(*arguments)],
        ),
        "no end token": (
            "pack",
            lambda pairs, seq_len: real_pack(
                [pair._replace(chosen=without_eod(pair.chosen), rejected=without_eod(pair.rejected)) for pair in pairs],
                seq_len,
            ),
        ),
    }
    return mock.patch.object(dpo, *faults[fault]) if fault else nullcontext()


def losses_and_grads(reporter, job, policy, expected_grads, fault):
    """Scores the job's pairs with its parent. Then returns each step's loss and `grads_beside`, all at `policy`."""
    settings = job.loader_config.settings
    with model_parallel(settings) as parallel, planted(fault):
        trainer = Trainer(job.architecture, settings, settings.optimizer, parallel)
        objective = dpo.Dpo(job, trainer, reporter)
        assert objective.needs_parent()
        trainer.load(open_reader(job.parent), load_optimizer_state=False)
        objective.measure_parent()
        trainer.load(open_reader(policy), load_optimizer_state=False)
        results = []
        for step, expected in enumerate(expected_grads, 1):
            metrics = objective.train_step(step, objective.read(step), 0.0, SkipThresholds())
            results.append((metrics["loss"], grads_beside(trainer, expected)))
        return results
