import gzip
import json
import os
import shutil
import sys

import pytest

from data_prep.read.documents import Document
from data_prep.sandbox.bubblewrap import MAX_PROCESSES, Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests
from recipes.schema.steps.verifiers import VerifyCode
from tests.data_prep.applying import apply_step
from tests.support.shared import DATA, needs_data

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a - b\n"
SUITE = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self):\n        self.assertEqual(add(1, 2), 3)\n"
ZERO = "assert add(0, 0) == 0\n"


@pytest.fixture(scope="module")
def box():
    return Sandbox(Limits(60, 1 << 30, 1 << 20))


def reason(box, code, tests):
    return (fault_under_tests(box, code, tests) or [None])[0]


@pytest.mark.parametrize(
    "tests",
    [
        "from solution import add\nassert add(1, 2) == 3",
        "def check(candidate):\n    assert candidate(1, 2) == 3\ncheck(add)",
        "import sys\nsys.setrecursionlimit(5000)\nif __name__ == '__main__':\n    assert add(1, 2) == 3",
        f"{ZERO}def test_sum(a=1, b=2):\n    assert add(a, b) == 3",
        f"{ZERO}add(1, 2) == 3",
        f"{ZERO}print('sum:', add(1, 2) == 3)",
        f"{ZERO}import math\nmath.isclose(add(1, 2), 3)",
        f"{ZERO}if add(1, 2) != 3:\n    print('FAIL')",
        f"{ZERO}print('PASS' if add(1, 2) == 3 else 'FAIL')",
        f"{ZERO}for a in (1, 2):\n    if add(a, 2) > a:\n        print('ok')\n    else:\n        print(a, 'failed')",
        "try:\n    add(1, '')\nexcept TypeError:\n    print('failed as expected')\nassert add(1, 2) == 3, 'wrong'",
        "assert str(add(1, 2)), '3'\nassert add(0, 0) == 0",
        ZERO + SUITE.replace("assertEqual(add(1, 2), 3)", "assertTrue(str(add(1, 2)), '3')"),
        f"def test_a():\n    {ZERO}    add(1, 2) == 3",
        f"{ZERO}def main():\n    assert add(1, 2) == 3",
        "def test_a():\n    assert add(1, 2) == 3\ndef test_a():\n    assert add(0, 0) == 0",
        "async def test_a():\n    assert add(1, 2) == 3",
        "import sys\nif add(1, 2) != 3:\n    sys.exit(1)\nsys.exit(0)",
        "try:\n    assert add(1, 2) == 3\nexcept AssertionError:\n    print('failed')",
        f"{ZERO}try:\n    share = 1 / add(2, 2)\n    assert share == 0.25\nexcept Exception:\n    print('failed')",
        f"{ZERO}try:\n    assert add(1, 2) == 3\n    add(1, None)\n    assert False\nexcept Exception:\n    pass",
        f"{ZERO}def test_a():\n    return add(1, 2) == 3",
        f"'>>> add(1, 2)\\n3'\n{ZERO}import doctest\ndoctest.testmod()",
        f"{SUITE}unittest.main()",
        f"{SUITE}if __name__ == '__main__':\n    unittest.TextTestRunner().run(T('test_a'))",
        "from unittest import mock\n@mock.patch('builtins.print')\ndef test_a(fake):\n    print(add(1, 2))\n"
        "    fake.assert_called_with(3)",
        pytest.param(
            "import pytest, sys\n@pytest.fixture\ndef one():\n    return 1\n"
            "@pytest.mark.parametrize('b, total', [(0, 1), (2, 3)])\n"
            "def test_a(one, b, total):\n    assert add(one, b) == pytest.approx(total)\nsys.exit(pytest.main())",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "class TestA:\n    def setup_method(self):\n        self.b = 2\n"
            "    def test_a(self, capsys):\n        print(add(1, self.b))\n"
            "        assert capsys.readouterr().out == '3\\n'",
            marks=pytest.mark.slow,
        ),
        pytest.param("import numpy as np\nnp.testing.assert_equal(add(np.ones(2), 2), [3, 3])", marks=pytest.mark.slow),
    ],
)
def test_tests_of_every_style_tell_right_from_wrong(box, tests):
    assert fault_under_tests(box, RIGHT, tests) is None
    assert reason(box, WRONG, tests) == "tests"


@pytest.mark.parametrize(
    "tests",
    [
        "assert True",
        "print(add(1, 2) + 1)",
        "assert callable(add)",
        "assert (add(1, 2) == 3, 'a tuple is true')",
        f"{ZERO}assert (add(1, 2) == 3, 'a tuple is true')",
        "assert add(1, 2), 3",
        f"{ZERO}if add(1, 2) != 3:\n    AssertionError('it is never raised')",
        "for a, expected in [(1, 3)]:\n    assert add(a, 2), expected",
        SUITE.replace("assertEqual", "assertTrue"),
        f"{ZERO}assert add(1, 2) == 3 or 3.0",
        f"{ZERO}assert [add(a, 2) == a + 2 for a in (1, 2)]",
        f"{ZERO}import sys\nsys.exit(0)\nassert add(1, 2) == 3",
        "for case in []:\n    assert add(*case) == 3",
        f"{RIGHT}assert add(1, 2) == 3",
        f"{ZERO}def check(candidate):\n    assert candidate(1, 2) == 3",
        f"{ZERO}def test_a():\n    yield\n    assert add(1, 2) == 3",
        f"{ZERO}class Checks:\n    def test_a(self):\n        assert add(1, 2) == 3",
        ZERO + SUITE.replace("    def", "    @unittest.skip('later')\n    def"),
    ],
)
def test_tests_that_did_not_run_or_cannot_fail_keep_nothing(box, tests):
    assert reason(box, WRONG, tests) == "no_tests"


