"""The state of a workdir: taking it, putting it back, and comparing two."""

import os
import shutil
from typing import NamedTuple


class File(NamedTuple):
    content: bytes
    mtime_ns: int
    inode: int
    """Files with the same one are hard links."""


def take_state(workdir, earlier=None):
    """Returns each file by its path, with None for a folder, and the paths that were read since the last call."""
    state, read = {}, set()
    for folder, _, names in os.walk(workdir):
        state[os.path.relpath(folder, workdir)] = None
        prefix = folder[len(str(workdir)) + 1 :]
        for name in names:
            path, key = os.path.join(folder, name), os.path.join(prefix, name)
            stat = os.stat(path)
            if stat.st_atime_ns:
                read.add(key)
            with open(os.open(path, os.O_RDONLY | os.O_NOATIME), "rb") as file:
                taken = File(file.read(), stat.st_mtime_ns, stat.st_ino)
            # States share the files that they have in common.
            state[key] = earlier[key] if earlier and earlier.get(key) == taken else taken
    for key in read:
        os.utime(workdir / key, ns=(0, state[key].mtime_ns))
    return state, read


def put_state(workdir, state):
    shutil.rmtree(workdir, ignore_errors=True)
    by_inode = {}
    for key, file in state.items():
        path = workdir / key
        if file is None:
            path.mkdir(parents=True, exist_ok=True)
        elif by_inode.setdefault(file.inode, path) != path:
            path.hardlink_to(by_inode[file.inode])
        else:
            path.write_bytes(file.content)
            os.utime(path, ns=(0, file.mtime_ns))
