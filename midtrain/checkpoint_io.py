"""Opening and writing checkpoints outside any workdir, for `midtrain convert` and `midtrain soup`."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from data_prep.tokenization.tokenizer_settings import refuse_two_eos_tokens
from megatron_ext.checkpoint.export import DTYPES, export
from megatron_ext.checkpoint.identify import Checkpoint, open_checkpoint, refuse_adapter, refuse_damaged
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.checkpoint.record import CheckpointRecord
from megatron_ext.checkpoint.soup import tokenizer_of
from megatron_ext.checkpoint.write_megatron import write_megatron
from midtrain.console import activity, echo
from midtrain.workdir.hub import fetch, read_config
from midtrain_common.errors import MidtrainError


@dataclass(frozen=True)
class OutputOptions:
    """The command-line options that say where and how a checkpoint is written."""

    folder: Path
    to: str = "hf"
    """The format: `hf` or `megatron`."""
    precision: str | None = None
    """The dtype of a Hugging Face export. None keeps the stored one."""
    tokenizer: str | None = None
    """The location of a tokenizer to include. None takes the checkpoint's."""
    architecture: str | None = None
    """The location of a Hugging Face config, for Megatron-LM inputs, which have none."""


def open_checkpoints(locations: Sequence[str], output: OutputOptions) -> list[Checkpoint]:
    """Returns the checkpoints at these folders or hub ids, verified. `output` is checked before any download."""
    if output.folder.exists() and (not output.folder.is_dir() or any(output.folder.iterdir())):
        raise MidtrainError(f"--out: {output.folder} exists already. Choose a new folder.")
    if output.precision and output.to != "hf":
        raise MidtrainError("--precision applies to --to hf. A Megatron checkpoint holds fp32 weights.")
    config = read_config(fetch(output.architecture, weights=False)) if output.architecture else None
    checkpoints = [open_checkpoint(fetch(location, weights=True), config) for location in locations]
    for checkpoint in checkpoints:
        refuse_damaged(checkpoint)
        refuse_adapter(checkpoint)
    return checkpoints


def stored_precision(reader: CheckpointReader) -> str:
    """Returns the precision that all tensors are stored in, or fp32 if they differ, so that none is rounded."""
    dtypes = reader.stored_dtypes()
    return next((name for name, dtype in DTYPES.items() if dtypes == {dtype}), "fp32")


def choose_tokenizer(checkpoints: Sequence[Checkpoint], location: str | None) -> Tokenizer | None:
    """Returns the tokenizer at `location`, or without one the first that a checkpoint holds."""
    architecture = checkpoints[0].architecture
    if location:
        path = find_tokenizer(fetch(location, weights=False))
        if not path:
            raise MidtrainError(f"--tokenizer: there is no tokenizer.json or tokenizer.model at {location}.")
        tokenizer = Tokenizer(TokenizerFile(path, model_eod=architecture.eod))
    elif stored := next(filter(None, map(tokenizer_of, checkpoints)), None):
        tokenizer = stored
    else:
        return None
    refuse_two_eos_tokens(tokenizer.file.path.parent, "Make them agree.")
    if tokenizer.size > architecture.vocab_size:
        subject = "--tokenizer" if location else tokenizer.file.path
        raise MidtrainError(
            f"{subject}: it has {tokenizer.size:,} ids, and the model only {architecture.vocab_size:,}."
        )
    return tokenizer


def write_checkpoint(
    reader: CheckpointReader,
    output: OutputOptions,
    default_precision: str,
    tokenizer: Tokenizer | None,
    record: CheckpointRecord,
) -> None:
    """Writes the reader's tensors as `output` asks, with `record` as their provenance, and prints what was written."""
    precision = output.precision or default_precision
    with tempfile.TemporaryDirectory() as tmp_dir, activity(f"writing {output.folder}"):
        tokenizer_folder = None
        if tokenizer:
            tokenizer_folder = Path(tmp_dir)
            tokenizer.save(tokenizer_folder)
        if output.to == "hf":
            export(reader, output.folder.absolute(), precision, tokenizer_folder, record)
        else:
            write_megatron(reader, output.folder.absolute(), tokenizer_folder, record)
    if reader.note and output.to == "megatron":
        echo(reader.note)
    if output.to == "hf":
        contents = f"in {precision}"
    elif reader.adam_step is None:
        contents = "without Adam's moments"
    else:
        contents = f"with Adam's moments at step {reader.adam_step:,}"
    tokenizer_note = "" if tokenizer else " It has no tokenizer: --tokenizer adds one."
    echo(f"Wrote {output.folder}, {contents}.{tokenizer_note}")
