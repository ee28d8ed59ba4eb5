"""What importing each folder of `megatron_ext` may load and change."""

import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys

def import_all(package):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        importlib.import_module(module.name)

import_all("megatron_ext.config")
import_all("megatron_ext.launch")
import_all("megatron_ext.curves")
import megatron_ext.job_specs
assert "torch" not in sys.modules, "configs, curves and job specs need no torch"

import torch
before = (torch.zeros, torch.Tensor.type, torch.cuda.current_device)
import_all("megatron_ext.ops")
import megatron_ext.throughput
import megatron_ext.checkpoint.export, megatron_ext.checkpoint.soup, megatron_ext.checkpoint.write_megatron
assert "megatron" not in sys.modules, "ops and checkpoints need no Megatron"
assert (torch.zeros, torch.Tensor.type, torch.cuda.current_device) == before, "and they patch nothing"
"""


def test_configs_load_no_torch_and_ops_patch_nothing():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_patched_torch_still_honours_a_device_block(pools):
    """transformers loads models inside one, and would otherwise be left with uninitialized buffers."""
    assert pools[1].call("device_inside_a_meta_block") == "meta"
