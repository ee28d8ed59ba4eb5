import json

import pytest
import sentencepiece
import tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from data_prep.read.builtin import python_docs
from data_prep.tokenization.tokenizer import SAMPLE_TEXTS, Tokenizer, TokenizerFile, find_tokenizer, train_tokenizer
from megatron_ext.checkpoint.export_check import tokenizer_problem
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, file_digest
from tests.support.shared import DATA, needs_data
from tests.support.tokenizer_kinds import KINDS, ORDINARY, UNFLAGGED, make_tokenizer

TEXTS = [document["text"] for document in python_docs()][:20]


@pytest.fixture
def bpe(tmp_path):
    train_tokenizer(TEXTS, 400, "<|endoftext|>", tmp_path)
    return tmp_path / "tokenizer.json"


def test_ids_are_the_tokenizers_own_even_if_its_file_truncates(bpe):
    reference = tokenizers.Tokenizer.from_file(str(bpe))
    expected = [[*reference.encode(text).ids, 0] for text in (*SAMPLE_TEXTS, *TEXTS)]
    fingerprint = Tokenizer(TokenizerFile(bpe)).fingerprint
    reference.enable_truncation(5)
    reference.enable_padding(length=64)
    reference.save(str(bpe), pretty=False)
    ours = Tokenizer(TokenizerFile(bpe))
    assert (ours.encode_documents([*SAMPLE_TEXTS, *TEXTS]), ours.fingerprint) == (expected, fingerprint)


