"""Bits per byte divides by the bytes of the scored text as it was written, whatever the tokenizer makes of it."""

import math

import numpy as np
import pytest
import sentencepiece
import tokenizers

from data_prep.loader.batch import IGNORE_INDEX
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from evals.measures.base import score_measures
from evals.measures.loss import MeanLoss
from evals.measures.texts import Texts
from recipes.schema.measures import LossSet
from tests.support.corpus import write_jsonl
from tests.support.tokenizer_kinds import KINDS, ORDINARY, make_tokenizer


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    return {kind: make_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def loss_on(folder, tokenizer, prompt, text):
    path = write_jsonl(folder / "set.jsonl", [{"prompt": prompt, "text": text}])
    loss_set = LossSet(files=str(path), prompt="{prompt}" if prompt else None)
    return MeanLoss(Texts.read(loss_set, None, tokenizer), 1000, tokenizer)


def bytes_divided_by(measure):
    """Under a model that spends one bit on each token."""
    (result,) = score_measures(
        [measure], lambda rows: [np.array([row.labels != IGNORE_INDEX]) * math.log(2) for row in rows]
    )
    return result["tokens"] / result["bits_per_byte"]


def ids_from_the_library(path, text):
    if path.suffix == ".model":
        return sentencepiece.SentencePieceProcessor(model_file=str(path)).encode(text)
    return tokenizers.Tokenizer.from_file(str(path)).encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("", " the total"),
        ("", "    return width"),
        ("", " 中文"),
        ("the answer:", " the total"),
        ("the answer:", "    the   total "),
        (" the answer:", " the total"),
        ("the  ﬁrst  answer:", " B"),
        ("the answer:", " ﬁne e\u0301"),
        ("the answer:", f" {ORDINARY}the{ORDINARY} total"),
    ],
)
def test_a_continuation_has_the_ids_of_the_whole_text_and_its_own_bytes(kinds, tmp_path, kind, prompt, text):
    tokenizer = kinds[kind]
    measure = loss_on(tmp_path, tokenizer, prompt, text)
    (row,) = measure.rows()
    whole_ids = ids_from_the_library(tokenizer.file.path, prompt + text)
    prompt_ids = ids_from_the_library(tokenizer.file.path, prompt)
    assert row.labels[row.labels != IGNORE_INDEX].tolist() == [*whole_ids[len(prompt_ids) :], tokenizer.eod]
    assert bytes_divided_by(measure) == pytest.approx(len(text.encode()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompts_last_space_counts_where_it_is_part_of_a_scored_token(kinds, tmp_path, kind):
    """lm-eval too moves the space at the end of a context to the continuation."""
    assert bytes_divided_by(loss_on(tmp_path, kinds[kind], "one more is ", "the")) == pytest.approx(len(" the"))


@pytest.mark.parametrize("text", ["the the", " the the"])
def test_without_a_bos_the_first_token_and_its_space_are_not_counted(kinds, tmp_path, text):
    without_bos = tokenizers.Tokenizer.from_file(str(kinds["metaspace"].file.path))
    without_bos.post_processor = tokenizers.processors.TemplateProcessing(single="$A")
    without_bos.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(TokenizerFile(tmp_path / "tokenizer.json", "</s>"))
    assert bytes_divided_by(loss_on(tmp_path, tokenizer, "", text)) == pytest.approx(len(" the"))
