"""Matching a pattern against this machine's files, as a shell does."""

import fnmatch
import functools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from braceexpand import braceexpand

from midtrain_common.errors import MidtrainError
from midtrain_common.files import read_foreign_json

WILDCARD = re.compile(r"[*?[]")
CHARACTER_CLASSES = {"digit": "0-9", "lower": "a-z", "upper": "A-Z", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9"}
BUILD_NAME = re.compile(r"[0-9a-f]{16}")
UNFINISHED_NAME = re.compile(r"parts-[0-9a-f]{16}|\..+\.partial")


def expand_braces(pattern: str) -> Iterable[str]:
    """{a,b} and {000..099}. Braces that do not pair up are part of a name."""
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:
        return [pattern]


def split_off_root(path: str) -> tuple[str, str]:
    """An absolute path's start that is no pattern, whatever characters it holds, and the rest."""
    home = os.path.expanduser("~")  # noqa: PTH111, since Path.home() fails for a container's nameless user.
    root = max((root for root in (str(Path.cwd()), home, "") if path.startswith(f"{root}/")), key=len)
    return root, path[len(root) + 1 :]


def name_matches(name: str, part: str) -> bool:
    """Whether one part of a pattern matches a name. A hidden name needs a part that starts with a dot."""
    is_hidden = name.startswith(".") and not part.startswith(".")
    return not is_hidden and fnmatch.fnmatchcase(name, for_fnmatch(part))


@functools.lru_cache(maxsize=64)
def for_fnmatch(part: str) -> str:
    """The shell's [^a], [[:digit:]] and backslash escapes, as fnmatch spells them."""
    for name, characters in CHARACTER_CLASSES.items():
        part = part.replace(f"[:{name}:]", characters)
    return re.sub(r"\\([][*?])|\[\^", lambda found: f"[{found[1]}]" if found[1] else "[!", part)


def match_paths(folder: str, parts: list[str]) -> Iterator[str]:
    """The paths below a folder that match a pattern's parts. They are spelled as they were reached."""
    part, *rest = parts
    if part == "**":
        for inner in folders_below(folder):
            yield from match_paths(inner, rest or ["*"])
        return
    if "**" in part:
        raise MidtrainError(f"'{part}': ** stands alone between slashes, as in 'data/**/*.jsonl'.")
    # A name such as crawl[2] means itself, if it is there.
    if not re.search(r"[*?]", part) and os.path.lexists(f"{folder}/{part}"):
        paths = [f"{folder}/{part}"]
    elif not WILDCARD.search(part):
        paths = []
    elif rest:
        paths = [entry.path for entry in subfolders(folder, part)]
    else:
        paths = [entry.path for entry in matching_entries(folder, part) if not entry.is_dir()]
    for path in paths:
        if not rest:
            yield path
        elif Path(path).is_dir():
            yield from match_paths(path, rest)


def matching_entries(folder: str, part: str) -> list[os.DirEntry[str]]:
    with os.scandir(f"{folder}/") as entries:
        return sorted((entry for entry in entries if name_matches(entry.name, part)), key=lambda entry: entry.name)


def subfolders(folder: str, part: str) -> list[os.DirEntry[str]]:
    """Those that a wildcard enters. A disk's lost+found is one that only root may list."""
    entries = (entry for entry in matching_entries(folder, part) if entry.name != "lost+found")
    return [entry for entry in entries if entry.is_dir() and not is_stale(Path(entry.path))]


def folders_below(root: str) -> Iterator[str]:
    """A folder and all below it, each once. Links come last, so that a folder goes by its own name if it can."""
    real_root, seen, waiting = Path(f"{root}/").resolve(), set[Path](), deque([root])
    while waiting:
        folder = waiting.popleft()
        real = Path(f"{folder}/").resolve()
        if real in seen or real in real_root.parents:
            continue
        seen.add(real)
        yield folder
        for entry in subfolders(folder, "*"):
            if not entry.is_symlink():
                waiting.appendleft(entry.path)
            elif Path(entry.path).resolve() not in real.parents:
                waiting.append(entry.path)


def is_build(folder: Path) -> bool:
    return bool(BUILD_NAME.fullmatch(folder.name)) and (folder / "blocks.npz").is_file()


def is_stale(folder: Path) -> bool:
    """Whether it is a folder of a workdir's `data/SOURCE/` other than the build which `manifest.json` points at.

    Such folders hold the same documents again, and those that a later benchmark removed.
    """
    if UNFINISHED_NAME.fullmatch(folder.name):
        return True
    if not is_build(folder):
        return False
    if (path := folder.with_name("manifest.json")).is_file():
        manifest = read_foreign_json(path)
        prefixes = [*manifest.get("train", ()), *manifest.get("heldout", ())]
        return not any(prefix.startswith(f"{folder.name}/") for prefix in prefixes)
    if sum(map(is_build, folder.parent.iterdir())) > 1:
        raise MidtrainError(
            f"{folder.parent} holds several builds, and no manifest.json that says which is current. "
            "Prepare that source again, or name one build's folder."
        )
    return False


def without_repeats(paths: list[str]) -> list[str]:
    """One path for each file, in their order: the first of those that pass through the fewest links."""
    real_folder: Callable[[Path], Path] = functools.cache(Path.resolve)

    def real_file(path: Path) -> Path:
        return path.resolve() if path.is_symlink() else real_folder(path.parent) / path.name

    def links_in(path: Path) -> tuple[int, bool]:
        return sum(folder.is_symlink() for folder in path.parents), path.is_symlink()

    routes: dict[tuple[Path, ...], list[str]] = {}
    for name in paths:
        path = Path(name)
        # The hub's cache links equal files to one blob, and different shards may well have equal indexes.
        identity = (path, path.with_suffix(".bin")) if path.suffix == ".idx" else (path,)
        routes.setdefault(tuple(map(real_file, identity)), []).append(name)
    chosen = {min(own, key=lambda name: links_in(Path(name))) if len(own) > 1 else own[0] for own in routes.values()}
    return [name for name in paths if name in chosen]
