"""What the fork server imports, so that no process of a command has to."""

import gc
import importlib
import pkgutil

PACKAGES = ("midtrain_common", "recipes", "data_prep", "megatron_ext", "evals", "midtrain")
NOT_IMPORTED = ("__main__", "backends.flash", "vllm", "sandbox_runner")
LIBRARIES = ("transformers.models.llama.modeling_llama", "tests.faults.inside")

gc.disable()
for package in PACKAGES:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if not any(part in module.name for part in NOT_IMPORTED):
            importlib.import_module(module.name)
for library in LIBRARIES:
    importlib.import_module(library)
gc.freeze()
gc.enable()
