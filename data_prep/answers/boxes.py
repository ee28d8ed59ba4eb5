"""The boxes of a solution. One that is a part of an expression, as in 2 + `\\boxed{3}`, stands for all of it."""

import re
from dataclasses import dataclass, replace
from itertools import batched
from typing import Literal

from data_prep.answers.reading import is_word
from data_prep.answers.units import ONE_LETTER_UNITS, PER_WORDS, POWER_WORDS, common_unit, unit_of

BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
DISPLAY = re.compile(r"(?<!\\)\\\[(?:(?!(?<!\\)\\\[).)*?\\\]|\$\$.*?\$\$", re.DOTALL)
BREAK_IN_A_TERM = re.compile(r"(?:[-+({]|\\cdot|\\times) *\n|\n *[-+)}]")
"""In a displayed formula, an expression goes on after such a line break."""
LONGEST_UNBRACED = 80
REACH = 200
"""How many characters on each side of a box may belong to its expression."""
# While the expression is sought, a box is one token of its own length, from the private use area.
MASK = "\ue002"
MASK_FILL = "\ue003"
TOKEN = re.compile(
    rf"(?P<box>{MASK}{MASK_FILL}*)"
    r"|(?P<space>[ ~]|\\[,;:! ]|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z]))"
    r"|(?P<constant>\\(?:text|mathrm)\{[eij]\})|(?P<text>\\(?:text|mathrm)\{[^{}\ue002]*\})"
    r"|(?P<matrix>\\(?:begin|end)\{[pbv]?matrix\})"
    # Relations, arrows, text, layout and marks of the end, with their argument. And labels, such as (a).
    r"|(?P<stop>\\(?:[lg]eq?(?:slant)?|[lg]t|approx|equiv|sim(?:eq)?|cong|in|to|mapsto|implies|iff|therefore|because"
    r"|[a-zA-Z]*arrow|[pb]?mod|q?quad|text[a-z]*|math(?:rm|bf|it)|[mh]box|bold[a-z]*|bf|rm|color|[a-z]+style|[lL]arge"
    r"|[hH]uge|begin|end|tag|label|[hv]space|hfill|newline|(?:black)?square|Box|qed[a-z]*|checkmark|item)(?![a-zA-Z])"
    rf"(?: ?\{{[^{{}}{MASK}]*\}})?|\*\*(?!\d)|(?<![\w}}])\([a-hA-E]\))"
    r"|(?P<open>[({\[]|\\\{|\\l(?:floor|ceil|angle|vert))|(?P<close>[)}\]]|\\\}|\\r(?:floor|ceil|angle|vert))"
    r"|(?P<comma>[,;&]|\\\\)"
    r"|(?P<operator>[-−+*/^_×·÷≠]|:(?=\d)|\\(?:times|cdot|div|cup|cap|over|choose|neq?)(?![a-zA-Z]))"
    r"|(?P<command>\\[a-zA-Z]+|[√±])|(?P<letters>[a-zA-Z]+)|(?P<operand>\.?\d+|[α-ω²³°|]|\\%)"
    r"|(?P<only_in_math>[!':])|\\.|.",
    re.DOTALL,
)
NEXT_DELIMITER = re.compile(r"(?P<closing>\\[)\]]|\\end|(?<!\\)\$++(?![\w\\(-]))|\\[(\[]|\\begin|(?<!\\)\$")
CERTAIN_END = re.compile(r"[=\n$]| [a-z]{5,} ")
"""No expression reaches across this, so what lies beyond it need not be read."""
OPENS_A_FORMULA = re.compile(r"(?:=|\$|\\[(\[]) *\Z")
PLAIN_VALUE = re.compile(r"[\w.]+|\\[dt]?frac(?:\{\w+\}){2}")
SCALE_AFTER = re.compile(
    r"(?:\$|\\\)|\\[, ])? ?(?:\\text\{ ?)?(\\?%|\\pi\b|[万亿]"
    r"|(?:percent|dozen|hundred|thousand|(?:[mb]|tr)illion|squared|cubed|factorial)\b"
    r"|\\sqrt ?(?:\{[^{}]*\}|\d)|\\(?:times|cdot) ?10\^(?:\{-?\d+\}|\d))"
)
NEGATION_BEFORE = re.compile(r"\b(?:negative|minus)[ $}]*\Z|负\Z", re.IGNORECASE)
AFTER_BOX = re.compile(r"(?:\$|\\\))?(?:\\[, ;]|[ ~])*")
UNIT_TOKEN = re.compile(
    r"(?:\\[, ;]|[ ~]|\\(?:text|mathrm)\{|\}|\\cdot)*(?P<token>(?:[µμ]|\\mu ?(?:\\text\{)?)?[a-zA-Z]+|/)"
    r"\}?(?P<power>\^\{?-?\d\}?|[²³])?"
)
OF_IN_A_BEARING = re.compile(r"(?:(?<=north|south)|(?<=east|west)) of(?= (?:north|south|east|west)\b)", re.IGNORECASE)
Kind = Literal["box", "operand", "command", "operator", "open", "close", "comma", "text", "stop"]


