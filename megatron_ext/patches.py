"""Every change that midtrain makes to torch and Megatron, each with its reason. Only ranks apply them."""

import contextlib
import ctypes
import functools
import inspect
import logging
import os
import queue
import sys
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._device import _device_constructors

from megatron_ext.ops.accumulate import accumulate_weight_grad
from megatron_ext.ops.adam import GroupStepAdamW

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


@functools.cache
def apply() -> None:
    """Imports Megatron and patches it, once. It must run before anything else imports Megatron."""
    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        # Megatron wraps small helpers in torch.compile as it is imported. On a CPU that needs a C++ compiler.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        # Megatron imports this module, which then logs that there is no CUDA runtime.
        logging.getLogger("torch.utils.cpp_extension").disabled = True
        send_cuda_calls_to_the_cpu()
        keep_freed_memory()
    # Megatron warns of each optional NVIDIA package that it misses, and of its own deprecated internals.
    warnings.filterwarnings("ignore", module=r"megatron\.|torch\.distributed\.")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), wandb_hidden():
        use_our_adam()
    leave_transformer_engine_to_its_layers()
    collect_save_results_in_process()
    keep_the_path_out_of_checkpoints()
    fuse_gradient_accumulation_without_apex()
    recompute_norms_with_torch_alone()
    compile_swiglu_for_static_shapes()
    if on_cpu:
        keep_rng_state_on_the_cpu()
        dispatch_tokens_without_a_stream()
    else:
        # Each stage and each scored length is compiled anew. Past torch's limit of 8, the rest would run uncompiled.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


@contextlib.contextmanager
def wandb_hidden() -> Iterator[None]:
    """Makes `import wandb` fail inside the block, unless it is loaded already.

    Megatron imports wandb if it can, for timers that midtrain does not use. That is a tenth of a rank's start-up.
    """
    is_loaded = "wandb" in sys.modules
    sys.modules.setdefault("wandb", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if not is_loaded:
            del sys.modules["wandb"]


def send_cuda_calls_to_the_cpu() -> None:
    """Redirects torch's CUDA calls to the CPU, since Megatron names the CUDA device, streams and RNG outright."""
    original_type = torch.Tensor.type
    # torch caches, at first use, which functions `with torch.device(...)` applies to. It must list the real ones.
    _device_constructors()

    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def build(*args: Any, **kwargs: Any) -> torch.Tensor:
            if str(kwargs.get("device", "")).startswith("cuda"):
                kwargs["device"] = "cpu"
            kwargs.pop("pin_memory", None)
            return factory(*args, **kwargs)

        return build

    def cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Replaces `Tensor.type`, since Megatron's optimizer sorts parameters by names like torch.cuda.FloatTensor."""
        result = original_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    replacements: list[tuple[Any, str, Any]] = [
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
    """Stops glibc from handing a freed tensor's pages back: faulting them in again took a quarter of a CPU step."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def keep_rng_state_on_the_cpu() -> None:
    """Redirects the private call by which recomputation and sequence parallelism restore the CUDA RNG state."""
    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def dispatch_tokens_without_a_stream() -> None:
    """Leaves out the CUDA stream on which Megatron's token dispatcher copies its counts to the host."""
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    def use_counts_in_place(dispatcher: Any, _point: str, tokens_per_expert: torch.Tensor) -> torch.Tensor:
        for name in ("input_splits", "output_splits"):
            if isinstance(splits := getattr(dispatcher, name), torch.Tensor):
                setattr(dispatcher, name, splits.tolist())
        return tokens_per_expert

    MoEAlltoAllTokenDispatcher.cuda_dtoh_stream = torch.cpu.current_stream()
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = use_counts_in_place


def use_our_adam() -> None:
    """Makes `GroupStepAdamW` Megatron's Adam, on every back end.

    Megatron takes the FusedAdam of Transformer Engine or Apex wherever one can be imported. Neither can skip a step
    without making the host wait. Its fallback, torch's AdamW, keeps a step count with each parameter.
    """
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    optimizer.Adam = GroupStepAdamW
    distrib_optimizer.Adam = GroupStepAdamW
    optimizer.USING_PYTORCH_OPTIMIZER = False


def leave_transformer_engine_to_its_layers() -> None:
    """Stops Megatron's own modules from calling Transformer Engine just because it is installed."""
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer import transformer_block
    from megatron.core.transformer.moe import fused_a2a, moe_utils

    transformer_block.get_cpu_offload_context = None
    moe_utils.te_general_gemm = None
    fused_a2a.HAVE_TE_EP = False
    layers.HAVE_TE = False


def collect_save_results_in_process() -> None:
    """Gives Megatron's checkpoint writer a plain queue: its own spawns a process that outlives a killed rank."""
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = queue.Queue()


def stage_async_save(request: Any) -> Callable[[], None]:
    """Stages the tensors of Megatron's `AsyncRequest` in host memory, and returns the function that writes them.

    Megatron's `AsyncCallsQueue` would write from another process, which outlives a killed rank and goes on writing
    without the workdir's lock. midtrain writes from a thread, so it takes the request apart as
    `AsyncRequest.execute_sync` does. That depends on the position of the write buckets among the arguments.
    """
    args = list(request.async_fn_args)
    if request.preload_fn:
        rank, _unstaged_buckets, results_queue = args
        args = [rank, request.preload_fn(), results_queue]

    def write() -> None:
        if request.async_fn:
            request.async_fn(*args, **request.async_fn_kwargs)

    return write


def keep_the_path_out_of_checkpoints() -> None:
    """Stops torch from noting in a checkpoint's index which folder it was saved to, since checkpoints are shared."""
    from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync
    from torch.distributed.checkpoint.metadata import StorageMeta

    FileSystemWriterAsync.storage_meta = lambda writer: StorageMeta(save_id=writer.save_id)


def recompute_norms_with_torch_alone() -> None:
    """Lets Megatron's `CheckpointWithoutOutput` do without a C++ compiler and without Transformer Engine.

    To save one copy, every rank would compile an extension in its first backward pass. And it takes its default of
    `fp8=False` for true, and then calls Transformer Engine.
    """
    from megatron.core.tensor_parallel import random

    def restore(discarded: torch.Tensor, recomputed: torch.Tensor) -> None:
        # Autograd does not see a write to the storage, and so accepts the tensors that it saved.
        source = recomputed.untyped_storage()
        discarded.untyped_storage().resize_(source.nbytes()).copy_(source)

    random._get_share_storage = lambda: restore
    random.CheckpointWithoutOutput.__init__.__defaults__ = (None,)


def compile_swiglu_for_static_shapes() -> None:
    """Compiles the dense MLP's SwiGLU anew for each shape, like midtrain's own functions in `model/fused.py`.

    Megatron's takes slower, dynamic kernels once it has seen two shapes, and the kernel check's miniature comes first.
    The experts' SwiGLU inlines these functions and stays dynamic, as their changing numbers of tokens need.
    """
    from megatron.core.fusions import fused_bias_swiglu

    for name in ("swiglu", "swiglu_back"):
        setattr(fused_bias_swiglu, name, torch.compile(inspect.unwrap(getattr(fused_bias_swiglu, name)), dynamic=False))


def fuse_gradient_accumulation_without_apex() -> None:
    """Gives Megatron's linear layers a torch version of Apex's kernel for `gradient_accumulation_fusion`."""
    from megatron.core.tensor_parallel import layers

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate_weight_grad)
    layers._grad_accum_fusion_available = True
