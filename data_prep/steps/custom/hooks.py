"""The interpreter's hooks that report a `python` step's use of files: audit events, monitored calls, and `os.stat`."""

import functools
import os
import sys
import traceback
from types import CodeType
from typing import Any

from data_prep.steps.custom.calls import CallWatcher
from data_prep.steps.custom.observer import AUDIT_EVENTS, opens_as_output

CALL = sys.monitoring.events.CALL
PY_RETURN = sys.monitoring.events.PY_RETURN
FREE_TOOL_IDS = (4, 3)
"""The ids of `sys.monitoring` that debuggers, coverage tools, profilers and optimizers do not take."""


class ProcessHooks:
    """Passes the process's events to the steps' watchers. An audit hook cannot be removed, so there is only one."""

    def __init__(self) -> None:
        self.active: list[CallWatcher] = []
        """The watchers whose step is being called, the innermost last."""
        self.by_module: dict[str, CallWatcher] = {}
        """For each file of a user's code, the watcher that last loaded it."""
        self.os_stat = os.stat
        self.os_readlink = os.readlink
        sys.addaudithook(self._on_audit)
        self.tool_id = next(tool_id for tool_id in FREE_TOOL_IDS if not sys.monitoring.get_tool(tool_id))
        sys.monitoring.use_tool_id(self.tool_id, "midtrain")
        sys.monitoring.register_callback(self.tool_id, CALL, self._on_call)
        sys.monitoring.register_callback(self.tool_id, PY_RETURN, self._on_return)

    def activate(self, watcher: CallWatcher) -> None:
        self.active.append(watcher)
        # Asking whether a file exists, or where a link leads, raises no audit event.
        os.stat = self._stat
        os.readlink = self._readlink

    def deactivate(self) -> None:
        self.active.pop()
        if not self.active:
            os.stat = self.os_stat
            os.readlink = self.os_readlink

    def monitor(self, code: CodeType, watcher: CallWatcher) -> None:
        """Has the calls and returns of the code, and of all functions in it, reported to the watcher."""
        self.by_module[code.co_filename] = watcher
        sys.monitoring.set_local_events(self.tool_id, code, CALL | PY_RETURN)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self.monitor(constant, watcher)

    def _watcher_of(self, code: CodeType) -> CallWatcher:
        if self.active and code.co_filename in self.active[-1].calls_by_module:
            return self.active[-1]
        return self.by_module[code.co_filename]

    def _on_audit(self, event: str, arguments: tuple) -> None:
        """Passes an audit event to the step being called, or a write to the step whose code makes it."""
        if event not in AUDIT_EVENTS:
            return
        if self.active:
            self.active[-1].observer.on_audit(event, arguments)
        elif event == "os.rename" or (event == "open" and opens_as_output(arguments[2])):
            # A step may write its cache from a thread, a finalizer or at exit, after its last document has gone on.
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
            if watcher := next(filter(None, map(self.by_module.get, files)), None):
                watcher.observer.on_audit(event, arguments)

    def _on_call(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> object:
        stays_monitored = self._watcher_of(code).on_call(sys._getframe(1), offset, function, first_argument)
        return None if stays_monitored else sys.monitoring.DISABLE

    def _on_return(self, code: CodeType, _offset: int, value: Any) -> object:
        stays_monitored = self._watcher_of(code).on_return(value)
        return None if stays_monitored else sys.monitoring.DISABLE

    def _stat(self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
        if self.active and dir_fd is None and follow_symlinks:
            self.active[-1].observer.observe(path, "read", is_lookup=True)
        return self.os_stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

    def _readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        if self.active and dir_fd is None:
            self.active[-1].observer.on_readlink(path)
        return self.os_readlink(path, dir_fd=dir_fd)


@functools.cache
def process_hooks() -> ProcessHooks:
    """The process's hooks, installed when its first `python` step runs."""
    return ProcessHooks()
