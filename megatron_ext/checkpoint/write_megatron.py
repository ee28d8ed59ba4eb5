"""Writing a Megatron distributed checkpoint from one process, a slab at a time."""

import json
import shutil
from pathlib import Path

import torch

from megatron_ext.checkpoint.formats.dcp import DcpWriter
from megatron_ext.checkpoint.formats.megatron_names import KINDS, Kind, fused_tensors, state_key
from megatron_ext.checkpoint.generation_config import framed_by
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.checkpoint.record import TOKENIZER, describe_files, describe_model, write_record
from midtrain_common.files import Json, new_folder

BACKEND = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}


def write_megatron(weights: CheckpointReader, folder: Path, tokenizer: Path | None, record: Json) -> None:
    """Weights go in as fp32, with Adam's moments where there are any."""
    architecture = framed_by(weights.architecture, tokenizer)
    with new_folder(folder) as draft:
        writer = DcpWriter(draft)
        for kind in KINDS if weights.adam_step is not None else KINDS[:1]:
            write_kind(weights, writer, kind)
        writer.close()
        torch.save({}, draft / "common.pt")
        (draft / "metadata.json").write_text(json.dumps(BACKEND))
        if tokenizer:
            shutil.copytree(tokenizer, draft / TOKENIZER)
        described = describe_model(architecture) | {"adam_step": weights.adam_step}
        write_record(draft, record | described | {"files": describe_files(draft, draft.rglob("*"))})


def write_kind(weights: CheckpointReader, writer: DcpWriter, kind: Kind) -> None:
    for fused in fused_tensors(weights.architecture):
        key = fused.key if kind == "param" else state_key(fused.key, kind)
        lead = () if fused.layer is None else (fused.layer,)
        shape = (*(weights.architecture.layers for _ in lead), fused.rows, *fused.columns)
        for at, part in fused.placed():
            for slab in weights.slabs(part):
                box = weights.read_as(slab, torch.float32, kind)
                offsets = (*lead, at + slab.start - part.start, *(0 for _ in fused.columns))
                writer.write(key, shape, offsets, box[None] if lead else box)
