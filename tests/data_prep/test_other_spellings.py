"""Items are found in text that is the same to a reader, and written in other characters or another order."""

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
        detector = Detector([BenchmarkItem("test", str(number), question) for number, question in enumerate(questions)])
        found = detector.scan([f"Earlier words.\n{text}" for text in texts])
        assert {text: [hit.item for hit in hits] for text, hits in found.items()} == {n: [n] for n in range(4)}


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
    assert Detector([BenchmarkItem("test", "x", question)]).scan([f"Earlier words.\n{text}"]).keys() == {0}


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
