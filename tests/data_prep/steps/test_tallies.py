"""Tests that only count their failures, beside one assertion that wrong code passes too."""

import pytest

from data_prep.sandbox.bubblewrap import Limits, Sandbox
from data_prep.sandbox.code_judging import fault_under_tests

RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a * b\n"
HEAD = "assert add(0, 0) == 0\ncases = [(2, 2, 4), (1, 2, 3)]\nn = failed = passed = 0\nok = True\nseen = []\n"
LOOP = "for a, b, c in cases:\n    "


@pytest.fixture(scope="module")
def box():
    return Sandbox(Limits(60, 1 << 30, 1 << 20))


@pytest.mark.parametrize(
    "tests",
    [
        LOOP + "if add(a, b) != c:\n        failed += 1\nprint(f'{failed} failed')",
        LOOP + "if abs(add(a, b) - c) > 1e-9:\n        n = n + 1\nprint('Failures:', n)",
        LOOP + "got = add(a, b)\n    if got != c:\n        seen.append((a, b))\nprint(len(seen))",
        LOOP + "if add(a, b) == c:\n        passed += 1\nprint(f'{passed}/2')\nassert passed > 0",
        LOOP + "if add(a, b) == c:\n        passed += 1\n    else:\n        failed += 1\nprint(passed, failed)",
        LOOP + "if add(a, b) == c:\n        continue\n    failed += 1\nprint(failed)",
        LOOP + "if not add(a, b) >= c:\n        ok = False\nprint(ok)",
        LOOP + "passed += add(a, b) == c\nprint(passed)",
        LOOP + "ok = ok and add(a, b) == c\nprint(ok)",
        LOOP + "seen.append(add(a, b) == c)\nprint(f'{sum(seen)} of {len(seen)} passed')",
        LOOP + "try:\n        1 / (add(a, b) - 2)\n    except ZeroDivisionError:\n        failed += 1\nprint(failed)",
        "failures = sum(1 for a, b, c in cases if add(a, b) != c)\nprint(failures)",
        "bad = [case for case in cases if add(*case[:2]) != case[2]]\nprint(len(bad), 'of', len(cases))",
        "print(sum(add(a, b) != c for a, b, c in cases), 'failures')",
        "counts = {'fail': 0}\n" + LOOP + "if add(a, b) < c:\n        counts['fail'] += 1\nprint(counts)",
        "def expect(got, want):\n    global failed\n    if got != want:\n        failed += 1\n"
        "expect(add(1, 2), 3)\nprint('failures:', failed)",
        "def expect(holds):\n    if not holds:\n        seen.append(1)\n"
        "expect(add(1, 2) == 3)\nprint(len(seen), 'failed')",
    ],
)
def test_a_counted_failure_drops_the_code(box, tests):
    assert fault_under_tests(box, RIGHT, HEAD + tests) is None
    assert fault_under_tests(box, WRONG, HEAD + tests)[0] == "tests"


@pytest.mark.parametrize(
    "tests",
    [
        LOOP + "if add(a, b) != 4:\n        failed += 1\nprint(failed, 'failed')\nassert failed == 1",
        LOOP + "if add(a, b) == 4:\n        seen.append(a)\nfirst = seen[0]\nassert first == 2",
        "def fours():\n    return [a for a, b, c in cases if add(a, b) == 4]\nassert fours() == [2]",
        LOOP + "if a == 2:\n        n += 1\nprint(n, 'cases begin with 2')",
        "try:\n    add(1, '')\n    failed += 1\nexcept TypeError:\n    passed += 1\nprint(passed, failed)",
        LOOP + "if a < 2:\n        continue\n    if add(a, b) == c:\n        passed += 1\nprint(passed)",
    ],
)
def test_a_count_that_is_no_failure_keeps_the_code(box, tests):
    assert fault_under_tests(box, RIGHT, HEAD + tests) is None
