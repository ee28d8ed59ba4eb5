"""The pure task of preparation: some input becomes one part, a folder that appears whole or not at all."""

import json
from array import array
from collections import Counter
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash

from data_prep.documents import Dropped
from data_prep.indexed import Shard, ShardWriter, beside, token_type
from data_prep.pipeline import Pipeline
from data_prep.steps.tokens import tokenized
from data_prep.tokenizer import Tokenizer, TokenizerFile
from recipes.errors import MidtrainError
from recipes.storage import new_folder, read_json, write_json

TOKENS = "tokens"
NAMES = ".names.jsonl"
ORIGIN = ".midtrain.json"
# With fewer documents, a shared last token may be chance.
ENDINGS_THAT_TELL = 8


def content_hash(tokens: bytes) -> int:
    return xxhash.xxh3_64_intdigest(tokens)


@dataclass(frozen=True)
class TextPart:
    output: Path
    tokenizer: TokenizerFile
    pipeline: Pipeline

    def do(self) -> None:
        tokenizer = Tokenizer(self.tokenizer)
        hashes, dropped = array("Q"), Counter[str]()
        with new_folder(self.output) as draft:
            with (
                closing(ShardWriter(draft / TOKENS, token_type(tokenizer.size))) as shard,
                beside(draft / TOKENS, NAMES).open("w") as names,
                (draft / "dropped.jsonl").open("w") as drops,
            ):
                for item in tokenized(self.pipeline.items(tokenizer), tokenizer):
                    if isinstance(item, Dropped):
                        dropped[item.reason] += 1
                        print(json.dumps(asdict(item)), file=drops)
                    else:
                        hashes.append(content_hash(shard.add(item.ids or [])))
                        print(json.dumps({"id": item.id, "place": item.place}), file=names)
            save_summary(draft, hashes, shard.lengths, dropped=dropped, without_eod=0)


@dataclass(frozen=True)
class AdoptedPart:
    """An existing shard: checked and hashed, but not copied."""

    output: Path
    tokenizer: TokenizerFile
    prefix: Path

    def do(self) -> None:
        tokenizer = Tokenizer(self.tokenizer)
        origin = beside(self.prefix, ORIGIN)
        if origin.is_file() and (made_with := read_json(origin)["tokenizer"]) != tokenizer.fingerprint:
            raise MidtrainError(
                f"{self.prefix} was made with another tokenizer (fingerprint {made_with}, not "
                f"{tokenizer.fingerprint}). Give its text under 'files' instead."
            )
        hashes, lengths, endings = array("Q"), array("i"), Counter[int]()
        dtype = token_type(tokenizer.size)
        for number, tokens in enumerate(Shard.open(self.prefix).each_document()):
            if len(tokens) and not 0 <= tokens.min() <= tokens.max() < tokenizer.size:
                raise MidtrainError(
                    f"{self.prefix}, document {number}: its ids run from {tokens.min()} to {tokens.max()}, and the "
                    f"tokenizer has {tokenizer.size:,}. It was made with another tokenizer."
                )
            hashes.append(content_hash(tokens.astype(dtype).tobytes()))
            lengths.append(len(tokens))
            endings.update(tokens[-1:].tolist())
        if len(endings) == 1 and endings.total() >= ENDINGS_THAT_TELL and tokenizer.eod not in endings:
            raise MidtrainError(
                f"{self.prefix}: every document ends in id {min(endings)}, and this tokenizer ends one with "
                f"{tokenizer.eod}. It was made with another tokenizer, or another end-of-document token."
            )
        with new_folder(self.output) as draft:
            save_summary(draft, hashes, lengths, dropped={}, without_eod=endings.total() - endings[tokenizer.eod])


Part = TextPart | AdoptedPart


def save_summary(folder: Path, hashes: array, lengths: array, *, dropped: dict[str, int], without_eod: int) -> None:
    np.savez(folder / "documents.npz", hashes=np.array(hashes, np.uint64), lengths=np.array(lengths, np.int32))
    summary = {"documents": len(hashes), "tokens": sum(lengths), "dropped": dropped, "without_eod": without_eod}
    write_json(folder / "summary.json", summary)


def hashes_and_lengths(part: Part) -> tuple[np.ndarray, np.ndarray]:
    with np.load(part.output / "documents.npz") as saved:
        return saved["hashes"], saved["lengths"].astype(np.int64)
