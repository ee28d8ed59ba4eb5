import gzip
import json
import random
from itertools import islice

import numpy as np
import pytest
import sentencepiece

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, train_tokenizer
from evals.measures.loss import MeanLoss
from evals.measures.texts import Texts
from evals.measures.word_order import WordSplitter, is_salad, with_words_shuffled
from evals.suite import CapabilityMeasures
from recipes.schema.evals import Capability
from tests.support.corpus import build, build_from, write_jsonl
from tests.support.shared import DATA, needs_data

STORY = "Natalia sold 48 clips in April, and half as many in May.\nSo she sold 48+24 = 72 clips.\n\n    #### 72"


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """It has seen no Chinese, so it spells that in bytes."""
    train_tokenizer([STORY], 300, "<|endoftext|>", folder := tmp_path_factory.mktemp("bpe"))
    return Tokenizer(TokenizerFile(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    path = tmp_path_factory.mktemp("pieces") / "tokenizer.model"
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(STORY.splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    path.with_name("tokenizer_config.json").write_text('{"add_bos_token": true}')
    return Tokenizer(TokenizerFile(path))


@pytest.mark.parametrize("kind", ["bpe", "pieces"])
def test_shuffling_moves_whole_words_within_their_line_and_leaves_the_prompt(kind, request):
    tokenizer = request.getfixturevalue(kind)
    prompt, document = map(np.array, tokenizer.encode_documents(["Natalia sold 48 clips", STORY]))
    (moved,) = with_words_shuffled(Texts([document], [len(prompt) - 1]), tokenizer).documents
    assert sorted(moved) == sorted(document) and moved[-1] == tokenizer.eod
    text = tokenizer.codec.decode(moved[len(tokenizer.opening) : -1].tolist())
    assert text.startswith("Natalia sold 48 clips in ") and text.endswith("\n\n    #### 72")
    for before, after in zip(STORY.splitlines()[:2], text.splitlines(), strict=False):
        assert before != after and sorted(before.split()) == sorted(after.split())


@pytest.mark.parametrize("kind", ["bpe", "pieces"])
def test_a_character_is_a_word_where_a_script_has_no_spaces(kind, request):
    tokenizer = request.getfixturevalue(kind)
    (line,) = WordSplitter(tokenizer).lines(tokenizer.codec.encode(["in 学而时习 naïve"])[0])
    assert [tokenizer.codec.decode(word).strip() for word in line] == ["in", *"学而时习", "naïve"]


def test_short_answers_are_contrasted_with_their_prompts(tokenizer):
    def contrasts(prompt):
        texts = Texts([np.array([*range(100, 120), tokenizer.eod])] * 4, [prompt] * 4)
        return CapabilityMeasures(Capability(loss="web"), {"web": MeanLoss(texts, 32, tokenizer)}).contrasts(())

    assert [[one.texts.prompts[0] for one in pair] for pair in contrasts(prompt=5)] == [[5, 5]]
    assert [[one.texts.prompts[0] for one in pair] for pair in contrasts(prompt=18)] == [[0, 0]]


def tossed(items, rng):
    return rng.sample(items, len(items))


def test_a_source_is_salad_only_if_its_sample_shows_it(tokenizer, tmp_path):
    rng = random.Random(0)
    # Sums such as "17 + 4 = 21". Shuffling makes their pairs of words less varied, and those of prose more.
    sums = [[(a := rng.randrange(400)), 900, (b := rng.randrange(400)), 901, a + b] for _ in range(1500)]
    salad = [[rng.randrange(30) for _ in range(40)] for _ in range(100)]
    sources = {
        "sums": (sums, False),
        "salad": (salad, True),
        "salad with copies": (salad[:30] * 10, True),
        "too little to tell": (salad[:2], False),
    }
    for name, (documents, expected) in sources.items():
        assert is_salad(build_from(tmp_path / name, tokenizer, documents), tokenizer) == expected, name


@needs_data
@pytest.mark.parametrize(
    ("file", "template", "count"),
    [("benchmarks/gsm8k_train", "{question}\n{answer}", 120), ("corpus/textbook_d2l_zh", "{text}", 3)],
)
def test_real_text_is_no_salad_until_its_words_or_characters_are_shuffled(file, template, count, bpe, tmp_path):
    with gzip.open(DATA / f"{file}.jsonl.gz", "rt", encoding="utf-8") as lines:
        texts = [template.format(**json.loads(line)) for line in islice(lines, count)]
    rng = random.Random(0)
    salads = {"characters": ["".join(tossed(list(text), rng)) for text in texts]}
    if "gsm8k" in file:
        salads["words"] = [" ".join(tossed(text.split(), rng)) for text in texts]
        salads["one word a line"] = ["\n".join(tossed(text.split(), rng)) for text in texts]
        salads["tokens"] = [bpe.codec.decode(tossed(ids, rng)) for ids in bpe.codec.encode(texts)]
        salads["words of each line"] = [
            "\n".join(" ".join(tossed(line.split(), rng)) for line in text.splitlines()) for text in texts
        ]
    for name, own in ({"real": texts} | salads).items():
        path = write_jsonl(tmp_path / name / "in.jsonl", [{"text": text} for text in own])
        assert is_salad(build(tmp_path / name / "data", bpe, files=str(path)), bpe) == (name != "real"), name
