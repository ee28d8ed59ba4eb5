"""Watching a `python` step's calls into libraries for paths, since compiled code opens files without an audit event."""

import ast
import functools
import glob
import os
import re
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

from data_prep.read.documents import Document
from data_prep.steps.custom.arguments import (
    EndPosition,
    Evaluator,
    calls_by_end,
    end_position_of,
    is_audited_stdlib,
    looks_like_path,
    path_candidates,
)
from data_prep.steps.custom.observer import FileObserver
from data_prep.steps.custom.source import existing_paths

READING_FUNCTION = re.compile(r"(?<![a-z])read|reader|load(?!s)|scan_|from_|dataset", re.IGNORECASE)
OPENING_FUNCTION = re.compile(rf"{READING_FUNCTION.pattern}|open|connect|file", re.IGNORECASE)
WRITING_FUNCTION = re.compile(r"write|save|dump|export|^to_|tofile", re.IGNORECASE)
WRITING_SQL = re.compile(r"\b(?:insert|update|replace|delete)\s", re.IGNORECASE)
APPLYING_FUNCTIONS = frozenset({"map", "partial", "submit", "starmap", "imap", "Thread"})
"""Python's own callables that pass their arguments on to another."""
FILE_NAME = re.compile(r"[\w./-]+")
FILE_GLOB = re.compile(r"(?!/?\*[*/])[\w./*~ -]*\*[\w./*-]*(?:(?<=/\*)|\.\w+)")
MAX_CALLS_WITHOUT_PATH = 200
"""A call in the step's code that has run so often without a path is no longer watched, and then costs nothing."""
CallSite = tuple[CodeType, int]
"""A function of the step's, and the byte offset of a call in it."""


