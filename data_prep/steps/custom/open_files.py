"""The files that this process has open or mapped, as Linux lists them, whichever code opened them."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def open_files() -> dict[str, bool]:
    """For the absolute path of each, whether it is open for writing. Empty where there is no /proc."""
    files: dict[str, bool] = {}
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            _addresses, permissions, _offset, _device, _inode, *path = line.split(maxsplit=5)
            if path and path[0].startswith("/"):
                # Only a shared mapping writes to its file.
                files[path[0]] = files.get(path[0], False) or (permissions[1] == "w" and permissions[3] == "s")
        for link in list(Path("/proc/self/fd").iterdir()):
            # The descriptor of this very listing is closed by now.
            with suppress(OSError):
                if stat.S_ISREG(link.stat().st_mode):
                    target = os.fspath(link.readlink())
                    files[target] = files.get(target, False) or bool(link.lstat().st_mode & stat.S_IWUSR)
    return {path: is_writable for path, is_writable in files.items() if not path.endswith(" (deleted)")}
