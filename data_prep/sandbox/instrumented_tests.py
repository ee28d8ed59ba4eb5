"""Rewriting tests so that they report each check that they make, and each test function that runs."""

import ast
import builtins
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from data_prep.sandbox.sandbox_runner import WITNESS
from data_prep.sandbox.tallies import TallyChecker

Function = ast.FunctionDef | ast.AsyncFunctionDef
UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
"""What Python raises at source that it cannot compile."""
CHECKING_CALL = re.compile(r"assert\w*|raises|warns")
FAILURE_WORD = re.compile(r"\b(?:fail(?:ed|s|ure)?|wrong|incorrect|mismatch)\b|[❌✗✘]|失败", re.IGNORECASE)
SUCCESS_WORD = re.compile(r"\b(?:pass(?:ed|es)?|ok|success|correct(?:ly)?|as expected)\b|[✅✓✔]|通过", re.IGNORECASE)
EXITS = ("sys.exit", "exit", "quit", "SystemExit")
RUNNERS = ("unittest.main", "pytest.main")
"""Calls of these are removed, since the sandbox runs the suites itself."""


@dataclass(frozen=True)
class InstrumentedTests:
    """Rewritten tests, compiled, with what the sandbox's runner must know of them."""

    code: CodeType
    must_run: dict[int, str]
    """The test functions and the checks at the top level and in loops, by their lines."""
    imports: list[str]
    names: list[str]
    """The names that the tests use, and do not assign or patch themselves."""
    needs_pytest: bool
    exit_lines: list[int]
    """The lines on which the tests themselves call `sys.exit`."""


def parse_quietly(source: str | bytes) -> ast.Module:
    """The syntax tree, without the warnings that other people's code would print."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def called_name(node: ast.AST | None) -> str:
    """What a call calls, such as "self.assertEqual". Empty if the node is no call."""
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def is_checking_call(node: ast.AST) -> bool:
    return bool(CHECKING_CALL.fullmatch(called_name(node).rpartition(".")[2]))


def fails(statement: ast.AST) -> bool:
    """Whether the statement can end the tests: a raise, an assertion, an exit, or a call of `fail`."""
    name = called_name(getattr(statement, "value", None))
    return isinstance(statement, ast.Raise | ast.Assert) or name in EXITS or name.endswith(".fail")


def is_check(node: ast.AST) -> bool:
    """Whether the node is an assertion, a call such as assertEqual, or a condition under which the tests fail."""
    if isinstance(node, ast.If):
        return "__name__" not in ast.unparse(node.test) and any(map(fails, (*node.body, *node.orelse)))
    if isinstance(node, ast.Try):
        return bool(node.handlers) and any(map(fails, (*node.body, *node.orelse)))
    if isinstance(node, ast.With):
        return any(is_checking_call(item.context_expr) for item in node.items)
    if isinstance(node, ast.Expr):
        computed_exit = called_name(node.value) in EXITS and any(
            not isinstance(argument, ast.Constant) for argument in getattr(node.value, "args", ())
        )
        return computed_exit or is_checking_call(node.value)
    return isinstance(node, ast.Assert)


def has_check(node: ast.AST) -> bool:
    return any(map(is_check, ast.walk(node)))


def is_always_true(condition: ast.expr) -> bool:
    """Whether a condition holds whatever the code does, as `(x == 3, "message")` and `x == 3 or 4` do."""
    if isinstance(condition, ast.BoolOp) and isinstance(condition.op, ast.Or):
        return any(
            is_always_true(operand) or (isinstance(operand, ast.Constant) and bool(operand.value))
            for operand in condition.values
        )
    match condition:
        case ast.Call(ast.Name("all" | "any"), [ast.GeneratorExp(member) | ast.ListComp(member)]):
            # An inner comprehension is false where it is empty, which may be what is tested.
            return not isinstance(member, ast.ListComp) and is_always_true(member)
    if isinstance(condition, ast.ListComp):
        return not any(loop.ifs for loop in condition.generators)
    return isinstance(condition, ast.Tuple | ast.List | ast.GeneratorExp | ast.Lambda | ast.JoinedStr)


def is_expected_value(message: ast.expr, condition: ast.expr) -> bool:
    """Whether an assertion's message is a value that was meant to be compared, as in `assert f(2), 4`."""
    if not isinstance(condition, ast.Call | ast.Name | ast.Attribute | ast.Subscript):
        return False
    if isinstance(message, ast.Name):
        return message.id.startswith(("expect", "want"))
    is_text = isinstance(message, ast.Constant) and isinstance(message.value, str)
    is_literal = isinstance(message, ast.Constant | ast.UnaryOp | ast.List | ast.Tuple | ast.Set | ast.Dict)
    return is_literal and not is_text and not names_used(message)