@dataclass(frozen=True)
class Box:
    """A `\\boxed{}` in a text, or the expression that it is a part of, by its span."""

    start: int
    end: int
    content: str | None
    """None if the text ends before the box does."""
    unit: str = ""
    """The units that follow the box, as LaTeX."""


@dataclass(frozen=True)
class Token:
    """A token near a box, or a whole pair of brackets, by its span."""

    kind: Kind
    start: int
    end: int


def closing_brace(text: str, opening: int) -> int | None:
    """The index of the brace that closes the one at `opening`, or None."""
    depth = 0
    for brace in BRACE.finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def unit_after(text: str, position: int) -> str:
    """The units that start there, as in "$\\boxed{5}$ km per hour", as LaTeX. Empty if other words come first."""
    if gap := AFTER_BOX.match(text, position):
        position = gap.end()
    pieces: list[str] = []
    unit_pieces = 0
    while match := UNIT_TOKEN.match(text, position):
        token = re.sub(r"^(?:µ|\\mu ?(?:\\text\{)?)", "μ", match["token"])
        is_symbol = len(token) > 1 and unit_of(token.replace("μ", "µ")) and not token.islower()
        is_micro = token.startswith("μ") and unit_of(token.replace("μ", "µ"))
        is_unit = is_symbol or is_micro or token in ONE_LETTER_UNITS or common_unit(token)
        if not (is_unit or token in POWER_WORDS or (pieces and token in PER_WORDS)):
            break
        pieces.append("/" if token in PER_WORDS else rf"\text{{{token}}}{match['power'] or ''}")
        if is_unit:
            unit_pieces = len(pieces)
        position = (OF_IN_A_BEARING.match(text, match.end()) or match).end()
    return "".join(f" {piece}" for piece in pieces[:unit_pieces])


def bare_boxes(text: str) -> list[Box]:
    """The text's boxes that are not empty, in order, each without what stands around it."""
    boxes: list[Box] = []
    while match := BOX.search(text, boxes[-1].end if boxes else 0):
        start = match.end()
        if not text.startswith("{", start):
            content = re.split(r"[$\n]", text[start : start + LONGEST_UNBRACED])[0]
            boxes.append(Box(match.start(), start + len(content), content))
        elif (end := closing_brace(text, start)) is None:
            boxes.append(Box(match.start(), len(text), None))
        else:
            boxes.append(Box(match.start(), end + 1, text[start + 1 : end].strip()))
    # A prompt asks for the answer "in \boxed{}".
    return [box for box in boxes if box.content != ""]


def with_delimiters(box: Box, text: str) -> Box:
    """The box, with the delimiters in its span if it is a formula of its own."""
    for opening, closing in (("$", "$"), (r"\(", r"\)")):
        is_opened = text.endswith(opening, 0, box.start) and not text.endswith(("\\$", "$$"), 0, box.start)
        if is_opened and text.startswith(closing, box.end):
            return replace(box, start=box.start - len(opening), end=box.end + len(closing))
    return box


def kind_of(token: re.Match, text: str, in_math: bool) -> Kind:
    """What a token is to an expression. Words and units end it."""
    before = text[max(token.start() - 20, 0) : token.start()]
    match token.lastgroup:
        case "box" | "operand" | "operator" | "open" | "close" | "comma" | "text" as kind:
            return kind
        case "constant":
            return "operand"
        case "matrix":
            return "open" if token[0].startswith(r"\begin") else "close"
        case "command":
            return "stop" if token[0] == r"\mu" and unit_after(text, token.start()) else "command"
        case "only_in_math" if in_math:
            return "operator" if token[0] == ":" else "operand"
        case "letters":
            is_factor = in_math and (len(token[0]) > 1 or not before.endswith((" ", ",", ";", "~")))
            is_unit = not is_factor and unit_after(text, token.start())
            is_prose = is_word(token[0], before, text[token.end() : token.end() + 20], "prose")
            return "stop" if is_unit or is_prose else "operand"
    return "stop"


def grouped(tokens: list[Token]) -> list[Token]:
    """The tokens, with one for each pair of brackets that holds no word or relation."""
    groups: list[Token] = []
    openings: list[int] = []
    for token in tokens:
        if token.kind == "close" and openings:
            first = openings.pop()
            groups[first:] = [Token("operand", groups[first].start, token.end)]
            continue
        if token.kind == "open":
            openings.append(len(groups))
        elif token.kind == "stop" or (token.kind == "text" and groups and groups[-1].kind != "box"):
            openings.clear()
        groups.append(token)
    return groups


