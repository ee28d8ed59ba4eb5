"""Deciding, from what the hooks report of a running `python` step, which files it reads and which it writes.

Python's own file functions raise audit events. Compiled code raises none, so the kernel reports what that opens (see
`kernel_watch`). Not every kernel can, so a file also counts as read if the step names it in a literal or an option,
passes it to a library (see `calls`), or holds it open. What it writes is no input.
"""

import ast
import functools
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal

from data_prep.steps.custom.kernel_watch import OpenedPath, kernel_watch
from data_prep.steps.custom.open_files import open_files
from data_prep.steps.custom.source import StepCode, existing_paths, is_installed, strings_in
from data_prep.steps.records import InputChanged, InputRecords, Use, stamp_of
from midtrain_common.installation import OWN_PACKAGES

AUDIT_EVENTS = frozenset(
    {"open", "os.listdir", "os.scandir", "os.rename", "os.remove", "os.mkdir", "sqlite3.connect", "subprocess.Popen"}
    | {"tempfile.mkstemp", "tempfile.mkdtemp", "ctypes.dlopen"}
)
NOT_LIBRARIES = sys.stdlib_module_names | {*OWN_PACKAGES}
VIRTUAL_FOLDERS = ("/proc/", "/sys/", "/dev/")
RAM_DISK = "/dev/shm/"
SYSTEM_FOLDERS = ("/etc/", "/usr/", "/lib/", "/lib64/", "/bin/", "/var/", "/run/", RAM_DISK)
"""What a library reads there differs from node to node, and says nothing of the step."""
BY_PRODUCT = re.compile(r"/__pycache__(?:/|$)|-(?:shm|journal)$")
"""Bytecode, and what SQLite keeps beside a database while it is open."""
PYTHON_PREFIXES = (sys.prefix, sys.base_prefix)
SHARED_LIBRARY = re.compile(r"\.so(?:\.[\d.]+)?$")


def strings_of(value: Any) -> list[str]:
    """All strings and paths in nested lists and dictionaries."""
    if isinstance(value, dict):
        return strings_of(list(value.values()))
    if isinstance(value, list | tuple):
        return [text for item in value for text in strings_of(item)]
    return [os.fsdecode(value)] if isinstance(value, str | bytes | os.PathLike) else []


@functools.cache
def distribution_record(origin: Path, package: str) -> Path:
    """The RECORD file of the installed distribution that holds the module at `origin`. Its path has the version."""
    site_folders = (folder for folder in origin.parents if folder.name in ("site-packages", "dist-packages"))
    entry = re.compile(rf"^{re.escape(package)}[/.]".encode(), re.MULTILINE)
    records = sorted(next(site_folders, origin.parent).glob("*.dist-info/RECORD"))
    return next((record for record in records if entry.search(record.read_bytes())), origin)


def opens_as_output(flags: int) -> bool:
    """Whether `os.open` flags make a file an output. One that is opened as "r+" is an input until it is changed."""
    return bool(flags & os.O_WRONLY or (flags & os.O_RDWR and flags & os.O_CREAT))


def size_of(path: Path) -> int:
    """A file's size, which is zero before it is created."""
    return path.stat().st_size if path.is_file() else 0


def written_state(path: Path) -> tuple:
    """What changes when the file is written. SQLite may write only to a log beside it."""
    log_stamp = stamp_of(path.with_name(f"{path.name}-wal"))
    return stamp_of(path), log_stamp[1] if log_stamp else 0


def entry_stamps(folder: Path) -> dict[Path, list[int] | None]:
    return {entry: stamp_of(entry) for entry in folder.glob("*")}


