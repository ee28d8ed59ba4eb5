"""Rows that are all padding, as the feed gives where it skips documents."""

import math
from dataclasses import dataclass

import pytest

from data_prep.loader.batch import make_batch
from megatron_ext.checkpoint.identify import Checkpoint, open_checkpoint
from tests.support.in_ranks import Quiet

TEXT, PADDING = make_batch([list(range(5, 25))], 32, 0), make_batch([], 32, 0)


@dataclass
class Steps:
    function = "tests.megatron_ext.test_empty_batches:take_steps"
    checkpoint: Checkpoint
    batches: list


def take_steps(job, _link):
    import megatron_ext.model  # noqa: F401 (applies the patches)
    from megatron_ext.checkpoint.reader import open_weights
    from megatron_ext.model.parallel import model_parallel
    from megatron_ext.training.step import take_step
    from megatron_ext.training.trainer import Trainer
    from recipes.schema.training import OptimizerSettings, RuntimeConfig

    with model_parallel(execution := RuntimeConfig(precision="fp32")) as world:
        trainer = Trainer(job.checkpoint.architecture, execution, OptimizerSettings(), world)
        trainer.load(open_weights(job.checkpoint), with_moments=False)
        return [take_step(trainer, rows, ["web"], 1e-4, 1e-2, [math.inf] * 2) for rows in job.batches]


def test_padding_changes_neither_a_step_nor_the_steps_after_it(pools, awkward):
    base = open_checkpoint(awkward["olmo3"])
    plain = pools[1].run(Steps(base, [[TEXT]] * 3), Quiet())
    first, empty, *rest = pools[1].run(Steps(base, [[PADDING, TEXT], [PADDING] * 2, [TEXT], [TEXT]]), Quiet())
    assert [empty[key] for key in ("loss", "z_loss", "grad_norm", "loss_by_source", "skipped")] == [0, 0, 0, {}, True]
    for key in ("loss", "z_loss", "grad_norm"):
        assert [step[key] for step in (first, *rest)] == pytest.approx([step[key] for step in plain], rel=1e-4)
