"""Items are found in text that is the same to a reader, and written in other characters or another order."""

import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.decontamination.detector import Detector
from data_prep.decontamination.items import BenchmarkItem
from data_prep.text.characters import fold_case
from data_prep.text.escapes import unescaped
from data_prep.text.normalize import unit_list

FIM_LAYOUTS = [
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>{middle}",
    "<|fim_suffix|>{suffix}<|fim_prefix|>{prefix}<|fim_middle|>{middle}",
    "<fim_prefix><fim_suffix>{suffix}<fim_middle>{prefix}{middle}",
    "<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>{middle}",
]
QUESTIONS = [
    "대한민국의 수도인 서울에는 얼마나 많은 사람이 살고 있으며 그 이유는 무엇인가",
    "ガラスのコップがテーブルからおちたのはなぜですか",
    "أين أقام الأمير أحمد بعد أن أنهى دراسته في إسبانيا",
    "Find the first five coefficients of the flattened infinite series",
]
SPELLINGS = {
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "ligatures": lambda text: text.replace("fi", "ﬁ").replace("fl", "ﬂ"),
    "bytes literal": lambda text: repr(text.encode()),
    "fim": lambda text: FIM_LAYOUTS[0].format(prefix=text[:9], middle=text[9:18], suffix=text[18:]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_item_is_found_whichever_side_spells_it_otherwise(spelling):
    respelled = list(map(SPELLINGS[spelling], QUESTIONS))
    directions = [(QUESTIONS, respelled)]
    if spelling != "bytes literal":
        directions.append((respelled, QUESTIONS))
    for questions, texts in directions:
        detector = Detector.of(
            [BenchmarkItem("test", str(number), question) for number, question in enumerate(questions)]
        )
        found = detector.scan([f"Earlier words.\n{text}" for text in texts])
        assert {text: [hit.item for hit in hits] for text, hits in found.items()} == {n: [n] for n in range(4)}


def read_as(encoding, text):
    return "".join(bytes([byte]).decode(encoding, "ignore") or chr(byte) for byte in text.encode())


GARBLINGS = {
    "latin-1": lambda text: read_as("latin-1", text),
    "cp1252": lambda text: read_as("cp1252", text),
    "twice": lambda text: read_as("cp1252", read_as("cp1252", text)),
    "in json": lambda text: json.dumps(read_as("latin-1", text)),
}


@pytest.mark.parametrize("garbling", GARBLINGS)
def test_an_item_is_found_in_mojibake(garbling):
    questions = [*QUESTIONS[:3], TURKISH, "Why didn’t Ann’s brother buy the “blue” kite?"]
    detector = Detector.of([BenchmarkItem("test", str(number), question) for number, question in enumerate(questions)])
    found = detector.scan([GARBLINGS[garbling](question) for question in questions])
    assert {text: [hit.item for hit in hits] for text, hits in found.items()} == {n: [n] for n in range(5)}


FORMULAS = [
    r"Find the least $x \ge \frac{\pi}{2}$ with $\sin(x) \cdot 3 \ne \frac{1}{4}$.",
    r"Find the least \(x \geq \dfrac{\pi}{2}\) with \(\sin\left(x\right) \times 3 \quad\neq \tfrac14\).",
    "Find the least x ≥ π/2 with sin(x) · 3 ≠ 1/4.",
    r"Find the least [tex]x \ge {\pi \over 2}[/tex] with [tex]\displaystyle \sin(x) \cdot 3 \ne 1/4[/tex].",
    r"Find the least $latex x \ge \frac{\pi}{2}$ with $latex \sin(x) \cdot 3 \ne \frac{1}{4}$.",
    "Find the [least](https://example.org/Least_(order)) x ≥ π/2 with [sin](/wiki/Sine)(x) · 3 ≠ 1/4.",
]


@pytest.mark.parametrize("question", FORMULAS)
def test_an_item_is_found_however_its_formulas_and_links_are_written(question):
    texts = [f"{'Earlier words. ' * 100}\n{text}" for text in (*FORMULAS, *map(json.dumps, FORMULAS))]
    assert len(Detector.of([BenchmarkItem("test", "x", question)]).scan(texts)) == len(texts)


@pytest.mark.parametrize(
    ("written", "damaged"),
    [
        (r"\frac{1}{2} \times \left(\tan x\right)", "\frac{1}{2} \times \\left(\tan x\right)"),
        ("voilà\xa0tout", "voilÃ Â tout"),
        (r"\tan x", "tan x"),
    ],
)
def test_what_a_parser_did_to_a_text_is_undone(written, damaged):
    assert unit_list(unescaped(damaged)) == unit_list(unescaped(written))


def test_a_formula_of_few_words_is_found_by_its_symbols():
    detector = Detector.of([BenchmarkItem("test", "x", r"Find $\frac{1}{2}+\left(\frac{3}{4}\right)^3$.")])
    texts = [r"Find $\dfrac{1}{2} + (\dfrac{3}{4})^3$.", r"Find $\dfrac{1}{2} - (\dfrac{3}{4})^3$.", "Find 12,343."]
    assert detector.scan(texts).keys() == {0}


TURKISH = "Işıl kırmızı ışığın altında kaç dakika bekledi ve İzmir için hangi bileti aldı"
TURKISH_CAPITALS = TURKISH.replace("i", "İ").upper()
GERMAN = "Wie groß ist die Straße, die außen um den weißen Fluß führt"


@pytest.mark.parametrize(
    ("question", "text"),
    [
        (TURKISH, TURKISH_CAPITALS),
        (TURKISH_CAPITALS, TURKISH),
        (TURKISH, TURKISH.upper()),
        (TURKISH, TURKISH_CAPITALS.lower()),
        (GERMAN, GERMAN.upper()),
        (GERMAN, GERMAN.replace("ß", "ss")),
    ],
)
def test_an_item_is_found_in_another_case_by_any_languages_rules(question, text):
    assert Detector.of([BenchmarkItem("test", "x", question)]).scan([f"Earlier words.\n{text}"]).keys() == {0}


def test_every_letter_is_compared_as_its_capital_and_its_small_letter():
    letters = [letter for letter in map(chr, range(0x20000)) if letter.upper() != letter.lower()]
    assert len(letters) > 2500
    for letter in letters:
        for other_case in (letter.upper(), letter.lower()):
            assert fold_case(other_case) == fold_case(letter), letter
            assert len(other_case) > 1 or unit_list(other_case) == unit_list(letter), letter


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text("ab <|\n明", max_size=8), min_size=6, max_size=6), st.sampled_from(FIM_LAYOUTS))
def test_the_fim_pieces_of_each_file_are_put_in_order(pieces, layout):
    files = [
        layout.format(prefix=prefix, middle=middle, suffix=suffix)
        for prefix, middle, suffix in (pieces[:3], pieces[3:])
    ]
    assert unescaped("".join(files)) == "".join(pieces)


def test_sentinels_that_are_only_quoted_stay():
    text = "Use <|fim_prefix|> once: <|fim_prefix|> a <|fim_suffix|> b"
    assert unescaped(text) == text