def miswritten_check(tests: str) -> str | None:
    """The source of the first assertion that cannot fail, or that does not compare what it lists, or None."""
    for node in ast.walk(parse_quietly(tests)):
        match node:
            case ast.Expr(ast.Call(ast.Name("AssertionError"))):
                # Its `raise` is missing.
                return ast.unparse(node)
            case ast.Assert(condition, message):
                messages = [message] if message else []
            case ast.Call(ast.Attribute(attr="assertTrue"), [condition, *messages]):
                pass
            case _:
                continue
        if is_always_true(condition) or any(is_expected_value(message, condition) for message in messages):
            return ast.unparse(node)
    return None


def failure_text(node: ast.AST) -> str | None:
    """The node's literal text, if that reports a failure, as "FAIL" and f"Test {number} failed" do."""
    literals = [inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant)]
    text = " ".join(literal for literal in literals if isinstance(literal, str))
    return text if FAILURE_WORD.search(text) and not SUCCESS_WORD.search(text) else None


def failing(text: str) -> ast.Call:
    """A call that ends the tests, for the failure that the text tells of."""
    return witness_call("fail", ast.Constant(f"its tests report {text[:150]!r}"))


def fail_where_failure_is_printed(tree: ast.Module) -> None:
    """Makes each branch that only reports a failure, as `else: print("FAIL")` does, end the tests. In place."""
    for node in list(ast.walk(tree)):
        branches = []
        if isinstance(node, ast.IfExp):
            # Only beside a word of success, since "fail" alone may be data.
            if (text := failure_text(node.orelse)) and SUCCESS_WORD.search(ast.unparse(node.body)):
                node.orelse = failing(text)
            elif (text := failure_text(node.body)) and SUCCESS_WORD.search(ast.unparse(node.orelse)):
                node.body = failing(text)
        elif isinstance(node, ast.Try) or (isinstance(node, ast.If) and "__name__" not in names_used(node.test)):
            branches = [node.body, node.orelse]
        elif isinstance(node, ast.ExceptHandler):
            branches = [node.body]
        for branch in branches:
            for statement in branch:
                match statement:
                    case ast.Expr(
                        ast.Call(ast.Name("print") | ast.Attribute(attr="error" | "warn" | "warning" | "write"))
                    ) if text := failure_text(statement):
                        statement.value = failing(text)


def returns_a_verdict(function: ast.FunctionDef) -> bool:
    """Whether the function returns False, a comparison, or `all` of some."""
    values = [node.value for node in ast.walk(function) if isinstance(node, ast.Return) and node.value]
    return any(is_comparison(value) or called_name(value) == "all" or ast.unparse(value) == "False" for value in values)


def fail_where_false_is_ignored(tree: ast.Module) -> None:
    """Makes a statement such as `run()` or `print(run())` end the tests if that helper returns False. In place."""
    helpers = {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and returns_a_verdict(node)}
    for statement in [node for node in ast.walk(tree) if isinstance(node, ast.Expr)]:
        match statement.value:
            case ast.Call(ast.Name("print"), [*_, ast.Call(ast.Name(name), []) as call]) | (
                ast.Call(ast.Name(name)) as call
            ) if name in helpers:
                is_false = ast.Compare(call, [ast.Is()], [ast.Constant(False)])
                statement.value = ast.IfExp(is_false, failing(f"False, from {name}"), ast.Constant(None))


def handlers_hiding_errors(node: ast.Try) -> list[ast.ExceptHandler]:
    """The handlers that catch every error around checks of a result. A block that is meant to raise has none."""
    for statement in (*node.body, *node.orelse):
        is_conditional = isinstance(statement, ast.Assert) and names_used(statement.test)
        if fails(statement) and not is_conditional:
            return []
    if not any(map(has_check, node.body)):
        return []
    return [
        handler
        for handler in node.handlers
        if (not handler.type or names_used(handler.type) & {"Exception", "BaseException"}) and not has_check(handler)
    ]


