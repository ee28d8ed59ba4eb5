"""The attention kernels that the torch back end may train with on a GPU, and what each of them needs."""

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from megatron_ext.model.backends import flex, packages
from megatron_ext.model.backends.flash import flash_attention
from megatron_ext.model.backends.kernels import AttentionKernel

DEFAULT_POOL = ("torch",)
"""What `attention: auto` chooses from. A kernel is added once it has passed the check `attention` of `make gpu`."""


@dataclass(frozen=True)
class Candidate:
    """A kernel in bf16. Each takes packed documents, grouped queries and a window."""

    kernel: AttentionKernel
    module: str = "torch"
    """The module that must be installed."""
    head_dims: range = range(8, 257, 8)
    generations: range | None = range(8, 100)
    """The major compute capabilities that it runs on: 8 is Ampere, and 9 Hopper. None if it needs no GPU."""

    def obstacle(self, head_dim: int) -> str | None:
        """Returns why the kernel cannot run here, as far as that is known without trying it."""
        if not is_installed(self.module):
            return f"needs the module {self.module}"
        if head_dim not in self.head_dims:
            return f"takes no head size of {head_dim}"
        generation = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else None
        if self.generations and generation not in self.generations:
            return "does not run on this device"
        return None


CANDIDATES = {
    "torch": Candidate(flash_attention),
    "flex": Candidate(flex.attend, head_dims=range(16, 257)),
    "cudnn": Candidate(packages.cudnn_frontend, "cudnn"),
    "flash_3": Candidate(packages.flash_3, "flash_attn_interface", generations=range(8, 10)),
    "flash_4": Candidate(packages.flash_4, "flash_attn.cute", generations=range(9, 100)),
    "transformer_engine": Candidate(packages.transformer_engine, "transformer_engine"),
}


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    # Looking for a submodule imports its package.
    except ImportError:
        return False


def pool_of(setting: Iterable[str]) -> list[str]:
    """Returns the names of the candidates that the recipe's `attention` stands for."""
    groups = {"auto": DEFAULT_POOL, "all": tuple(CANDIDATES)}
    return list(dict.fromkeys(name for entry in setting for name in groups.get(entry, (entry,))))
