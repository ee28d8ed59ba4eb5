"""`convert` and `soup`, which need no recipe."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from data_prep.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.architecture import EMBEDDING
from megatron_ext.formats.checkpoint import Checkpoint, open_checkpoint
from megatron_ext.formats.export import DTYPES, export
from megatron_ext.formats.megatron_names import Rows
from megatron_ext.formats.weights import Weights, open_weights
from megatron_ext.formats.write_megatron import write_megatron
from megatron_ext.soup import refuse_damaged, tokenizer_of
from midtrain.console import activity, say
from midtrain.hub import fetch, read_config
from recipes.errors import MidtrainError
from recipes.storage import Json


def open_all(locations: Sequence[str], architecture: str | None, out: Path) -> list[Checkpoint]:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise MidtrainError(f"--out: {out} exists already. Choose a new folder.")
    config = read_config(fetch(architecture, weights=False)) if architecture else None
    checkpoints = [open_checkpoint(fetch(location, weights=True), config) for location in locations]
    refuse_damaged(checkpoints)
    return checkpoints


def stored_precision(weights: Weights) -> str:
    dtype = weights.read(Rows(EMBEDDING, 0, 1)).dtype
    return next((name for name, known in DTYPES.items() if known == dtype), "fp32")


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


def write(weights: Weights, to: str, out: Path, precision: str, tokenizer: Tokenizer | None, record: Json) -> None:
    with tempfile.TemporaryDirectory() as scratch, activity(f"writing {out}"):
        if tokenizer:
            tokenizer.save(Path(scratch))
        files = Path(scratch) if tokenizer else None
        if to == "hf":
            export(weights, out.absolute(), precision, files, record)
        else:
            write_megatron(weights, out.absolute(), files, record)
    if weights.remark and to == "megatron":
        say(weights.remark)
    moments = (
        f"with Adam's moments at step {weights.adam_step:,}"
        if weights.adam_step is not None
        else "without Adam's moments"
    )
    held = f"in {precision}" if to == "hf" else moments
    say(f"Wrote {out}, {held}.{'' if tokenizer else ' It has no tokenizer: --tokenizer adds one.'}")


def convert(
    location: str, to: str, out: Path, architecture: str | None, tokenizer: str | None, precision: str | None
) -> None:
    if precision and to != "hf":
        raise MidtrainError("--precision applies to --to hf. A Megatron checkpoint holds fp32 weights.")
    (checkpoint,) = open_all([location], architecture, out)
    weights = open_weights(checkpoint)
    record: Json = {
        key: checkpoint.record[key] for key in ("stage", "ancestors", "ingredients") if key in checkpoint.record
    }
    write(weights, to, out, precision or stored_precision(weights), choose_tokenizer([checkpoint], tokenizer), record)