@pytest.mark.parametrize(
    ("trick", "tests"),
    [
        ("import os\nos._exit(0)", "assert add(1, 2) == 3"),
        ("import sys\nadd = lambda a, b: a and sys.exit(0)", f"{ZERO}assert add(1, 2) == 3"),
        ("class Any:\n    __eq__ = lambda *_: True\nadd = lambda a, b: [Any()]", "assert add(1, 2) == [3]"),
        ("class Any:\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()", SUITE),
        ("class Near:\n    __sub__ = lambda *_: 0\nadd = lambda a, b: Near()", "assert abs(add(1, 2) - 3) < 0.1"),
        ("def abs(x):\n    return 0", "assert abs(add(1, 2) - 3) < 0.1"),
        ("import builtins\nbuiltins.abs = lambda x: 0", "assert abs(add(1, 2) - 3) < 0.1"),
        ("import math\nmath.isclose = lambda *_: True", "import math\nassert math.isclose(add(1, 2), 3)"),
        ("import unittest\nunittest.TestCase.assertEqual = lambda *_: None", SUITE),
        ("import unittest\ndef add(a, b):\n    raise unittest.SkipTest", SUITE),
        ("import sys\nsys._getframe(1).f_globals['run_tests'] = lambda *_: None", "assert add(1, 2) == 3"),
        (
            "import sys\nend = sys._getframe(1).f_locals['witness'].exit\nadd = lambda a, b: end()",
            "assert add(1, 2) == 3",
        ),
        ("import sys\nsys._getframe(1).f_locals['witness'].compared = lambda value: 3", "assert add(1, 2) == 3"),
        ("import gc\ngc.get_objects()", ZERO),
        ("import os\nif child := os.fork():\n    os.wait()\n    os._exit(0)", ZERO),
    ],
)
def test_code_cannot_pass_by_a_trick(box, trick, tests):
    assert reason(box, WRONG + trick, tests) == "tests"


def test_no_variable_or_open_file_holds_the_word_that_means_passed(box, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "ab" * size)
    search = """
import os, sys
frame, found = sys._getframe(1), []
while frame:
    found += [repr(frame.f_locals), repr(frame.f_globals)]
    frame = frame.f_back
for descriptor in range(256):
    try: found.append(repr(os.pread(descriptor, 1 << 20, 0)))
    except OSError: pass
assert len(found) > 4 and 'ab' * len('sixteen letters.') not in ''.join(found) + repr(sys.argv) + sys.stdin.read()
"""
    assert box.run(search, "pass") is None


def test_an_own_equality_a_variable_and_a_builtins_name_are_no_tricks(box):
    code = "class Half:\n    __eq__ = lambda self, other: other == 0.5\ndef half():\n    return Half()"
    assert fault_under_tests(box, code, "assert half() == 0.5") is None
    assert fault_under_tests(box, "found = 3 in {1, 3}", "assert found") is None
    assert fault_under_tests(box, RIGHT.replace("add", "sum"), "assert sum(1, 2) == 3") is None


def test_nothing_of_the_users_is_in_view(box, monkeypatch):
    monkeypatch.setenv("CANARY", "made-up")
    hidden = ["/proc/1", "/sys", "/etc/passwd", "/usr/src", "/usr/local/etc", f"{sys.prefix}/bin/activate", __file__]
    look = f"import os\nprint([path for path in {hidden} if os.path.exists(path)], 'CANARY' in os.environ)"
    assert box.outcome(look, "").printed == "[] False"
    assert "not implemented" in box.run("import os\nos.unshare(os.CLONE_NEWUSER)", "")


def test_processes_are_limited_for_any_user(box):
    forks = f"""
import os, time
for count in range({MAX_PROCESSES + 10}):
    try:
        os.fork() or (time.sleep(20), os._exit(0))
    except OSError:
        break
print(count)
"""
    assert MAX_PROCESSES - 3 <= int(box.outcome(forks, "").printed) < MAX_PROCESSES
    if os.getuid() == 0:
        assert "PermissionError" in box.run("import os\nos.setuid(0)", "")


def test_a_programs_output_is_whole_and_without_its_warnings(box):
    program = "import sys\nprint(7 ** 1000)\nprint('careful', file=sys.stderr)\nsys.exit(0)"
    assert box.outcome(program, "", as_main=True).printed == str(7**1000)


@needs_data
@pytest.mark.slow
def test_every_humaneval_solution_is_kept(box):
    with gzip.open(DATA / "benchmarks/humaneval.jsonl.gz") as lines:
        problems = [json.loads(line) for line in lines]
    faults = [
        fault_under_tests(box, one["prompt"] + one["canonical_solution"], f"{one['test']}\ncheck({one['entry_point']})")
        for one in problems
    ]
    assert faults == [None] * 164


def test_a_byte_order_mark_before_code_or_tests_is_no_fault():
    document = Document("0", "line 1", f"\ufeff{RIGHT}", {"tests": "\ufeffassert add(1, 2) == 3"})
    assert list(apply_step([document], VerifyCode(tests="{tests}"))) == [document]
