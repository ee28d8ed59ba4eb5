import html
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.text.escapes import decodings, unescaped

ENCODERS = {
    "json": lambda text: json.dumps(text)[1:-1],
    "json, with its markup escaped": lambda text: (
        json.dumps(text)[1:-1].replace("&", r"\u0026").replace("<", r"\u003c")
    ),
    "python": lambda text: text.encode("unicode_escape").decode(),
    "html": html.escape,
    "decimal entities": lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(),
    "hexadecimal entities": lambda text: "".join(c if c.isalnum() else f"&#x{ord(c):X};" for c in text),
}
TEXTS = st.text("ant1 \n\t\"'<>&é明😀", min_size=1, max_size=20).filter(lambda text: unescaped(text) == text)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(TEXTS, st.lists(st.sampled_from(list(ENCODERS)), min_size=1, max_size=3))
def test_layers_of_escapes_come_off_and_spans_lead_back(text, layers):
    def encoded(plain):
        for layer in layers:
            plain = ENCODERS[layer](plain)
        return plain

    before = encoded("é\n= ")
    after = encoded(" = <\n")
    decoded = decodings(before + encoded(text) + after)[0]
    assert decoded.text == f"é\n= {text} = <\n"
    assert decoded.original_span(4, 4 + len(text)) == (len(before), len(before + encoded(text)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<p class='a b' hidden>one<br/>two<!-- -->three</p>", " one two three "),
        (r"&lt;a href=\&quot;x\&quot;&gt;one&lt;/a&gt;", " one "),
        ("caf&eacute;&nbsp;&amp;amp;&#233", "café\xa0&é"),
        (r"half a pair \ud83d, and &#xD83D;", "half a pair \ufffd, and \ufffd"),
    ],
)
def test_tags_become_spaces_and_the_result_can_be_encoded(text, expected):
    assert unescaped(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"$2 \times \frac{\theta}{\beta} \neq \text{one} \right)$", "$2×{θ}{β}≠{one})$"),
        (r"\begin{array}{cc} \sin x \ne 0 \\ \color{red} y \to 1 \end{array}", r"\sinx≠0\\y→1"),
        ("\\end{aligned\nmore words}", "\\end{alignedmorewords}"),
        (r"if a:\n\textend(b)\n\to = 1\ne) none", "ifa:extend(b)o=1e)none"),
    ],
)
def test_latex_is_read_as_it_is_printed_and_is_told_from_escapes(text, expected):
    assert "".join(unescaped(text).split()) == expected


@pytest.mark.parametrize(
    "text",
    [
        "„Fuß“, « café\xa0», È così… a[i](x)",
        "if a<b and c>d, use vector<int> or <unk>",
        "AT&T; page?a=1&copy=2, &c. &notaword;",
        r"C:\users\xavier",
        "\\" * 200_000 + "<a " * 50_000 + "&amp" * 50_000,
    ],
    ids=lambda text: text[:20],
)
def test_what_only_looks_like_an_escape_stays(text):
    assert decodings(text) == [] and unescaped(text) is text
