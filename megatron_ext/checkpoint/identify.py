"""Telling which format and model a checkpoint folder holds, without loading a tensor or torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import xxhash

from megatron_ext.checkpoint.formats import hf_files, megatron_index, olmo_core, olmo_trainer
from megatron_ext.checkpoint.formats.dcp_index import read_index
from megatron_ext.checkpoint.formats.megatron_names import MOMENT_KINDS
from megatron_ext.checkpoint.generation_config import read_generation_config
from megatron_ext.checkpoint.record import RECORD, TOKENIZER, CheckpointRecord, find_damage, read_record
from megatron_ext.checkpoint.stage_folder import checkpoint_path, saved_steps
from megatron_ext.config.architecture import Architecture
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.faults import is_passing
from midtrain_common.files import Json, digest, read_foreign_json

OLMO_CORE_TENSORS = "model_and_optim"
MAX_SAMPLES_PER_FILE = 64
TOTAL_SAMPLES = 256
SAMPLE_BYTES = 4096
ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    """A description of stored weights in any supported format. `open_reader` reads them."""

    kind: Literal["hf", "olmo_core", "olmo_trainer", "megatron", "random"]
    """The format. `random` stands for freshly initialized weights, and has no folder."""
    path: Path
    architecture: Architecture
    has_optimizer_state: bool = False
    """Whether Adam's `exp_avg` and `exp_avg_sq` are stored for every parameter."""
    record: CheckpointRecord = field(default_factory=lambda: CheckpointRecord())
    """Its `midtrain.json`. Empty unless midtrain wrote the folder."""
    used_with: Path | None = None
    """The folder of a tokenizer that takes the place of its own, such as one with another end-of-document token."""

    @property
    def tensor_folder(self) -> Path:
        return self.path / OLMO_CORE_TENSORS if self.kind == "olmo_core" else self.path

    @property
    def tokenizer_folder(self) -> Path:
        return self.used_with or (self.path / TOKENIZER if self.kind == "megatron" else self.path)

    @property
    def ancestors(self) -> list[str]:
        return self.record.get("ancestors", [])

    def weight_files(self) -> list[Path]:
        """Returns the files that hold the weights and moments, with their index if they have one."""
        if self.kind == "olmo_trainer":
            return olmo_trainer.tensor_files(self.path)
        if self.kind == "hf" and (pickles := hf_files.pickled_files(self.path)):
            return pickles
        patterns = ["*.safetensors", "*.safetensors.index.json"] if self.kind == "hf" else ["*.distcp", ".metadata"]
        return sorted(path for pattern in patterns for path in self.tensor_folder.glob(pattern))

    @property
    def has_adapter(self) -> bool:
        """Whether a PEFT adapter lies beside the weights. transformers would apply it, and midtrain reads none."""
        return self.kind == "hf" and (self.path / ADAPTER_CONFIG).is_file()

    def identity(self) -> str:
        """Returns a digest of the weights that does not depend on their folder.

        It samples each tensor file at even intervals, since reading them whole would take minutes.
        """
        if self.kind == "random":
            return digest(self.architecture.config)
        hasher = xxhash.xxh3_64(digest([self.architecture.shapes(), self.architecture.ropes]).encode())
        files = [path for path in self.weight_files() if not path.name.endswith((".json", ".metadata"))]
        for path in files:
            num_samples = min(max(TOTAL_SAMPLES // len(files), 2), MAX_SAMPLES_PER_FILE)
            with path.open("rb") as file:
                for sample in range(num_samples):
                    file.seek(path.stat().st_size * (2 * sample + 1) // (2 * num_samples))
                    hasher.update(file.read(SAMPLE_BYTES))
        return hasher.hexdigest()


def describe_damage(path: Path, damage: str) -> str:
    """Returns what `find_damage` found in a checkpoint or an export, with its remedy."""
    if not (path / TOKENIZER).is_dir() and not (path / ".metadata").is_file():
        return (
            f"The export is damaged: {damage} If it is a stage's, delete {path}, and the next run of that "
            f"stage redoes it. To use an export that you edited on purpose, copy it without its {RECORD}."
        )
    stage = path.parent.parent
    steps = saved_steps(stage)
    remedy = "Restore it from a copy"
    if path in (checkpoint_path(stage, step) for step in steps):
        is_last = path == checkpoint_path(stage, steps[-1]) and (stage / "hf").is_dir()
        # Step 0 is a soup's.
        if is_last and (len(steps) > 1 or steps == [0]):
            remedy += f", or delete {stage / 'hf'}, and the next run of that stage redoes both"
        else:
            remedy += f", or train its run again with --restart {stage.name}"
    return f"The checkpoint is damaged: {damage} {remedy}."


def damage_error(checkpoint: Checkpoint, damage: str) -> Damaged:
    return Damaged(describe_damage(checkpoint.path, damage))


def refuse_damaged(checkpoint: Checkpoint) -> None:
    """Verifies every checksum of a checkpoint, in this process. Only those that midtrain wrote have checksums."""
    if checkpoint.record and (damage := find_damage(checkpoint.path)):
        raise damage_error(checkpoint, damage)


def refuse_adapter(checkpoint: Checkpoint) -> None:
    if checkpoint.has_adapter:
        raise MidtrainError(
            f"{checkpoint.path} holds an adapter, which transformers applies and midtrain would leave out. "
            f"Merge it into the weights with PEFT's merge_and_unload. If that is done, remove {ADAPTER_CONFIG}."
        )


def random_checkpoint(config: Json) -> Checkpoint:
    """Returns the stand-in checkpoint for random weights of the model with this Hugging Face config."""
    return Checkpoint("random", Path(), Architecture.from_config(config))


def open_checkpoint(path: Path, config: Json | None = None) -> Checkpoint:
    """Describes the checkpoint in a folder. A Megatron-LM run's folder stands for its latest iteration.

    `config` is the Hugging Face config of a Megatron-LM checkpoint, which does not hold one.
    """
    if (latest := path / "latest_checkpointed_iteration.txt").is_file():
        iteration = latest.read_text().strip()
        path = path / (f"iter_{int(iteration):07d}" if iteration.isdecimal() else iteration)
    if path.name == OLMO_CORE_TENSORS:
        path = path.parent
    try:
        return describe_folder(path.absolute(), config)
    except MidtrainError as error:
        if (path / RECORD).is_file() and not is_passing(error) and (damage := find_damage(path)):
            raise Damaged(describe_damage(path, damage)) from None
        raise MidtrainError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def describe_folder(path: Path, config: Json | None) -> Checkpoint:
    if not path.is_dir():
        raise MidtrainError("there is no such folder.")
    record = read_record(path) if (path / RECORD).is_file() else CheckpointRecord()
    if (path / ".metadata").is_file():
        return describe_megatron(path, record, record.get("config") or config)
    has_json_config = (path / "config.json").is_file()
    if not has_json_config and not (path / olmo_trainer.CONFIG).is_file():
        raise MidtrainError(
            "it is no checkpoint. Give a Hugging Face folder, an OLMo-core stepN folder, an OLMo stepN-unsharded "
            "folder, a Megatron-LM torch_dist folder, or a stage's hf or checkpoints/step-N."
        )
    if config:
        raise MidtrainError("it has a config of its own, so no architecture should be given.")
    if not has_json_config:
        return describe_olmo_trainer(path)
    config = read_foreign_json(path / "config.json")
    if (path / OLMO_CORE_TENSORS).is_dir():
        return describe_olmo_core(path, config)
    return Checkpoint("hf", path, Architecture.from_config(config, read_generation_config(path)), record=record)


def describe_megatron(path: Path, record: CheckpointRecord, config: Json | None) -> Checkpoint:
    if not config:
        raise MidtrainError(
            "a Megatron-LM checkpoint does not hold its architecture. Give a Hugging Face config.json for it: "
            "base: {path: ..., architecture: config.json} in a recipe, or --architecture on the command line."
        )
    architecture = Architecture.from_config(config, record.get("generation_config"))
    if record:
        has_optimizer_state = record["adam_step"] is not None
    else:
        has_optimizer_state = set(MOMENT_KINDS) <= megatron_index.locate_all(read_index(path), architecture).keys()
    return Checkpoint("megatron", path, architecture, has_optimizer_state, record)


def describe_olmo_core(path: Path, experiment: Json) -> Checkpoint:
    try:
        architecture = Architecture.from_config(olmo_core.hugging_face_config(experiment))
    except KeyError as error:
        raise MidtrainError(f"its OLMo-core config lacks {error}.") from None
    names = architecture.shapes()
    moment_keys = {olmo_core.stored_key(architecture, name, kind) for name in names for kind in MOMENT_KINDS}
    has_optimizer_state = moment_keys <= read_index(path / OLMO_CORE_TENSORS).tensors.keys()
    return Checkpoint("olmo_core", path, architecture, has_optimizer_state)


def describe_olmo_trainer(path: Path) -> Checkpoint:
    architecture = Architecture.from_config(olmo_trainer.hugging_face_config(path))
    olmo_trainer.weight_file(path)
    keys = {place.key for place in olmo_trainer.fused_places(architecture).values()}
    return Checkpoint("olmo_trainer", path, architecture, keys <= olmo_trainer.read_adam_states(path).keys())
