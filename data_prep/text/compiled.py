"""Compiling loops with numba, and keeping the machine code in a cache that any number of processes may share.

`numba.njit(cache=True)` is not safe for the elements of a Slurm array. It numbers a function's files in an index that
it rewrites without a lock, and before the file itself, so a process can load the code of another signature or of an
older source. It also raises if the code cannot be saved, as in a read-only installation. Here a file is named by all
that decides its content and appears whole, and a process that cannot load or save one just compiles.

Import a module that has kernels inside the function that needs it: numba takes a while to load.
"""

import contextlib
import functools
import inspect
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np
import xxhash
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from midtrain_common.files import write_bytes

CHECKSUM_BYTES = 8
SETTINGS: Any = numba.config
"""What numba has read from its environment variables."""


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Decorates a function to be compiled, with any options of `numba.njit`, and cached."""
    if function is None:
        return functools.partial(kernel, **options)
    dispatcher = numba.njit(nogil=True, **options)(function)
    if not SETTINGS.DISABLE_JIT:
        dispatcher._cache = KernelCache(dispatcher)
        dispatcher.compile = functools.partial(_outside_main_thread, dispatcher.compile)
        # The hook imports each installed package that extends numba, such as awkward. Compiling does that anyway.
        dispatcher._compilation_chain_init_hook = lambda: None
    return dispatcher


def _outside_main_thread(compile_kernel: Callable[[Any], Any], signature: Any) -> Any:
    """Compiles or loads a kernel where no signal handler runs.

    LLVM hands its code over through a Python callback. If a handler raises there, as on Ctrl-C or SIGTERM, both the
    exception and the code are lost, and saving the code then fails with "no compiled object yet".
    """
    if threading.current_thread() is not threading.main_thread() or global_compiler_lock.is_locked():
        return compile_kernel(signature)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compile_kernel, signature).result()


def inlined(function: Callable[..., Any]) -> Any:
    """Decorates a helper whose body is compiled into the kernels that call it."""
    return numba.njit(inline="always")(function)


def helper(function: Callable[..., Any]) -> Any:
    """Decorates a helper of kernels that allocates nothing. It compiles faster than an `inlined` one, and spends no
    time on counting references to its arrays."""
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, **options)(function)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _frozen_into(value: Any) -> Any:
    """A description of a compiled function or a constant, with the helpers and globals that numba compiles into it."""
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, xxhash.xxh3_64_hexdigest(value.tobytes())
    if isinstance(value, tuple):
        return tuple(map(_frozen_into, value))
    if isinstance(value, ModuleType):
        return value.__name__
    function = getattr(value, "py_func", None) or getattr(value, "_defn", value)
    if not inspect.isfunction(function):
        return repr(value)
    codes = list(_code_objects(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [module for module in used if isinstance(module, ModuleType) and module not in (np, numba)]
    used += [vars(module)[name] for module in modules for name in names if name in vars(module)]
    bodies = [
        (code.co_code, code.co_names, [constant for constant in code.co_consts if not isinstance(constant, CodeType)])
        for code in codes
    ]
    options = sorted(getattr(value, "targetoptions", {}).items())
    others = [_frozen_into(other) for other in used if other is not value]
    return function.__module__, function.__qualname__, bodies, _frozen_into(function.__defaults__), options, others


class KernelCache(NullCache):
    """One kernel's machine code, as a file for each signature and kind of processor."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def _paths(self, signature: Any) -> list[Path]:
        """Where the code may be, from the preferred place on."""
        function = self._dispatcher.py_func
        processor = self._dispatcher.targetctx.codegen().magic_tuple()
        versions = (sys.version, numba.__version__, np.__version__, SETTINGS.BOUNDSCHECK)
        key = xxhash.xxh3_128_hexdigest(repr([_frozen_into(self._dispatcher), signature, processor, versions]).encode())
        if SETTINGS.CACHE_DIR:
            folders = [Path(SETTINGS.CACHE_DIR)]
        else:
            user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
            folders = [Path(inspect.getfile(function)).with_name("__pycache__"), user_cache / "midtrain" / "kernels"]
        return [folder / f"{function.__name__}-{key}.kernel" for folder in folders]

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        for path in self._paths(signature):
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                checksum, payload = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
                if checksum == xxhash.xxh3_64_digest(payload):
                    # Machine code needs only numba's allocator, and not the compiler's tables, which are slow to load.
                    rtsys.initialize(target_context)
                    return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            return  # It holds addresses of this process.
        payload = serialize.dumps(result._reduce())
        for path in self._paths(signature):
            with contextlib.suppress(OSError):
                write_bytes(path, xxhash.xxh3_64_digest(payload) + payload)
                return