def fail_where_own_error_is_swallowed(tree: ast.Module) -> None:
    """Makes the `raise` of `try: f(); raise Exception("no error")` end the tests, though it is caught. In place."""
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Try)]:
        is_ignored = all(
            isinstance(statement, ast.Pass) or called_name(getattr(statement, "value", None)) == "print"
            for handler in node.handlers
            for statement in handler.body
        )
        match node.body:
            case [*_, ast.Expr(ast.Call()) | ast.Assign(), ast.Raise(ast.Call() as error) as last] if is_ignored:
                # The `raise` stays, since it marks the block as a check.
                if node.handlers and hasattr(builtins, called_name(error)):
                    last.exc = failing(ast.unparse(error))


def checks_in_loops(body: list[ast.stmt], in_loop: bool = False) -> Iterator[ast.stmt]:
    """The assertions that run whenever these statements do, unless a loop around them has nothing to go through."""
    for statement in body:
        if isinstance(statement, ast.For):
            yield from checks_in_loops(statement.body, in_loop=True)
        # `assert False`, which uses no name, says that the loop must have nothing.
        elif in_loop and isinstance(statement, ast.Assert | ast.Expr) and is_check(statement) and names_used(statement):
            yield statement


def needs_arguments(function: Function) -> bool:
    """Whether the function has parameters that neither a default nor `mock.patch` supplies."""
    arguments = function.args
    supplied = sum("patch" in ast.unparse(decorator) for decorator in function.decorator_list)
    missing = len(arguments.posonlyargs) + len(arguments.args) - len(arguments.defaults)
    return missing > supplied or None in arguments.kw_defaults


def definitions(node: ast.AST) -> Iterator[Function | ast.ClassDef]:
    """The functions and classes of a module or class, also those under an `if` or `try`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function | ast.ClassDef):
            yield child
        elif not isinstance(child, ast.expr):
            yield from definitions(child)


def is_test(function: Function, used: set[str]) -> bool:
    """Whether the function is a test: by its name, or because it makes checks and is not among the `used` names."""
    if any("fixture" in ast.unparse(decorator) for decorator in function.decorator_list):
        return False
    if function.name.startswith("test"):
        return function.name not in used or has_check(function)
    is_helper = function.name.lower().startswith(("_", "assert", "setup", "teardown"))
    return not is_helper and has_check(function) and (function.name not in used or function.name == "check")


def names_used(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def runs_a_test(tests: str) -> bool:
    """Whether there are checks, and no checker that is never called. Only running them tells for sure."""
    try:
        tree = parse_quietly(tests)
    except UNREADABLE:
        return True
    used = names_used(tree)
    functions = [node for node in definitions(tree) if isinstance(node, Function) and node.name not in used]
    checkers = [function for function in functions if is_test(function, used) and not function.name.startswith("test")]
    return has_check(tree) and not any(map(needs_arguments, checkers))


def excused_test(tests: str) -> str | None:
    """The name of a test that is marked as expected to fail, and so approves of code that fails it."""
    functions = (node for node in ast.walk(parse_quietly(tests)) if isinstance(node, Function))
    return next((function.name for function in functions if is_expected_to_fail(function)), None)


def is_expected_to_fail(function: Function) -> bool:
    return any(re.search("expectedFailure|xfail", ast.unparse(decorator)) for decorator in function.decorator_list)


def stranded_test(tests: str) -> str | None:
    """The name of a test that no runner finds and nothing calls: one inside a function, or a misnamed method."""
    nodes = list(ast.walk(parse_quietly(tests)))
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes} | {"runTest"}
    for parent in nodes:
        if not isinstance(parent, Function | ast.ClassDef):
            continue
        functions = [node for node in definitions(parent) if isinstance(node, Function)]
        if isinstance(parent, ast.ClassDef):
            is_suite = any(method.name.startswith("test") for method in functions)
            functions = [
                method
                for method in functions
                if is_suite and not method.name.startswith("test") and len(method.args.args) == 1
            ]
        for function in functions:
            if not function.decorator_list and function.name not in used and is_test(function, set()):
                return function.name
    return None


def witness_call(method: str, *arguments: ast.expr) -> ast.Call:
    """A call of a method of the runner's Witness."""
    return ast.Call(ast.Constant(WITNESS + method), list(arguments), [])


def reporting_errors(body: list[ast.stmt], source: str, in_test: bool) -> ast.Try:
    """The statements in a `try` that reports any exception to the Witness before it goes on."""
    report = ast.Expr(witness_call("raised", ast.Constant(source[:150]), ast.Constant(in_test)))
    return ast.Try(body, [ast.ExceptHandler(None, None, [report, ast.Raise()])], [], [])


