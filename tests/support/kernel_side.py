"""Runs inside the ranks: the kernel check, with a fault planted in the optimizer, the save or an FP8 product."""

import contextlib
from unittest import mock

from megatron.core.optimizer import DistributedOptimizer

from megatron_ext.model import fp8_linear
from megatron_ext.model.parallel import model_parallel
from megatron_ext.ops import adam, fp8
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


def transposed_under_another_scale(matrix, scale):
    return fp8.cast_transposed(matrix, scale)._replace(scale=2 * scale)


def grad_without_its_last_tokens(grad):
    aligned = grad.clone()
    aligned[len(grad) // 16 * 16 :] = 0
    return fp8.cast_grad(grad)[0], fp8.cast_grad(aligned)[1]


FAULTS = {
    "stale weight scale": lambda: mock.patch.object(fp8_linear, "cast_transposed", transposed_under_another_scale),
    "lost tokens": lambda: mock.patch.object(fp8_linear, "cast_grad", grad_without_its_last_tokens),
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
