"""The program that runs inside the sandbox: it sets the limits, loads the code, and runs the tests.

It imports nothing of midtrain's. Its input is a secret word and a job, and it gives the word back only on success.
"""

import builtins
import marshal
import os
import resource
import site
import sys
from types import CodeType, ModuleType, WrapperDescriptorType

WORD_BYTES = 32
WITNESS = "\0witness."
"""Instrumented tests hold the Witness's methods as constants that start so. The code could rebind any name."""
PLAIN_TYPES = frozenset({int, float, str, bool, bytes, complex, type(None)})
UNRELATED_VALUES = (-7_340_033, 0.734_003_3, "\0?", ["\0?"], ("\0?",), {"\0?": 0}, {"\0?"})


class TestsEnded(BaseException):
    """The tests called sys.exit(0). Had the code called it, that would be a failure."""


class Witness:
    """What instrumented tests report to."""

    def __init__(self, watched: tuple) -> None:
        self.watched = watched
        self.checks = 0
        self.entered: set[int] = set()
        self.defined: list = []

    def enter(self, line: int) -> None:
        self.entered.add(line)

    def define(self, test: object, line: int) -> None:
        self.defined.append((test, line))

    def bound_into(self, code: CodeType) -> CodeType:
        def bound(constant: object) -> object:
            if isinstance(constant, str) and constant.startswith(WITNESS):
                return getattr(self, constant.removeprefix(WITNESS))
            return self.bound_into(constant) if isinstance(constant, CodeType) else constant

        return code.replace(co_consts=tuple(map(bound, code.co_consts)))

    def check(self) -> None:
        self.checks += 1
        for namespace, name, original in self.watched:
            if namespace.get(name) is not original:
                self.fail(f"it replaced '{name}', on which its tests rely")

    def fail(self, message: str) -> None:
        """At once, so that no `except` can swallow it."""
        os.write(2, f"\n{' '.join(message.split())}\n".encode(errors="replace"))
        os._exit(1)

    def raised(self, source: str, in_test: bool) -> None:
        error = sys.exception()
        if isinstance(error, AssertionError) or (in_test and not isinstance(error, TestsEnded)):
            self.fail(f"{type(error).__name__}: {str(error)[:150]} in: {source}")

    def exit(self, status: object = None) -> None:
        if status:
            self.fail(f"its tests exit with {status}")
        raise TestsEnded

    def doctested(self, results: tuple[int, int]) -> tuple[int, int]:
        """doctest only prints its failures."""
        if failures := results[0]:
            self.fail(f"{failures} of its doctests failed")
        return results

    def compared(self, value: object) -> object:
        """The value, unless it or something in it would be equal to any expected value."""
        pending, seen = [value], set()
        while pending:
            if type(one := pending.pop()) in PLAIN_TYPES or id(one) in seen:
                continue
            seen.add(id(one))
            if matches_anything(one):
                self.fail(f"its {type(one).__name__} claims to be equal to unrelated values")
            if isinstance(one, list | tuple | set | frozenset | dict):
                members = [*one, *one.values()] if isinstance(one, dict) else one
                pending += () if PLAIN_TYPES.issuperset(map(type, members)) else members
        return value


def matches_anything(value: object) -> bool:
    claims = {
        "__eq__": lambda other: value == other,
        "__ne__": lambda other: not value != other,  # noqa: SIM202
        "__sub__": lambda other: abs(value - other) < 1e-9,
        "__rsub__": lambda other: abs(other - value) < 1e-9,
    }
    for method, claim in claims.items():
        if isinstance(getattr(type(value), method, object.__eq__), WrapperDescriptorType):
            continue
        for other in UNRELATED_VALUES:
            try:
                if claim(other):
                    return True
            except Exception:
                continue
    return False


def refuse_tampering(event: str, arguments: tuple) -> None:
    """An audit hook, against the ways to jump over an assertion, rewrite a test, or search memory for the word."""
    if (
        event in {"sys.settrace", "sys.setprofile", "sys.monitoring.register_callback", "ctypes.PyObj_FromPtr"}
        or event in {"gc.get_objects", "gc.get_referrers", "gc.get_referents", "ctypes.string_at", "ctypes.wstring_at"}
        or (event == "ctypes.dlsym" and "Py" in arguments[1])
        or (
            event == "object.__setattr__"
            and arguments[1] == "__code__"
            and arguments[0].__code__.co_filename in {"tests.py", "<sandbox>"}
        )
    ):
        raise RuntimeError(f"code under test may not use {event}")


def confine(job: dict) -> None:
    if user := job["user"]:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    for kind, limit in job["limits"]:
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
    sys.path += job["packages"]
    sys.argv = ["solution.py"]
    site.setquit()


def what_tests_rely_on(job: dict) -> tuple:
    """The functions of Python and of libraries that the tests name, each with its namespace, before any code runs."""
    modules = [builtins]
    for name in job["imports"]:
        try:
            __import__(name)
        except ImportError:
            continue
        modules.append(sys.modules[name])
    namespaces = [vars(module) for module in modules] + [sys.modules]
    watched = [(space, name, space[name]) for space in namespaces for name in job["names"] if name in space]
    watched = [one for one in watched if callable(one[2]) or isinstance(one[2], ModuleType)]
    if unittest := sys.modules.get("unittest"):
        for space in (vars(unittest.TestCase), vars(unittest.TestSuite), vars(unittest.TestResult)):
            watched += [(space, name, value) for name, value in space.items() if callable(value)]
    return tuple(watched)


