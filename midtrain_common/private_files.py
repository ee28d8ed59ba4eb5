"""Files that may hold the values of `slurm.env`, such as tokens. Only their owner can read them."""

import os
import tempfile
from pathlib import Path

from midtrain_common.files import Json, write_bytes


def write_private(path: Path, content: bytes) -> None:
    """It appears whole, and at no moment with wider permissions, whatever the umask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", suffix=".partial") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        Path(draft.name).replace(path)


def sets_slurm_env(written: Json) -> bool:
    sections = (written, *written.get("stages", {}).values())
    return any(section.get("slurm", {}).get("env") for section in sections)


def write_recipe(path: Path, content: bytes, written: Json) -> None:
    """Write a file that repeats the recipe `written`."""
    (write_private if sets_slurm_env(written) else write_bytes)(path, content)
