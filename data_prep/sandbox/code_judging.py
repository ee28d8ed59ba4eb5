"""Whether code has earned its tests' approval: they all ran, it passed, and a stub of it would not have."""

import ast
import builtins

from data_prep.sandbox.bubblewrap import Sandbox
from data_prep.sandbox.instrumented_tests import (
    definitions,
    excused_test,
    miswritten_check,
    names_used,
    parse_quietly,
    stranded_test,
)
from data_prep.sandbox.stubs import is_stub, stubs_to_try


def without_shadowed_builtins(code: str, tests: str) -> str | None:
    """The code with its own `abs` or `sorted` renamed, if the tests use that name to judge another of its functions."""
    tree = parse_quietly(code)
    top_level = list(definitions(tree))
    targets = [target for node in tree.body if isinstance(node, ast.Assign) for target in node.targets]
    defined = {node.name for node in top_level} | {name for target in targets for name in names_used(target)}
    tested = defined & names_used(parse_quietly(tests))
    shadowed = tested & vars(builtins).keys()
    if not shadowed or shadowed == tested:
        return None
    new_names = {name: f"{name}_of_solution" for name in shadowed}
    for definition in top_level:
        definition.name = new_names.get(definition.name, definition.name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = new_names.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = new_names.get(node.arg, node.arg)
    return ast.unparse(tree)


def fault_under_tests(sandbox: Sandbox, code: str, tests: str) -> tuple[str, str] | None:
    """The reason and the evidence for dropping the code, or None if it passes tests that a stub of it fails."""
    outcome = sandbox.outcome(code, tests)
    if outcome.failure:
        return "tests", outcome.failure
    if outcome.not_run:
        return "no_tests", f"{', '.join(outcome.not_run)} never ran"
    if stranded := stranded_test(tests):
        return "no_tests", f"{stranded} never ran"
    if excused := excused_test(tests):
        return "no_tests", f"{excused} is expected to fail, so it shows nothing"
    if not outcome.checks:
        return "no_tests", "its tests ran, and asserted nothing"
    if check := miswritten_check(tests):
        return "no_tests", f"this cannot fail, or does not compare what it lists: {check[:150]}"
    try:
        stubs = stubs_to_try(code, tests)
        renamed = without_shadowed_builtins(code, tests)
    except RecursionError:
        return "syntax", "it is nested too deeply"
    if is_stub(code):
        return "no_tests", "its tests pass, though its functions only raise or return a constant"
    for body, stub in stubs.items():
        if not sandbox.run(stub, tests):
            return "no_tests", f"its tests also pass on a stub whose functions are `{body}`"
    if renamed and (failure := sandbox.run(renamed, tests)):
        return "tests", f"it passes only with its own version of a built-in function: {failure}"
    return None
