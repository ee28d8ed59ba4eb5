"""A build's `manifest.json` as a type, and the names of the other files in a build's folder.

A build is one folder under `data/SOURCE/`. It lists the source's Megatron shards under one recipe, which lie in the
store beside it, and it holds these files. A build of the first release holds its shards too.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from midtrain_common.errors import Damaged
from midtrain_common.files import Json, read_json, write_json

STORE = "shards"
"""The folder, beside a source's builds, of the files that they share."""
MANIFEST = "manifest.json"
"""The `Manifest`. The source's own folder has one too: that of the build that was prepared last."""
BLOCKS = "blocks.npz"
"""The table of the blocks of training documents, which are the unit of shuffling."""
KEPT = "kept.npz"
"""Where the training tokens lay in the source before benchmarks and other sources caused any drop."""
MATCHES = "matches.npz"
"""Where the dropped documents that match scored text lay in the source."""
STAMPS = "files.json"
"""The size and modification time of each file, and a copy of the manifest."""
DAMAGE = "damage.json"
"""Present only in a build that has failed verification. It says why."""
DROPPED = "dropped"
"""The folder of JSON Lines files that list each dropped document with its reason."""
DROPPED_COUNTS = "dropped-counts.json"
"""The number of documents in each of those files, by reason. The first release wrote none."""
PACKED = "packed"
"""The folder in which the loader caches how many sequences best-fit packing makes of each window."""


class ManifestModel(BaseModel):
    """An immutable record that is stored as JSON."""

    model_config = ConfigDict(frozen=True)

    def to_json(self) -> Json:
        """Returns the record as it is stored. Fields at their default are left out, as the first release lacks them."""
        return self.model_dump(exclude_defaults=True)


class Distribution(ManifestModel):
    """The mean and percentiles of a value over a source's kept documents."""

    mean: float
    p0: int | float
    p10: int | float
    p50: int | float
    p90: int | float
    p99: int | float
    p100: int | float


class BenchmarkCoverage(ManifestModel):
    """How many of a benchmark's items the source was searched for, and how many of them cannot be found."""

    items: int
    too_short: int
    """Items whose question is too short or too common to be matched alone."""
    unprotected: int
    """Items that cannot be matched at all."""
    short_answers: int
    """Items whose answer is too short or too common to be matched alone."""


class RepeatedPrefix(ManifestModel):
    """The opening that takes up most of a source by being repeated, such as a system prompt."""

    share: float
    """Of the training tokens, without upsampled copies."""
    documents: int
    """The number of training documents that start with it."""
    tokens: int
    """Its length."""
    text: str
    """The start of its text."""


class CacheNames(ManifestModel):
    """The folders of intermediate results that a build was made from."""

    parts: str
    """The folder of tokenized parts, in the source's folder."""
    copies: str
    """The folder of the drop lists of duplicates within the source, in the folder of parts."""


class Manifest(ManifestModel):
    """What a build holds, and what was measured and dropped on the way. The fields are the file's keys."""

    documents_in: int
    documents_kept: int
    """Training and held-out documents, each counted once however often it is upsampled."""
    dropped: dict[str, int]
    """The number of dropped documents, by reason."""
    documents_without_eod: int
    """Documents of an `indexed` source that do not end in the end-of-document token."""
    tokens: int
    """`train_tokens` plus `heldout_tokens`."""
    heldout_tokens: int
    has_prompts: bool
    """Whether each shard has a file of prompt lengths, for masking the loss."""
    shape: str = "text"
    """Its source's `Shape`. A conversation has a note of the spans that are trained on."""
    has_checksums: bool = False
    """False only for a build of the first release that `prepare` has not upgraded yet."""
    unknown_tokens: int
    """How many tokens are the tokenizer's unknown token."""
    train_tokens: int
    """The tokens of one epoch, upsampled copies included."""
    content_hash: str
    """A hash of the training documents in their order. It seeds the shuffle, and is part of a stage's identity."""
    own_hash: str
    """A hash of the documents and the held-out choice, before benchmarks and other sources cause any drop."""
    tokenizer: str
    """The tokenizer's fingerprint."""
    length: Distribution | None
    """Document lengths, in tokens."""
    quality: Distribution | None
    """Quality scores, if a step gave any."""
    languages: dict[str, int]
    """The number of kept documents, by detected language."""
    tiers: dict[str, int]
    """The number of kept documents, by the tier that a step gave them."""
    edits: dict[str, int]
    """The number of edits that steps made to kept documents, by kind."""
    benchmark_overlap: dict[str, int]
    """The number of documents that were dropped as contaminated, by benchmark."""
    train_documents: list[int]
    """The number of documents in each training shard."""
    train: list[str]
    """The training shards' prefixes: relative to the manifest's folder, or absolute for an `indexed` source."""
    copy_of: list[int] = []
    """For each shard of upsampled copies, which come last in `train`: the index of the shard of first copies."""
    heldout: list[str]
    """The held-out shards' prefixes."""
    benchmarks: dict[str, BenchmarkCoverage]
    """The benchmarks that the source was searched for."""
    definition: str | None = None
    """A digest of the source's input files and settings. The first release did not record it."""
    made_from: CacheNames | None = None
    """The first release did not record it."""
    token_type: str | None = None
    """For shards that are read in place, which may have another: the dtype in which their tokens were hashed."""
    repeated_prefix: RepeatedPrefix | None = None
    """None if no prefix makes up a notable share, and in the first release's builds."""
    prepared_from: str | None = None
    """For a `prepared` source, the folder of the other workdir's build."""
    fim_tokens: tuple[str, str, str] | None = None
    """The sentinels of the `fim` step that rearranged its documents. The first release did not record them."""

    @property
    def has_turns(self) -> bool:
        return self.shape == "chats"

    @staticmethod
    def read(folder: Path) -> "Manifest":
        """Returns the manifest of a build's folder, or of a source's."""
        return Manifest.parse(read_json(folder / MANIFEST), folder / MANIFEST)

    @staticmethod
    def parse(content: Any, path: Path) -> "Manifest":
        """Returns the manifest that `content`, read from `path`, describes."""
        try:
            return Manifest.model_validate(content)
        except ValidationError:
            raise Damaged.rebuildable(path) from None

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.to_json())

    def has_same_documents(self, other: "Manifest") -> bool:
        """Returns whether both builds train on the same documents in the same order, and chose the same to hold out."""
        # A run of DPO or RL is measured on the held-out items of its own build, so those must all be there too.
        if self.shape in ("pairs", "problems") and self.heldout_tokens != other.heldout_tokens:
            return False
        return self.content_hash == other.content_hash and self.own_hash == other.own_hash

    def is_of_same_source(self, other: "Manifest") -> bool:
        """Returns whether both builds are of the same documents, or of the same input under the same settings."""
        return self.own_hash == other.own_hash or (self.definition is not None and self.definition == other.definition)
