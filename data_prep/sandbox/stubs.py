"""Stubs of a solution: its names, with no work behind them. Tests that one of them passes show nothing."""

import ast
import re

from data_prep.sandbox.instrumented_tests import Function, definitions, names_used, parse_quietly

EXPECTS_ERRORS = re.compile("raises|except|suppress|fail", re.IGNORECASE)
SELF = ("self", "cls")


def parameters(function: Function) -> list[str]:
    """The names of the positional parameters, without `self`."""
    return [each.arg for each in (*function.args.posonlyargs, *function.args.args) if each.arg not in SELF]


def with_body(definition: Function | ast.ClassDef, body: str) -> Function | ast.ClassDef:
    """The definition, changed in place so that every function in it has this body. A constructor does nothing."""
    for node in list(ast.walk(definition)):
        if isinstance(node, Function):
            node.body = ast.parse("pass" if node.name == "__init__" else body).body
    return definition


def stub_of(code: str, body: str) -> str:
    """Source with the code's imports and names, and this body for each function. A failing definition is skipped."""
    tree = parse_quietly(code)
    top_level = list(definitions(tree))
    inner = {node for definition in top_level for node in ast.walk(definition)}
    outer = [node for node in ast.walk(tree) if node not in inner]
    variables = {node.id for node in outer if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    statements: list[ast.AST] = [node for node in outer if isinstance(node, ast.Import | ast.ImportFrom)]
    lambdas = [node for node in outer if isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda)]
    functions = {node.name for node in top_level} | {name for node in lambdas for name in names_used(node.targets[0])}
    lines = [f"{name} = None" for name in sorted(variables)]
    lines += [f"def {name}(*_, **__): {body}" for name in sorted(functions)]
    for statement in (*statements, *(with_body(definition, body) for definition in top_level)):
        lines.append(f"try: exec({ast.unparse(statement)!r})\nexcept Exception: pass")
    return "\n".join(lines)


def stubs_to_try(code: str, tests: str) -> dict[str, str]:
    """The stubs by their functions' body. One that raises could only pass tests that expect an error."""
    bodies = ["pass", "raise NotImplementedError"] if EXPECTS_ERRORS.search(tests) else ["pass"]
    return {body: stub_of(code, body) for body in bodies}


def does_no_work(statement: ast.stmt) -> bool:
    """Whether the statement is a docstring, a `pass`, a `raise`, or the `return` of a literal."""
    if isinstance(statement, ast.Return | ast.Expr):
        return not names_used(statement)
    return isinstance(statement, ast.Pass | ast.Raise)


def is_stub(code: str) -> bool:
    """Whether the code's functions take arguments, and all of them only raise or return a constant."""
    functions = [node for node in ast.walk(parse_quietly(code)) if isinstance(node, Function)]
    return any(map(parameters, functions)) and all(does_no_work(line) for each in functions for line in each.body)