def test_bpe_dropout_is_off_in_training_and_in_exports(bpe, tmp_path):
    reference = tokenizers.Tokenizer.from_file(str(bpe))
    expected = reference.encode(TEXTS[0]).ids
    reference.model.dropout = 0.3
    reference.save(str(bpe))
    ours = Tokenizer(TokenizerFile(bpe))
    (export := tmp_path / "export").mkdir()
    ours.save(export)
    assert ours.encode_corpus(TEXTS[:1])[0][:-1].tolist() == expected and ours.revision
    assert AutoTokenizer.from_pretrained(export)(TEXTS[0])["input_ids"] == expected
    stored = json.loads(reference.to_str())
    content = digest([stored[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")])
    assert ours.fingerprint == digest([content, [], 0])


def test_special_strings_stay_text(bpe):
    tokenizer = Tokenizer(TokenizerFile(bpe))
    text = "It ends in <|endoftext|>, they say."
    (ids,) = tokenizer.encode_documents([text])
    assert (ids.count(tokenizer.eod), tokenizer.codec.decode(ids[:-1])) == (1, text)


@pytest.mark.parametrize(
    ("template", "opening"), [("$A", []), ("<s> $A", [400]), ("<s> $A <|endoftext|>", [400]), ("<|endoftext|> $A", [0])]
)
def test_each_document_is_framed_once(bpe, template, opening):
    reference = tokenizers.Tokenizer.from_file(str(bpe))
    reference.add_special_tokens(["<s>"])
    plain = reference.encode("a text").ids
    reference.post_processor = TemplateProcessing(single=template, special_tokens=[("<s>", 400), ("<|endoftext|>", 0)])
    reference.save(str(bpe))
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
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "sp.model"))
    ours = Tokenizer(TokenizerFile(tmp_path / "sp.model"))
    texts = [*SAMPLE_TEXTS, "quoting </s> here"]
    assert ours.encode_documents(texts) == reference.encode(texts, add_bos=with_bos, add_eos=True)
    (saved := tmp_path / "saved").mkdir()
    ours.save(saved)
    assert tokenizer_problem(saved) is None
    assert Tokenizer(TokenizerFile(find_tokenizer(saved))).fingerprint == ours.fingerprint


@pytest.mark.parametrize("kind", KINDS)
def test_quoted_control_tokens_stay_text_and_ordinary_added_tokens_keep_their_ids(tmp_path, kind):
    tokenizer = make_tokenizer(tmp_path, kind)
    controls = ["<unk>", "<s>", "</s>", *UNFLAGGED]
    text = "".join(f"{token} the{token}" for token in controls)
    quoting, ordinary = (ids.tolist() for ids in tokenizer.encode_corpus([text, f"the {ORDINARY}"]))
    assert quoting == tokenizer.encode_documents([text])[0]
    assert not set(quoting[1:-1]) & set(map(tokenizer.codec.token_id, controls))
    assert tokenizer.codec.decode(quoting[1:-1]).lstrip() == text
    assert ordinary[-2] == tokenizer.codec.token_id(ORDINARY)


@needs_data
def test_olmos_tokenizer():
    path = DATA / "tokenizers/dolma2.json"
    tokenizer = Tokenizer(TokenizerFile(path, "<|endoftext|>"))
    stored = tokenizers.Tokenizer.from_file(str(path))
    text = "<|extra_id_0|> <|extra_id_7|><|im_end|> |||EMAIL_ADDRESS|||"
    ids = tokenizer.encode_corpus([text])[0].tolist()
    assert [token for token in ids if token >= 100256] == [100262, 100257] and stored.decode(ids) == text
    assert tokenizer._fast_encoder and tokenizer.revision
    parts = json.loads(stored.to_str())
    content = digest([parts[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")])
    assert tokenizer.fingerprint == digest([content, [], 100257])


def test_a_tokenizer_whose_file_says_it_all_has_no_revision(bpe, tokenizer):
    assert Tokenizer(TokenizerFile(bpe)).revision == tokenizer.revision == 0


def exported(tokenizer, folder):
    folder.mkdir()
    tokenizer.save(folder)
    again = Tokenizer(TokenizerFile(find_tokenizer(folder)))
    assert (again.fingerprint, again.revision, again.size) == (
        tokenizer.fingerprint,
        tokenizer.revision,
        tokenizer.size,
    )
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_exports_give_the_ids_of_training(tmp_path, kind):
    ours = Tokenizer(TokenizerFile(make_tokenizer(tmp_path, kind).file.path, eod="<tool_call>"))
    served = exported(ours, tmp_path / "out")
    texts = [*SAMPLE_TEXTS, " the  total ", f"{ORDINARY}the {ORDINARY} one"]
    assert [[*ids, served.eos_token_id] for ids in served(texts)["input_ids"]] == ours.encode_documents(texts)
    assert served("[INST]")["input_ids"] == [*ours.opening, ours.codec.token_id("[INST]")]


def test_an_export_neither_cuts_a_prompt_nor_ends_it(bpe, tmp_path):
    reference = tokenizers.Tokenizer.from_file(str(bpe))
    reference.add_special_tokens(["<s>"])
    reference.post_processor = TemplateProcessing(single="<s> $A <s>", special_tokens=[("<s>", 400)])
    reference.enable_truncation(5)
    reference.save(str(bpe))
    ours = Tokenizer(TokenizerFile(bpe))
    assert exported(ours, tmp_path / "out")(SAMPLE_TEXTS[0])["input_ids"] == ours.encode_documents(SAMPLE_TEXTS)[0][:-1]
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).truncation is None


@pytest.mark.parametrize("kind", ["sentencepiece", "sentencepiece_nfkc", "byte_level"])
@pytest.mark.parametrize("listed_in", ["added_tokens.json", "tokenizer_config.json"])
def test_tokens_that_are_listed_beside_the_file(tmp_path, kind, listed_in):
    plain = make_tokenizer(tmp_path, kind)
    added = {token: plain.size + at for at, token in enumerate(["<|im_end|>", "Megatron", "<pad>"])}
    settings = {"eos_token": "</s>", "pad_token": "<pad>", "add_bos_token": True}
    if listed_in == "added_tokens.json":
        (tmp_path / listed_in).write_text(json.dumps(added))
    else:
        settings["added_tokens_decoder"] = {token_id: {"content": token} for token, token_id in added.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = Tokenizer(plain.file)
    assert (ours.fingerprint, ours.size) == (plain.fingerprint, plain.size + 2) and ours.revision != plain.revision
    assert kind == "byte_level" or ours.codec.content_digest() == file_digest(plain.file.path)
    ids, quoting = ours.encode_documents(["the Megatrons are", "<|im_end|><pad>"])
    assert added["Megatron"] in ids and max(quoting) < plain.size
    served = exported(ours, tmp_path / "out")
    assert served("the Megatrons are")["input_ids"] == ids[:-1]
    assert served.convert_tokens_to_ids(list(added)) == list(added.values())
    assert served.decode(ids[1:-1]) == "the Megatrons are"
    assert Tokenizer(TokenizerFile(plain.file.path, eod="<|im_end|>")).eod == added["<|im_end|>"]
