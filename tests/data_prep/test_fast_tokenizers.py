"""The fast tokenizing libraries against Hugging Face's."""

import json
import unicodedata
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.read import builtin
from data_prep.tokenization import fast_libraries
from data_prep.tokenization.fast_libraries import DIGITS_THEN_GPT2, Fastokens, Gigatoken, GigatokenWithDigits
from data_prep.tokenization.fast_tokenizer import FastEncoder, boundary_definition, is_settled_letter
from data_prep.tokenization.json_codec import JsonCodec, definition_of, encode_with, load
from midtrain_common.errors import MidtrainError

OLMO_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2 = DIGITS_THEN_GPT2[1]
BYTES = GPT2 | {"use_regex": False}
SPLIT = {"type": "Split", "pattern": {"Regex": OLMO_PATTERN}, "behavior": "Removed", "invert": True}
# Letters and digits of Unicode 15 to 17, marks that came after 9, and characters that fold to ASCII.
NEW = "\U00011f04\U0001e4f0\ua7cb\U00010d40\u088f\U000323b0\U00011de0\u07fd\u1ac1\u180e\u017f\u212a"
PIECES = [*" \n\t\r'sSa1ßİ²Ⅷé中ｱ😀\u0301\u0334\u200b\u00a0\x1c\x85!", *NEW, "'ll", "  ", "the ", "<|end|>", "||a||"]
TEXTS = st.lists(
    st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=60).map("".join), min_size=1, max_size=5
)


def sequence(*pre_tokenizers):
    return {"type": "Sequence", "pretokenizers": list(pre_tokenizers)}


def encoder_and_reference(definition, added=(), **options):
    reference = load(json.dumps(definition))
    reference.add_special_tokens(["<|end|>"])
    reference.add_tokens(list(added))

    def plain(texts):
        return encode_with(reference, texts)

    return FastEncoder.load(definition_of(reference), plain, **options), plain


def assert_same_ids(encoder, plain, texts):
    assert [ids.tolist() for ids in encoder.encode(texts)] == plain(texts)


@pytest.fixture(scope="module")
def trained():
    reference = tokenizers.Tokenizer(tokenizers.models.BPE())
    reference.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet)
    texts = [*(record["text"] for record in islice(builtin.python_docs(), 9)), "  1  11 中é" * 99]
    reference.train_from_iterator(texts, trainer)
    return definition_of(reference)


RULES = {
    "gpt2": (Gigatoken, {"pre_tokenizer": GPT2}),
    "gpt2 by fastokens": (Fastokens, {"pre_tokenizer": GPT2}),
    "digits apart": (Fastokens, {"pre_tokenizer": sequence(*DIGITS_THEN_GPT2)}),
    "digits as added tokens": (GigatokenWithDigits, {"pre_tokenizer": sequence(*DIGITS_THEN_GPT2)}),
    "olmo": (Gigatoken, {"pre_tokenizer": sequence(SPLIT, BYTES)}),
    "olmo with NFC": (Gigatoken, {"pre_tokenizer": sequence(SPLIT, BYTES), "normalizer": {"type": "NFC"}}),
}


@pytest.fixture(
    scope="module", params=[(rules, model) for rules in RULES for model in ("trained", "boundaries")], ids=str
)
def encoders(request, trained):
    """The vocabulary `boundaries` shows splits that a trained one has no merge across."""
    library, rules = RULES[request.param[0]]
    definition = trained if request.param[1] == "trained" else boundary_definition(GPT2)
    added = [] if library is GigatokenWithDigits else [tokenizers.AddedToken("||a||", normalized=False)]
    return encoder_and_reference(definition | rules, added, libraries=[library])


@settings(max_examples=60)
@given(texts=TEXTS)
def test_the_ids_are_the_references(encoders, texts):
    assert_same_ids(*encoders, texts)


def test_characters_that_versions_of_unicode_disagree_on(encoders):
    contexts = ["a{0}a", "1{0}1 {0}{0}", "a  {0} !{0}!", "a{0}\u0334\u0301{0}", "it'{0}a"]
    assert_same_ids(*encoders, ["the end", *(context.format(new) for new in NEW for context in contexts)])


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["olmo", "digits apart"])
def test_the_letters_that_are_not_tried_need_no_trial(rules):
    library, changes = RULES[rules]
    encoder, _ = encoder_and_reference(boundary_definition(GPT2) | changes, libraries=[library])
    letters = [letter for letter in map(chr, range(0x30000)) if is_settled_letter(letter)]
    assert len(letters) > 80_000
    assert [unicodedata.name(letter) for letter in letters if encoder.trials.splits_otherwise(letter)] == []


