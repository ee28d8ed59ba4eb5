"""Whether code has earned its tests' approval: they all ran, it passed, and a stub of it would not have."""

import ast
import builtins

from data_prep.sandbox.bubblewrap import Sandbox
from data_prep.sandbox.instrumented_tests import (
    Function,
    definitions,
    miswritten_check,
    names_used,
    parse_quietly,
    stranded_test,
)


def emptied(definition: Function | ast.ClassDef) -> Function | ast.ClassDef:
    """The definition, changed in place so that every function in it does nothing."""
    for node in list(ast.walk(definition)):
        if isinstance(node, Function):
            node.body = [ast.Pass()]
    return definition


def stub_of(code: str) -> str:
    """Source with the code's imports and names, and nothing behind the names. A failing definition is skipped."""
    tree = parse_quietly(code)
    top_level = list(definitions(tree))
    inner = {node for definition in top_level for node in ast.walk(definition)}
    outer = [node for node in ast.walk(tree) if node not in inner]
    variables = {node.id for node in outer if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    statements: list[ast.AST] = [node for node in outer if isinstance(node, ast.Import | ast.ImportFrom)]
    lambdas = [node for node in outer if isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda)]
    functions = {node.name for node in top_level} | {name for node in lambdas for name in names_used(node.targets[0])}
    lines = [f"{name} = None" for name in sorted(variables)]
    lines += [f"{name} = lambda *_, **__: None" for name in sorted(functions)]
    for statement in (*statements, *map(emptied, top_level)):
        lines.append(f"try: exec({ast.unparse(statement)!r})\nexcept Exception: pass")
    return "\n".join(lines)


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
    if not outcome.checks:
        return "no_tests", "its tests ran, and asserted nothing"
    if check := miswritten_check(tests):
        return "no_tests", f"this cannot fail, or does not compare what it lists: {check[:150]}"
    try:
        stub = stub_of(code)
        renamed = without_shadowed_builtins(code, tests)
    except RecursionError:
        return "syntax", "it is nested too deeply"
    if not sandbox.run(stub, tests):
        return "no_tests", "its tests also pass on a stub whose functions do nothing"
    if renamed and (failure := sandbox.run(renamed, tests)):
        return "tests", f"it passes only with its own version of a built-in function: {failure}"
    return None
