"""Whether two formulas' trees are equal. Each way in which two forms may be equal is listed, and no other counts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from data_prep.answers.evaluation import (
    PIECEWISE,
    Point,
    divide,
    is_close,
    multiply,
    same_number,
    sample_points,
)
from data_prep.answers.grammar import Node, NotUnderstood

INTERVALS = ("()", "[]", "(]", "[)")
IN_ORDER = (*INTERVALS, "matrix", "row")
STRUCTURES = (*IN_ORDER, "list", "set", "union", "and", "such that", "relation", "ratio")
"""The kinds of node that are no number."""
COORDINATE_ORDERS = ("xyz", "abcd", "mn", "pqr")
INFINITY = Node("infinity")
MINUS_INFINITY = Node("-", (INFINITY,))


def sign_of_infinity(node: Node) -> str:
    """The sign of ∞, +∞ or -∞, and an empty string for anything else."""
    if node.kind in ("+", "-") and node.parts[0].kind == "infinity":
        return node.kind
    return "+" if node.kind == "infinity" else ""


def is_equation(node: Node) -> bool:
    return node.kind == "relation" and set(node.name.split()) == {"="}


def is_name(node: Node) -> bool:
    """Whether this names a quantity, as x, f(2), AB and x : y do."""
    if node.kind in ("*", "ratio"):
        return all(part.kind == "variable" and (node.kind == "ratio" or part.name.isupper()) for part in node.parts)
    return node.kind in ("variable", "call") or (node.kind == "()" and all(map(is_name, node.parts)))


def interval_of(node: Node, name: str) -> Node | None:
    """The values of a variable that a condition such as 1 < x ≤ 2, or x > 1 and x ≤ 2, allows. None for any other."""
    if node.kind == "and" and len(node.parts) == 2:
        first, second = (interval_of(part, name) for part in node.parts)
        for above, below in ((first, second), (second, first)):
            if above and below and above.parts[-1] is INFINITY and below.parts[0] is MINUS_INFINITY:
                return Node(above.kind[0] + below.kind[1], (above.parts[0], below.parts[1]))
    sides, signs = list(node.parts), node.name.split()
    places = [index for index, side in enumerate(sides) if name in side.variables()]
    if node.kind != "relation" or len(places) != 1 or sides[places[0]].kind != "variable":
        return None
    if signs == ["="]:
        return Node("set", (sides[1 - places[0]],))
    if signs == [r"\in"] and places == [0]:
        return sides[1]
    if places[0] == len(signs):
        sides, signs = [*sides, INFINITY], [*signs, "<"]
    if places[0] == 0:
        sides, signs = [MINUS_INFINITY, *sides], ["<", *signs]
    if len(signs) != 2 or not set(signs) <= {"<", r"\le"}:
        return None
    return Node("(["[signs[0] != "<"] + ")]"[signs[1] != "<"], (sides[0], sides[2]))


def solutions(node: Node) -> tuple[str, list[Node]] | None:
    """The variable that a set of numbers is given for, if any, and its intervals. None if it is no such set."""
    if node.kind in (*INTERVALS, "set", "union"):
        return "", list(node.parts if node.kind == "union" else [node])
    conditions = node.parts if node.kind in ("list", "such that") else (node,)
    if node.kind == "list" and all(part.kind in INTERVALS for part in conditions):
        # Pairs in round brackets may be points.
        has_infinity = any(part.kind == "infinity" for part in node.walk())
        return ("", list(conditions)) if has_infinity else None
    names = [node.name] if node.kind == "such that" else sorted(node.variables())
    readings = [(name, [interval_of(condition, name) for condition in conditions]) for name in names]
    readings = [(name, intervals) for name, intervals in readings if all(intervals)]
    if len(readings) != 1 or (node.kind != "such that" and all(map(is_equation, conditions))):
        return None
    name, intervals = readings[0]
    pieces = [piece for each in intervals if each for piece in (each.parts if each.kind == "union" else [each])]
    return "" if node.kind == "such that" else name, pieces


def assigned_names(members: Sequence[Node]) -> list[str]:
    """The variable that each member gives a value, as in x = 1, y = 2. Empty unless all of them do."""
    names = [member.parts[0].name for member in members if is_equation(member) and member.parts[0].kind == "variable"]
    return names if len(names) == len(members) else []


class Comparison:
    """Two formulas, and the points at which their values are compared."""

    def __init__(self, given: Node, reference: Node, seed: str) -> None:
        self.points = sample_points(given.variables() | reference.variables(), seed)
        self.budget = self.points[0].budget

    def same(self, given: Node, reference: Node) -> bool:
        """Whether the trees are shown to be equal. Raises `NotUnderstood` if a value cannot be computed."""
        self.budget.spend(1)
        kinds = {given.kind, reference.kind}
        if kinds.isdisjoint(STRUCTURES):
            return self.same_value(given, reference)
        if is_equation(given) != is_equation(reference):
            if is_equation(given):
                value = self.stated_value(given, may_name_an_expression=True)
                return bool(value and self.same(value, reference))
            return bool((value := self.stated_value(reference)) and self.same(given, value))
        if "ratio" in kinds:
            return self.same_ratio(given, reference)
        if len(kinds) == 1 and self.same_form(given, reference):
            return True
        if "list" in kinds and len(kinds) == 2 and self.same_members(given, reference):
            return True
        if kinds.isdisjoint(("relation", "and", "such that", "union", "list")):
            return False
        first, second = solutions(given), solutions(reference)
        if not (first and second) or (first[0] and second[0] and first[0] != second[0]):
            return False
        return in_any_order(self.same, first[1], second[1])

    def points_for(self, *nodes: Node) -> Iterator[Point]:
        """The first point, and each other at which all of these have values. At a large one, e^x has none."""
        yield self.points[0]
        yield from (point for point in self.points[1:] if all(map(point.has_value, nodes)))

    def same_value(self, given: Node, reference: Node) -> bool:
        if sign_of_infinity(given) or sign_of_infinity(reference):
            return sign_of_infinity(given) == sign_of_infinity(reference)
        is_rounded = any(node.kind == "rounded" for side in (given, reference) for node in side.walk())
        agree = is_close if is_rounded else same_number
        return all(agree(point.value(given), point.value(reference)) for point in self.points_for(given, reference))

    def same_form(self, given: Node, reference: Node) -> bool:
        """Whether two structures of one kind have the same parts."""
        if given.kind in IN_ORDER:
            return self.in_order(given.parts, reference.parts)
        if given.kind == "relation":
            return self.same_relation(given, reference)
        first, second = assigned_names(given.parts), assigned_names(reference.parts)
        # The roots x_1 and x_2 may come in any order, but x and y do not.
        if bool(first) != bool(second) and len({name.partition("_")[0] for name in first + second}) > 1:
            return self.in_order(given.parts, reference.parts)
        return given.name == reference.name and in_any_order(self.same, given.parts, reference.parts)

    def same_members(self, given: Node, reference: Node) -> bool:
        """Whether a bare list has the members of a set or of conditions, or those of a tuple in their order."""
        listed, other = (given, reference) if given.kind == "list" else (reference, given)
        if other.kind in ("set", "and"):
            return self.same_form(listed, other)
        if other.kind != "()" and not (other.kind == "[]" and len(other.parts) > 2):
            return False
        members = listed.parts
        names = assigned_names(members)
        if names and any("".join(sorted(names)) in order for order in COORDINATE_ORDERS):
            members = tuple(sorted(members, key=lambda member: member.parts[0].name))
        elif len(set(names)) < len(names):
            return False
        return self.in_order(members, other.parts)

    def in_order(self, given: Sequence[Node], reference: Sequence[Node]) -> bool:
        return len(given) == len(reference) and all(map(self.same, given, reference))

    def split_equation(self, equation: Node) -> tuple[list[Node], Node | None]:
        """The names that a chain such as x = 1 + 2 = 3 opens with, and the one value that all its other sides have."""
        names = list(takewhile(is_name, equation.parts[:-1]))
        *others, value = equation.parts[len(names) :]
        is_circular = any(name.kind == "variable" and name.name in value.variables() for name in names)
        return names, value if not is_circular and all(self.same(other, value) for other in others) else None

    def stated_value(self, equation: Node, may_name_an_expression: bool = False) -> Node | None:
        """The value that an equation gives, or None if it is a condition, as 2x = 6 and a = b = c are, or is false."""
        left, *others = equation.parts
        leaves = [node for node in left.walk() if not node.parts]
        is_of_letters = len(left.variables()) == len(leaves) > 1
        if may_name_an_expression and is_of_letters and len(others) == 1 and not others[0].variables():
            return others[0]
        names, value = self.split_equation(equation)
        return None if value and len(names) > 1 and is_name(value) else value

    def same_relation(self, given: Node, reference: Node) -> bool:
        if is_equation(given) and max(len(given.parts), len(reference.parts)) > 2:
            (given_names, first), (names, second) = self.split_equation(given), self.split_equation(reference)
            if first and second:
                return in_any_order(self.same, given_names, names) and self.same(first, second)
        if given.name != reference.name:
            return False
        if self.in_order(given.parts, reference.parts):
            return True
        sides = (*given.parts, *reference.parts)
        if len(sides) != 4 or given.name == r"\in" or not given.variables():
            return False
        if any(side.kind in STRUCTURES or sign_of_infinity(side) for side in sides):
            return False
        # With all terms on one side, one relation must be a constant multiple of the other.
        differences = [Node("sum", (left, Node("-", (right,)))) for left, right in (sides[:2], sides[2:])]
        values = [[point.value(each) for each in differences] for point in self.points_for(*differences)]
        if not all(map(all, values)) or all(same_number(values[0][0], first) for first, _ in values):
            return False
        factors = [divide(*pair) for pair in values]
        keeps_direction = given.name in ("=", r"\ne") or (not factors[0].imag and factors[0] > 0)
        return keeps_direction and all(same_number(factors[0], factor) for factor in factors)

    def same_ratio(self, given: Node, reference: Node) -> bool:
        """Whether two ratios are proportional. A ratio of two may also be written as a fraction."""
        first, second = terms_of_ratio(given), terms_of_ratio(reference)
        if len(first) != len(second):
            return False
        for point in self.points:
            values, others = ([point.value(term) for term in terms] for terms in (first, second))
            # A score of 0:1 is not one of 0:2.
            factor = divide(values[0], others[0]) if all(values + others) else None
            scaled = [multiply(factor, other) for other in others] if factor else others
            if not all(map(same_number, values, scaled)):
                return False
        return True


def terms_of_ratio(node: Node) -> Sequence[Node]:
    if node.kind == "*" and len(node.parts) == 2 and node.parts[1].kind == "/" and node.parts[1].parts[0].number == 1:
        return node.parts[0], node.parts[1].parts[1]
    return node.parts if node.kind in ("ratio", "/") else ()


def in_any_order(same: Callable[[Node, Node], bool], given: Sequence[Node], reference: Sequence[Node]) -> bool:
    """Whether the members can be paired off."""
    if len(given) != len(reference):
        return False
    unmatched = list(reference)
    for member in given:
        if not (match := next((other for other in unmatched if same(member, other)), None)):
            return False
        unmatched.remove(match)
    return True


def require_computable(tree: Node) -> None:
    """Raises `NotUnderstood` unless each value in the tree can be computed, so that a difference is a real one."""
    point = sample_points(tree.variables(), "")[0]
    pending = [tree]
    while pending:
        node = pending.pop()
        if node.kind in STRUCTURES:
            pending += node.parts
        elif not sign_of_infinity(node):
            point.value(node)
    for node in tree.walk():
        if node.kind == "call" or (node.kind in PIECEWISE and node.variables()):
            raise NotUnderstood(f"{node.name or node.kind}(…), which is only compared with itself")
