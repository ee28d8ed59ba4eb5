"""The entry point of `midtrain` and `python -m midtrain`, which makes sure that our packages' names mean our code."""

import atexit
import gc
import sys
from pathlib import Path

from midtrain_common.installation import ROOT, misplaced_package

GC_THRESHOLD = 50_000


def search_current_folder_last() -> None:
    """Moves the current folder to the end of `sys.path`, if `python -m` has put it first.

    A user's `evals.py` would otherwise be imported in place of our package.
    """
    current_folder = Path.cwd().resolve()
    if current_folder != ROOT and Path(sys.path[0]).resolve() == current_folder:
        sys.path.append(sys.path.pop(0))


def main() -> None:
    search_current_folder_last()
    if message := misplaced_package():
        sys.exit(f"Error: {message}")
    # Imported only now, because it imports the other packages.
    from midtrain import cli

    # Imports make objects that live as long as the process. By default the collector scans them again and again.
    gc.set_threshold(GC_THRESHOLD)
    # The last collection would free tokenizers and compiled code piece by piece, just before the system frees it all.
    atexit.register(gc.freeze)
    cli.main()


if __name__ == "__main__":
    main()
