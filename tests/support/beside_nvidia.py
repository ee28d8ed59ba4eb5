"""Runs kernel checks beside stand-ins for Transformer Engine and Apex, and prints what was called in them.

python -m tests.support.beside_nvidia FOLDER...    # of the bases
"""

import json
import sys
import tempfile
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

PACKAGES = ("transformer_engine", "transformer_engine_torch", "apex", "amp_C", "fused_weight_gradient_mlp_cuda")
calls = []


class StandIn(type):
    """Any name of those packages. It can be subclassed, and has any attribute. A call is noted."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, StandIn(f"{cls.__name__}.{name}", (), {}))
        return getattr(cls, name)

    def __call__(cls, *_, **__):
        calls.append(cls.__name__)
        return cls


class StandInModule(ModuleType):
    __version__ = "2.13.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, StandIn(f"{self.__name__}.{name}", (), {}))
        return getattr(self, name)


class Importer:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in PACKAGES else None

    def create_module(self, spec):
        return StandInModule(spec.name)

    def exec_module(self, _module):
        pass


def main(folders):
    sys.meta_path.insert(0, Importer())
    from megatron_ext.checkpoint.identify import open_checkpoint
    from megatron_ext.job_specs import KernelCheckJob
    from megatron_ext.launch.local import init_process_group
    from megatron_ext.training.kernel_check import run_check
    from recipes.schema.training import RuntimeConfig

    assert sys.modules["megatron.core.extensions.transformer_engine"].HAVE_TE, "Megatron has not found the stand-in"
    calls.clear()
    with tempfile.TemporaryDirectory() as scratch:
        init_process_group(0, 1, 0, f"file://{scratch}/store", 1)
        for folder in folders:
            architecture = open_checkpoint(Path(folder)).architecture
            precision = "bf16" if architecture.experts else "fp8"
            for runtime in (RuntimeConfig(recompute=["layernorm"]), RuntimeConfig(precision=precision, recompute=True)):
                run_check(KernelCheckJob(architecture, runtime), None)
    print(json.dumps(sorted(set(calls))))


if __name__ == "__main__":
    main(sys.argv[1:])