@pytest.mark.parametrize(
    ("changes", "added"),
    [
        ({"pre_tokenizer": sequence({"type": "Punctuation", "behavior": "Isolated"}, SPLIT, BYTES)}, []),
        ({"pre_tokenizer": sequence(SPLIT | {"behavior": "Contiguous", "invert": False}, BYTES)}, []),
        ({"pre_tokenizer": sequence(SPLIT, GPT2)}, []),
        ({"pre_tokenizer": BYTES}, []),
        ({}, [tokenizers.AddedToken("ing", single_word=True)]),
        ({}, [tokenizers.AddedToken("|>x", normalized=False)]),
        ({"normalizer": {"type": "NFC"}}, [tokenizers.AddedToken("qK", normalized=True)]),
    ],
)
def test_gigatoken_is_not_given_what_it_would_misread(trained, changes, added):
    reference = load(json.dumps(trained | changes))
    reference.add_special_tokens(["<|end|>"])
    reference.add_tokens(added)
    with pytest.raises(ValueError, match="gigatoken would"):
        Gigatoken(definition_of(reference))


def test_digits_as_added_tokens_with_every_number_and_with_bytes_that_the_vocabulary_lacks():
    definition = boundary_definition(sequence(*DIGITS_THEN_GPT2))
    # These stand for the byte 4, and for the last byte of "²".
    lacking = {"Ą", "²"}
    model = definition["model"]
    model["vocab"] = {token: token_id for token, token_id in model["vocab"].items() if lacking.isdisjoint(token)}
    model["merges"] = [pair for pair in model["merges"] if lacking.isdisjoint(pair)]
    encoder, plain = encoder_and_reference(definition, libraries=[GigatokenWithDigits])
    numbers = [each for each in map(chr, range(0x110000)) if unicodedata.category(each)[0] == "N"]
    assert_same_ids(encoder, plain, ["a\x04a 1", *(f"{each}a  {each}{each}1 !{each}" for each in numbers)])
    # Without the reference's help.
    assert [ids.tolist() for ids in encoder.library_encode(["a ½ 12Ⅷ"])] == plain(["a ½ 12Ⅷ"])


def test_a_token_may_have_two_merges():
    """As in Llama 3's vocabulary."""
    merges = [("a", "b"), ("b", "a"), ("a", "ba"), ("ab", "a"), ("c", "d"), ("d", "c"), ("cd", "c"), ("c", "dc")]
    definition = boundary_definition(GPT2)
    tokens = dict.fromkeys([*list(definition["model"]["vocab"])[:256], *map("".join, merges)])
    definition["model"] |= {"vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}
    words = [
        f"{number:b}"[1:].translate(table)
        for number in range(2, 512)
        for table in ({48: 97, 49: 98}, {48: 99, 49: 100})
    ]
    assert_same_ids(*encoder_and_reference(definition, libraries=[Gigatoken]), words)


def test_gigatoken_is_loaded_anew_when_the_process_has_grown(trained, monkeypatch):
    monkeypatch.setattr(fast_libraries, "CACHE_BYTES", 1 << 20)
    # The real size also moves with what earlier tests have left for the garbage collector.
    memory = SimpleNamespace(rss=100 << 20)
    monkeypatch.setattr(fast_libraries.psutil.Process, "memory_info", lambda _: memory)
    encode = Gigatoken(trained)
    first = encode._tokenizer
    expected = encode(["the end " * 2000])[0].tolist()
    assert encode(["the end " * 2000])[0].tolist() == expected and encode._tokenizer is first
    memory.rss += 2 << 20
    assert encode(["the end " * 2000])[0].tolist() == expected and encode._tokenizer is not first


def test_decoding_by_a_table_gives_the_references_texts(trained, tmp_path):
    reference = load(json.dumps(trained))
    reference.decoder = tokenizers.decoders.ByteLevel()
    reference.add_tokens(["  ", "é中", "Ġé"])
    reference.save(str(tmp_path / "tokenizer.json"))
    codec = JsonCodec(tmp_path / "tokenizer.json", {})
    documents = [np.arange(codec.size), *np.random.default_rng(0).integers(0, 256, (300, 9)), np.zeros(0, int)]
    assert list(codec.decode_corpus(documents)) == [reference.decode(ids.tolist()) for ids in documents]


def test_a_fast_tokenizer_that_strays_stops_the_build(trained):
    encoder, _ = encoder_and_reference(trained)
    encoder.reference = lambda texts: [[0] for _ in texts]
    with pytest.raises(MidtrainError, match=r"Set tokenizer\.fast to false"):
        encoder.encode(["some text"])
