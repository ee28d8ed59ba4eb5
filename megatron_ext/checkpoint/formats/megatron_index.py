"""Where a Megatron `torch_dist` checkpoint keeps each tensor, and its Adam step count. Needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.checkpoint.formats.dcp_index import Index, Saved
from megatron_ext.checkpoint.formats.megatron_names import KINDS, LAYERS, Kind, ParamMapping, fused_tensors, state_key
from megatron_ext.config.architecture import Architecture
from midtrain_common.errors import MidtrainError


@dataclass(frozen=True)
class Stored:
    key: str
    lead: tuple[int, ...]
    """The layer, where layers are stacked."""


def find(index: Index, fused: ParamMapping, prefix: str, layers: int) -> Stored | None:
    candidates = [Stored(prefix + fused.key, ())]
    if fused.layer is not None:
        apart = fused.key.replace(LAYERS, f"{LAYERS}{fused.layer}.")
        candidates = [Stored(prefix + fused.key, (fused.layer,)), Stored(prefix + apart, ())]
    for stored in candidates:
        if stored.key in index.tensors:
            shape, lead = index.tensors[stored.key].shape, len(stored.lead)
            rows = max(fused.rows, shape[0]) if fused.is_vocabulary else fused.rows
            if shape == (*(layers,) * lead, rows, *fused.columns):
                return stored
    return None


def locate_all(index: Index, architecture: Architecture) -> dict[Kind, dict[ParamMapping, Stored]]:
    """By kind, for the kinds that are there whole. Weights are the fp32 masters where those were saved."""
    tensors = fused_tensors(architecture)

    def under(prefix: str) -> dict[ParamMapping, Stored]:
        return {fused: stored for fused in tensors if (stored := find(index, fused, prefix, architecture.layers))}

    plain = under("")
    for fused in tensors:
        if fused not in plain:
            raise MidtrainError(
                f"it has no tensor '{fused.key}' of {(fused.rows, *fused.columns)}, as its config implies."
            )
    used = {stored.key for stored in plain.values()}
    for key in index.tensors.keys() - used:
        if key.startswith(("embedding.", "decoder.", "output_layer.")) and "_extra_state" not in key:
            raise MidtrainError(f"it holds '{key}', which its config has no place for.")
    located = {kind: found for kind in KINDS if len(found := under(state_key("", kind))) == len(tensors)}
    masters = under("optimizer.state.fp32_param.")
    located.setdefault("param", masters if len(masters) == len(tensors) else plain)
    return located


def steps_in(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and "step" in value:
        yield value["step"]
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from steps_in(inner)


def adam_step(folder: Path, index: Index) -> int:
    """From the state that all ranks share: the optimizer's own count, or else the iteration."""
    if (folder / "common.pt").is_file():
        common = Saved.whole(folder / "common.pt").unpack()[0]
    else:
        common = next(saved.unpack()[0][0] for key, saved in index.objects.items() if key.startswith("common_state"))
    for step in (*steps_in(common.get("optimizer")), common.get("iteration")):
        if isinstance(step, int | float) and step > 0:
            return int(step)
    raise MidtrainError(f"{folder} holds Adam moments but no step count.")
