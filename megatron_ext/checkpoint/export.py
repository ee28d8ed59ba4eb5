"""Exporting a model as a Hugging Face folder, a slab of rows at a time."""

import importlib.metadata
import json
import math
import shutil
import struct
from pathlib import Path

import torch

from megatron_ext.checkpoint.export_check import check_export
from megatron_ext.checkpoint.export_tokenizer import adapt_tokenizer_config, keep_tokenizer_generic
from megatron_ext.checkpoint.formats.hf_names import stored_mappings
from megatron_ext.checkpoint.formats.megatron_names import ParamMapping
from megatron_ext.checkpoint.generation_config import GENERATION_CONFIG, generation_config, with_tokenizer_ids
from megatron_ext.checkpoint.model_card import model_card
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.checkpoint.record import CheckpointRecord, describe_files, write_record
from megatron_ext.config.serving import reader_verdicts, served_config
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, new_folder

FILE_BYTES = 5 * 10**9
"""The largest safetensors file, unless one tensor is larger."""
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
"""The dtype that each precision is exported in."""
SAFETENSORS_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def export(
    reader: CheckpointReader, folder: Path, precision: str, tokenizer: Path | None, record: CheckpointRecord
) -> None:
    """Writes the weights, configs, tokenizer, model card and record. `folder` appears only if transformers agrees."""
    dtype = DTYPES[precision]
    architecture = with_tokenizer_ids(reader.architecture, tokenizer)
    config = served_config(architecture)
    record = record | {"readers": reader_verdicts(architecture)}
    for key in ("dtype", "torch_dtype"):
        config[key] = str(dtype).removeprefix("torch.")
    # Without a release of 5 here, transformers 4.57 takes a large tokenizer for Mistral's, and advises a flag that
    # would change its ids.
    config["transformers_version"] = importlib.metadata.version("transformers")
    with new_folder(folder) as tmp_dir:
        write_tensors(reader, tmp_dir, dtype)
        for name, settings in {"config.json": config, GENERATION_CONFIG: generation_config(architecture)}.items():
            (tmp_dir / name).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        if tokenizer:
            shutil.copytree(tokenizer, tmp_dir, dirs_exist_ok=True)
            adapt_tokenizer_config(tmp_dir, architecture.max_length)
            if architecture.spec.forces_tokenizer_class:
                keep_tokenizer_generic(tmp_dir)
        # The card gets no checksum, since the user may edit it.
        files = describe_files(tmp_dir, tmp_dir.rglob("*"))
        (tmp_dir / "README.md").write_text(model_card(record), encoding="utf-8")
        write_record(tmp_dir, record | {"precision": precision, "files": files})
        check_export(tmp_dir, architecture)


def write_tensors(reader: CheckpointReader, folder: Path, dtype: torch.dtype) -> None:
    """Writes all tensors to `model.safetensors`, or to numbered files and their index."""
    files: list[dict[ParamMapping, int]] = [{}]
    for mapping in stored_mappings(reader.architecture):
        num_bytes = mapping.num_rows * math.prod(mapping.row_shape) * dtype.itemsize
        if files[-1] and sum(files[-1].values()) + num_bytes > FILE_BYTES:
            files.append({})
        files[-1][mapping] = num_bytes
    if len(files) == 1:
        write_safetensors(reader, files[0], folder / "model.safetensors", dtype)
        return
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(files, 1):
        file_name = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        write_safetensors(reader, tensors, folder / file_name, dtype)
        weight_map |= {mapping.key: file_name for mapping in tensors}
    total_size = sum(sum(tensors.values()) for tensors in files)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_safetensors(
    reader: CheckpointReader, bytes_by_tensor: dict[ParamMapping, int], path: Path, dtype: torch.dtype
) -> None:
    """Streams these tensors into one file. The safetensors library would need all of them in memory."""
    header: Json = {"__metadata__": {"format": "pt"}}
    offset = 0
    for mapping, num_bytes in bytes_by_tensor.items():
        header[mapping.key] = {
            "dtype": SAFETENSORS_DTYPES[dtype],
            "shape": [mapping.num_rows, *mapping.row_shape],
            "data_offsets": [offset, offset + num_bytes],
        }
        offset += num_bytes
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded_header)) + encoded_header)
        for mapping in bytes_by_tensor:
            for slab in (slab for part in mapping.parts for slab in reader.slabs(part)):
                rows = reader.read_as(slab, dtype).contiguous()
                if not torch.stack(rows.aminmax()).isfinite().all():
                    raise MidtrainError(
                        f"'{mapping.key}' holds values that are not finite in {dtype}, so nothing is exported."
                    )
                file.write(rows.view(torch.uint8).numpy().data)
