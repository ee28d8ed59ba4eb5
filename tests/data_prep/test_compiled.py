"""The cache of compiled kernels."""

import importlib.util
import os
import signal
import sys

import numpy as np
import pytest
from numba.core.codegen import CPUCodeLibrary

from data_prep.text import compiled

SOURCE = """
from data_prep.text.compiled import helper, kernel

@helper
def scaled(value):
    return value * FACTOR

@kernel
def first(values):
    return scaled(values[0])
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Returns a function that imports a kernel anew, as another process would."""
    monkeypatch.setattr(compiled.SETTINGS, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "example.py").write_text(SOURCE)

    def load(factor=2):
        spec = importlib.util.spec_from_file_location("example", tmp_path / "example.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "example", module)
        spec.loader.exec_module(module)
        module.FACTOR = factor
        return module.first

    return load


def test_each_signature_and_each_value_of_a_helpers_constant_has_its_own_code(load):
    assert (load()(np.array([3])), load()(np.array([1.5]))) == (6, 3.0)
    again = load()
    assert (again(np.array([1.25])), again(np.array([4]))) == (2.5, 8) and not again.stats.cache_misses
    assert load(factor=5)(np.array([3])) == 15


def test_a_damaged_file_is_compiled_again(load, tmp_path):
    load()(np.array([3]))
    (path,) = tmp_path.glob("__pycache__/*.kernel")
    path.write_bytes(path.read_bytes()[:-40])
    assert load()(np.array([3])) == 6


def test_an_installation_that_cannot_be_written_uses_the_users_cache_or_none(load, tmp_path):
    (tmp_path / "__pycache__").touch()
    (tmp_path / "home").touch()
    assert load()(np.array([3])) == 6
    (tmp_path / "home").unlink()
    load()(np.array([3]))
    again = load()
    assert again(np.array([3])) == 6 and not again.stats.cache_misses


def test_a_signal_during_compilation_is_not_lost_and_neither_is_the_code(load, monkeypatch):
    def stop(*_):
        raise InterruptedError

    def signalling_set(self, name, value):
        # LLVM's callback is the only place that gives a library its code.
        if name == "_compiled" and value:
            os.kill(os.getpid(), signal.SIGUSR2)
        object.__setattr__(self, name, value)

    previous = signal.signal(signal.SIGUSR2, stop)
    try:
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(CPUCodeLibrary, "__setattr__", signalling_set)
            load()(np.array([3]))
    finally:
        signal.signal(signal.SIGUSR2, previous)
    again = load()
    assert again(np.array([3])) == 6 and not again.stats.cache_misses
