"""The parts of an RLVR step, which tests run inside the ranks."""

from pathlib import Path
from unittest import mock

import torch

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.model.parallel import model_parallel
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.rlvr import update
from megatron_ext.rlvr.sampler import Request, Sample, SamplerSetup, Stops, without_padding
from megatron_ext.rlvr.transformers_sampler import TransformersSampler
from megatron_ext.rlvr.weights import current_weights
from tests.support.rank_side import new_trainer
from tests.support.weighted_side import grads_beside


def two_updates(_reporter, checkpoint, runtime, groups, second_model, expected_grads):
    """Returns the loss and `grads_beside` of two updates. In place of Adam's step, the first loads `second_model`."""
    groups = [update.RewardedGroup(prompt, list(map(Sample._make, each)), rewards) for prompt, each, rewards in groups]
    results = []
    with model_parallel(runtime) as parallel:
        trainer = new_trainer(open_reader(checkpoint), runtime, parallel)
        real_step = update.weighted_step

        def recorded_step(*arguments):
            metrics = real_step(*arguments)
            results.append((metrics["loss"], grads_beside(trainer, expected_grads[len(results)])))
            trainer.load(open_reader(second_model), load_optimizer_state=False)
            return metrics

        with mock.patch.object(update, "weighted_step", recorded_step), mock.patch.object(trainer, "optimizer_step"):
            metrics = update.update_policy(trainer, groups, 32, 2, 0.0, SkipThresholds())
    return results, metrics


def samples(_reporter, checkpoint, runtime, tokenizer_path, design, requests, stop_ids=()):
    """Returns each rank's responses, from a sampler that has been released once and then loaded again."""
    tokenizer = Tokenizer(TokenizerFile(tokenizer_path))
    architecture = without_padding(checkpoint.architecture, tokenizer.size)
    stops = Stops.of(checkpoint.architecture, tokenizer, stop_ids, design.until)
    with model_parallel(runtime) as parallel:
        trainer = new_trainer(open_reader(checkpoint), runtime, parallel)
        sampler = TransformersSampler(SamplerSetup(architecture, torch.float32, stops, design, 32, Path(), Path()))
        sampler.release()
        sampler.load(current_weights(trainer, torch.float32, architecture.vocab_size))
        return parallel.all_gather_object(sampler.sample(list(map(Request._make, requests))))
