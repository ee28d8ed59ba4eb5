"""Writing a Hugging Face folder, a slab at a time."""

import json
import math
import shutil
import struct
from pathlib import Path

import torch

from megatron_ext.checkpoint.export_check import check_export
from megatron_ext.checkpoint.formats.megatron_names import Rows
from megatron_ext.checkpoint.generation_config import GENERATION_CONFIG, framed_by, generation_config
from megatron_ext.checkpoint.model_card import model_card
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.checkpoint.record import describe_files, write_record
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, new_folder, read_foreign_json

FILE_BYTES = 5 * 10**9
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
SAFETENSORS_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def export(weights: CheckpointReader, folder: Path, precision: str, tokenizer: Path | None, record: Json) -> None:
    dtype = DTYPES[precision]
    architecture = framed_by(weights.architecture, tokenizer)
    config = architecture.exported_config()
    for key in ("dtype", "torch_dtype"):
        config[key] = str(dtype).removeprefix("torch.")
    with new_folder(folder) as draft:
        write_tensors(weights, draft, dtype)
        for name, settings in {"config.json": config, GENERATION_CONFIG: generation_config(architecture)}.items():
            (draft / name).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        if tokenizer:
            shutil.copytree(tokenizer, draft, dirs_exist_ok=True)
            raise_tokenizer_limit(draft / "tokenizer_config.json", architecture.max_length)
        # Before the card is written, which is the user's to edit.
        files = describe_files(draft, draft.rglob("*"))
        (draft / "README.md").write_text(model_card(record), encoding="utf-8")
        write_record(draft, record | {"precision": precision, "files": files})
        check_export(draft, architecture)


def raise_tokenizer_limit(path: Path, length: int) -> None:
    """Or `truncation=True` would go on cutting at the length before an extension."""
    settings = read_foreign_json(path)
    if settings.get("model_max_length", length) < length:
        path.write_text(json.dumps(settings | {"model_max_length": length}, indent=2) + "\n")


def write_tensors(weights: CheckpointReader, folder: Path, dtype: torch.dtype) -> None:
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in weights.shapes.items()}
    groups: list[list[str]] = [[]]
    for name, size in sizes.items():
        if groups[-1] and sum(sizes[held] for held in groups[-1]) + size > FILE_BYTES:
            groups.append([])
        groups[-1].append(name)
    homes: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
        write_safetensors(weights, {name: sizes[name] for name in names}, folder / file, dtype)
        homes |= dict.fromkeys(names, file)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_safetensors(weights: CheckpointReader, sizes: dict[str, int], path: Path, dtype: torch.dtype) -> None:
    """The library's writer wants all of a file's tensors in memory."""
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        header[name] = {
            "dtype": SAFETENSORS_NAMES[dtype],
            "shape": weights.shapes[name],
            "data_offsets": [end, end + size],
        }
        end += size
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for name in sizes:
            for slab in weights.slabs(Rows(name, 0, weights.shapes[name][0])):
                rounded = weights.read_as(slab, dtype).contiguous()
                if not torch.stack(rounded.aminmax()).isfinite().all():
                    raise MidtrainError(
                        f"'{name}' holds values that are not finite in {dtype}, so nothing is exported."
                    )
                file.write(rounded.view(torch.uint8).numpy().data)
