"""Running a step's code with modules of its own, and recording every file that it imports, opens or looks for."""

import functools
import importlib.machinery
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from data_prep.steps.custom.records import InputChanged, Records, Use
from data_prep.steps.custom.source import (
    OWN_PACKAGES,
    StepCode,
    existing_paths,
    is_installed,
    outside_imports,
    strings_in,
    syntax_of,
)

MODULE_NAME = "midtrain_step"
NOT_LIBRARIES = sys.stdlib_module_names | {*OWN_PACKAGES}
NOT_FILES = ("/proc/", "/sys/", "/dev/")
SYSTEM = ("/etc/", "/usr/", "/lib/", "/lib64/", "/bin/", "/var/", "/run/")
"""What a library reads there differs from node to node, and says nothing of the step."""
WRITING = os.O_WRONLY | os.O_RDWR
HANDED_OVER = "midtrain.handed_over"
EVENTS = frozenset(
    {"open", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.mkdir", "sqlite3.connect", "subprocess.Popen"}
    | {"tempfile.mkstemp", "tempfile.mkdtemp", "ctypes.dlopen"}
)


@functools.cache
def listeners() -> list[Callable[[str, tuple], None]]:
    """Those that get the audit events. A hook cannot be removed, so a process has just this one."""
    active: list[Callable[[str, tuple], None]] = []

    def hook(event: str, arguments: tuple) -> None:
        if active and event in EVENTS:
            active[-1](event, arguments)

    sys.addaudithook(hook)
    return active


def is_pythons_own(function: Any) -> bool:
    """A compiled function names no module if it is a method, and then its class does."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or getattr(owner, "__module__", None)
    return str(module).partition(".")[0] in sys.stdlib_module_names


def is_readable(path: str | os.PathLike) -> bool:
    try:
        return os.access(path, os.R_OK)
    except ValueError:  # A document's text is no path at all.
        return False


@functools.cache
def call_monitor() -> int:
    """The id of the `sys.monitoring` tool that reports a file's name when a step hands it to a library.

    Compiled code, such as pyarrow's, opens files without an audit event.
    """

    def on_call(_code: CodeType, _offset: int, function: Any, argument: Any) -> Any:
        if isinstance(argument, str | os.PathLike) and not is_pythons_own(function) and is_readable(argument):
            for listener in listeners()[-1:]:
                listener(HANDED_OVER, (argument,))
            return None
        # This call in the step's code is not reported again, and so costs nothing.
        return sys.monitoring.DISABLE

    tool = next(number for number in (4, 3, 5) if not sys.monitoring.get_tool(number))
    sys.monitoring.use_tool_id(tool, "midtrain")
    sys.monitoring.register_callback(tool, sys.monitoring.events.CALL, on_call)
    return tool


def monitor_calls(code: CodeType) -> None:
    sys.monitoring.set_local_events(call_monitor(), code, sys.monitoring.events.CALL)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            monitor_calls(constant)


def strings_of(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple):
        return [text for inner in (value.values() if isinstance(value, dict) else value) for text in strings_of(inner)]
    return [os.fsdecode(value)] if isinstance(value, str | bytes | os.PathLike) else []


@functools.cache
def distribution_record(origin: Path, name: str) -> Path:
    """The list of files of the installed package that holds the module. Its path has the version."""
    packages = next((one for one in origin.parents if one.name in ("site-packages", "dist-packages")), origin.parent)
    entry = re.compile(rf"^{re.escape(name)}[/.]".encode(), re.MULTILINE)
    records = sorted(packages.glob("*.dist-info/RECORD"))
    return next((record for record in records if entry.search(record.read_bytes())), origin)


class SourceLoader(importlib.machinery.SourceFileLoader):
    """Never takes cached bytecode, which misses an edit that keeps a file's size within one second."""

    def __init__(self, name: str, path: str, step: "TracedStep") -> None:
        super().__init__(name, path)
        self.step = step

    def get_code(self, fullname: str) -> CodeType:
        return self.step.compile(Path(os.path.normpath(self.path)))


class TracedStep:
    """Only while the step's code runs are its modules in `sys.modules` and its folders on `sys.path`.

    So two steps can each have a `helper`, and each is seen to import its own.
    """

    def __init__(self, code: StepCode, records: Path | None) -> None:
        self.code = code
        self.records = Records(records, code.file.parent, code.copies) if records else None
        self.path = [*sys.path, str(code.file.parent)]
        self.modules: dict[str, ModuleType] = {}
        self.module_names = {MODULE_NAME}
        self.own_files: set[str] = set()
        self.seen: set[tuple[str, Use]] = set()
        self.temporary: set[Path] = set()
        self.busy_threads: set[int] = set()
        self.changed: InputChanged | None = None
        self.os_stat, self.os_readlink = os.stat, os.readlink
        self.names_files = not code.is_self_contained()

    def load(self, options: dict[str, Any]) -> dict[str, Any]:
        """Runs the step's file, and returns what it defines."""
        importlib.invalidate_caches()
        module = self.modules[MODULE_NAME] = ModuleType(MODULE_NAME)
        module.__file__ = str(self.code.file)
        self.call(lambda: exec(self.compile(self.code.file), vars(module)))
        with self.unobserved():
            self.record_named(existing_paths(strings_of(options), [Path(), self.code.file.parent]), with_folders=True)
        self.raise_if_changed()
        return vars(module)

    def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        path, replaced = sys.path, {name: sys.modules[name] for name in self.modules if name in sys.modules}
        sys.path = self.path
        sys.modules.update(self.modules)
        sys.meta_path.insert(0, self)
        # Asking whether a file exists, or where a link leads, raises no audit event.
        os.stat, os.readlink = self.stat, self.readlink
        listeners().append(self.on_event)
        try:
            return function(*arguments, **options)
        finally:
            listeners().pop()
            os.stat, os.readlink = self.os_stat, self.os_readlink
            sys.meta_path.remove(self)
            self.modules = {name: sys.modules.pop(name) for name in self.module_names if name in sys.modules}
            sys.modules.update(replaced)
            self.path, sys.path = sys.path, path
            self.raise_if_changed()

    def raise_if_changed(self) -> None:
        """Afterwards, where the step's own `except` cannot swallow it."""
        if self.changed:
            raise self.changed

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """For our own work with files."""
        thread = threading.get_ident()
        was_busy = thread in self.busy_threads
        self.busy_threads.add(thread)
        try:
            yield
        finally:
            if not was_busy:
                self.busy_threads.discard(thread)

    def record(self, path: Path, use: Use) -> None:
        if not self.records or path.absolute().is_relative_to(self.records.folder.absolute().parents[1]):
            return
        try:
            self.records.add(path, use)
        except InputChanged as error:
            self.changed = error

    def record_named(self, paths: Sequence[Path], with_folders: bool = False) -> None:
        """Compiled libraries, such as pyarrow, open files without an event. So a path in a string counts as read."""
        if not (self.names_files and self.records):
            return
        # A string such as "." or "/" names no folder of inputs.
        too_wide = {
            folder
            for inner in (Path.cwd(), self.code.file.parent, self.records.folder.absolute())
            for folder in (inner.resolve(), *inner.resolve().parents)
        }
        for path in paths:
            if str(path).startswith(NOT_FILES) or is_installed(str(path)) or path.absolute() == self.code.file:
                continue
            if path.is_file():
                self.record(path, "read")
            elif with_folders and path.is_dir() and path.resolve() not in too_wide:
                self.record(path, "listed")
                inside = [one for one in path.iterdir() if one.name != "__pycache__" and not one.name.startswith(".")]
                self.record_named([one for one in inside if one.is_file() or not one.is_symlink()], with_folders=True)

    def compile(self, file: Path) -> CodeType:
        """One of the user's modules."""
        with self.unobserved():
            self.own_files.add(str(file))
            if file != self.code.file:
                self.record(file, "read")
            tree = syntax_of(source := self.code.source_of(file))
            self.record_named(existing_paths(strings_in(tree), [Path(), file.parent]))
            # These may be loaded already, and then no finder is asked for them.
            for name in {name.partition(".")[0] for name in outside_imports(tree)} - {*OWN_PACKAGES}:
                if name in sys.modules and name not in self.module_names:
                    self.record_library(name, getattr(sys.modules[name], "__file__", None))
            monitor_calls(compiled := compile(source, str(file), "exec", dont_inherit=True))
            return compiled

    def record_library(self, name: str, origin: str | None) -> None:
        if origin and name not in sys.stdlib_module_names:
            is_package = is_installed(origin)
            self.record(distribution_record(Path(origin), name) if is_package else Path(origin), "library")

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """As the first of `sys.meta_path`: the other finders find the module, and we load it if it is the user's."""
        if name.partition(".")[0] in OWN_PACKAGES or threading.get_ident() in self.busy_threads:
            return None
        is_direct = self.caller() == "step"
        with self.unobserved():
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
            if not (spec := next(filter(None, specs), None)):
                folders = [one for one in path or sys.path if is_direct and not is_installed(f"{one}/")]
                for suffix in (".py", "/__init__.py"):
                    for folder in folders:
                        self.record(Path(folder, name.rpartition(".")[2] + suffix), "read")
                return None
            place = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
            if not place or is_installed(place):
                self.record_library(name.partition(".")[0], place if is_direct else None)
            elif isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
                # It cannot be loaded twice, and so stays loaded.
                self.record(Path(place), "read")
            else:
                self.module_names.add(name)
                if type(spec.loader) is importlib.machinery.SourceFileLoader:
                    spec.loader = SourceLoader(name, place, self)
                elif spec.has_location:
                    self.record(Path(getattr(spec.loader, "archive", place)), "read")
            return spec

    def caller(self) -> str | None:
        """For whom Python's own library is at work: the "step", a "library" that it called, or nobody we know."""
        frame: FrameType | None = sys._getframe(1)
        found = None
        while frame:
            file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
            if file in self.own_files or frame.f_code is TracedStep.call.__code__:
                return found or "step"
            if module.startswith(("importlib.metadata", "importlib_metadata", "pkg_resources")):
                return None
            if is_installed(file) and module.partition(".")[0] not in NOT_LIBRARIES:
                found = "library"
            frame = frame.f_back
        return None

    def stat(self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
        if dir_fd is None and follow_symlinks:
            self.observe(path, "read", is_only_asked=True)
        return self.os_stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

    def readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        # A link above the step, such as a linked home, may lead elsewhere on another node.
        if dir_fd is None and not self.code.file.is_relative_to(Path(os.fsdecode(path)).absolute()):
            self.observe(path, "followed", is_only_asked=True)
        return self.os_readlink(path, dir_fd=dir_fd)

    def on_event(self, event: str, arguments: tuple) -> None:
        if threading.get_ident() in self.busy_threads:
            return
        path = arguments[0]
        if event == "open":
            # A file that is opened to be changed, and is neither emptied nor added to, is read as well.
            writes = arguments[2] & WRITING and arguments[2] & (os.O_CREAT | os.O_WRONLY)
            self.observe(path, "written" if writes else "read")
        elif event == HANDED_OVER:
            with self.unobserved():
                is_file = Path(path).is_file()
            if is_file:
                self.observe(path, "read")
        elif event in ("os.listdir", "os.scandir"):
            if not sys._getframe(2).f_code.co_filename.startswith("<frozen importlib"):
                self.observe(path or ".", "listed")
        elif event.startswith("tempfile."):
            self.temporary.add(Path(os.fsdecode(path)))
        elif event in ("os.rename", "os.remove"):
            self.observe(arguments[1] if event == "os.rename" else path, "written")
        elif event in ("os.mkdir", "sqlite3.connect"):
            with self.unobserved():
                path = re.sub(r"^file:|\?.*", "", os.fsdecode(path))
                is_new = not os.path.exists(path)  # noqa: PTH110
            self.observe(path, "written" if is_new else "read")
        elif self.caller() == "step":
            with self.unobserved():
                words = [word for text in strings_of(arguments[:2]) for word in (text, *text.split())]
                self.record_named([one for one in existing_paths(words, [Path()]) if not str(one).startswith(SYSTEM)])

    def observe(self, given: Any, use: Use, is_only_asked: bool = False) -> None:
        if not isinstance(given, str | bytes | os.PathLike) or threading.get_ident() in self.busy_threads:
            return
        if (text := os.fsdecode(given), use) in self.seen or text.startswith(NOT_FILES) or "\0" in text:
            return
        with self.unobserved():
            path, caller = Path(text), self.caller()
            whole = path.absolute()
            if not caller or is_installed(f"{whole}/") or whole == self.code.file:
                return
            if not self.temporary.isdisjoint((whole, *whole.parents)):
                return
            is_near = any(whole.is_relative_to(one) for one in (Path.cwd(), self.code.file.parent) if one.name)
            if caller == "library" and not is_near and (is_only_asked or text.startswith(SYSTEM)):
                return
            self.seen.add((text, use))
            if whole.parent.name == "__pycache__":
                # A module that the step loads by its path is read from there, if at all.
                path, use = whole.parents[1] / f"{whole.name.partition('.')[0]}.py", "read"
            if whole.name != "__pycache__":
                self.record(path, use)
