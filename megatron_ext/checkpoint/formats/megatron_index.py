"""Where a Megatron `torch_dist` checkpoint keeps each parameter, and its Adam step count. Needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.formats.dcp_index import DcpIndex
from megatron_ext.checkpoint.formats.megatron_names import (
    STATE_KINDS,
    ParamMapping,
    StateKind,
    optimizer_key,
    param_mappings,
)
from megatron_ext.checkpoint.formats.torch_files import TorchArchive
from megatron_ext.config.architecture import Architecture
from midtrain_common.errors import MidtrainError

MAIN_PARAMS_PREFIX = "optimizer.state.fp32_param."
"""Where Megatron's optimizer keeps the fp32 main parameters when it is not the distributed one."""
CHAIN_PREFIXES = ("", "chained_0.", "chained_1.")
"""Under expert parallelism Megatron-LM has two optimizers, and numbers their keys."""


@dataclass(frozen=True)
class StoredParam:
    """Where one parameter is in a checkpoint."""

    key: str
    layer_index: tuple[int, ...]
    """`(layer,)` if the tensor under `key` stacks all layers along its first dimension, and otherwise `()`."""


def locate(index: DcpIndex, mapping: ParamMapping, prefix: str, num_layers: int) -> StoredParam | None:
    """Returns where a parameter is stored under `prefix` with the right shape, whether layers are stacked or not."""
    if mapping.layer is None:
        candidates = [StoredParam(prefix + mapping.key, ())]
    else:
        candidates = [
            StoredParam(prefix + mapping.key, (mapping.layer,)),
            StoredParam(prefix + mapping.unstacked_key, ()),
        ]
    for stored in candidates:
        if stored.key in index.tensors:
            shape = index.tensors[stored.key].shape
            stack_shape = (num_layers,) if stored.layer_index else ()
            num_rows = max(mapping.num_rows, shape[0]) if mapping.has_vocab_rows else mapping.num_rows
            if shape == (*stack_shape, *mapping.stored_rows(num_rows), *mapping.row_shape):
                return stored
    return None


def locate_all(index: DcpIndex, architecture: Architecture) -> dict[StateKind, dict[ParamMapping, StoredParam]]:
    """Returns where each parameter is stored, for each kind of state that the checkpoint has for all parameters.

    `param` is always there: the fp32 main parameters if they were saved, and otherwise the model's own. A model tensor
    that is missing, or that the config has no place for, is an error.
    """
    mappings = param_mappings(architecture)

    def locate_under(prefix: str) -> dict[ParamMapping, StoredParam]:
        return {
            mapping: stored
            for chain_prefix in CHAIN_PREFIXES
            for mapping in mappings
            if (stored := locate(index, mapping, chain_prefix + prefix, architecture.num_layers))
        }

    model_params = locate_under("")
    for mapping in mappings:
        if mapping not in model_params:
            shape = (mapping.num_rows, *mapping.row_shape)
            raise MidtrainError(f"it has no tensor '{mapping.key}' of {shape}, as its config implies.")
    for key in index.tensors.keys() - {stored.key for stored in model_params.values()}:
        if key.startswith(("embedding.", "decoder.", "output_layer.")) and "_extra_state" not in key:
            raise MidtrainError(f"it holds '{key}', which its config has no place for.")
    main_params = locate_under(MAIN_PARAMS_PREFIX)
    located: dict[StateKind, dict[ParamMapping, StoredParam]] = {
        "param": main_params if len(main_params) == len(mappings) else model_params
    }
    for kind in STATE_KINDS:
        state = locate_under(optimizer_key("", kind))
        if len(state) == len(mappings):
            located[kind] = state
    return located


def step_counts(state: Any) -> Iterator[Any]:
    """Yields the value of every `step` key in an optimizer's nested state dict."""
    if isinstance(state, dict):
        if "step" in state:
            yield state["step"]
        state = list(state.values())
    if isinstance(state, list | tuple):
        for child in state:
            yield from step_counts(child)


def adam_step(folder: Path, index: DcpIndex) -> int:
    """Returns Adam's step count from the checkpoint's common state: the optimizer's own, or else the iteration."""
    if (folder / "common.pt").is_file():
        common_state = TorchArchive.of_file(folder / "common.pt").unpack().content
    else:
        archive = next(archive for key, archive in index.objects.items() if key.startswith("common_state"))
        common_state = archive.unpack().content[0]
    for step in (*step_counts(common_state.get("optimizer")), common_state.get("iteration")):
        if isinstance(step, int | float) and step > 0:
            return int(step)
    raise MidtrainError(f"{folder} holds Adam moments but no step count.")
