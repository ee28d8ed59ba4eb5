"""A tagged corpus: word wN is token N, and each document opens with its source and its number."""

import json
import random

import numpy as np
import tokenizers

from data_prep.build.source import SourceBuild
from data_prep.shards.dataset import TokenizedDataset
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from recipes.schema.sources import DataConfig, Source

WORDS = 1000
EOD = 1001
FIRST_TAG = 900


def write_word_tokenizer(folder, words=WORDS):
    vocab = {f"w{n}": n for n in range(words)}
    specials = ["<|unk|>", "<|endoftext|>", "<|pad|>"]
    vocab |= {token: words + n for n, token in enumerate(specials)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="<|unk|>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(specials)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(TokenizerFile(folder / "tokenizer.json"))


def tagged_documents(source, count, longest=60):
    """Lists of ids, without the end-of-document token."""
    rng = random.Random(source)
    return [
        [FIRST_TAG + source, n // 100, n % 100, *(rng.randrange(100, 160) for _ in range(rng.randrange(longest)))]
        for n in range(count)
    ]


def words(ids):
    return " ".join(f"w{n}" for n in ids)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_documents(path, documents, first=0):
    return write_jsonl(path, [{"id": f"doc{first + n}", "text": words(ids)} for n, ids in enumerate(documents)])


def build(folder, tokenizer, holdout=0, **source):
    return TokenizedDataset(SourceBuild(folder, Source(**source), tokenizer, DataConfig(holdout_tokens=holdout)).run())


def build_from(folder, tokenizer, documents, holdout=0):
    return build(folder / "data", tokenizer, holdout, files=str(write_documents(folder / "in.jsonl", documents)))


def training_documents(corpus):
    documents = corpus.documents_in(np.arange(len(corpus.block_tokens)))
    return [corpus.read(*row).tolist() for row in zip(documents.number, documents.start, documents.length, strict=True)]