def are_joined(left: Token, right: Token, in_math: bool) -> bool:
    """Whether two neighbours belong to one expression. In prose, a space between two values divides them."""
    kinds = {left.kind, right.kind}
    if kinds == {"box"} or kinds & {"stop", "text", "comma", "open", "close"}:
        return False
    return in_math or left.end == right.start or bool(kinds & {"operator", "command"})


def expression_span(text: str, masked: str, box: Box, floor: int) -> tuple[int, int]:
    """The span of the expression around a box, from `floor` on. It ends at a word, a relation or a list's comma."""
    delimiter = NEXT_DELIMITER.search(masked, box.end, box.end + REACH)
    in_math = bool(delimiter and delimiter["closing"] and BOX.match(text, box.start))
    floor = max(box.start - REACH, floor)
    floor = max((edge.end() for edge in CERTAIN_END.finditer(masked, floor, box.start)), default=floor)
    ceiling = CERTAIN_END.search(masked, box.end, box.end + REACH)
    matches = TOKEN.finditer(masked, floor, ceiling.start() if ceiling else box.end + REACH)
    tokens = grouped([Token(kind_of(each, text, in_math), *each.span()) for each in matches if not each["space"]])
    first = last = next(index for index, token in enumerate(tokens) if token.end > box.start)
    while first and are_joined(tokens[first - 1], tokens[first], in_math):
        first -= 1
    while last + 1 < len(tokens) and are_joined(tokens[last], tokens[last + 1], in_math):
        last += 1
    # A command whose argument holds words, as a fraction of units does, is no part of the value.
    while tokens[last].kind == "operator" or (
        tokens[last].kind == "command" and text.startswith("{", tokens[last].end)
    ):
        last -= 1
    # An operator that opens the expression is a bullet or a dash, unless it is the sign of a value.
    while (token := tokens[first]).kind == "operator":
        is_close = token.end == tokens[first + 1].start and tokens[first + 1].kind != "operator"
        opens_a_formula = in_math or OPENS_A_FORMULA.search(text, max(token.start - 5, 0), token.start)
        if text[token.start] in "-−" and (is_close or opens_a_formula):
            break
        first += 1
    return tokens[first].start, max(tokens[last].end, box.end)


def unboxed(text: str, start: int, end: int, boxes: list[Box]) -> str:
    """The formula text[start:end], with the content of each of its boxes in the place of that box."""
    edges = [start, *(edge for box in boxes for edge in (box.start, box.end)), end]
    around = [re.sub(r"\\(?:left|right)(?![a-z])", "", text[a:b]) for a, b in batched(edges, 2)]
    if len(boxes) == 1 and not "".join(around).strip("()[]{} "):
        return boxes[0].content or ""
    formula = around[0]
    for box, after in zip(boxes, around[1:], strict=True):
        content = box.content or ""
        is_alone = formula.rstrip()[-1:] in tuple("{([,") and after.lstrip()[:1] in tuple("})],")
        is_number = re.fullmatch(r"-?[\d.,]+", content) and not formula and not re.match(r"\^\{?\d", after)
        if formula.endswith(("^", "_")):
            content = f"{{{content}}}"
        elif not (is_alone or is_number or PLAIN_VALUE.fullmatch(content)):
            content = f"({content})"
        formula += f" {content}{after}" if formula[-1:].isalpha() else content + after
    return formula


def find_boxes(text: str) -> list[Box]:
    """The text's boxes that are not empty, in order. Those of one expression count as one."""
    bare = [with_delimiters(box, text) for box in bare_boxes(text)]
    characters = list(text.replace(MASK, " ")) if bare else []
    for box in bare:
        characters[box.start : box.end] = MASK.ljust(box.end - box.start, MASK_FILL)
    masked = DISPLAY.sub(
        lambda display: BREAK_IN_A_TERM.sub(lambda gap: gap[0].replace("\n", " "), display[0]), "".join(characters)
    )
    boxes: list[Box] = []
    for index, box in enumerate(bare):
        floor = boxes[-1].end if boxes else 0
        if box.content is None:
            boxes.append(box)
        elif box.end > floor:
            start, end = expression_span(text, masked, box, min(floor, box.start))
            members = bare[index : index + max(masked.count(MASK, start, end), 1)]
            end = max(end, members[-1].end)
            scale = SCALE_AFTER.match(text, end)
            content = f"{unboxed(text, start, end, members)} {scale[1] if scale else ''}".strip()
            if NEGATION_BEFORE.search(text, max(start - 12, 0), start):
                content = f"-({content})"
            boxes.append(Box(start, end, content, unit_after(text, scale.end() if scale else end)))
    return boxes
