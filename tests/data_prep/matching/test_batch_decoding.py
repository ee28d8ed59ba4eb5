"""The compiled ways from UTF-8 to decoded text and hashes, against the plain ones."""

import random
import sys
import unicodedata
from itertools import pairwise

import numpy as np
import pytest

from data_prep.text import characters, hashing, latex, mojibake
from data_prep.text.batch_decoding import decoded_pieces, signs_of, unescaped_texts, with_words_joined
from data_prep.text.escapes import decodings, escaped_spans, unescaped
from data_prep.text.normalize import NormalizedText, unit_list
from data_prep.text.utf8 import Utf8Texts

BACKSLASHED = r"""
    \ \ \ \\ \\\ \n \r \t \" \' \/ \ne \to \tan \nu \times \text \u \ud83d \ude00 \uD83D\\uDE00 \u00e9
    \u0026 \u003c \u005c \U0001F600 \U00110000 \U0000d800 \x \x41 \xc3 \xC3 \xa9 \xA9 \xc3\xa9 \xc0\x80
    \xe2\x82\xac \xed\xa0\x80 \xe0\x80\x80 \xf0\x9f\x98\x80 \xf4\x90\x80\x80 \xf5 \x80 \x1b \x0c \begin
    \begin{array} \begin{tabular} \end{array} \hspace \vspace* \label{ \color \phantom{x} \label* [t]
    [x] {lc|r} {l { } } * = . : ) _ 0 12 ab apple x A
"""
OTHER = """
    & &amp; &lt; &gt; &#92; &#x41 &eacute; &nope; &frac12; amp; ; # < > </ /> <p> <P <li> <lı> <İmg <img
    <wbr> <br <unk> <b/> </div> a= <!-- --> [ ] [/ tex] [math] [/math] $ $latex ]( ](http: ](../a) ](/b)
    <fim_prefix> <fim_suffix> <fim_middle> <|fim_prefix|> <｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜> Ã © Â â
    € ™ Ð Ñ ä ¸ é » \ufffd e\u0301 \u0958 \u1100 \u1161 \u212b ﬁ ½ ⅔ 字 \U00020bb7 \ud800
    \u200b \xad - │ → | [0m rac imes ext{ ight %20 %C3%A9 %2520 %5Cn % a+bc+de = =3D =C3=A9 =D0 =B0 , 。 [12] " ' f" rb'
"""
PIECES = [
    *BACKSLASHED.split(),
    *OTHER.split(),
    *[" ", " ", " ", "\n", "\t", "\b", "\f", "\r", "\x1b", "\x00", "\xa0", "\u2003", "é" * 19, "l" * 39],
    *[
        "\n1\ta\n 2 | b\n3: c",
        "\n7→a\n8 │b\n9|c",
        "\n1 a\n 2 b\n3 c",
        "\n[2024-03-01 12:00:00] a\n2024-03-01T12:00:01.5Z b",
        "1 a\n",
        "2 b\n",
        "1\ta\n2\tb",
        "2024-03-01 12:00:00 a\n",
        "'\n",
        "\\\n",
        "\n00:01,000 --> 00:02,000\n",
        "<fim_prefix>a<fim_suffix>b<fim_middle>",
    ],
]


def random_texts(pieces, count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(count)]


@pytest.mark.parametrize("pieces", [PIECES, [*BACKSLASHED.split(), " ", " ", "\u2003", "é" * 19, "l" * 39]])
def test_a_batch_is_decoded_as_each_of_its_texts_is(pieces):
    texts = random_texts(pieces, 15_000) + [f"a\\{name}{end}" for name in latex.PRINTED for end in ("", "x", " abc")]
    batch = Utf8Texts.encoded(texts)
    versions = [[decoded.text for decoded in decodings(text)] for text in texts]
    assert unescaped_texts(batch)[0].texts() == [[text, *own][-1] for text, own in zip(texts, versions, strict=True)]
    data, offsets, owners = decoded_pieces(*batch, margin=600)
    found = [[] for _ in texts]
    for owner, piece in zip(owners, Utf8Texts(data, offsets).texts(), strict=True):
        found[owner].append(piece)
    assert found == versions


