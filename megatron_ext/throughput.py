"""A step's speed: tokens per second, and on GPUs TFLOP/s and model FLOP utilization (MFU)."""

import torch

from megatron_ext.checkpoint.stage_folder import Throughput
from recipes.schema.training import TrainConfig

# Dense bf16 TFLOP/s, from the makers' data sheets. The first key that is part of a device's name applies.
PEAK_TFLOPS = {
    "H100 PCIe": 756.0,
    "H100 NVL": 835.5,
    "H200 NVL": 835.5,
    "H800 PCIe": 756.0,
    **dict.fromkeys(["H100", "H200", "H800"], 989.4),
    **dict.fromkeys(["A100", "A800"], 312.0),
    "GB200": 2500.0,
    "B200": 2250.0,
    "L40S": 362.0,
}


def peak_tflops(gpu_name: str) -> float | None:
    """Returns the peak of a GPU, by the name that CUDA gives it, or None for an unknown one."""
    return next((peak for name, peak in PEAK_TFLOPS.items() if name in gpu_name), None)


def current_gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def throughput(config: TrainConfig, flops_per_rank: float, seconds: float, gpu_name: str | None) -> Throughput:
    """Returns the speed of a step that took `seconds`. On CPUs, `gpu_name` is None and only tokens are counted."""
    speed: Throughput = {"tokens_per_second": config.batch_tokens / seconds}
    if gpu_name:
        speed["tflops"] = flops_per_rank / seconds / 1e12
        if peak := config.peak_tflops or peak_tflops(gpu_name):
            speed["mfu"] = speed["tflops"] / peak
    return speed
