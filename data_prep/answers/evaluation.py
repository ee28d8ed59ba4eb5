"""The value of a formula at random points: exact where it is rational, and otherwise to 600 digits.

Sizes and work are bounded by counting, so no formula hangs, and a verdict does not depend on the machine's load.
"""

import math
import random
from fractions import Fraction
from typing import Any

import mpmath

from data_prep.answers.grammar import Node, NotUnderstood

Value = Any
"""A `Fraction`, or a real or complex number of `REALS`."""
REALS = mpmath.MPContext()
REALS.dps = 600
NOISE = REALS.mpf(10) ** -550
MAX_INEXACT_BITS = 730
"""Inexact values lie within 10^±220, so that a term is never too small to show in a sum, or in a cosine."""
MAX_EXACT_BITS = 20_000
MAX_FACTORIAL = 2050
MAX_WORK = 20_000
"""In steps of about one sum of small fractions."""
INEXACT_WORK = 25
QUOTIENTS = {"tan": ("sin", "cos"), "cot": ("cos", "sin"), "sec": (None, "cos"), "csc": (None, "sin")}
FUNCTIONS = {name: name for name in ("sin", "cos", "sinh", "cosh", "ln")} | {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan")
}
PIECEWISE = ("abs", "floor", "ceil")
"""Samples could miss the piece on which two of these differ. So, of a variable, they count as unknown functions."""
TOO_LARGE = "a value too large or too small to compute"