def call(test: object) -> None:
    if hasattr(result := test(), "__await__"):  # type: ignore[operator]
        import asyncio

        result = asyncio.run(result)
    if result is False:
        raise AssertionError(f"{getattr(test, '__name__', 'a test')} returned False")


def run_with_pytest(tests: list, scope: dict) -> None:
    import pytest

    # A test that a later one of the same name replaced runs too.
    hidden = {f"{test.__name__}_{n}": test for n, test in enumerate(tests) if scope.get(test.__name__) is not test}
    named = {name: value for name, value in scope.items() if name.lower().startswith(("test", "setup", "teardown"))}
    ours = {name: value for name, value in named.items() if callable(value) and not is_from_solution(value)}
    fixtures = {name: value for name, value in scope.items() if "Fixture" in type(value).__name__}
    suites = {test.__name__: test for test in tests if isinstance(test, type)}
    vars(sys.modules.setdefault("collected", ModuleType("collected"))).update(ours | fixtures | suites | hidden)
    with open("test_collected.py", "w") as file:  # noqa: PTH123
        file.write("from collected import *\n")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-qx", "--capture=sys", "--tb=line", "--assert=plain", "--noconftest", "-c", os.devnull, "--rootdir=."]
    status = pytest.main([*options, "-p", "no:cacheprovider", "test_collected.py"])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise AssertionError(f"pytest ended with {status!r}")


def is_from_solution(value: object) -> bool:
    return getattr(value, "__module__", None) == "solution"


def run_suite(suite: type) -> None:
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(suite, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(suite).run(unittest.TestResult())
        for _, report in (*result.errors, *result.failures):
            raise AssertionError(report.strip().rpartition("\n")[2])
    elif suite.__name__.startswith("Test"):
        for method in [name for name in dir(suite) if name.startswith("test") and callable(getattr(suite, name))]:
            call(getattr(suite(), method))


def until_exit(action: object, exit_lines: list[int]) -> None:
    """Calls it, and lets the tests end it by their own sys.exit(0)."""
    try:
        call(action)
    except TestsEnded as ending:
        places, entry = [], ending.__traceback__
        while entry:
            places.append((entry.tb_frame.f_code.co_filename, entry.tb_lineno))
            entry = entry.tb_next
        if any(file == "solution.py" for file, _ in places) or places[-2] not in [("tests.py", n) for n in exit_lines]:
            raise RuntimeError("it ended its tests early") from None


def run_tests(job: dict, tests: CodeType, scope: dict, witness: Witness) -> None:
    # As a script, so that what stands under a __main__ guard runs.
    scope |= {"__name__": "__main__", "__builtins__": builtins}
    until_exit(lambda: exec(tests, scope), job["exit_lines"])
    defined = tuple(witness.defined)
    if job["needs_pytest"]:
        run_with_pytest([test for test, _ in defined if test.__name__.lower().startswith("test")], scope)
    for test, line in defined:
        if not isinstance(test, type):
            if line not in witness.entered:
                until_exit(test, job["exit_lines"])
        elif not (job["needs_pytest"] and test.__name__.startswith("Test")):
            run_suite(test)


def run() -> bytes:
    """Returns the number of checks made and the lines of the test functions entered. Any failure raises."""
    job = marshal.loads(sys.stdin.buffer.read())
    confine(job)
    solution = sys.modules["solution"] = sys.modules["__main__"] = ModuleType(job["name"])
    code, process = compile(job["code"], "solution.py", "exec"), os.getpid()
    if not job["tests"]:
        try:
            exec(code, vars(solution))
        except SystemExit as ending:
            if ending.code:
                raise
        sys.stdout.flush()
        return b" 0"
    watched = what_tests_rely_on(job)
    # doctest and debuggers reset these as they end, which is harmless.
    sys.settrace = sys.setprofile = lambda _: None  # type: ignore[assignment]
    sys.addaudithook(refuse_tampering)
    own = tuple((space, name, value) for space in (globals(), vars(Witness)) for name, value in space.items())
    witness = Witness(watched)
    tests = witness.bound_into(job.pop("tests"))
    exec(code, vars(solution))
    for action in (lambda: run_tests(job, tests, vars(solution), witness), sys.stdout.flush):
        # Written out here, since the code could replace any function that did it.
        for namespace, name, original in watched + own:
            if namespace.get(name) is not original:
                raise RuntimeError(f"it replaced '{name}', on which its tests rely")
        action()
    if os.getpid() != process:
        os._exit(1)
    return "".join(f" {number}" for number in (witness.checks, *witness.entered)).encode()


if __name__ == "__main__":
    # While the code runs, the word lies only on the interpreter's stack, where no frame or variable leads to it.
    os.write(int(sys.argv[1]), os.read(0, WORD_BYTES) + run())
    os._exit(0)
