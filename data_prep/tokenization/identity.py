"""What the keys of builds need to know of a tokenizer. It is saved, since loading a large tokenizer takes a while."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, file_digest, read_json, write_json


@dataclass(frozen=True)
class TokenizerIdentity:
    """The attributes of these names of a `Tokenizer`, without its vocabulary."""

    file: TokenizerFile
    fingerprint: str
    revision: int
    size: int
    appended_digest: str


def inputs_digest(files: Iterable[TokenizerFile]) -> str:
    """A digest of all that these tokenizers are made from: their files' bytes, their settings, and the code."""
    code = [tokenizers.__version__, *map(file_digest, sorted(Path(__file__).parent.glob("*.py")))]
    try:
        inputs = [
            [file.eod, file.model_eod, [(path.name, file_digest(path)) for path in file.paths()]] for file in files
        ]
    except OSError as error:
        raise MidtrainError(f"cannot read {error.filename}: {error.strerror}") from None
    return digest([code, inputs])


def saved_identity(
    path: Path, file: TokenizerFile, inputs: str, load: Callable[[], Tokenizer], may_write: bool
) -> TokenizerIdentity:
    """The identity at `path`, if it is sound and of this `inputs_digest`. Otherwise the tokenizer is loaded."""
    with suppress(MidtrainError):
        saved = read_json(path)
        if saved.pop("checksum", None) == digest([inputs, saved]):
            return TokenizerIdentity(file, **saved)
    tokenizer = load()
    identity = TokenizerIdentity(
        file, tokenizer.fingerprint, tokenizer.revision, tokenizer.size, tokenizer.appended_digest
    )
    if may_write:
        values = {key: value for key, value in vars(identity).items() if key != "file"}
        write_json(path, values | {"checksum": digest([inputs, values])})
    return identity
