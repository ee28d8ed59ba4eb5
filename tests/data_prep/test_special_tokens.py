"""Sources whose text holds control tokens, infills in every form, and redacted documents."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

from data_prep.build.source import SourceBuild
from data_prep.read.documents import Document
from data_prep.shards.dataset import TokenizedDataset
from data_prep.text.escapes import unescaped
from data_prep.tokenization.fim_order import BETWEEN_READINGS, TextOrderDecoder, in_text_order
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from midtrain_common.errors import MidtrainError
from recipes.schema.sources import DataConfig, Source
from recipes.schema.steps.transforms import MaskPrivate
from tests.data_prep.applying import apply_step
from tests.support.corpus import build, training_documents, write_jsonl
from tests.support.shared import DATA, needs_data
from tests.support.tokenizer_kinds import KINDS, ORDINARY, SENTINELS, make_tokenizer

PREFIX, MIDDLE, SUFFIX = SENTINELS
MARKED = [
    f"{PREFIX}the total {SUFFIX} and one\n{MIDDLE}of 数",
    f"the {SUFFIX}{PREFIX}  the answer{MIDDLE}",
    f"{SUFFIX}{MIDDLE}the <|fim_prefix| {ORDINARY}",
]
SPARE = ["<|extra_id_1|>", "<|extra_id_2|>", "<|extra_id_3|>", "<|extra_id_4|>"]
OTHER_TOKENS = [
    *("<PRE>", "<SUF>", "<MID>", "<EOT>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "[PREFIX]", "[SUFFIX]"),
    *("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", "<file_sep>", "<filename>", "<|mask:0|>", "<|mask:1|>"),
    *("<|system|>", "<|user|>", "<|assistant|>", *SPARE),
]


@pytest.fixture(scope="module")
def byte_tokenizer(tmp_path_factory):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *SENTINELS, *OTHER_TOKENS])
    tokenizer.save(str(path := tmp_path_factory.mktemp("bytes") / "tokenizer.json"))
    return Tokenizer(TokenizerFile(path, "<|endoftext|>", fast=False))


def naming(tokenizer, tokens):
    return Tokenizer(replace(tokenizer.file, special_tokens=tuple(tokens)))


def source_of(folder, texts):
    return str(write_jsonl(folder / "a.jsonl", [{"text": text} for text in texts]))


def rearranged(text, rng, sentinels=SENTINELS):
    """As dolma's fill-in-middle tool does it."""
    start, end = sorted(rng.sample(range(1, len(text) - 1), 2))
    context = [sentinels[0] + text[:start], sentinels[2] + text[end:]]
    return "".join([*context[:: rng.choice([1, -1])], sentinels[1], text[start:end]])


