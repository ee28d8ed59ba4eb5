"""The weight files of a Hugging Face folder: safetensors, or else pickles. Listing them needs no torch."""

from pathlib import Path

from megatron_ext.checkpoint.formats.torch_files import StoredTensor, TorchArchive
from midtrain_common.errors import MidtrainError
from midtrain_common.files import read_foreign_json

SAFETENSORS = "model.safetensors"
PICKLED = "pytorch_model.bin"
"""Many of Pythia's checkpoints along training were published only in this form."""
INDEX_SUFFIX = ".index.json"


def listed_files(folder: Path, name: str) -> list[Path]:
    """Returns the file of this name, or else the shards that its index lists. It is empty if there is neither."""
    if (folder / name).is_file():
        return [folder / name]
    if not (index := folder / f"{name}{INDEX_SUFFIX}").is_file():
        return []
    return [folder / shard for shard in sorted(set(read_foreign_json(index)["weight_map"].values()))]


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that hold a model's tensors."""
    if not (files := pickled_files(folder) or listed_files(folder, SAFETENSORS)):
        raise MidtrainError(f"{folder} has no {SAFETENSORS} and no {PICKLED}.")
    return files


def pickled_files(folder: Path) -> list[Path]:
    """Returns the pickles that hold a model's tensors. A folder that has safetensors too is read from those."""
    return [] if listed_files(folder, SAFETENSORS) else listed_files(folder, PICKLED)


def pickled_tensors(path: Path) -> dict[str, StoredTensor]:
    """Returns where each tensor of a pickled state dict lies, by its name. The pickle is not run."""
    if not path.is_file():
        raise MidtrainError(f"{path} is missing.")
    archive = TorchArchive.of_file(path)
    state_dict, storage_offsets = archive.unpack()
    values = state_dict if isinstance(state_dict, dict) else {}
    tensors = {name: tensor for name, value in values.items() if (tensor := archive.locate(value, storage_offsets))}
    if not tensors or len(tensors) < len(values):
        raise MidtrainError(f"{path} holds something other than tensors by their names.")
    return tensors