class Instrumenter(ast.NodeTransformer):
    """Rewrites the tests' syntax tree, adding calls of the runner's Witness."""

    def __init__(self, tree: ast.Module) -> None:
        used = names_used(tree)
        top_level = list(definitions(tree))
        self.suites = [node for node in top_level if isinstance(node, ast.ClassDef)]
        self.functions = [node for node in top_level if isinstance(node, Function) and is_test(node, used)]
        members = [node for suite in self.suites for node in definitions(suite) if isinstance(node, Function)]
        self.methods = [method for method in members if method.name.startswith("test")]
        all_functions = [node for node in (*top_level, *members) if isinstance(node, Function)]
        self.needs_pytest = any(self.uses_pytest(function, used) for function in all_functions)
        # These tests compare with something that is meant to equal anything.
        self.has_wildcard = "ANY" in used or any(getattr(node, "attr", "") == "ANY" for node in ast.walk(tree))
        bodies = [tree.body, *(test.body for test in (*self.functions, *self.methods))]
        self.required_checks = {*filter(is_check, tree.body)}.union(*map(checks_in_loops, bodies))
        self.may_fail = False
        """Whether the node being visited is in a test that is marked as expected to fail."""
        self.exit_lines: list[int] = []

    def uses_pytest(self, function: Function, used: set[str]) -> bool:
        """Whether the function is a set-up hook of pytest's, takes fixtures, or has one of its decorators."""
        if function.name.startswith(("setup_", "teardown_")):
            return True
        if function in self.methods and len(function.args.args) > 1 and not function.decorator_list:
            return True
        is_uncalled_test = function.name.startswith("test") and function in self.functions and function.name not in used
        if is_uncalled_test and needs_arguments(function):
            return True
        return any(re.search("pytest|fixture|parametrize", ast.unparse(node)) for node in function.decorator_list)

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        """Puts a report before each check, and has an assertion report its failure."""
        if not is_check(node):
            return super().visit(node)
        source = ast.unparse(node)
        statement = super().visit(node)
        if isinstance(node, ast.Assert | ast.Expr) and not self.may_fail:
            statement = reporting_errors([statement], source, in_test=False)
        reports = [witness_call("check")]
        if isinstance(node, ast.stmt) and node in self.required_checks:
            reports.append(witness_call("enter", ast.Constant(node.lineno)))
        return [*map(ast.Expr, reports), statement]

    def visit_Assert(self, node: ast.Assert) -> ast.Assert:
        """Has the Witness look at `assert f("ab"), "ba"`, whose message may be the expected result."""
        self.generic_visit(node)
        if isinstance(node.test, ast.Call) and isinstance(node.msg, ast.Constant):
            node.test = witness_call("asserted_beside", node.test, node.msg)
        return node

    def visit_Try(self, node: ast.Try) -> ast.Try:
        hiding = [] if self.may_fail else handlers_hiding_errors(node)
        self.generic_visit(node)
        for handler in hiding:
            place = ast.Constant(f"the try block in line {node.lineno}")
            handler.body.insert(0, ast.Expr(witness_call("raised", place, ast.Constant(True))))
        return node

    def compared(self, value: ast.expr) -> ast.expr:
        """The operand of a comparison, passed through the Witness, which refuses a value that equals anything."""
        if self.has_wildcard or isinstance(value, ast.Constant | ast.Starred):
            return value
        return witness_call("compared", value)

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        self.generic_visit(node)
        node.left = self.compared(node.left)
        if isinstance(node.ops[0], ast.Eq | ast.NotEq):
            node.comparators = list(map(self.compared, node.comparators))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """Removes a test runner's call, and passes exits, doctests and compared values through the Witness."""
        name = called_name(node)
        is_checking = is_checking_call(node)
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(attr="assertTrue"), [ast.Call() as value, ast.Constant() as message]):
                node.args[0] = witness_call("asserted_beside", value, message)
        if name in RUNNERS:
            return ast.Constant(None)
        if name in EXITS:
            self.exit_lines.append(node.lineno)
            return ast.copy_location(witness_call("exit", *node.args), node)
        if name in ("doctest.testmod", "testmod"):
            return witness_call("doctested", node)
        if is_checking and "Equal" in name:
            node.args = list(map(self.compared, node.args))
        elif name == "abs" and node.args and isinstance(difference := node.args[0], ast.BinOp):
            difference.left = self.compared(difference.left)
            difference.right = self.compared(difference.right)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt | list[ast.stmt]:
        runners = [alias.asname or alias.name for alias in node.names if f"{node.module}.{alias.name}" in RUNNERS]
        return [node, *(ast.parse(f"{name} = lambda *_, **__: None").body[0] for name in runners)] if runners else node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        return self.announced(node) if node in self.suites else node

    def visit_FunctionDef(self, node: Function) -> ast.stmt | list[ast.stmt]:
        """Has a test function report that it was entered, and any error that leaves it."""
        outer_may_fail = self.may_fail
        self.may_fail |= is_expected_to_fail(node)
        self.generic_visit(node)
        if node in self.functions or node in self.methods:
            body = node.body if self.may_fail else [reporting_errors(node.body, node.name, in_test=True)]
            node.body = [ast.Expr(witness_call("enter", ast.Constant(node.lineno))), *body]
        self.may_fail = outer_may_fail
        return self.announced(node) if node in self.functions and not needs_arguments(node) else node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.stmt | list[ast.stmt]:
        return self.visit_FunctionDef(node)

    def announced(self, node: Function | ast.ClassDef) -> list[ast.stmt]:
        """The definition and a report of it, so that the test runs even if its name is then given to another."""
        return [node, ast.Expr(witness_call("define", ast.Name(node.name, ast.Load()), ast.Constant(node.lineno)))]