def prose(count, rng):
    return [" ".join("".join(rng.choices("abcdefgé", k=5)) for _ in range(30)) for _ in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_named_tokens_get_the_ids_that_the_export_gives(tmp_path, kind):
    plain = make_tokenizer(tmp_path / "tokenizer", kind)
    (tmp_path / "export").mkdir()
    plain.save(tmp_path / "export")
    served = tokenizers.Tokenizer.from_file(str(tmp_path / "export/tokenizer.json"))
    named = naming(plain, SENTINELS)
    assert [ids[:-1].tolist() for ids in named.encode_corpus(MARKED)] == [served.encode(text).ids for text in MARKED]
    quoting = ["the <tool_call> [INST] </s> <s> total"]
    assert named.encode_documents(quoting) == plain.encode_documents(quoting)


@needs_data
def test_dolma2s_markers_are_one_token_each(tmp_path):
    path = DATA / "tokenizers/dolma2.json"
    tokenizer = Tokenizer(TokenizerFile(path, "<|endoftext|>"))
    texts = [*MARKED, f"{PREFIX}x = '<|im_start|>'{SUFFIX}\n{MIDDLE} + 1"]
    dataset = build(tmp_path / "data", tokenizer, files=source_of(tmp_path, texts), special_tokens=SENTINELS)
    reference = tokenizers.Tokenizer.from_file(str(path))
    *marked, quoting = training_documents(dataset)
    assert marked == [[*reference.encode(text).ids, 100257] for text in MARKED]
    assert [token for token in quoting if token > 100255] == [100258, 100260, 100259, 100257]


@pytest.mark.parametrize(
    ("token", "message"),
    [("<|fim_prefx|>", r"not in the tokenizer. Did you mean '<\|fim_prefix"), (ORDINARY, "no control token")],
)
def test_only_control_tokens_can_be_named(tmp_path, token, message):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", "byte_level")
    with pytest.raises(MidtrainError, match=message):
        build(tmp_path / "data", tokenizer, files=source_of(tmp_path, ["the"]), special_tokens=token)


@pytest.mark.parametrize(("header", "every"), [("", 40), ("# a.py\n", 4)])
def test_a_source_of_infills_must_say_what_its_markers_are(tmp_path, byte_tokenizer, header, every):
    rng = random.Random(0)
    texts = [text if n % every else header + rearranged(text, rng) for n, text in enumerate(prose(80, rng))]
    files = source_of(tmp_path, texts)
    with pytest.raises(MidtrainError, match=f"{80 // every} of its 80 documents") as refusal:
        build(tmp_path / "data", byte_tokenizer, files=files)
    assert f"special_tokens: {json.dumps(sorted(SENTINELS))}" in str(refusal.value)
    parts = set((tmp_path / "data/parts/receipts").iterdir())
    as_text = build(tmp_path / "data", byte_tokenizer, files=files, special_tokens=[])
    assert list(map(len, training_documents(as_text))) == [len(text.encode()) + 1 for text in texts]
    assert set((tmp_path / "data/parts/receipts").iterdir()) == parts
    named = build(tmp_path / "data", byte_tokenizer, files=files, special_tokens=SENTINELS)
    assert as_text.tokens - named.tokens == 80 // every * (len("".join(SENTINELS)) - 3)


def test_code_that_quotes_the_markers_is_not_refused(tmp_path, byte_tokenizer):
    quoting = [
        f"SENTINELS = {SENTINELS}",
        f'prompt = f"{PREFIX}{{before}}{SUFFIX}{{after}}{MIDDLE}"\nrun(prompt)',
        f"{PREFIX}{{before}}{SUFFIX}{{after}}{MIDDLE}\n",
        f"# Infilling\n\n{PREFIX}def f():{SUFFIX}\n{MIDDLE} pass",
    ]
    texts = quoting * 3 + prose(20, random.Random(0))
    assert build(tmp_path / "data", byte_tokenizer, files=source_of(tmp_path, texts)).manifest.documents_kept == 32


@pytest.mark.parametrize(
    ("stored", "original"),
    [
        ("{P}a{S}c{M}b", "abc"),
        ("{S}c{P}a{M}b", "abc"),
        ("{P}{S}c{M}ab", "abc"),
        ("head {P}a{S}c{M}b{S}f{P}d{M}e", "head abcdef"),
        ("{P}a{S}c{M}b<file_sep>plain<file_sep>{S}f{P}d{M}e", "abc<file_sep>plain<file_sep>def"),
        ("{P}a{S}c{M}b<|file_sep|>plain<|file_sep|>{S}f{P}d{M}e", "abc<|file_sep|>plain<|file_sep|>def"),
        ("{P}<filename>a{S}d{M}b<filename>c", "<filename>ab<filename>cd"),
        ("<PRE>a<SUF>c<MID>b<EOT>", "abc<EOT>"),
        ("<｜fim▁begin｜>a<｜fim▁hole｜>c<｜fim▁end｜>b", "abc"),
        ("<|code_suffix|>c<|code_prefix|>a<|code_middle|>b", "abc"),
        ("[SUFFIX]c[PREFIX]ab", "abc"),
        ("a<|mask:0|>c<|mask:1|>e<|mask:0|>b<|mask:1|>d", "abcde"),
        ("x{M}y{P}a{S}c{M}b", "x{M}yabc"),
        ("{P}a{M}b{S}c", "{P}a{M}b{S}c"),
        ("<|system|>a<|user|>b<|assistant|>c", "<|system|>a<|user|>b<|assistant|>c"),
    ],
)
def test_infills_are_put_back_in_order_in_text_and_in_tokens(byte_tokenizer, stored, original):
    stored, original = (text.format(P=PREFIX, M=MIDDLE, S=SUFFIX) for text in (stored, original))
    assert in_text_order(stored, (*SENTINELS, *OTHER_TOKENS)) == original
    ids = tokenizers.Tokenizer.from_file(str(byte_tokenizer.file.path)).encode(stored).ids
    assert TextOrderDecoder(byte_tokenizer).decode(np.array([*ids, byte_tokenizer.eod])) == original


@pytest.mark.parametrize("layout", ["{0}", "{3}{0}{3}{1}", "{0}{3}{1}{3}", "{0}{3}{2}{3}{1}"])
def test_spare_tokens_as_sentinels_give_every_reading(layout):
    rng = random.Random(0)
    for _ in range(10):
        first, second, plain = prose(3, rng)
        stored = layout.format(rearranged(first, rng, SPARE), rearranged(second, rng, SPARE), plain, SPARE[3])
        readings = in_text_order(stored, tuple(SPARE)).split(BETWEEN_READINGS)
        assert stored in readings
        assert layout.format(first, second, plain, SPARE[3]) in readings


def test_dedup_and_the_held_out_search_see_the_original_order(tmp_path, byte_tokenizer):
    rng = random.Random(0)
    texts = prose(12, rng)
    files = source_of(tmp_path, [rearranged(text, rng) for text in texts * 2])

    def built(name, holdout, **source):
        source = Source(files=files, special_tokens=SENTINELS, **source)
        return TokenizedDataset(
            SourceBuild(tmp_path / name, source, byte_tokenizer, DataConfig(holdout_tokens=holdout)).run()
        )

    assert built("exact", 0, dedup="exact").manifest.dropped == {"duplicate": 12}
    dataset = built("held", 500)
    decode = TextOrderDecoder(byte_tokenizer).decode
    held_out = set(map(decode, dataset.held_out()))
    assert held_out and {decode(np.array(ids)) for ids in training_documents(dataset)} == set(texts) - held_out


def test_lost_tokens_are_made_again_with_their_markers(tmp_path, byte_tokenizer):
    options = {"files": source_of(tmp_path, MARKED), "special_tokens": SENTINELS}
    documents = training_documents(build(tmp_path / "data", byte_tokenizer, **options))
    next(tmp_path.glob("data/shards/train-*.bin")).unlink()
    assert training_documents(build(tmp_path / "data", byte_tokenizer, **options)) == documents


def test_redacted_documents_are_dropped_and_counted(tmp_path, byte_tokenizer):
    texts = ["[REMOVED]", " [REMOVED]\n", "The word [REMOVED] is quoted.", "[REMOVED] [REMOVED] here"]
    files = str(write_jsonl(tmp_path / "a.jsonl", [{"title": "A paper", "text": text} for text in texts]))
    for name, template in (("plain", "{text}"), ("titled", "{title}\n{text}")):
        manifest = build(tmp_path / name, byte_tokenizer, files=files, text=template).manifest
        assert (manifest.documents_in, manifest.documents_kept, manifest.dropped) == (4, 2, {"redacted": 2})


def test_a_middle_ends_at_a_file_separator_where_the_markers_are_text():
    assert unescaped(f"{PREFIX}a{SUFFIX}c{MIDDLE}b<|file_sep|>plain") == "abc<|file_sep|>plain"


def test_a_held_out_infill_with_spare_sentinels_loses_its_copies_that_were_cut_elsewhere(tmp_path, byte_tokenizer):
    rng = random.Random(0)
    texts = prose(12, rng)
    stored = [rearranged(text, rng, SPARE) for text in texts * 2] + texts
    dataset = build(tmp_path / "data", byte_tokenizer, 1000, files=source_of(tmp_path, stored), special_tokens=SPARE)

    def originals(documents):
        return [texts[stored.index(byte_tokenizer.codec.decode(list(ids[:-1]))) % 12] for ids in documents]

    held_out = originals(dataset.held_out())
    assert held_out and set(originals(training_documents(dataset))) == set(texts) - set(held_out)


@pytest.mark.parametrize("named", [[PREFIX, MIDDLE], ["<|user|>"]])
def test_naming_other_tokens_does_not_leave_markers_as_text(tmp_path, byte_tokenizer, named):
    rng = random.Random(0)
    files = source_of(tmp_path, [rearranged(text, rng) for text in prose(4, rng)])
    with pytest.raises(MidtrainError, match="4 of its 4 documents") as refusal:
        build(tmp_path / "data", byte_tokenizer, files=files, special_tokens=named)
    assert json.dumps(sorted({*SENTINELS, *named})) in str(refusal.value)


def test_a_source_that_names_its_markers_may_quote_others(tmp_path, byte_tokenizer):
    rng = random.Random(0)
    texts = [rearranged(text, rng) + "<PRE>a<SUF>c<MID>b" for text in prose(12, rng)]
    dataset = build(tmp_path / "data", byte_tokenizer, files=source_of(tmp_path, texts), special_tokens=SENTINELS)
    assert dataset.manifest.documents_kept == 12


def test_a_source_may_name_other_tokens_and_keep_its_markers_as_text(tmp_path, byte_tokenizer):
    text = f"{PREFIX}a{SUFFIX}c{MIDDLE}b"
    options = {"files": source_of(tmp_path, [f"{text}<|user|>"] * 2), "special_tokens": ["<|user|>"]}
    with pytest.raises(MidtrainError, match="as text, set infill_markers_as_text: true"):
        build(tmp_path / "data", byte_tokenizer, **options)
    dataset = build(tmp_path / "data", byte_tokenizer, infill_markers_as_text=True, **options)
    assert list(map(len, training_documents(dataset))) == [len(text) + 2] * 2


def test_the_refusal_suggests_only_tokens_that_the_tokenizer_has(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", "byte_level")
    files = source_of(tmp_path, ["<fim_prefix>a<fim_suffix>c<fim_middle>b"] * 2)
    with pytest.raises(MidtrainError, match=r'lacks \["<fim_middle>"') as refusal:
        build(tmp_path / "data", tokenizer, files=files)
    assert json.loads(re.search(r"special_tokens: (\[.*?\])", str(refusal.value))[1]) == sorted(SENTINELS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_named_bos_or_eod_is_not_doubled(tmp_path, kind):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", kind)
    opening, eod = list(map(tokenizer.codec.token, tokenizer.opening)), tokenizer.eod_token
    rows = [{"prompt": "".join(opening) + "the total", "text": f" one{end}"} for end in ("", eod, f"{eod}\n", eod * 2)]
    files = str(write_jsonl(tmp_path / "a.jsonl", rows))
    dataset = build(tmp_path / "data", tokenizer, files=files, prompt="{prompt}", special_tokens=[*opening, eod])
    prompt, whole = tokenizer.encode_documents(["the total", "the total one"])
    assert training_documents(dataset) == [whole] * 4
    assert dataset.describe(0)["prompt_tokens"] == len(prompt) - 1


@pytest.mark.parametrize(
    ("sentinels", "named"),
    [(SENTINELS, SENTINELS), (SENTINELS, []), (["<|code_prefix|>", "<|code_middle|>", "<|code_suffix|>"],) * 2],
)
def test_a_value_is_masked_wherever_an_infill_cuts_it(byte_tokenizer, sentinels, named):
    rng = random.Random(0)
    text = "Write to bob.smith@gmail.com, or to ann.lee@fastmail.org on 93.184.216.34 today."
    documents = [Document("1", "line 1", rearranged(text, rng, sentinels), {}) for _ in range(200)]
    for masked in apply_step(documents, MaskPrivate(), naming(byte_tokenizer, named)):
        assert all(masked.text.count(sentinel) == 1 for sentinel in sentinels)
        pieces = dict(re.findall(r"(<\|\w+\|>)([^<]*)", masked.text))
        assert "".join(map(pieces.get, sentinels)) == "Write to MASKED_EMAIL, or to MASKED_EMAIL on MASKED_IP today."
        assert masked.notes == {"masked": 3}


def test_a_value_that_only_the_stored_order_shows_is_masked_too(byte_tokenizer):
    stored = f"{PREFIX}mail {{}}{SUFFIX}x{MIDDLE}y"
    documents = [Document("1", "line 1", stored.format("bob.smith@gmail.com"), {})]
    (masked,) = apply_step(documents, MaskPrivate(), naming(byte_tokenizer, SENTINELS))
    assert masked.text == stored.format("MASKED_EMAIL")
