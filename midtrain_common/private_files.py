"""Files that may hold secrets: the values of `slurm.env`, or the `notify` command. Only their owner can read them."""

import os
import tempfile
from pathlib import Path

from midtrain_common.files import Json, write_bytes


def write_private(path: Path, content: bytes) -> None:
    """Writes a file atomically with mode 0600. It never has wider permissions, whatever the umask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", suffix=".partial") as tmp_file:
        tmp_file.write(content)
        tmp_file.flush()
        os.fsync(tmp_file.fileno())
        Path(tmp_file.name).replace(path)


def sets_slurm_env(written: Json) -> bool:
    """Returns whether a recipe, as it is written, sets `slurm.env` at its top level or in a stage."""
    sections = (written, *written.get("stages", {}).values())
    return any(section.get("slurm", {}).get("env") for section in sections)


def write_recipe(path: Path, content: bytes, written: Json) -> None:
    """Writes a file that repeats the recipe `written`: privately if that recipe may hold secrets."""
    if sets_slurm_env(written) or written.get("notify"):
        write_private(path, content)
    else:
        write_bytes(path, content)
