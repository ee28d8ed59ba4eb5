import numpy as np
import pytest
import sentencepiece

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, train_tokenizer
from evals.measures.loss import MeanLoss
from evals.measures.texts import Texts
from evals.measures.word_order import WordSplitter, with_words_shuffled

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
    def scored_from(prompt_length):
        texts = Texts([np.array([*range(100, 120), tokenizer.eod])] * 4, [prompt_length] * 4)
        return [loss.texts.prompts[0] for loss in MeanLoss(texts, 32, tokenizer).word_order_contrast]

    assert scored_from(prompt_length=5) == [5, 5]
    assert scored_from(prompt_length=18) == [0, 0]
