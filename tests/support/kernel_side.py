"""Runs inside the ranks: the kernel check, with a fault planted in the optimizer or in the save."""

import contextlib
from unittest import mock

from megatron.core.optimizer import DistributedOptimizer

from megatron_ext.model.parallel import model_parallel
from megatron_ext.ops import adam
from megatron_ext.training import kernel_check
from midtrain_common.errors import MidtrainError
from tests.slurm.doctor.in_ranks import planted


def adam_with(**wrong_arguments):
    real = adam.adamw
    return mock.patch.object(adam, "adamw", lambda **arguments: real(**arguments | wrong_arguments))


def weights_copied_only_at_loading():
    real_step = DistributedOptimizer.step_with_ready_grads

    def step(optimizer):
        with mock.patch.object(optimizer, "_copy_main_params_to_model_params"):
            return real_step(optimizer)

    return mock.patch.object(DistributedOptimizer, "step_with_ready_grads", step)


FAULTS = {
    "no clipping": lambda: adam_with(grad_scale=None),
    "no skipping": lambda: adam_with(found_inf=None),
    "no decay": lambda: adam_with(weight_decay=0.0),
    "stale weights": weights_copied_only_at_loading,
    "wrong moments": lambda: planted("wrong moments"),
}


def verdict(_reporter, architecture, runtime, fault, scratch):
    """Returns the kernel check's message, with the fault on the last rank alone."""
    with model_parallel(runtime) as parallel:
        is_faulty = fault and parallel.rank == parallel.world_size - 1
        with FAULTS[fault]() if is_faulty else contextlib.nullcontext():
            try:
                return kernel_check.check_kernels(architecture, runtime, parallel, scratch)
            except MidtrainError as error:
                return str(error)
