"""Every change that we make to torch and Megatron, each with its reason. Only ranks apply them."""

import ctypes
import functools
import logging
import os
import queue
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from megatron_ext.ops.accumulate import add_weight_gradient
from megatron_ext.ops.adam import GroupStepAdamW


@functools.cache
def apply() -> None:
    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        # Megatron wraps small helpers in torch.compile as it is imported. On a CPU that needs a C++ compiler.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        # Megatron imports it, and it then remarks that there is no CUDA runtime.
        logging.getLogger("torch.utils.cpp_extension").disabled = True
        send_cuda_calls_to_the_cpu()
        keep_freed_memory()
    # Megatron warns of each optional NVIDIA package that it misses, and of its own deprecated internals.
    warnings.filterwarnings("ignore", module=r"megatron\.|torch\.distributed\.")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        use_our_adam_where_no_fused_one_exists(on_cpu)
    collect_save_results_in_process()
    keep_the_path_out_of_checkpoints()
    fuse_gradient_accumulation_without_apex()
    if on_cpu:
        keep_random_state_on_the_cpu()
    else:
        # Each stage and each scored length is compiled anew. Past torch's limit of 8, the rest would run uncompiled.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


def send_cuda_calls_to_the_cpu() -> None:
    """Megatron names the CUDA device, its streams and its generator outright."""

    def cpu_factory(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def build(*args: Any, **kwargs: Any) -> torch.Tensor:
            if str(kwargs.get("device", "")).startswith("cuda"):
                kwargs["device"] = "cpu"
            kwargs.pop("pin_memory", None)
            return factory(*args, **kwargs)

        return build

    def cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The optimizer sorts parameters by names such as torch.cuda.FloatTensor."""
        found = own_type(tensor, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    own_type = torch.Tensor.type
    replacements: list[tuple[Any, str, Any]] = [
        *(
            (torch, name, cpu_factory(getattr(torch, name)))
            for name in ("tensor", "zeros", "ones", "empty", "full", "arange")
        ),
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "current_stream", torch.cpu.current_stream),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "manual_seed", torch.manual_seed),
        (torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
        (torch.cuda.random, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "type", cuda_type_name),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


def keep_freed_memory() -> None:
    """glibc hands each large tensor's pages back to the system, and faulting them in again took a quarter of a step."""
    trim_threshold, mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, 2**31 - 1)


def keep_random_state_on_the_cpu() -> None:
    """Recomputation and sequence parallelism restore the CUDA generator through a private call."""
    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def use_our_adam_where_no_fused_one_exists(on_cpu: bool) -> None:
    """With torch's AdamW, whose step count lives with each parameter, state would differ between back ends."""
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    if on_cpu or optimizer.USING_PYTORCH_OPTIMIZER:
        optimizer.Adam = distrib_optimizer.Adam = GroupStepAdamW
        optimizer.USING_PYTORCH_OPTIMIZER = False


def collect_save_results_in_process() -> None:
    """We write checkpoints from a thread. Megatron's queue would spawn a process that outlives a killed rank."""
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = queue.Queue()


def keep_the_path_out_of_checkpoints() -> None:
    """torch notes in a checkpoint's index which folder it was saved to, and checkpoints are handed on."""
    from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync
    from torch.distributed.checkpoint.metadata import StorageMeta

    FileSystemWriterAsync.storage_meta = lambda writer: StorageMeta(save_id=writer.save_id)


def fuse_gradient_accumulation_without_apex() -> None:
    """Megatron's linear layers ask Apex for a product that adds to an fp32 sum. torch has one too."""
    from megatron.core.tensor_parallel import layers

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
    layers._grad_accum_fusion_available = True
