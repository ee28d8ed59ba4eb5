"""Reading the lists of words and domains that a recipe names."""

from pathlib import Path


def read_list(path: str | None) -> list[str]:
    """The file's lines, without blank ones and those that start with #. Empty if there is no path."""
    if not path:
        return []
    lines = map(str.strip, Path(path).read_text(encoding="utf-8-sig").splitlines())
    return [line for line in lines if line and not line.startswith("#")]
