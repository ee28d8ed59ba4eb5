"""Which added tokens are control tokens by their spelling alone."""

import pytest
import tokenizers

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, train_tokenizer

CONTROLS = ["◁think▷", "\u3008|EOS|\u3009", "<|1.00|>", "<think>\n", "]~b]", "[e~[", "]<]image[>[", "/nothink"]
ORDINARY = ["    ", "\n\n", "</b>", "[i]", "[]", "][", "<=>", "<<", "\u3008春晓\u3009", "/usr", "think", "[12]"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer(["a b"], 257, "<|endoftext|>", folder)
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.add_tokens([*CONTROLS, *ORDINARY])
    stored.save(str(folder / "tokenizer.json"))
    return Tokenizer(TokenizerFile(folder / "tokenizer.json"))


@pytest.mark.parametrize("token", [*CONTROLS, *ORDINARY])
def test_only_an_ordinary_token_gives_its_id(tokenizer, token):
    (ids,) = tokenizer.encode_corpus([f"a{token}b"])
    assert (tokenizer.codec.token_id(token) in ids) == (token in ORDINARY)
    assert tokenizer.codec.decode(ids[:-1].tolist()) == f"a{token}b"