def test_of_a_long_program_only_the_lines_with_escapes_are_decoded():
    rng = random.Random(0)
    lines = ["naïve = 字", "x = 1", 'print("a\\nb")']
    texts = ["\n".join(rng.choices(lines, [20, 20, 1], k=200)) for _ in range(50)]
    data, offsets, owners = decoded_pieces(*Utf8Texts.encoded(texts), margin=25)
    expected = [(n, unescaped(text[a:b])) for n, text in enumerate(texts) for a, b in escaped_spans(text, 25)]
    assert list(zip(owners, Utf8Texts(data, offsets).texts(), strict=True)) == expected


def test_ordinary_text_has_no_sign_of_needing_decoding():
    texts = ["A well-known <unk> costs $5 & more [1].\n12 men", "if a < b:\n\tx = y[0](z)", "« Café » 汉字 Привет"]
    assert not signs_of(Utf8Texts.encoded(texts)).any()


def test_every_character_that_nfc_may_change_or_join_is_a_sign():
    pairs = (unicodedata.decomposition(chr(code)).split() for code in range(0x30000))
    joining = {int(pair[1], 16) for pair in pairs if len(pair) == 2 and pair[0][0] != "<"}
    reordered = {code for code in range(sys.maxunicode) if unicodedata.combining(chr(code))}
    assert all(map(characters.may_compose, joining | reordered))
    for page, kind in characters.PLAIN_PAGES.items():
        codes = range(page * characters.PAGE_SIZE, (page + 1) * characters.PAGE_SIZE)
        assert all(characters.fold(code) == (code, kind) and not characters.may_compose(code) for code in codes)


def plain_hash(letters):
    total = sum(ord(letter) * pow(hashing.BASE, power, 2**64) for power, letter in enumerate(letters))
    return hashing.mix_bits(np.array([total % 2**64], np.uint64))[0]


def test_units_and_hashes_of_utf8_are_those_of_the_definition():
    texts = random_texts(PIECES, 500)
    padded = Utf8Texts.encoded(["skipped", *texts])
    normalized = NormalizedText.of_utf8(padded.data, padded.offsets[1:])
    hashes, offsets = normalized.gram_hashes(2)
    for index, units in enumerate(map(unit_list, texts)):
        assert normalized.canonical_text(index) == "".join(units)
        expected = [plain_hash(first + second) for first, second in pairwise(units)]
        assert hashes[offsets[index] : offsets[index + 1]].tolist() == expected
    assert normalized.codes.tolist() == list(map(ord, "\n".join(texts)))


def test_words_that_a_line_break_divides_are_joined():
    texts = ["exam-\nple", "exam- \r\n  ple", "при\xad\nмер", "well-known", "a- b", "12-\n13", "one -\ntwo", "end-\n"]
    batch = Utf8Texts.encoded(texts)
    joined, changed = with_words_joined(batch, signs_of(batch))
    assert joined.texts() == ["example", "example", "пример", *texts[3:]]
    assert changed.tolist() == [0, 1, 2]


@pytest.mark.parametrize("lost_byte", ["\ufffd", "?", ""])
@pytest.mark.parametrize("no_break_space", ["\xa0", " "])
@pytest.mark.parametrize(
    "text",
    [
        "Россия и я: сколько яблок осталось у Насти с этого дня?",
        "你知道这本书的作者是谁吗？他不在北京，名字叫张三，每天坐车去上班。",
        "これは日本語の文章ですが、あなたは読めますか。",
        "Ποιος έγραψε αυτό το βιβλίο, και πού είναι η Ρόδος;",
    ],
)
def test_text_that_lost_bytes_is_repaired_to_one_of_its_lossy_spellings(text, lost_byte, no_break_space):
    garbled = text.encode().decode("cp1252", "replace").replace("\ufffd", lost_byte).replace("\xa0", no_break_space)
    assert unit_list(unescaped(garbled)) in map(unit_list, mojibake.lossy_spellings(text))
