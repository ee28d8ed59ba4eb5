"""The grammar of a formula. It reads every token or raises `NotUnderstood`, and never settles for a part.

A lenient parser, such as math-verify's, drops what it does not know, and so finds wrong answers equal to right ones.
This one also refuses what has two readings, such as `1/2x`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from data_prep.answers.units import by_spelling

TOKEN = re.compile(
    r"\d*\.\d*\\(?:overline|bar) ?(?:\{\d+\}|\d)|(?:\d*\.\d+|\d+)(?:[eE][-+]?\d+)?"
    r"|\\(?:begin|end|mathbb|operatorname)\{\w+\}|\\[a-zA-Z]+|\\.|[<>]=|\S",
    re.ASCII,
)
NUMBER = re.compile(r"(?=\.?\d|\.\\)(\d*)\.?(\d*)(?:\\[a-z]+ ?\{?(\d+)\}?|[eE]([-+]?\d+))?", re.ASCII)
SPELLINGS = by_spelling(
    r"\frac \dfrac \tfrac \cfrac, \binom \dbinom \tbinom, / \div, < \lt, > \gt, \ne \neq, \le \leq \leqslant <=,"
    r" \ge \geq \geqslant >=, | \vert \lvert \rvert \mid, \lor \vee, \land \wedge, \{ \lbrace, \} \rbrace"
)
LETTER = re.compile(
    r"[a-zA-Z]|\\(?:var)?(?i:alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|pi|rho|sigma|tau"
    r"|upsilon|phi|chi|psi|omega|hbar|ell)"
)
CONSTANTS = ("e", "i", r"\pi")
FUNCTION = re.compile(r"\\(?:(?:arc)?(?:sin|cos|tan)|sec|csc|cot|(?:sin|cos|tan)h|ln|log|lg|exp)")
FENCES = {"|": ("|", "abs"), r"\lfloor": (r"\rfloor", "floor"), r"\lceil": (r"\rceil", "ceil")}
MATRICES = {rf"\begin{{{name}}}": rf"\end{{{name}}}" for name in ("pmatrix", "bmatrix")}
TIMES = ("*", r"\cdot", r"\times")
RELATIONS = ("=", r"\approx", "<", ">", r"\le", r"\ge", r"\ne", r"\in")
INFIXES = {r"\over": "/", r"\choose": "binom"}
"""Plain TeX's commands that divide their whole group in two, with the kind of node that each makes."""
OPENS_A_FACTOR = ("(", "[", "{", r"\frac", r"\binom", r"\sqrt", *FENCES)
EXACT_DIGITS = 11
"""A decimal with more significant digits is taken for a rounded value, and a shorter one for an exact value."""
MAX_DEPTH = 30


class NotUnderstood(Exception):
    """A part of an answer has no reading, or several. The message names that part."""


@dataclass(frozen=True, eq=False)
class Node:
    """A formula as a tree."""

    kind: str
    """An operator, a function, a pair of brackets around several members, or a word such as "number" or "list"."""
    parts: tuple["Node", ...] = ()
    name: str = ""
    """A variable's name with its subscript, or the signs of a relation with spaces between them."""
    number: Fraction = Fraction(0)

    def walk(self) -> Iterator["Node"]:
        """This node and all below it."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.parts

    def variables(self) -> set[str]:
        return {node.name for node in self.walk() if node.kind in ("variable", "call")}


def number_node(value: int | Fraction) -> Node:
    return Node("number", number=Fraction(value))


def tokens_of(formula: str) -> list[str]:
    """All of the formula but its spaces, with one spelling for each command."""
    return [SPELLINGS.get(token, token) for token in TOKEN.findall(formula)]


def literal(formula: str) -> list[str]:
    """The formula's tokens without the braces around a single character, which LaTeX does not need."""
    return tokens_of(re.sub(r"(?<!\\)\{ *([a-zA-Z\d]|\\[a-zA-Z]+) *\}", r" \1 ", formula))


