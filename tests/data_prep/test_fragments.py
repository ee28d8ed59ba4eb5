"""Pieces of a text are encoded and measured as they stand in it."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.loader.batch import IGNORE_INDEX
from data_prep.read.documents import Document
from data_prep.steps.tokens import prompt_tokens, tokenized
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from evals.measures.loss import MeanLoss
from evals.measures.probes import ProbeSet
from evals.measures.texts import Texts
from recipes.schema.evals import Probes
from recipes.schema.steps.transforms import Fim
from tests.data_prep.applying import apply_step
from tests.support.tokenizer_kinds import KINDS, LOSSLESS, SENTINELS, make_tokenizer

AWKWARD = [*" \n\t中😀a1", "the", " the", "    ", " " * 30, "e\u0301", "ﬁ", "</s>", "<|fim_middle|>"]
TEXTS = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=20).map("".join).filter(str.strip)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    return {kind: make_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def reassembled(ids, sentinels):
    starts = sorted(ids.index(sentinel) for sentinel in sentinels)
    pieces = {ids[start]: ids[start + 1 : end] for start, end in zip(starts, [*starts[1:], -1], strict=True)}
    return [token for sentinel in sentinels for token in pieces[sentinel]]


@pytest.mark.parametrize("kind", KINDS)
@given(text=TEXTS)
def test_fim_reassembles_to_the_text(kinds, kind, text):
    tokenizer = kinds[kind]
    codec = tokenizer.codec
    sentinels = [tokenizer.codec.token_id(token) for token in SENTINELS]
    (document,) = apply_step([Document("a", "here", text, {})], Fim(share=1.0), tokenizer)
    ids = document.tokens.tolist()
    assert [ids.count(token) for token in (*sentinels, tokenizer.eod)] == [1, 1, 1, 1]
    expected = text if kind in LOSSLESS else codec.decode(codec.encode([text])[0])
    assert codec.decode(reassembled(ids, sentinels)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_fim_cuts_all_over_a_text(kinds, kind):
    documents = [Document("a", "here", f"{n} the total of one more " * 4, {}) for n in range(40)]
    middle = kinds[kind].codec.token_id("<|fim_middle|>")
    results = [document.tokens.tolist() for document in apply_step(documents, Fim(share=1.0), kinds[kind])]
    assert 0.2 < np.mean([1 - ids.index(middle) / len(ids) for ids in results]) < 0.45


def test_sentinels_that_look_like_words_stay_text_too(tmp_path):
    make_tokenizer(tmp_path, "byte_level")
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace("<|fim_middle|>", "MIDDLE"))
    tokenizer = Tokenizer(TokenizerFile(path))
    config = Fim(tokens=(SENTINELS[0], "MIDDLE", SENTINELS[2]))
    documents = [Document("a", "here", f"{n} MIDDLE MIDDLE MIDDLE", {}) for n in range(20)]
    results = tokenized(apply_step(documents, config, tokenizer), tokenizer)
    assert {document.tokens.tolist().count(tokenizer.codec.token_id("MIDDLE")) for document in results} == {0, 1}


def measure(tokenizer, prompt, answer, length=1000):
    document = Document("a", "here", prompt + answer, {"prompt": prompt})
    ids = np.array(tokenizer.encode_documents([document.text])[0])
    return MeanLoss(Texts([ids], [prompt_tokens(document, ids, "{prompt}", tokenizer)]), length, tokenizer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("prompt", "answer"), [("", "the 中文 total"), ("the answer:", " the 😀"), ("one\n\n", "B")])
def test_bits_per_byte_counts_the_bytes_of_the_answer(kinds, kind, prompt, answer):
    loss = measure(kinds[kind], prompt, answer)
    rows = loss.rows()
    summary = loss.summarize(rows, [np.array([row.labels != IGNORE_INDEX]) * math.log(2) for row in rows])
    assert summary["bits_per_byte"] == pytest.approx(summary["tokens"] / len(answer.encode()))


@pytest.mark.parametrize("kind", ["byte_level", "prepend", "sentencepiece"])
def test_a_window_that_starts_inside_a_character_loses_one_byte(kinds, kind):
    loss = measure(kinds[kind], "", "中" * 40, length=7)
    windows = math.ceil((len(loss.texts.documents[0]) - 1) / 7)
    assert loss.scored_bytes == 120 - (windows - 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_probe_has_the_tokens_of_its_whole_text(kinds, kind):
    tokenizer = kinds[kind]
    settings = Probes(lengths=[700], samples=1, depths=[0.5])
    probes = ProbeSet(settings, tokenizer)
    for row in probes.rows():
        ids = row.tokens[1 : row.cu_seqlens[1]].tolist()
        text = tokenizer.codec.decode(ids)
        assert tokenizer.codec.encode([text])[0] == ids and len(ids) > 650
        assert "\n " not in text and ("\nQuestion" in text or kind == "sentencepiece_nfkc")
    assert ("encoded" in probes.key) == (kind not in ("byte_level", "sentencepiece_nfkc"))
