"""Running a `python` step's code with modules of its own, under observation."""

import importlib.machinery
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from data_prep.steps.custom.calls import CallWatcher
from data_prep.steps.custom.hooks import process_hooks
from data_prep.steps.custom.observer import FileObserver
from data_prep.steps.custom.source import StepCode, is_installed, outside_imports, syntax_of
from midtrain_common.installation import OWN_PACKAGES

MODULE_NAME = "midtrain_step"
"""The `__name__` of the step's file."""


class SourceLoader(importlib.machinery.SourceFileLoader):
    """Loads a user's module from source. Cached bytecode would miss an edit that keeps its size within one second."""

    def __init__(self, name: str, path: str, runner: "StepRunner") -> None:
        super().__init__(name, path)
        self.runner = runner

    def get_code(self, fullname: str) -> CodeType:
        return self.runner.compile(Path(os.path.normpath(self.path)))


class StepRunner:
    """Runs one step's code in one task, and is the first finder of `sys.meta_path` meanwhile.

    Only while the code runs are its modules in `sys.modules` and its folders on `sys.path`. So two steps can each have
    a `helper`, and each is seen to import its own.
    """

    def __init__(self, code: StepCode, observer: FileObserver) -> None:
        self.code = code
        self.observer = observer
        self.call_watcher = CallWatcher(observer)
        self.sys_path = [*sys.path, str(code.file.parent)]
        self.modules: dict[str, ModuleType] = {}
        self.module_names = {MODULE_NAME}
        """The names of the user's modules, including any whose import is under way or has failed."""
        observer.entry_code = StepRunner.call.__code__

    def load(self, options: dict[str, Any]) -> dict[str, Any]:
        """Runs the step's file, and returns what it defines."""
        importlib.invalidate_caches()
        module = ModuleType(MODULE_NAME)
        module.__file__ = str(self.code.file)
        self.modules[MODULE_NAME] = module
        self.call(lambda: exec(self.compile(self.code.file), vars(module)))
        self.observer.record_options(options)
        self.observer.raise_if_changed()
        return vars(module)

    def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Calls a function of the step's, with the step's modules and the hooks in place."""
        outer_path = sys.path
        hidden_modules = {name: sys.modules[name] for name in self.modules if name in sys.modules}
        self.observer.before_call()
        sys.path = self.sys_path
        sys.modules.update(self.modules)
        sys.meta_path.insert(0, self)
        hooks = process_hooks()
        hooks.activate(self.call_watcher)
        try:
            return function(*arguments, **options)
        finally:
            hooks.deactivate()
            sys.meta_path.remove(self)
            self.modules = {name: sys.modules.pop(name) for name in self.module_names if name in sys.modules}
            sys.modules.update(hidden_modules)
            # The step may have bound sys.path to another list.
            self.sys_path = sys.path
            sys.path = outer_path
            self.observer.after_call()
            self.observer.raise_if_changed()

    def compile(self, file: Path) -> CodeType:
        """The code of one of the user's modules, with its calls monitored."""
        with self.observer.paused():
            source = self.code.source_of(file)
            tree = syntax_of(source)
            self.observer.add_module(file, tree)
            self.call_watcher.add_module(file, tree)
            # These may be loaded already, and then no finder is asked for them.
            for name in {name.partition(".")[0] for name in outside_imports(tree)} - {*OWN_PACKAGES}:
                if name in sys.modules and name not in self.module_names:
                    self.observer.record_library(name, getattr(sys.modules[name], "__file__", None))
            compiled = compile(source, str(file), "exec", dont_inherit=True)
            process_hooks().monitor(compiled, self.call_watcher)
            return compiled

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Lets the other finders find a module, records it, and has it loaded by SourceLoader if it is the user's."""
        package = name.partition(".")[0]
        if package in OWN_PACKAGES or self.observer.is_paused():
            return None
        is_imported_by_step = self.observer.caller() == "step"
        with self.observer.paused():
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, specs), None)
            if not spec:
                if is_imported_by_step:
                    self._record_missing(name, path or sys.path)
                return None
            location = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
            if not location or is_installed(location):
                if is_imported_by_step:
                    self.observer.record_library(package, location)
            elif isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
                # It cannot be loaded twice, and so stays in sys.modules.
                self.observer.record(Path(location), "read")
            else:
                self.module_names.add(name)
                if type(spec.loader) is importlib.machinery.SourceFileLoader:
                    spec.loader = SourceLoader(name, location, self)
                elif spec.has_location:
                    # A zipimporter's file is its archive.
                    self.observer.record(Path(getattr(spec.loader, "archive", location)), "read")
            return spec

    def _record_missing(self, name: str, folders: Sequence[str]) -> None:
        """Records the files that would have been the module, since one that appears is a change."""
        for folder in folders:
            if not is_installed(f"{folder}/"):
                for suffix in (".py", "/__init__.py"):
                    self.observer.record(Path(folder, name.rpartition(".")[2] + suffix), "read")