def read_number(token: str) -> Node:
    """A whole number, a decimal that may repeat, or one with an exponent."""
    if not (match := NUMBER.fullmatch(token)):
        raise NotUnderstood(token)
    whole, places, period, exponent = match.groups()
    value = Fraction(int(f"0{whole}{places}"), 10 ** len(places))
    if period:
        return number_node(value + Fraction(int(period), 10 ** len(places) * (10 ** len(period) - 1)))
    is_rounded = value.denominator > 1 and len(f"{whole}{places}".strip("0")) > EXACT_DIGITS
    node = Node("rounded" if is_rounded else "number", number=value)
    return Node("*", (node, Node("^", (number_node(10), number_node(int(exponent)))))) if exponent else node


def with_sign(node: Node, sign: str) -> Node:
    """The tree with + or - for its ±."""
    parts = tuple(with_sign(part, sign) for part in node.parts)
    return replace(node, kind=sign if node.kind == r"\pm" else node.kind, parts=parts)


def both_signs(members: list[Node]) -> tuple[Node, ...]:
    """The members of a list, with two for each that has a ±. Several ± in one may or may not go together."""
    expanded: list[Node] = []
    for member in members:
        count = sum(node.kind == r"\pm" for node in member.walk())
        if count > 1:
            raise NotUnderstood("several ± in one value")
        expanded += [with_sign(member, "+"), with_sign(member, "-")] if count else [member]
    return tuple(expanded)


