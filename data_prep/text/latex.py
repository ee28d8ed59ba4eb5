"""LaTeX as a reader sees it, so that all spellings of a formula have the same words.

A command that prints a symbol becomes that symbol, and one that only arranges or styles becomes a space. Neither is
then a word. Any other command, such as `\\sin`, stays one.
"""

import re
import unicodedata
from itertools import groupby

LAYOUT = """
    frac dfrac tfrac cfrac over binom dbinom tbinom choose left right middle big bigl bigr Big Bigl Bigr bigg biggl
    biggr Bigg Biggl Biggr quad qquad enspace thinspace newline cr hline nonumber notag limits nolimits displaystyle
    textstyle scriptstyle small large Large text textbf textit textrm textsf texttt textup textnormal emph mbox hbox
    operatorname mathop mathrm mathbf mathit mathsf mathtt mathbb mathcal mathscr mathfrak boldsymbol bold bm bf rm
    boxed fbox overline underline bar vec overrightarrow overleftrightarrow hat widehat tilde widetilde
"""
COMMANDS_BY_SYMBOL = {
    "≤": "le leq leqslant", "≥": "ge geq geqslant", "<": "lt", ">": "gt", "≠": "ne neq", "≈": "approx", "≡": "equiv",
    "≅": "cong", "∼": "sim", "×": "times", "·": "cdot", "*": "ast", "÷": "div", "±": "pm", "∓": "mp", "√": "sqrt",
    "…": "dots ldots cdots dotsb dotsc dotsm", "°": "circ degree", "'": "prime", ":": "colon", "∞": "infty",
    "|": "mid vert lvert rvert", "‖": "Vert lVert rVert", "{": "lbrace", "}": "rbrace", "⟨": "langle", "⟩": "rangle",
    "⌊": "lfloor", "⌋": "rfloor", "⌈": "lceil", "⌉": "rceil", "∠": "angle measuredangle", "⊥": "perp",
    "△": "triangle bigtriangleup", "∥": "parallel", "∑": "sum", "∏": "prod", "∫": "int", "∂": "partial", "∇": "nabla",
    "∈": "in", "∉": "notin", "⊂": "subset", "⊆": "subseteq", "∪": "cup", "∩": "cap", "∅": "emptyset varnothing",
    "∀": "forall", "∃": "exists", "∧": "land wedge", "∨": "lor vee", "→": "to rightarrow longrightarrow",
    "⇒": "implies Rightarrow Longrightarrow", "⇔": "iff Leftrightarrow Longleftrightarrow", "mod": "bmod pmod",
    "tan": "tan", "l": "ell", "ε": "varepsilon", "φ": "varphi", "λ": "lambda", "Λ": "Lambda",
}  # fmt: skip
GREEK = "alpha beta gamma delta epsilon zeta eta theta kappa mu xi pi rho sigma tau phi chi psi omega"
"""Without nu, which is more often a new line and a `u`, and without lambda, which Unicode spells otherwise."""
PRINTED = {
    **dict.fromkeys(LAYOUT.split(), ""),
    **{name: symbol for symbol, names in COMMANDS_BY_SYMBOL.items() for name in names.split()},
    **{name: unicodedata.lookup(f"greek small letter {name}") for name in GREEK.split()},
    **{name.title(): unicodedata.lookup(f"greek capital letter {name}") for name in GREEK.split()},
}
"""What each command prints, by its name."""
# Grouped by their first letter, the names are tried several times as fast.
ANY_NAME = "|".join(
    f"{first}(?:{'|'.join(name[1:] for name in names)})"
    for first, names in groupby(sorted(PRINTED), key=lambda name: name[0])
)
# In a string literal, `\ne)`, `\to = 1` and `\tan apple` are a new line or a tab before a word.
NAME = rf"(?!(?:ne|to|tan)(?:[.:)_]| ?=)|tan [a-z]{{3}})(?:{ANY_NAME})(?![A-Za-z])"
UNPRINTED_NAMES = "begin end hspace vspace phantom hphantom vphantom color textcolor label"
"""The commands of UNPRINTED_ARGUMENT."""
# An argument holds no words, so a brace that is never closed, as in a text cut short, takes none with it.
UNPRINTED_ARGUMENT = (
    r"begin\{(?:array|tabular)\}(?:\[[tbc]\])?\{[lcr|@ ]{0,80}\}"
    r"|(?:begin|end|[hv]space\*?|[hv]?phantom|color|textcolor|label)\{[^{}\s]{0,40}\}"
)
# JSON doubles the backslashes. A run of them is tried from its first one only, which keeps the time linear.
COMMAND = re.compile(rf"\\(?<!\\\\)\\*+(?:{UNPRINTED_ARGUMENT}|(?P<name>{NAME}))")
ESCAPE_OF_CONTROL = {"\b": r"\b", "\f": r"\f", "\r": r"\r", "\t": r"\t"}
SWALLOWED_ESCAPE = re.compile(r"[\b\f](?=[a-z])|\t(?=imes|ext[{a-z]|heta|riangle|an\b)|\r(?=ight|floor|ceil|angle)")
"""The control character that a command's start becomes if a model writes it into JSON with a single backslash."""
SIGNS_OF_SWALLOWING = ("\frac", "\begin{", "\boxed{", "\binom", "\times", "\text{")


def has_swallowed_escapes(text: str) -> bool:
    return any(sign[0] in text and sign in text for sign in SIGNS_OF_SWALLOWING)


def restored_escape(match: re.Match[str]) -> str:
    return ESCAPE_OF_CONTROL[match[0]]


def printed(match: re.Match[str]) -> str:
    """What a match of COMMAND prints, between spaces."""
    return f" {PRINTED[match['name']]} " if match["name"] else " "
