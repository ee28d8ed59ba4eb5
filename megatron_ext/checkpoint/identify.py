"""Telling what a folder holds, without loading a tensor or torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import xxhash

from megatron_ext.checkpoint.formats import megatron_index, olmo_core
from megatron_ext.checkpoint.formats.dcp_index import read_index
from megatron_ext.checkpoint.formats.megatron_names import KINDS
from megatron_ext.checkpoint.generation_config import read_generation_config
from megatron_ext.checkpoint.record import RECORD, TOKENIZER, find_damage, read_record
from megatron_ext.config.architecture import Architecture
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json, digest, read_foreign_json

OLMO_CORE_TENSORS = "model_and_optim"
SAMPLES, SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class Checkpoint:
    kind: Literal["hf", "olmo_core", "megatron", "random"]
    path: Path
    architecture: Architecture
    has_moments: bool = False
    record: Json = field(default_factory=dict)
    """Empty unless we wrote it."""

    @property
    def tensor_folder(self) -> Path:
        return self.path / OLMO_CORE_TENSORS if self.kind == "olmo_core" else self.path

    @property
    def tokenizer_folder(self) -> Path:
        return self.path / TOKENIZER if self.kind == "megatron" else self.path

    @property
    def ancestors(self) -> list[str]:
        return self.record.get("ancestors", [])

    def identity(self) -> str:
        """Names the weights wherever they lie, from samples of their files: reading them all would take minutes."""
        state = xxhash.xxh3_64(digest([self.architecture.shapes(), self.architecture.ropes]).encode())
        if self.kind == "random":
            return digest(self.architecture.config)
        files = sorted(self.tensor_folder.glob("*.safetensors" if self.kind == "hf" else "*.distcp"))
        samples = max(SAMPLES * 4 // max(len(files), 4), 2)
        for path in files:
            with path.open("rb") as file:
                for number in range(samples):
                    file.seek(path.stat().st_size * (2 * number + 1) // (2 * samples))
                    state.update(file.read(SAMPLE_BYTES))
        return state.hexdigest()


def damage_error(checkpoint: Checkpoint, damage: str) -> MidtrainError:
    if checkpoint.kind != "hf":
        return MidtrainError(f"The checkpoint is damaged: {damage} Restore it from a copy.")
    return MidtrainError(
        f"The export is damaged: {damage} If it is a stage's, delete {checkpoint.path}, and the next run of that "
        f"stage redoes it. To use an export that you edited on purpose, copy it without its {RECORD}."
    )


def refuse_damaged(checkpoint: Checkpoint) -> None:
    """Reads it whole, if we wrote it. Others have no checksums."""
    if checkpoint.record and (damage := find_damage(checkpoint.path)):
        raise damage_error(checkpoint, damage)


def random_checkpoint(config: Json) -> Checkpoint:
    return Checkpoint("random", Path(), Architecture.from_config(config))


def open_checkpoint(path: Path, config: Json | None = None) -> Checkpoint:
    """`config` is the architecture of a Megatron-LM checkpoint."""
    if (latest := path / "latest_checkpointed_iteration.txt").is_file():
        iteration = latest.read_text().strip()
        path = path / (f"iter_{int(iteration):07d}" if iteration.isdecimal() else iteration)
    path = path.parent if path.name == OLMO_CORE_TENSORS else path
    try:
        return describe(path.absolute(), config)
    except MidtrainError as error:
        raise MidtrainError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def describe(path: Path, config: Json | None) -> Checkpoint:
    if not path.is_dir():
        raise MidtrainError("there is no such folder.")
    record = read_record(path) if (path / RECORD).is_file() else {}
    if (path / ".metadata").is_file():
        return describe_megatron(path, record, record.get("config") or config)
    if not (path / "config.json").is_file():
        raise MidtrainError(
            "it is no checkpoint. Give a Hugging Face folder, an OLMo-core stepN folder, "
            "a Megatron-LM torch_dist folder, or a stage's hf or checkpoints/step-N."
        )
    if config:
        raise MidtrainError("it has a config of its own, so no architecture should be given.")
    config = read_foreign_json(path / "config.json")
    if (path / OLMO_CORE_TENSORS).is_dir():
        return describe_olmo_core(path, config)
    return Checkpoint("hf", path, Architecture.from_config(config, read_generation_config(path)), False, record)


def describe_megatron(path: Path, record: Json, config: Json | None) -> Checkpoint:
    if not config:
        raise MidtrainError(
            "a Megatron-LM checkpoint does not hold its architecture. Give a Hugging Face config.json for it: "
            "base: {path: ..., architecture: config.json} in a recipe, or --architecture on the command line."
        )
    architecture = Architecture.from_config(config, record.get("generation_config"))
    if record:
        return Checkpoint("megatron", path, architecture, record["adam_step"] is not None, record)
    located = megatron_index.locate_all(read_index(path), architecture)
    return Checkpoint("megatron", path, architecture, {"exp_avg", "exp_avg_sq"} <= located.keys())


def describe_olmo_core(path: Path, experiment: Json) -> Checkpoint:
    try:
        architecture = Architecture.from_config(olmo_core.hugging_face_config(experiment))
    except KeyError as error:
        raise MidtrainError(f"its OLMo-core config lacks {error}.") from None
    moments = {olmo_core.stored_key(name, kind) for name in architecture.shapes() for kind in KINDS[1:]}
    return Checkpoint("olmo_core", path, architecture, moments <= read_index(path / OLMO_CORE_TENSORS).tensors.keys())
