"""`midtrain convert`, and the opening and writing of checkpoints that `midtrain soup` shares with it."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.checkpoint.export import DTYPES, export
from megatron_ext.checkpoint.identify import Checkpoint, open_checkpoint, refuse_damaged
from megatron_ext.checkpoint.reader import CheckpointReader, open_weights
from megatron_ext.checkpoint.soup import tokenizer_of
from megatron_ext.checkpoint.write_megatron import write_megatron
from midtrain.console import activity, echo
from midtrain.workdir.hub import fetch, read_config
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json

PASSED_ON = {"stage", "ancestors", "ingredients", "bases", "history", "stopped_at"}


@dataclass(frozen=True)
class Output:
    folder: Path
    to: str = "hf"
    precision: str | None = None
    tokenizer: str | None = None
    architecture: str | None = None


def open_all(locations: Sequence[str], output: Output) -> list[Checkpoint]:
    if output.folder.exists() and (not output.folder.is_dir() or any(output.folder.iterdir())):
        raise MidtrainError(f"--out: {output.folder} exists already. Choose a new folder.")
    if output.precision and output.to != "hf":
        raise MidtrainError("--precision applies to --to hf. A Megatron checkpoint holds fp32 weights.")
    config = read_config(fetch(output.architecture, weights=False)) if output.architecture else None
    checkpoints = [open_checkpoint(fetch(location, weights=True), config) for location in locations]
    for checkpoint in checkpoints:
        refuse_damaged(checkpoint)
    return checkpoints


def stored_precision(weights: CheckpointReader) -> str:
    """fp32 where the tensors differ in it, so that none is rounded."""
    dtypes = weights.stored_dtypes()
    return next((name for name, known in DTYPES.items() if dtypes == {known}), "fp32")


def choose_tokenizer(checkpoints: Sequence[Checkpoint], location: str | None) -> Tokenizer | None:
    if not location:
        return next(filter(None, map(tokenizer_of, checkpoints)), None)
    if not (path := find_tokenizer(fetch(location, weights=False))):
        raise MidtrainError(f"--tokenizer: there is no tokenizer.json or tokenizer.model at {location}.")
    tokenizer, architecture = (
        Tokenizer(TokenizerFile(path, model_eod=checkpoints[0].architecture.eod)),
        checkpoints[0].architecture,
    )
    if tokenizer.size > architecture.vocab:
        raise MidtrainError(f"--tokenizer: it has {tokenizer.size:,} ids, and the model only {architecture.vocab:,}.")
    return tokenizer


def write(weights: CheckpointReader, output: Output, stored: str, tokenizer: Tokenizer | None, record: Json) -> None:
    out, to, precision = output.folder, output.to, output.precision or stored
    with tempfile.TemporaryDirectory() as scratch, activity(f"writing {out}"):
        if tokenizer:
            tokenizer.save(Path(scratch))
        files = Path(scratch) if tokenizer else None
        if to == "hf":
            export(weights, out.absolute(), precision, files, record)
        else:
            write_megatron(weights, out.absolute(), files, record)
    if weights.remark and to == "megatron":
        echo(weights.remark)
    moments = (
        f"with Adam's moments at step {weights.adam_step:,}"
        if weights.adam_step is not None
        else "without Adam's moments"
    )
    held = f"in {precision}" if to == "hf" else moments
    echo(f"Wrote {out}, {held}.{'' if tokenizer else ' It has no tokenizer: --tokenizer adds one.'}")


def passed_on(record: Json) -> Json:
    kept = {key: value for key, value in record.items() if key in PASSED_ON}
    if "ingredients" in kept:
        kept["ingredients"] = [
            # Soups of the first release name their ingredients' folders.
            {key: value for key, value in one.items() if key != "path"} | {"name": Path(one["name"]).name}
            if "path" in one
            else one
            for one in kept["ingredients"]
        ]
    return kept


def convert(location: str, output: Output) -> None:
    (checkpoint,) = open_all([location], output)
    weights = open_weights(checkpoint)
    record = passed_on(checkpoint.record)
    write(weights, output, stored_precision(weights), choose_tokenizer([checkpoint], output.tokenizer), record)
