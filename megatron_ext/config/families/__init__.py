"""The supported model families. Each is one module here, named by its `model_type`, whose `SPEC` is a `ModelSpec`."""

import importlib
import pkgutil

from megatron_ext.config.families.base import ModelSpec
from midtrain_common.errors import MidtrainError


def model_types() -> list[str]:
    """Returns the Hugging Face `model_type` of each supported family."""
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")


def spec_for(model_type: object) -> ModelSpec:
    """Returns the family that a config's `model_type` names."""
    if model_type not in model_types():
        raise MidtrainError(f"model_type {model_type!r} is not supported. Supported: {', '.join(model_types())}.")
    return importlib.import_module(f"{__name__}.{model_type}").SPEC
