import json

import pytest
import sentencepiece
import tokenizers
from tokenizers.processors import TemplateProcessing

from data_prep.builtin import python_docs
from data_prep.tokenizer import PROBES, Tokenizer, TokenizerFile, train_tokenizer
from megatron_ext.formats.export_check import tokenizer_problem
from recipes.errors import MidtrainError

TEXTS = [document["text"] for document in python_docs()][:20]


@pytest.fixture
def bpe(tmp_path):
    train_tokenizer(TEXTS, 400, "<|endoftext|>", tmp_path)
    return tmp_path / "tokenizer.json"


def test_ids_are_the_tokenizers_own_even_if_its_file_truncates(bpe):
    own = tokenizers.Tokenizer.from_file(str(bpe))
    expected = [[*own.encode(text).ids, 0] for text in (*PROBES, *TEXTS)]
    fingerprint = Tokenizer(TokenizerFile(bpe)).fingerprint
    own.enable_truncation(5)
    own.enable_padding(length=64)
    own.save(str(bpe), pretty=False)
    ours = Tokenizer(TokenizerFile(bpe))
    assert (ours.encode_documents([*PROBES, *TEXTS]), ours.fingerprint) == (expected, fingerprint)


def test_special_strings_stay_text(bpe):
    tokenizer, text = Tokenizer(TokenizerFile(bpe)), "It ends in <|endoftext|>, they say."
    (ids,) = tokenizer.encode_documents([text])
    assert (ids.count(tokenizer.eod), tokenizer.codec.decode(ids[:-1])) == (1, text)


@pytest.mark.parametrize(
    ("template", "opening"), [("$A", []), ("<s> $A", [400]), ("<s> $A <|endoftext|>", [400]), ("<|endoftext|> $A", [0])]
)
def test_each_document_is_framed_once(bpe, template, opening):
    own = tokenizers.Tokenizer.from_file(str(bpe))
    own.add_special_tokens(["<s>"])
    plain = own.encode("a text").ids
    own.post_processor = TemplateProcessing(single=template, special_tokens=[("<s>", 400), ("<|endoftext|>", 0)])
    own.save(str(bpe))
    assert Tokenizer(TokenizerFile(bpe)).encode_documents(["a text"]) == [[*opening, *plain, 0]]


def test_the_end_of_document_token_is_never_guessed(bpe):
    with pytest.raises(MidtrainError, match="'</s>' is not in"):
        Tokenizer(TokenizerFile(bpe, eod="</s>"))
    bpe.with_name("tokenizer_config.json").unlink()
    with pytest.raises(MidtrainError, match="which token ends a document"):
        Tokenizer(TokenizerFile(bpe))
    assert Tokenizer(TokenizerFile(bpe, model_eod=0)).eod_token == "<|endoftext|>"


@pytest.mark.parametrize("with_bos", [False, True])
def test_sentencepiece(tmp_path, with_bos):
    lines = (line for text in TEXTS for line in text.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "sp", vocab_size=600, byte_fallback=True, minloglevel=2
    )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": with_bos}))
    own, ours = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / "sp.model")),
        Tokenizer(TokenizerFile(tmp_path / "sp.model")),
    )
    texts = [*PROBES, "quoting </s> here"]
    assert ours.encode_documents(texts) == own.encode(texts, add_bos=with_bos, add_eos=True)
    (saved := tmp_path / "saved").mkdir()
    ours.save(saved)
    assert tokenizer_problem(saved) is None
    assert Tokenizer(TokenizerFile(saved / "tokenizer.model")).fingerprint == ours.fingerprint