class Parser:
    """A recursive-descent parser. Each method takes the tokens of what it is named for."""

    def __init__(self, formula: str) -> None:
        self.tokens = tokens_of(formula)
        self.position = 0
        self.depth = 0
        self.is_between_bars = False

    def peek(self, ahead: int = 0) -> str:
        index = self.position + ahead
        return self.tokens[index] if index < len(self.tokens) else ""

    def take(self, *tokens: str) -> str:
        """Takes and returns the next token if it is one of these. Otherwise returns an empty string."""
        if (token := self.peek()) not in tokens:
            return ""
        self.position += 1
        return token

    def expect(self, *tokens: str) -> str:
        if token := self.take(*tokens):
            return token
        raise self.refusal()

    def refusal(self) -> NotUnderstood:
        return NotUnderstood(" ".join(self.tokens[max(self.position - 2, 0) : self.position + 3]))

    def whole(self) -> Node:
        self.take("=", r"\approx")
        members = both_signs(self.members(",", ";", r"\lor"))
        # Outside of braces, the group may have ended at a dollar sign, so only one factor is surely below the bar.
        if len(members) == 1 and (infix := self.take(*INFIXES)):
            members = (Node(INFIXES[infix], (members[0], self.power())),)
        if self.peek():
            raise self.refusal()
        return members[0] if len(members) == 1 else Node("list", members)

    def members(self, *separators: str) -> list[Node]:
        """Statements with the same separator between each two. In `1, 2; 3, 4` the separators would group them."""
        members = [self.statement()]
        while separator := self.take(*separators):
            separators = (separator,)
            members.append(self.statement())
        return members

    def statement(self) -> Node:
        relations = [self.relation()]
        while self.take(r"\land"):
            relations.append(self.relation())
        return relations[0] if len(relations) == 1 else Node("and", tuple(relations))

    def relation(self) -> Node:
        sides = [self.side()]
        signs = []
        while sign := self.take(*RELATIONS):
            signs.append("=" if sign == r"\approx" else sign)
            sides.append(self.side())
        if signs and set(signs) <= {">", r"\ge"}:
            sides.reverse()
            signs = ["<" if sign == ">" else r"\le" for sign in reversed(signs)]
        return Node("relation", tuple(sides), " ".join(signs)) if signs else sides[0]

    def side(self) -> Node:
        """A sum, or a ratio or a union of several."""
        parts = [self.sum()]
        operator = self.peek()
        while operator in (":", r"\cup") and self.take(operator):
            parts.append(self.sum())
        return parts[0] if len(parts) == 1 else Node("ratio" if operator == ":" else "union", tuple(parts))

    def sum(self) -> Node:
        """Terms, each under a node for its sign if it has one."""
        terms: list[Node] = []
        while (sign := self.take("+", "-", r"\pm")) or not terms:
            terms.append(Node(sign, (self.term(),)) if sign else self.term())
        return terms[0] if len(terms) == 1 else Node("sum", tuple(terms))

    def term(self) -> Node:
        factors = self.adjacent_factors()
        while operator := self.take(*TIMES, "/"):
            is_negative = self.take("-")
            following = self.adjacent_factors()
            if operator == "/" and len(following) > 1:
                raise self.refusal()
            factors += [number_node(-1)] if is_negative else []
            factors += following if operator in TIMES else [Node("/", (number_node(1), following[0]))]
        return factors[0] if len(factors) == 1 else Node("*", tuple(factors))

    def adjacent_factors(self, ends_at_function: bool = False) -> list[Node]:
        """Factors with no sign between them. Only the first may be a number, and not that of 0xFF or 1F."""
        is_code = self.peek() == "0" or (self.peek() == "1" and self.peek(1).isupper())
        factors = [self.mixed_number() or self.power()]
        while token := self.peek():
            is_function = FUNCTION.fullmatch(token)
            if (token == "|" and self.is_between_bars) or (is_function and ends_at_function):
                break
            if not (is_function or token in OPENS_A_FACTOR or LETTER.fullmatch(token)):
                break
            # Braces do not show, so 2{3} looks like 23.
            if is_code or (token == "{" and not LETTER.fullmatch(self.peek(1))):
                raise self.refusal()
            factors.append(self.power())
        return factors

    def mixed_number(self) -> Node | None:
        """A whole number and a proper fraction, as in 2 1/2, if one comes next."""
        if not self.peek().isdecimal():
            return None
        ahead = " ".join(self.tokens[self.position : self.position + 8]) + " "
        digits = r"(?:\{ (\d+) \} |(\d) ?)"
        if not (match := re.match(rf"(\d+) (?:(\d+) / (\d+) |\\frac {digits}{digits}(?<= ))", ahead, re.ASCII)):
            return None
        whole, numerator, denominator = (int(group) for group in match.groups() if group)
        self.position += match[0].count(" ")
        if not 0 < numerator < denominator:
            raise self.refusal()
        return number_node(whole + Fraction(numerator, denominator))

    def power(self) -> Node:
        return self.raised(self.atom())

    def raised(self, node: Node) -> Node:
        """The node with the factorial sign and the exponent that follow it."""
        if self.take("!"):
            node = Node("factorial", (node,))
        if self.take("^"):
            exponent = self.argument()
            if exponent.name == "T":
                raise NotUnderstood("a transpose")
            node = Node("^", (node, exponent))
        if self.peek() in ("!", "^"):
            raise self.refusal()
        return node

    def argument(self) -> Node:
        """A command's argument: a group in braces, or one character."""
        token = self.peek()
        if token.isdecimal():
            self.tokens[self.position : self.position + 1] = filter(None, (token[0], token[1:]))
        elif LETTER.fullmatch(token):
            self.position += 1
            return Node("constant" if token in CONSTANTS else "variable", name=token)
        elif token != "{":
            raise self.refusal()
        return self.atom()

    def atom(self) -> Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise NotUnderstood("brackets nested too deeply")
        node = self.atom_by_first_token()
        self.depth -= 1
        return node

    def atom_by_first_token(self) -> Node:
        token = self.peek()
        self.position += 1
        if NUMBER.fullmatch(token):
            return read_number(token)
        if LETTER.fullmatch(token):
            return self.variable(token)
        if FUNCTION.fullmatch(token):
            return self.function(token[1:])
        if token in ("(", "[", "{", r"\langle"):
            return self.bracketed(token)
        if token in FENCES:
            closing, kind = FENCES[token]
            was_between_bars, self.is_between_bars = self.is_between_bars, token == "|"
            node = Node(kind, (self.sum(),))
            self.is_between_bars = was_between_bars
            self.expect(closing)
            return node
        if token in MATRICES:
            return self.matrix(MATRICES[token])
        match token:
            case r"\frac" | r"\binom":
                return Node("/" if token == r"\frac" else "binom", (self.argument(), self.argument()))
            case r"\sqrt":
                index = number_node(2)
                if self.take("["):
                    index = self.sum()
                    self.expect("]")
                return Node("root", (self.argument(), index))
            case r"\{":
                return self.braced_set()
            case r"\emptyset":
                return Node("set")
            case r"\infty":
                return Node("infinity")
            case r"\mathbb{R}":
                return Node("()", (Node("-", (Node("infinity"),)), Node("infinity")))
            case r"\angle":
                start = self.position
                while re.fullmatch(r"[A-Z\d]", self.peek()):
                    self.position += 1
                return Node("variable", name="".join([token, *self.tokens[start : self.position]]))
        self.position -= 1
        raise self.refusal()

    def variable(self, name: str) -> Node:
        """A letter with its subscript and primes. Before brackets that group no sum, it names a function."""
        is_divisor = self.position > 1 and self.tokens[self.position - 2] == "/"
        if self.take("_"):
            start = self.position
            self.argument()
            name += "_" + " ".join(self.tokens[start : self.position]).removeprefix("{ ").removesuffix(" }")
        while self.take("'"):
            name += "'"
        if name in CONSTANTS:
            return Node("constant", name=name)
        variable = Node("variable", name=name)
        if not self.take("("):
            return variable
        inside = self.members(",")
        self.expect(")")
        if name[0] == "f" or name.endswith("'") or len(inside) > 1 or inside[0].kind != "sum":
            return Node("call", tuple(inside), name)
        if is_divisor:
            raise self.refusal()
        return Node("*", (variable, self.raised(inside[0])))

    def function(self, name: str) -> Node:
        base = self.argument() if name == "log" and self.take("_") else None
        exponent = self.argument() if self.take("^") else None
        if self.peek() in ("(", "{"):
            is_braced = self.peek() == "{"
            argument = self.atom()
            if is_braced and (self.peek() == "^" or LETTER.fullmatch(self.peek())):
                raise self.refusal()
        else:
            argument = Node("*", tuple(self.adjacent_factors(ends_at_function=True)))
            if self.peek() == "/":
                raise self.refusal()
        if exponent and exponent.kind != "number":
            if name not in ("sin", "cos", "tan") or exponent.kind != "-" or exponent.parts[0].number != 1:
                raise self.refusal()
            name, exponent = f"arc{name}", None
        node = Node(name, (argument,))
        if name in ("log", "lg"):
            node = Node("/", (Node("ln", (argument,)), Node("ln", (base or number_node(10),))))
        return Node("^", (node, exponent)) if exponent else node

    def bracketed(self, opening: str) -> Node:
        """A group, a tuple or an interval."""
        start = self.position
        was_between_bars, self.is_between_bars = self.is_between_bars, False
        members = self.members(",")
        if opening == "{" and len(members) == 1 and (infix := self.take(*INFIXES)):
            members = [Node(INFIXES[infix], (members[0], self.sum()))]
        self.is_between_bars = was_between_bars
        closing = self.expect(*{"{": "}", r"\langle": (r"\rangle",)}.get(opening, ")]"))
        kind = {r"\langle\rangle": "()", "{}": "set"}.get(opening + closing, opening + closing)
        if len(members) > 1:
            return Node(kind, tuple(members))
        # Square brackets that need not be there may mean a floor, a list or a class.
        is_factor = start > 1 and self.tokens[start - 2] not in ("+", "-", ",", "(", "{", *RELATIONS)
        is_needed = self.peek() == "^" or (
            members[0].kind == "sum" and (is_factor or self.peek() in ("(", "/", *TIMES))
        )
        if opening + closing in ("()", "{}") or (kind == "[]" and is_needed):
            return members[0]
        raise self.refusal()

    def braced_set(self) -> Node:
        """The members of a set, or the condition of one such as {x | x > 1}, after the opening brace."""
        if self.take(r"\}"):
            return Node("set")
        start = self.position
        if LETTER.fullmatch(name := self.peek()):
            self.position += 3 if (self.peek(1), self.peek(2)) == (r"\in", r"\mathbb{R}") else 1
            if self.take("|", ":"):
                node = Node("such that", tuple(self.members(",", r"\lor")), name)
                self.expect(r"\}")
                return node
        self.position = start
        node = Node("set", both_signs(self.members(",")))
        self.expect(r"\}")
        return node

    def matrix(self, end: str) -> Node:
        rows: list[Node] = []
        while not (rows and self.take(end)):
            rows.append(Node("row", tuple(self.members("&"))))
            if self.peek() != end:
                self.expect("\\\\")
        return Node("matrix", tuple(rows))


def parse(formula: str) -> Node:
    """The tree of a LaTeX formula. Raises `NotUnderstood` unless the tree accounts for every token."""
    return Parser(formula).whole()
