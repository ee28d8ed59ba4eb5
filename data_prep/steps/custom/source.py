"""A `python` step's source code: what it tells without being run, and its copy for Slurm jobs."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from data_prep.sandbox.instrumented_tests import UNREADABLE, imported_modules, names_used, parse_quietly
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, file_digest, read_json, update_bytes, update_json
from midtrain_common.installation import OWN_PACKAGES

ORIGIN = ".origin.json"
"""In the folder of a submitted copy: which files its modules are copies of."""
# Python's own modules and functions that can reach a file.
FILE_MODULES = frozenset(
    {"os", "io", "pathlib", "glob", "shutil", "fileinput", "linecache", "codecs", "configparser", "dbm", "shelve"}
    | {"sqlite3", "gzip", "bz2", "lzma", "zipfile", "tarfile", "subprocess", "importlib", "runpy", "pkgutil", "xml"}
    | {"ctypes"}
)
FILE_FUNCTIONS = frozenset({"open", "__import__", "exec", "eval"})


def is_installed(path: str) -> bool:
    """Whether the path belongs to Python or to an installed package, and so not to the user."""
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith(f"{sysconfig.get_path('stdlib')}/")


def syntax_of(source: bytes) -> ast.Module:
    """The source's syntax tree, which is empty if it does not parse."""
    try:
        return parse_quietly(source)
    except UNREADABLE:
        # Running it gives the user the error.
        return ast.Module([], [])


def outside_imports(tree: ast.AST) -> set[str]:
    """The imported modules that are not Python's own."""
    return {name for name in imported_modules(tree) if name.partition(".")[0] not in sys.stdlib_module_names}


def strings_in(tree: ast.AST) -> set[str]:
    """All string literals."""
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def existing_paths(names: Iterable[str], folders: Iterable[Path]) -> list[Path]:
    """The files and folders that exist, of the names taken as paths in each of the folders."""
    paths = [folder / os.path.expanduser(name) for folder in folders for name in sorted(names) if name]  # noqa: PTH111
    return [path for path in paths if os.path.exists(path)]  # noqa: PTH110  # A string may be no path at all.


@dataclass(frozen=True)
class StepCode:
    """Where a step's code is, and where it is read from."""

    file: Path
    """The absolute path at which the user keeps the step's file."""
    copies: dict[Path, Path] = field(default_factory=dict)
    """In a Slurm job: for the user's path of the file and of each module, the path of its submitted copy."""

    @staticmethod
    def of(file: str) -> "StepCode":
        """The code at a config's `file`, which is the user's own file or a submitted copy of it."""
        if not (origin := Path(file).with_name(ORIGIN)).is_file():
            return StepCode(Path(os.path.normpath(Path(file).absolute())))
        submitted = read_json(origin)
        copies = {Path(original): origin.parent.absolute() / copy for original, copy in submitted["copies"].items()}
        return StepCode(Path(submitted["file"]), copies)

    def source_of(self, path: Path) -> bytes:
        return self.copies.get(path, path).read_bytes()

    def is_self_contained(self) -> bool:
        """Whether it plainly imports nothing but Python's own modules, and reads no file."""
        tree = syntax_of(self.source_of(self.file))
        packages = {name.partition(".")[0] for name in imported_modules(tree)}
        return not (outside_imports(tree) or packages & FILE_MODULES or names_used(tree) & FILE_FUNCTIONS)

    def modules(self) -> list[Path]:
        """The file, and the user's modules that it may import, directly or not, as far as the source tells."""
        # The list grows as it is walked.
        files = [self.file]
        folders = {self.file.parent, Path.cwd(), *map(Path, filter(None, sys.path))}
        for file in files:
            tree = syntax_of(self.source_of(file))
            named = existing_paths(strings_in(tree), [file.parent, file.parent.parent, Path.cwd()])
            folders |= {Path(os.path.normpath(path)) for path in named if path.is_dir()}
            for path in sorted(module_files(tree, file, folders)):
                if path not in files and not is_installed(str(path)) and path.is_file():
                    files.append(path)
        return files

    def content_digest(self) -> str:
        """A digest of the file and its modules, which a submitted copy shares."""
        if not self.copies and not self.file.is_file():
            raise MidtrainError(f"there is no file {self.file}.")
        return digest(sorted(map(file_digest, self.copies.values() or self.modules())))

    def freeze(self, parent: Path) -> Path:
        """Copies the file and its modules to a folder named by their content, and returns the file's copy."""
        if self.copies:
            return self.copies[self.file]
        digests = {str(path): file_digest(path) for path in self.modules()}
        copy_names = {original: f"modules/{digest(original)}.py" for original in digests} | {
            str(self.file): self.file.name
        }
        folder = parent / digest(digests)
        for original, name in copy_names.items():
            update_bytes(folder / name, Path(original).read_bytes())
        update_json(folder / ORIGIN, {"file": str(self.file), "copies": copy_names})
        return folder / self.file.name


def module_files(tree: ast.AST, file: Path, folders: Iterable[Path]) -> Iterator[Path]:
    """Every file that one of the import statements could stand for."""
    imports = [(folder, name) for name in outside_imports(tree) for folder in folders]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            starts = file.parents[node.level - 1 : node.level] if node.level else folders
            imports += [
                (start, f"{node.module or ''}.{alias.name}".lstrip(".")) for start in starts for alias in node.names
            ]
    for folder, name in imports:
        parts = name.split(".")
        for length in range(1, len(parts) + 1) if parts[0] not in OWN_PACKAGES else ():
            yield folder.joinpath(*parts[:length], "__init__.py")
            yield folder.joinpath(*parts[: length - 1], f"{parts[length - 1]}.py")
