"""The user, who does what a message about damage says, and knows nothing else."""

import re
import shutil
from pathlib import Path

PATH = r"/(?:[^\s:]*/[\w ]+(?=/))?[^\s:]*[^\s:.,]"
"""One of its folders may have spaces in its name."""


def follow_advice(output, workdir):
    """Returns what was done, and the options for the next command. Advice that follows no damage is not taken."""
    done, options = [], []
    for line in output.splitlines():
        if "damaged" not in line:
            continue
        if advice := re.search(rf"[Dd]elete ({PATH})", line) or re.search(rf"({PATH}) is \w+.*[Dd]elete it\b", line):
            path = Path(advice[1])
            if path.is_relative_to(workdir) and path.exists():
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)
                done.append(f"deleted {path.relative_to(workdir)}")
        elif (advice := re.search(r"--restart ([\w-]+)", line)) and advice[1] not in options:
            options += ["--restart", advice[1]]
            done.append(f"--restart {advice[1]}")
    return done, options