def bits_of(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def inexact(value: Value) -> Value:
    """The value as a number of `REALS`."""
    return REALS.mpf(value.numerator) / value.denominator if isinstance(value, Fraction) else value


def operand(value: Value) -> Value:
    """The value as a number of `REALS`, if all of it can show in a result."""
    if isinstance(value, Fraction) and bits_of(value) > MAX_INEXACT_BITS:
        raise NotUnderstood(TOO_LARGE)
    return inexact(value)


def without_noise(value: Value, size: Value) -> Value:
    """An inexact result, without a real or imaginary part that is only the rounding error of numbers of this size."""
    real, imaginary = (part if abs(part) > NOISE * size else 0 for part in (value.real, value.imag))
    if not (real or imaginary):
        return Fraction(0)
    return REALS.mpc(real, imaginary) if imaginary else real


def same_number(first: Value, second: Value) -> bool:
    if isinstance(first, Fraction) and isinstance(second, Fraction):
        return first == second
    return bool(abs(inexact(first) - inexact(second)) <= NOISE * abs(inexact(first)))


def is_close(first: Value, second: Value) -> bool:
    """Whether two numbers agree to eleven digits. A large one's decimal places count too, as far as a double goes."""
    difference = abs(inexact(first) - inexact(second))
    size = max(abs(inexact(first)), abs(inexact(second)))
    return bool(difference <= 1e-11 * min(size, 100) or difference <= 1e-15 * size)


def add(first: Value, second: Value) -> Value:
    if isinstance(first, Fraction) and isinstance(second, Fraction):
        return first + second
    return without_noise(operand(first) + operand(second), abs(operand(first)))


def multiply(first: Value, second: Value) -> Value:
    if isinstance(first, Fraction) and isinstance(second, Fraction):
        return first * second
    product = operand(first) * operand(second)
    return without_noise(product, abs(product))


def divide(first: Value, second: Value) -> Value:
    if not second:
        raise NotUnderstood("a division by zero")
    return multiply(first, 1 / second)


def power(base: Value, exponent: Value) -> Value:
    if not base:
        if exponent.imag or exponent <= 0:
            raise NotUnderstood("a power of zero")
        return base
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        if (bits_of(base) - 1) * abs(exponent) > MAX_EXACT_BITS:
            raise NotUnderstood(TOO_LARGE)
        return base**exponent
    return function("exp", multiply(exponent, function("ln", base)))


def function(name: str, argument: Value) -> Value:
    """The value of a function such as "sin"."""
    if name in QUOTIENTS:
        above, below = QUOTIENTS[name]
        return divide(function(above, argument) if above else Fraction(1), function(below, argument))
    if name == "tanh":
        return divide(function("sinh", argument), function("cosh", argument))
    argument = operand(argument)
    growth = {"sin": argument.imag, "cos": argument.imag, "exp": argument.real}
    if abs(growth.get(name, argument.real if name.endswith("h") else 0)) > MAX_INEXACT_BITS * math.log(2):
        raise NotUnderstood(TOO_LARGE)
    value = getattr(REALS, FUNCTIONS.get(name, name))(argument)
    if not REALS.isfinite(value):
        raise NotUnderstood(f"{name} where it has no value")
    return without_noise(value, abs(value) if name == "exp" else max(abs(value), 1))


def rounded_down(value: Value) -> Fraction:
    if isinstance(value, Fraction):
        return Fraction(math.floor(value))
    if value.imag:
        raise NotUnderstood("the floor of a complex number")
    return Fraction(int(REALS.floor(value + NOISE * abs(value))))


class Budget:
    """The work that is left for one comparison."""

    def __init__(self) -> None:
        self.left = MAX_WORK

    def spend(self, work: int) -> None:
        self.left -= work
        if self.left < 0:
            raise NotUnderstood("a formula that takes too long to compute")


class Point:
    """A value for each variable, and for each unknown function at each argument."""

    def __init__(self, variables: dict[str, Fraction], rng: random.Random, budget: Budget) -> None:
        self.variables = variables
        self.rng = rng
        self.budget = budget
        self.values: dict[Node, Value] = {}
        self.unknowns: list[tuple[str, list[Value], Fraction]] = []

    def value(self, node: Node) -> Value:
        """The node's value. Raises `NotUnderstood` if it has none, as a set does not, or it cannot be computed."""
        if node not in self.values:
            self.values[node] = self.checked(self.computed(node, [self.value(part) for part in node.parts]))
        return self.values[node]

    def has_value(self, node: Node) -> bool:
        try:
            self.value(node)
        except NotUnderstood:
            # Raises again if it was the budget that ran out.
            self.budget.spend(0)
            return False
        return True

    def checked(self, value: Value) -> Value:
        """The value, if its size is within bounds. Its cost is spent."""
        if isinstance(value, Fraction):
            self.budget.spend(1 + bits_of(value) // 200)
            if bits_of(value) <= MAX_EXACT_BITS:
                return value
        else:
            self.budget.spend(INEXACT_WORK)
            if abs(REALS.mag(value)) <= MAX_INEXACT_BITS:
                return value
        raise NotUnderstood(TOO_LARGE)

    def computed(self, node: Node, parts: list[Value]) -> Value:
        match node.kind:
            case "number" | "rounded":
                return node.number
            case "variable":
                return self.variables[node.name]
            case "constant":
                return +{"e": REALS.e, "i": REALS.j, r"\pi": REALS.pi}[node.name]
            case "+" | "-":
                return parts[0] if node.kind == "+" else -parts[0]
            case "sum" | "*":
                total = parts[0]
                for part in parts[1:]:
                    total = self.checked((add if node.kind == "sum" else multiply)(total, part))
                return total
            case "/":
                return divide(*parts)
            case "^":
                self.budget.spend(1 if isinstance(parts[1], Fraction) and parts[1].denominator == 1 else INEXACT_WORK)
                return power(*parts)
            case "root":
                radicand, index = parts
                is_odd = isinstance(index, Fraction) and index % 2 == 1
                sign = -1 if is_odd and not radicand.imag and radicand < 0 else 1
                return sign * power(sign * radicand, divide(Fraction(1), index))
            case "factorial":
                return self.factorial(parts[0])
            case "binom":
                below = self.factorial(parts[1]) * self.factorial(add(parts[0], -parts[1]))
                return self.factorial(parts[0]) / below
            case "call":
                return self.unknown(node.name, parts)
            case kind if kind in PIECEWISE and node.variables():
                return self.unknown(kind, [multiply(parts[0], parts[0])] if kind == "abs" else parts)
            case "abs":
                return abs(parts[0])
            case "floor" | "ceil":
                return rounded_down(parts[0]) if node.kind == "floor" else -rounded_down(-parts[0])
            case kind if kind in FUNCTIONS or kind in QUOTIENTS or kind in ("exp", "tanh"):
                self.budget.spend(INEXACT_WORK)
                return function(kind, parts[0])
        raise NotUnderstood(f"arithmetic on a value that is no number ({node.kind})")

    def unknown(self, name: str, arguments: list[Value]) -> Fraction:
        """A random value, which is the same for the same function of the same arguments."""
        self.budget.spend(len(self.unknowns))
        for known_name, known_arguments, value in self.unknowns:
            is_alike = (known_name, len(known_arguments)) == (name, len(arguments))
            if is_alike and all(map(same_number, known_arguments, arguments)):
                return value
        # A function such as f may be negative where the variables are.
        sign = -1 if self.variables.get(name, 1) < 0 or (name in ("floor", "ceil") and self.rng.random() < 0.5) else 1
        self.unknowns.append((name, arguments, value := sign * random_fraction(self.rng)))
        return value

    def factorial(self, value: Value) -> Fraction:
        """The factorial. Between whole numbers it is an unknown function, of which only (x + 1)! = (x + 1) x! holds."""
        if not isinstance(value, Fraction) or abs(value) > MAX_FACTORIAL or (value < 0 and value.denominator == 1):
            raise NotUnderstood("a factorial that cannot be computed")
        whole, rest = divmod(value, 1)
        if not rest:
            return self.checked(Fraction(math.factorial(whole)))
        result = self.unknown("factorial", [rest])
        for step in range(min(whole, 0) + 1, max(whole, 0) + 1):
            result = self.checked(result * (rest + step) if whole > 0 else result / (rest + step))
        return result


def random_fraction(rng: random.Random) -> Fraction:
    """A number between 0 and 1, with a prime for its denominator."""
    return Fraction(rng.randrange(10**5, 1_000_003), 1_000_003)


def sample_points(names: set[str], seed: str) -> list[Point]:
    """Points at which each variable is small and large, and any two of the first four have each pair of signs."""
    rng = random.Random(seed)
    budget = Budget()
    # Bit n of a pattern is the sign of variable n.
    patterns = [(0b0000, 1), (0b0000, 20), (0b1111, 1), (0b1111, 20), (0b0101, 3), (0b1010, 3), (0b0011, 3)]
    patterns += [(0b0000, 10**12), (0b1111, 10**12)]
    return [
        Point(
            {
                name: (-1) ** (signs >> index % 4 & 1) * size * random_fraction(rng)
                for index, name in enumerate(sorted(names))
            },
            rng,
            budget,
        )
        for signs, size in (patterns if names else patterns[:1])
    ]
