"""Writing a Megatron distributed checkpoint from one process, for `midtrain convert` and for soups.

Each Megatron tensor (a mapping) is made of row ranges of Hugging Face tensors (its parts), as fused QKV is. A part is
copied in slabs, which are ranges of rows small enough to bound the memory.
"""

import json
import shutil
from pathlib import Path

import torch

from megatron_ext.checkpoint.formats.dcp import DcpWriter
from megatron_ext.checkpoint.formats.megatron_names import MOMENT_KINDS, StateKind, optimizer_key, param_mappings
from megatron_ext.checkpoint.generation_config import with_tokenizer_ids
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.checkpoint.record import TOKENIZER, CheckpointRecord, describe_files, describe_model, write_record
from midtrain_common.files import new_folder

BACKEND_METADATA = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}


def write_megatron(reader: CheckpointReader, folder: Path, tokenizer: Path | None, record: CheckpointRecord) -> None:
    """Writes a `torch_dist` checkpoint with fp32 weights, and with Adam's moments if the reader has them."""
    architecture = with_tokenizer_ids(reader.architecture, tokenizer)
    with new_folder(folder) as tmp_dir:
        writer = DcpWriter(tmp_dir)
        write_state(reader, writer, "param")
        if reader.adam_step is not None:
            for kind in MOMENT_KINDS:
                write_state(reader, writer, kind)
        writer.close()
        torch.save({}, tmp_dir / "common.pt")
        (tmp_dir / "metadata.json").write_text(json.dumps(BACKEND_METADATA))
        if tokenizer:
            shutil.copytree(tokenizer, tmp_dir / TOKENIZER)
        files = describe_files(tmp_dir, tmp_dir.rglob("*"))
        write_record(tmp_dir, {**record, **describe_model(architecture), "adam_step": reader.adam_step, "files": files})


def write_state(reader: CheckpointReader, writer: DcpWriter, kind: StateKind) -> None:
    """Writes every parameter, or one moment of every parameter."""
    for mapping in param_mappings(reader.architecture):
        key = mapping.saved_key if kind == "param" else optimizer_key(mapping.saved_key, kind)
        global_shape = (*mapping.stored_rows(mapping.num_rows), *mapping.row_shape)
        for offset, part in mapping.parts_with_offsets():
            for slab in reader.slabs(part):
                row_offsets, row_sizes = mapping.stored_span(offset + slab.start - part.start, slab.count)
                block = reader.read_as(slab, torch.float32, kind).reshape(*row_sizes, *mapping.row_shape)
                offsets = (*row_offsets, *(0 for _ in mapping.row_shape))
                if mapping.layer is None or not mapping.is_stacked:
                    writer.write(key, global_shape, offsets, block)
                else:
                    stacked_shape = (reader.architecture.num_layers, *global_shape)
                    writer.write(key, stacked_shape, (mapping.layer, *offsets), block[None])