def imported_modules(tree: ast.AST) -> set[str]:
    """The names of the modules that the code imports, but for relative imports."""
    nodes = list(ast.walk(tree))
    whole = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return whole | {
        node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level
    }


def is_comparison(node: ast.expr) -> bool:
    """Whether the node tests equality, by `==`, by `is`, or by a call such as `math.isclose`."""
    if isinstance(node, ast.Compare):
        return all(isinstance(operator, ast.Eq | ast.Is) for operator in node.ops)
    return called_name(node).rpartition(".")[2] in ("isclose", "allclose", "array_equal")


def assert_bare_comparisons(tree: ast.Module) -> None:
    """Turns each statement such as `f(2) == 4` or `print(f(2) == 4)` into an assertion, in place."""
    for block in ast.walk(tree):
        # Under `with` or `try`, a comparison may be there for the error that it raises.
        if not isinstance(block, ast.Module | ast.For | ast.If | Function):
            continue
        for index, statement in enumerate(block.body):
            match statement:
                case ast.Expr(ast.Call(ast.Name("print"), [*_, comparison])) | ast.Expr(comparison) if is_comparison(
                    comparison
                ):
                    block.body[index] = ast.copy_location(ast.Assert(comparison, None), statement)


def instrument(tests: str) -> InstrumentedTests:
    """Rewrites and compiles the tests. Raises one of UNREADABLE if they do not compile."""
    tree = parse_quietly(tests)
    assert_bare_comparisons(tree)
    TallyChecker(tree, filter(is_check, ast.walk(tree)), failing).rewrite()
    fail_where_failure_is_printed(tree)
    fail_where_false_is_ignored(tree)
    fail_where_own_error_is_swallowed(tree)
    nodes = list(ast.walk(tree))
    imports = imported_modules(tree) - {"solution", "__main__"}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    names = (
        names_used(tree)
        | {node.attr for node in attributes}
        | {node.name for node in nodes if isinstance(node, ast.alias)}
    )
    patched = {node.attr for node in attributes if not isinstance(node.ctx, ast.Load)} | {
        argument.value.rpartition(".")[2]
        for node in nodes
        if isinstance(node, ast.Call) and re.search("patch|setattr", called_name(node))
        for argument in node.args
        if isinstance(argument, ast.Constant) and isinstance(argument.value, str)
    }
    instrumenter = Instrumenter(tree)
    instrumenter.visit(tree)
    with warnings.catch_warnings(action="ignore"):
        code = compile(ast.fix_missing_locations(tree), "tests.py", "exec", dont_inherit=True, optimize=0)
    must_run = {node.lineno: node.name for node in (*instrumenter.functions, *instrumenter.methods)}
    must_run |= {node.lineno: f"the check in line {node.lineno}" for node in instrumenter.required_checks}
    # The code may use math or re for tests that do not import them.
    imports |= names & {"math", "re", "collections", "itertools", "unittest"}
    return InstrumentedTests(
        code,
        must_run,
        sorted(imports),
        sorted((names | imports) - patched),
        instrumenter.needs_pytest,
        instrumenter.exit_lines,
    )
