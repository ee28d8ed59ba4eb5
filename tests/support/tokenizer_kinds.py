"""Small tokenizers of the kinds that base models come with, all with the same control tokens."""

import io
import json

import sentencepiece
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile

SENTINELS = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"]
UNFLAGGED = [*SENTINELS, "<tool_call>", "[INST]"]
ORDINARY = "|||EMAIL|||"
LINES = [f"the total of {n} and one more is the answer: B, so return    width * height" for n in range(60)]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SENTENCEPIECE = {
    "sentencepiece": {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    "sentencepiece_nfkc": {"model_type": "unigram"},
}
LOSSLESS = ["byte_level", "prepend", "sentencepiece"]
KINDS = [*LOSSLESS, "prefix_space", "metaspace", "strip_nfc", "unigram", "sentencepiece_nfkc"]


def write_sentencepiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=340,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=[*UNFLAGGED, ORDINARY],
        minloglevel=2,
        num_threads=1,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder / "tokenizer.model"


def byte_level(kind):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix_space")
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "strip_nfc":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Strip(), normalizers.NFC()])
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*LINES, "\n\n"] * 2 + ["\n\n"] * 200, trainer)
    return tokenizer


def with_byte_fallback(kind):
    """In the manner of a converted SentencePiece model."""
    pieces = ["<unk>", "<s>", "</s>", *BYTES, *"▁theoa</s>", "▁t", "he", "▁the", "▁▁", "</", "s>"]
    if kind == "unigram":
        model = models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True)
    else:
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("<", "/"), ("s", ">"), ("</", "s>")]
        model = models.BPE(
            {piece: at for at, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True
        )
    tokenizer = tokenizers.Tokenizer(model)
    if kind == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def make_tokenizer(folder, kind):
    folder.mkdir(exist_ok=True)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if kind in SENTENCEPIECE:
        return Tokenizer(TokenizerFile(write_sentencepiece(folder, **SENTENCEPIECE[kind])))
    tokenizer = with_byte_fallback(kind) if kind in ("prepend", "metaspace", "unigram") else byte_level(kind)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in [*UNFLAGGED, ORDINARY]])
    bos = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[bos])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(TokenizerFile(folder / "tokenizer.json"))