class FileObserver:
    """Adds one task's uses of files to a step's records. With no records, it only follows along."""

    def __init__(self, code: StepCode, records: InputRecords | None) -> None:
        self.code = code
        self.records = records
        self.can_reach_files = not code.is_self_contained()
        self.entry_code: CodeType | None = None
        """The code of our function that calls the step's. A frame above it is none of the step's doing."""
        self.module_files: set[str] = set()
        self.seen: set[tuple[str, Use]] = set()
        self.temporary_paths: set[Path] = set()
        self.paused_threads: set[int] = set()
        self.own_threads: set[threading.Thread] = set()
        """Those that were started during a call of the step, such as a pool's."""
        self.other_threads: set[threading.Thread] = set()
        self.input_change: InputChanged | None = None
        self.step_calls = 0
        self.open_before_call: dict[str, bool] | None = None
        self.databases: set[Path] = set()
        """The existing SQLite files that the step has connected to."""
        self.open_for_update: set[Path] = set()
        """Inputs that any later call may write to."""
        self.states_before_call: dict[Path, tuple] = {}
        """Inputs that the current call may write to. If it does, they are outputs."""
        self.entries_by_folder: dict[Path, dict[Path, list[int] | None]] = {}
        """The stamps of what was in each existing folder among those, when it was last looked at."""
        self.grown_folders: set[Path] = set()
        self.sizes_before_appending: dict[Path, int] = {}
        """The files that the current call opened to append to. Those that it closes with nothing added are inputs."""
        self.kernel_watch = kernel_watch() if records and self.can_reach_files else None
        self.audited_names: set[str] = set()
        """The paths of the current call's audit events. What else the kernel reports is compiled code's doing."""
        self.compiled_reads: set[Path] = set()

    # Recording.

    def is_paused(self) -> bool:
        return threading.get_ident() in self.paused_threads

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignores this thread's events, for our own work with files."""
        was_paused = self.is_paused()
        self.paused_threads.add(threading.get_ident())
        try:
            yield
        finally:
            if not was_paused:
                self.paused_threads.discard(threading.get_ident())

    def record(self, path: Path, use: Use) -> None:
        """Adds a record, unless the path is in the source's own folder of the workdir."""
        if not self.records or path.absolute().is_relative_to(self.records.folder.absolute().parents[1]):
            return
        try:
            with self.paused():
                self.records.add(path, use)
        except InputChanged as error:
            self.input_change = error

    def raise_if_changed(self) -> None:
        """Raises for an input that differs from an earlier task's. Inside a hook, the step could have caught that."""
        if self.input_change:
            raise self.input_change

    def record_library(self, package: str, origin: str | None) -> None:
        """Records the version of a package that the step imports from the file `origin`."""
        if origin and package not in sys.stdlib_module_names:
            self.record(distribution_record(Path(origin), package) if is_installed(origin) else Path(origin), "library")

    def add_module(self, file: Path, tree: ast.Module) -> None:
        """Records one of the user's modules, and the files that its string literals name."""
        self.module_files.add(str(file))
        if file != self.code.file:
            self.record(file, "read")
        self.record_named(existing_paths(strings_in(tree), [Path(), file.parent]), with_folders=False)

    def record_options(self, options: dict[str, Any]) -> None:
        """Records the files and folders that the step's options name."""
        with self.paused():
            self.record_named(existing_paths(strings_of(options), [Path(), self.code.file.parent]), with_folders=True)

    def record_named(self, paths: Iterable[Path], with_folders: bool) -> None:
        """Records files as read, and perhaps folders with all that is in them."""
        if not (self.can_reach_files and self.records):
            return
        for path in paths:
            if self.is_irrelevant(path):
                continue
            if path.is_file():
                self.record(path, "read")
            elif with_folders and path.is_dir() and not self.is_too_wide(path):
                self.record(path, "listed")
                entries = (entry for entry in path.iterdir() if not entry.name.startswith((".", "__pycache__")))
                self.record_named((entry for entry in entries if entry.is_file() or not entry.is_symlink()), True)

    def is_irrelevant(self, path: Path) -> bool:
        """Whether the path is virtual, installed, temporary, or the step's own file, which its definition covers."""
        absolute = path.absolute()
        is_virtual = str(absolute).startswith(VIRTUAL_FOLDERS) and not str(absolute).startswith(RAM_DISK)
        if is_virtual or is_installed(f"{absolute}/") or absolute == self.code.file:
            return True
        return not self.temporary_paths.isdisjoint((absolute, *absolute.parents))

    def is_too_wide(self, folder: Path) -> bool:
        """Whether the folder holds the project, the step or the workdir. A string such as "." names no input."""
        inner_folders = [Path.cwd(), self.code.file.parent, *([self.records.folder] if self.records else [])]
        return any(inner.resolve().is_relative_to(folder.resolve()) for inner in inner_folders)

    def _is_in_project(self, path: Path) -> bool:
        folders = (Path.cwd(), self.code.file.parent)
        return any(path.absolute().is_relative_to(folder) for folder in folders if folder.name)

    def is_system_file(self, path: Path) -> bool:
        return f"{path}/".startswith(SYSTEM_FOLDERS) and not self._is_in_project(path)

    # Python's own file functions.

    def caller(self) -> Literal["step", "library"] | None:
        """On whose behalf this thread is working: the step's code, a library that it called, or neither."""
        frame: FrameType | None = sys._getframe(1)
        is_in_library = False
        while frame:
            file = frame.f_code.co_filename
            module = frame.f_globals.get("__name__", "")
            if file in self.module_files or frame.f_code is self.entry_code:
                return "library" if is_in_library else "step"
            # These scan every folder on sys.path for distributions.
            if module.startswith(("importlib.metadata", "importlib_metadata", "pkg_resources")):
                return None
            if is_installed(file) and module.partition(".")[0] not in NOT_LIBRARIES:
                is_in_library = True
            frame = frame.f_back
        # A thread that the step gave a function such as `Path.read_text` has no frame of the step's.
        if any(thread.ident == threading.get_ident() for thread in self._threads_of_step()):
            return "library" if is_in_library else "step"
        return None

    def _threads_of_step(self) -> set[threading.Thread]:
        return set(threading.enumerate()) - self.other_threads

    def observe(self, raw_path: Any, use: Use, is_lookup: bool = False) -> None:
        """Records an event's path, if it is the step's doing. A lookup only asks about the path."""
        if not isinstance(raw_path, str | bytes | os.PathLike) or self.is_paused():
            return
        text = os.fsdecode(raw_path)
        if (text, use) in self.seen or "\0" in text:
            return
        with self.paused():
            path = Path(text)
            caller = self.caller()
            if not caller or self.is_irrelevant(path):
                return
            if caller == "library" and (self.is_system_file(path) or (is_lookup and not self._is_in_project(path))):
                return
            self.seen.add((text, use))
            if path.parent.name == "__pycache__":
                # A module that the step loads by its path is read from its bytecode, if at all.
                self.record(path.parent.parent / f"{path.name.partition('.')[0]}.py", "read")
            elif path.name != "__pycache__":
                self.record(path, use)

    def on_readlink(self, path: Any) -> None:
        # A link above the step, such as a linked home, may lead elsewhere on another node.
        if not self.code.file.is_relative_to(Path(os.fsdecode(path)).absolute()):
            self.observe(path, "followed", is_lookup=True)

    def on_audit(self, event: str, arguments: tuple) -> None:
        """Records the path of one of AUDIT_EVENTS."""
        if self.kernel_watch and event in ("open", "os.listdir", "os.scandir", "os.rename", "os.mkdir"):
            self.audited_names.update(strings_of(arguments[1 if event == "os.rename" else 0] or "."))
        if self.is_paused():
            return
        path = arguments[0]
        if event == "open":
            self._on_open(path, flags=arguments[2])
        elif event in ("os.listdir", "os.scandir"):
            # Frame 1 is the hook's. The import system lists every folder on sys.path.
            if not sys._getframe(2).f_code.co_filename.startswith("<frozen importlib"):
                self.observe(path or ".", "listed")
        elif event.startswith("tempfile."):
            self.temporary_paths.add(Path(os.fsdecode(path)))
        elif event == "os.rename":
            self.observe(arguments[1], "written")
        elif event == "os.remove":
            self.observe(path, "written")
        elif event in ("os.mkdir", "sqlite3.connect"):
            with self.paused():
                path = re.sub(r"^file:|\?.*", "", os.fsdecode(path))
                is_new = not os.path.exists(path)  # noqa: PTH110  # It may be no path at all.
            self.observe(path, "written" if is_new else "read")
            if event == "sqlite3.connect" and not is_new:
                self.databases.add(Path(path).absolute())
        elif self.caller() == "step":
            # A subprocess or a shared library: any word of the command may name a file.
            with self.paused():
                words = [word for text in strings_of(arguments[:2]) for word in (text, *text.split())]
                paths = [path for path in existing_paths(words, [Path()]) if not str(path).startswith(SYSTEM_FOLDERS)]
                self.record_named(paths, with_folders=False)

    def _on_open(self, path: Any, flags: int) -> None:
        if isinstance(path, int) or flags & os.O_ACCMODE == os.O_RDONLY:
            self.observe(path, "read")
            return
        file = Path(os.fsdecode(path)).absolute()
        with self.paused():
            # Opening a folder for writing makes a nameless temporary file in it, and changes none of its own.
            if file.is_dir():
                return
            if flags & os.O_APPEND and (flags & os.O_RDWR or file.is_file()) and self.caller() == "step":
                if not self.is_irrelevant(file):
                    self.sizes_before_appending.setdefault(file, size_of(file))
                    if (str(file), "opened to append") not in self.seen:
                        self.seen.add((str(file), "opened to append"))
                        self.record(file, "opened to append")
                return
        self.observe(path, "written" if opens_as_output(flags) else "read")
        if not opens_as_output(flags) and self.caller():
            self.watch_while_open(file)

    # Writes by compiled code, and files that it holds open.

    def watch_during_call(self, path: Path) -> None:
        """Has the path count as written if it has changed when the current call of the step ends."""
        if path not in self.states_before_call:
            with self.paused():
                self.states_before_call[path] = written_state(path)
                if path not in self.entries_by_folder and path.is_dir() and not self.is_too_wide(path):
                    self.entries_by_folder[path] = entry_stamps(path)

    def watch_while_open(self, path: Path) -> None:
        """Has the path count as written if this call of the step or a later one changes it."""
        self.open_for_update.add(path)
        self.watch_during_call(path)

    def before_call(self) -> None:
        """Notes the state that `after_call` compares with."""
        for path in self.open_for_update:
            self.watch_during_call(path)
        # Listing open files takes milliseconds, so it is done for the loading and calls 1, 2, 4, 8 and so on.
        is_sampled = self.step_calls.bit_count() <= 1 and self.can_reach_files
        self.open_before_call = open_files() if is_sampled else None
        self.step_calls += 1
        self.other_threads = set(threading.enumerate()) - self.own_threads
        if self.kernel_watch:
            self.kernel_watch.start()

    def after_call(self) -> None:
        """Records the files that the call changed as written, and those that it left open as read."""
        self.own_threads = self._threads_of_step()
        if self.kernel_watch:
            for opened in self.kernel_watch.stop():
                if opened.name not in self.audited_names:
                    self._on_compiled_open(opened)
            self.audited_names.clear()
        for path, state in self.states_before_call.items():
            if written_state(path) != state and not (path.is_dir() and self.is_too_wide(path)):
                for output in self._outputs_at(path):
                    self.record(output, "written")
                self.open_for_update.discard(path)
                self.databases.discard(path)
        self.states_before_call.clear()
        self._record_appending()
        if self.open_before_call is None:
            return
        for text, is_writable in open_files().items():
            if text in self.open_before_call or is_installed(text):
                continue
            path = Path(text)
            # SQLite deletes these as it closes a database, so the source would count as changed ever after.
            if BY_PRODUCT.search(text) or (text.endswith("-wal") and not size_of(path)):
                continue
            if not (self.is_irrelevant(path) or self.is_system_file(path)):
                self.record(path, "read")
                # SQLite opens a database for writing even to read it. Its statements tell which it does.
                if is_writable and path not in self.databases:
                    self.open_for_update.add(path)

    def _outputs_at(self, path: Path) -> list[Path]:
        """What the call wrote, given a path that has changed.

        A library may put a lock or an index beside the inputs in a folder, and those stay inputs. A folder that gains
        entries in a second call is a cache, and an output as a whole.
        """
        if not (before := self.entries_by_folder.get(path)):
            return [path]
        self.entries_by_folder[path] = after = entry_stamps(path)
        if after.keys() - before.keys():
            if path in self.grown_folders:
                self.entries_by_folder[path] = {}
                return [path]
            self.grown_folders.add(path)
        return [entry for entry in before | after if before.get(entry) != after.get(entry)]

    def _record_appending(self) -> None:
        """Records the files that the call opened to append to. One that stays open may have text in its buffer."""
        for path, size in self.sizes_before_appending.items():
            if (str(path), "written") not in self.seen:
                use: Use = "written" if size_of(path) != size or str(path.resolve()) in open_files() else "read"
                self.seen.add((str(path), use))
                self.record(path, use)
        self.sizes_before_appending.clear()

    def _on_compiled_open(self, opened: OpenedPath) -> None:
        """Records a path that compiled code, or a program that the step started, opened during the call."""
        path = opened.path
        access = opened.flags & os.O_ACCMODE
        if (access == os.O_RDONLY and path in self.compiled_reads) or self._is_no_data(opened):
            return
        if opened.before is None and opened.flags & os.O_CREAT:
            if path.exists():
                self.record(path, "written")
            else:
                self.temporary_paths.add(path)
        elif path.is_dir():
            if opened.flags & os.O_DIRECTORY and access == os.O_RDONLY and not self.is_too_wide(path):
                self.record(path, "listed")
        elif access == os.O_WRONLY or (access == os.O_RDWR and opened.has_changed()):
            self.record(path, "written")
        elif opened.before is not None or self._is_in_project(path):
            # A library looks for its settings in many places. Only in the project does a missing file count.
            self.compiled_reads.add(path)
            self.record(path, "read")

    def _is_no_data(self, opened: OpenedPath) -> bool:
        """Whether the path belongs to the machine, to Python or to a library's own workings."""
        path = opened.path
        if self.is_irrelevant(path) or self.is_system_file(path) or BY_PRODUCT.search(str(path)):
            return True
        if path.name.endswith("-wal") and not (opened.before and opened.before[0]):
            return True
        if SHARED_LIBRARY.search(path.name):
            return opened.before is None or not self._is_in_project(path)
        # Python may be installed at a folder such as /opt or a home, which holds the project too.
        return any(path.is_relative_to(prefix) and not self.is_too_wide(Path(prefix)) for prefix in PYTHON_PREFIXES)