class CallWatcher:
    """Tells an observer of the files, folders and patterns that a step's code passes to libraries."""

    def __init__(self, observer: FileObserver) -> None:
        self.observer = observer
        self.document: Document | None = None
        """The one that the step is being called with."""
        self.calls_by_module: dict[str, dict[EndPosition, ast.Call]] = {}
        self.call_sites: dict[CallSite, ast.Call | None] = {}
        self.calls_without_path = Counter[CallSite]()
        self.recorded: set[str] = set()

    def add_module(self, file: Path, tree: ast.Module) -> None:
        self.calls_by_module[str(file)] = calls_by_end(tree)

    def on_call(self, frame: FrameType, offset: int, function: Any, first_argument: Any) -> bool:
        """Records the paths that the step's code is passing to a library. Returns whether to watch that call again."""
        if self.observer.is_paused():
            return True
        site = (frame.f_code, offset)
        if site not in self.call_sites:
            self.call_sites[site] = self.calls_by_module[frame.f_code.co_filename].get(end_position_of(frame, offset))
        call = self.call_sites[site]
        if call is None or not self.observer.can_reach_files:
            return False
        name = self._library_function_name(function, first_argument)
        if name is None:
            # Only a variable or a table can give the same call another function next time.
            may_vary = isinstance(call.func, ast.Subscript | ast.Call) or (
                isinstance(call.func, ast.Name) and call.func.id in frame.f_code.co_varnames
            )
            return may_vary and self._stays_watched(site, has_path=False)
        with self.observer.paused():
            arguments = [first_argument, *Evaluator(frame).arguments(call)]
            statements = (sql for sql in arguments if isinstance(sql, str))
            if self.observer.databases and any(WRITING_SQL.search(sql, 0, 200) for sql in statements):
                # Which database it is for, only a change to the file tells, and that may wait for a later commit.
                for database in self.observer.databases:
                    self.observer.watch_while_open(database)
            matches = [
                self._on_argument(candidate, name) for value in arguments for candidate in path_candidates(value)
            ]
        return self._stays_watched(site, has_path=any(matches) or bool(OPENING_FUNCTION.search(name)))

    def on_return(self, value: Any) -> bool:
        """Records a file whose path a function of the step returns, which may be a later argument of a call.

        Returns whether to watch that return again.
        """
        if not (self.observer.can_reach_files and looks_like_path(value)):
            return False
        text = os.fsdecode(value)
        if text not in self.recorded and not self._is_from_document(text):
            with self.observer.paused():
                for path in filter(Path.is_file, existing_paths([text], [Path()])):
                    self.recorded.add(text)
                    self.observer.record_named([path], with_folders=False)
                    self.observer.watch_during_call(path.absolute())
        return True

    def _is_from_document(self, text: str) -> bool:
        """Whether the document holds the string. Such a one, like a URL's "/data", may name a folder by chance."""
        values = [self.document.text, *self.document.fields.values()] if self.document else []
        return any(isinstance(value, str) and text in value for value in values)

    def _stays_watched(self, site: CallSite, has_path: bool) -> bool:
        """Counts one more run of a call, and returns whether it has had a path lately."""
        self.calls_without_path[site] = 0 if has_path else self.calls_without_path[site] + 1
        return self.calls_without_path[site] < MAX_CALLS_WITHOUT_PATH

    def _library_function_name(self, function: Any, first_argument: Any) -> str | None:
        """The name of the library's callable that a call runs, or None if it runs only Python's or the step's code."""
        name = getattr(function, "__name__", None) or type(function).__name__
        if isinstance(function, FunctionType) and function.__code__.co_filename in self.calls_by_module:
            return None
        if isinstance(function, functools.partial):
            return self._library_function_name(function.func, first_argument)
        if not is_audited_stdlib(function):
            return str(name)
        if name not in APPLYING_FUNCTIONS:
            return None
        return self._library_function_name(first_argument, None) if name in ("map", "partial") else str(name)

    def _on_argument(self, candidate: str | os.PathLike, function_name: str) -> bool:
        """Records what an argument of a library's function names, if anything. Returns whether it names a path."""
        text = os.path.expanduser(os.fsdecode(candidate).removeprefix("file://"))  # noqa: PTH111
        opens_files = bool(OPENING_FUNCTION.search(function_name))
        # Any word may happen to be a folder's name, so a bare one counts only for a function that opens files.
        is_meant_as_path = opens_files or (looks_like_path(candidate) and not self._is_from_document(text))
        path = Path(text)
        if not os.path.exists(text):  # noqa: PTH110  # It may be no path at all.
            if is_meant_as_path and FILE_GLOB.fullmatch(text):
                return self._record_glob(text)
            if not (is_meant_as_path and looks_like_path(candidate) and FILE_NAME.fullmatch(text)):
                return False
        elif not (is_meant_as_path or path.is_file()):
            return False
        # A file in a system folder, such as a model in /dev/shm, counts if the step itself has a library open it.
        is_chosen_file = opens_files and path.is_file() and not self._is_from_document(text)
        if self.observer.is_irrelevant(path) or (self.observer.is_system_file(path) and not is_chosen_file):
            return False
        is_reader = bool(READING_FUNCTION.search(function_name))
        is_output = bool(WRITING_FUNCTION.search(function_name)) and not is_reader
        if not is_reader:
            self.observer.watch_during_call(path.absolute())
        if not is_output and text not in self.recorded:
            self.recorded.add(text)
            if path.exists():
                self.observer.record_named([path], with_folders=True)
            elif opens_files:
                # The step may go on without it, and then its coming is a change.
                self.observer.record(path, "read")
        return True

    def _record_glob(self, pattern: str) -> bool:
        """Records a pattern's files, and their folders' listings. Returns whether it has any."""
        if pattern in self.recorded:
            return True
        self.recorded.add(pattern)
        files = [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
        files = [
            file for file in files if not (self.observer.is_system_file(file) or self.observer.is_irrelevant(file))
        ]
        self.observer.record_named(files, with_folders=False)
        for folder in {file.parent for file in files}:
            if not self.observer.is_too_wide(folder):
                self.observer.record(folder, "listed")
        return bool(files)
