"""The name under which a workdir knows a base. It changes with any byte of the weights, and with the config."""

from pathlib import Path

from megatron_ext.checkpoint.identify import Checkpoint
from midtrain_common.files import Json, digest, file_digest, read_json, update_json

# They say where and by what a config was saved.
NOT_THE_MODEL = ("_name_or_path", "transformers_version")


def weight_files(base: Checkpoint) -> list[Path]:
    patterns = ["*.safetensors", "*.safetensors.index.json"] if base.kind == "hf" else ["*.distcp", ".metadata"]
    return sorted(path for pattern in patterns for path in base.tensor_folder.glob(pattern))


def stamp(path: Path) -> str:
    """No program can set the time of the last status change, so an edit cannot hide behind the old times."""
    found = path.stat()
    return digest([str(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns])


def identity_of_base(base: Checkpoint, record_path: Path, writable: bool) -> str:
    """The record holds each file's checksum, so that the weights are read whole only when a file was touched.

    A sample of the weights names the first base that has it, as in workdirs of the first release. A base that differs
    from that one elsewhere is named by all of its content.
    """
    sample = base.identity()
    record: Json = read_json(record_path) if record_path.is_file() else {"checksums": {}, "named_by_sample": {}}
    if base.kind == "random" or not (writable or sample in record["named_by_sample"]):
        return sample
    files = {stamp(path): path for path in weight_files(base)}
    checksums = {key: record["checksums"].get(key) or file_digest(path) for key, path in files.items()}
    config = {key: value for key, value in base.architecture.config.items() if key not in NOT_THE_MODEL}
    content = digest([list(checksums.values()), config])
    named_by_sample = {sample: content} | record["named_by_sample"]
    if writable:
        update_json(record_path, {"checksums": checksums, "named_by_sample": named_by_sample})
    return sample if named_by_sample[sample] == content else content
