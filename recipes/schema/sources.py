"""The sections that say where text comes from and how it becomes tokens: `sources`, `data` and `tokenizer`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PrivateAttr, model_validator

from midtrain_common.files import Json
from recipes.schema.base import ConfigModel, Location, Locations, Names, Template
from recipes.schema.steps.generation import Generate
from recipes.schema.steps.source_steps import AnyStep, check_order
from recipes.schema.units import Count, PositiveCount

INHERITED_KEYS = ("license", "origin", "language", "domain", "synthetic", "instruction", "reasoning")
"""The keys that a `prepared` source takes from the other workdir. They describe the text, and not a recipe's use."""
Shape = Literal["text", "chats", "pairs", "problems"]
"""What a source's documents are. A mix takes only text, and each other shape is one kind of probe's data."""


class SourceDescription(ConfigModel):
    """The keys that describe a source. None of them changes its shards."""

    bucket: str | None = None
    """The name of a group of sources. A mix or an experiment can give one weight to the whole group, which is split
    among its sources by their training tokens."""
    max_epochs: PositiveFloat = 1.0
    """The most epochs of this source that a model may train on, counting the stages before it. A recipe that would read
    more is refused."""
    license: str | None = None
    """The source's licence, as free text. It is checked against `data.licenses`, and shown by `midtrain sources` and in
    model cards."""
    origin: str | None = None
    """Where the source comes from, as free text that `midtrain sources` shows. Default: its `files`."""
    language: str | None = None
    """The source's language, as free text that `midtrain sources` shows. Default: the commonest that its `language`
    step found."""
    domain: str | None = None
    """The source's subject, as free text that `midtrain sources` shows."""
    synthetic: bool = False
    """Whether a model wrote the source's text. It is only a label, and a `generate` step that writes the text implies
    it."""
    instruction: bool = False
    """Whether the source holds instructions. It is a label, and makes `format` the source's default role."""
    reasoning: bool = False
    """Whether the source holds reasoning traces. It is a label, and makes `format` the source's default role."""
    role: Literal["anchor", "capability", "format"] | None = None
    """What the source is for: general text against forgetting (`anchor`), a skill (`capability`), or instructions and
    traces (`format`). `plan` shows each role's share. Default: `anchor` if the source or its bucket has that name,
    `format` for instructions, traces and a bucket of that name, else `capability`."""

    def role_as(self, name: str) -> str:
        """Returns the role of this source, which the recipe calls `name`."""
        if self.role:
            return self.role
        if "anchor" in (name, self.bucket):
            return "anchor"
        if self.instruction or self.reasoning or self.bucket == "format":
            return "format"
        return "capability"


class Messages(ConfigModel):
    """Where a record holds its conversation."""

    SHORTHAND_KEY = "field"

    field: str = "messages"
    """The field of the record that holds the list of messages."""
    ignore: Names = []
    """Keys of a message, types of part, and fields beside the messages, such as `tools`, that are left out."""


class Source(SourceDescription):
    """One entry of `sources`: files, and how their records become documents."""

    EXAMPLE_KEY = "files"

    files: Locations = []
    """The source's input files: paths or globs, in which `**` crosses folders. `s3://`, `hf://` and other fsspec URLs
    work too. Give this, `indexed` or `prepared`."""
    indexed: Locations = []
    """For a source that is already tokenized: the path prefixes of Megatron `.bin/.idx` shards, or with `dtype` the
    paths of token arrays. Globs work too. Give this, `files` or `prepared`."""
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in `indexed` files that are bare token arrays, such as AI2's `.npy` files (`uint32`). The
    end-of-document token divides them into documents. Default: `indexed` names `.bin/.idx` shards."""
    prepared: Location | None = None
    """Another workdir's source, such as `runs/other/data/web`. Its shards are read in place, and its licence and
    held-out documents come with them. Give this, `files` or `indexed`."""
    max_tokens: PositiveCount | None = None
    """About how many tokens of the source's `files` are prepared, drawn evenly from all of them. Raising it adds to
    what is there. Default: all are prepared."""
    max_bad_lines: Count = 0
    """How many of the source's lines or rows may be unreadable, such as malformed JSON or text that is not UTF-8. They
    are dropped as `bad_line`. With more, `prepare` lists them all and stops."""
    text: Template = "{text}"
    """The template that makes a document's text from a record's fields. `{meta.title}` and `{turns[0]}` reach inside a
    field, and `{{` is a literal brace."""
    prompt: Template | None = None
    """The template for a prompt that precedes `text` in each document. Held-out losses leave its tokens out, and so
    does training with `mask_prompts`."""
    messages: Messages | None = None
    """Makes it a source of conversations for an SFT probe, which trains on the assistant's turns."""
    chat: bool | None = None
    """Whether `prompt` goes through the chat template, as a user's message. Default: only if the source's probe follows
    one on conversations."""
    reference: Template | None = None
    """Makes it a source of problems for an RLVR probe: the template for the right answer to `prompt`, or for a solution
    that ends in it."""
    tests: Template | None = None
    """Makes it a source of programming problems for an RLVR probe: the template for the Python tests that a response to
    `prompt` must pass."""
    chosen: Template | None = None
    """With `rejected`, makes it a source of pairs for a DPO probe: the template for the better response to `prompt`.
    Without a `prompt`, it names the field that holds the whole conversation."""
    rejected: Template | None = None
    """The template for the worse response of a pair."""
    max_length: PositiveCount | None = None
    """The most tokens of a conversation, which ends after its last reply that fits; or of a pair's prompt with either
    response. What cannot fit is dropped as `too_long`. Default: the `seq_len` of the probe that trains on it."""
    special_tokens: Names | None = None
    """The tokenizer's control tokens, such as `<|fim_prefix|>`, whose strings in this source's text get their ids. All
    other control strings stay text, and with `[]` all do. Default: all stay text, and a source that plainly holds
    infilling markers is refused."""
    infill_markers_as_text: bool = False
    """Whether infilling markers that `special_tokens` does not name are meant as text. Otherwise a source that plainly
    holds them is refused, unless `special_tokens` is `[]`."""
    steps: Annotated[list[AnyStep], AfterValidator(check_order)] = []
    """The filters, verifiers and transforms that each document goes through, in this order."""
    dedup: Literal["none", "exact", "near"] | None = None
    """Which copies within this source are dropped: none, exact copies, or near-copies too. Default: `data.dedup`, or
    `none` for a `prepared` source."""
    decontaminate: bool = True
    """Whether documents that hold benchmark items or a probe's data are dropped from this source. Held-out documents
    are kept out of it in any case."""
    decontaminate_paraphrases: bool = True
    """Whether this source is searched for reworded benchmark items. It applies only if `data.decontaminate_paraphrases`
    is on."""
    _prepared_manifest: Json = PrivateAttr({})

    def as_prepared(self, build: Path, manifest: Json) -> "Source":
        """Returns this `prepared` source with the other workdir's build, and with what that one's `manifest` states."""
        inherited = {key: getattr(self, key) or manifest[key] for key in INHERITED_KEYS if key in manifest}
        source = self.model_copy(update=inherited | {"prepared": str(build), "dedup": self.dedup or "none"})
        source._prepared_manifest = manifest
        return source

    @property
    def prepared_manifest(self) -> Json:
        """What the other workdir states about a `prepared` source. It is empty until that has been found."""
        return self._prepared_manifest

    @property
    def prepared_build(self) -> Path | None:
        """The other workdir's build that a `prepared` source reads, once it has been found."""
        return Path(self.prepared) if self.prepared and self._prepared_manifest else None

    @property
    def shape(self) -> Shape:
        if self.chosen or self.rejected:
            return "pairs"
        if self.reference or self.tests:
            return "problems"
        return "chats" if self.is_chat else "text"

    @property
    def is_chat(self) -> bool:
        """Whether its documents are rendered through the recipe's chat template."""
        return bool(self.messages or self.chat or (self.chosen and not self.prompt))

    @property
    def has_prompts(self) -> bool:
        """Whether each document starts with a prompt. A `prepared` source that is not here is trusted to have them."""
        if self.prepared:
            return self._prepared_manifest.get("has_prompts", True)
        return bool(self.prompt or self.messages or self.chosen)

    @property
    def generator_records(self) -> list[Json]:
        """The model, licence and prompt of each `generate` step that the text went through, here or elsewhere."""
        return self._prepared_manifest.get("generators") or [step.record() for step in self.generators]

    @property
    def generators(self) -> list[Generate]:
        return [step for step in self.steps if isinstance(step, Generate)]

    @property
    def is_synthetic(self) -> bool:
        """Whether a model wrote the text. A `generate` step that only judges a document does not count."""
        return self.synthetic or any((step.text or step.template.text) != "{document}" for step in self.generators)

    @property
    def template(self) -> str | None:
        """The template of a whole document, with its prompt. None if a step makes the text."""
        if self.shape == "pairs" or self.messages:
            return None
        if any(step.MAKES_TEXT for step in self.steps) and "text" not in self.model_fields_set:
            return None
        return (self.prompt or "") + (self.reference or self.tests or self.text)

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if sum(map(bool, (self.files, self.indexed, self.prepared))) != 1:
            raise ValueError("give either 'files' or 'indexed' or 'prepared'")
        kind = "an indexed" if self.indexed else "a prepared"
        if not self.files and {"text", "prompt", "steps"} & self.model_fields_set:
            raise ValueError(f"'text', 'prompt' and 'steps' do not apply to {kind} source, which holds tokens")
        if not self.files and (self.max_tokens or self.max_bad_lines):
            raise ValueError(f"'max_tokens' and 'max_bad_lines' apply to 'files', not to {kind} source")
        if self.prepared and "://" in self.prepared:
            raise ValueError("a prepared source is read in place, so it must be on a file system")
        if self.prompt and any(step.MAKES_TEXT or step.MAKES_TOKENS for step in self.steps):
            raise ValueError("'prompt' does not go with flatten_chat, render_qa or fim, which make a text of their own")
        return self

    @model_validator(mode="after")
    def chat_keys_fit(self) -> Self:
        others = {"text", "prompt", "chat", "chosen", "rejected", "reference", "tests"} & self.model_fields_set
        # Pairs of conversations take `messages.ignore` alone.
        if self.messages and others and not (self.chosen and "field" not in self.messages.model_fields_set):
            raise ValueError(f"'{min(others)}' does not go with 'messages', which is the whole conversation")
        if not self.is_chat:
            return self
        if not self.files or not self.has_prompts:
            raise ValueError("the chat template needs 'files', with 'messages' or a 'prompt'")
        if self.special_tokens:
            raise ValueError("'special_tokens' does not go with the chat template, which writes all control tokens")
        if any(step.MAKES_TEXT or step.MAKES_TOKENS for step in self.steps):
            raise ValueError("a conversation does not go with flatten_chat, render_qa or fim. Take that step out")
        return self

    @model_validator(mode="after")
    def pair_keys_fit(self) -> Self:
        if self.shape != "pairs":
            if self.max_length and self.shape != "chats":
                raise ValueError("'max_length' applies to pairs and conversations. For others, use the step 'length'")
            return self
        if not (self.chosen and self.rejected and self.files):
            raise ValueError("a source of pairs needs 'files', and both 'chosen' and 'rejected'")
        if not self.prompt and self.chat is False:
            raise ValueError("without a 'prompt', 'chosen' and 'rejected' are whole conversations. Leave out 'chat'")
        if others := {"text", "reference", "tests"} & self.model_fields_set:
            raise ValueError(f"'{min(others)}' does not apply to a source of pairs")
        if self.dedup == "near":
            raise ValueError(
                "pairs that share a prompt are near-copies, and each has its own preference. Use dedup: exact"
            )
        return self

    @model_validator(mode="after")
    def problem_keys_fit(self) -> Self:
        if self.shape != "problems":
            return self
        if self.reference and self.tests:
            raise ValueError("give 'reference' or 'tests', not both")
        if not (self.prompt and self.files):
            raise ValueError("a source of problems needs 'files' and 'prompt'")
        if "text" in self.model_fields_set:
            raise ValueError("'text' does not apply to a source of problems, whose responses the model writes")
        return self

    @model_validator(mode="after")
    def token_keys_fit(self) -> Self:
        if self.dtype and not self.indexed:
            raise ValueError("'dtype' applies only to the token arrays that 'indexed' names")
        if not self.dtype and any(pattern.lower().endswith(".npy") for pattern in self.indexed):
            raise ValueError("token arrays need 'dtype', the type of their ids. AI2's are uint32 for OLMo 2 and 3")
        if self.special_tokens is not None and not self.files:
            raise ValueError("'special_tokens' applies to the text of 'files', and this source holds tokens")
        if self.infill_markers_as_text and not self.files:
            raise ValueError("'infill_markers_as_text' applies to the text of 'files', and this source holds tokens")
        if self.special_tokens and any(step.MAKES_TOKENS for step in self.steps):
            raise ValueError("'special_tokens' does not go with fim, which may cut a text inside one of them")
        return self


class ProtectedSet(ConfigModel):
    """Items that training data must not hold: a benchmark, or an SFT or RL set."""

    name: str
    """The name under which this set's matches are counted and reported."""
    files: Annotated[Locations, Field(min_length=1)]
    """The files that hold the items to keep out of training data, one item to a record."""
    question: Template = "{question}"
    """The template that makes an item's question from a record's fields."""
    answer: Template | None = None
    """The template that makes an item's answer from a record's fields, so that answers are searched for too."""


class DataConfig(ConfigModel):
    """The settings that apply to all sources."""

    holdout_tokens: Count | None = None
    """About how many tokens of each source are held out of training, to measure its loss on, but never over half of it.
    0 holds out none. A `prepared` source keeps its own. Default: 1% of the source, up to 200K."""
    licenses: Names | None = None
    """The licences that are allowed, compared ignoring case. A source, or a `generate` step's model, under any other is
    refused, and so is a source that gives no `license`. Default: all are allowed."""
    dedup: Literal["none", "exact", "near"] = "none"
    """Which copies are dropped within each source that does not set `dedup` itself: none, exact copies, or near-copies
    too."""
    dedup_across: Names = []
    """Two or more sources that are deduplicated against each other. A shared document stays in the source that is
    listed first. A later source loses near-copies too, unless its `dedup` is `exact`."""
    decontaminate: list[ProtectedSet] = []
    """Further benchmarks, SFT sets or RL sets to keep out of training data. Those under `evals` are kept out without
    being listed."""
    decontaminate_paraphrases: bool = False
    """Whether sources are also searched for reworded benchmark items, with `embedding_model`. This is slow."""
    task_bytes: PositiveCount | None = None
    """About how many bytes of input make one task of `prepare`, and so one shard. It changes no document and no
    batch. Default: `64Mi`."""
    embedding_model: Location = "sentence-transformers/all-MiniLM-L6-v2"
    """The hub id or folder of the sentence-embedding model that `decontaminate_paraphrases` uses. A text's embedding is
    always the mean of its last hidden states."""

    def license_objection(self, source: Source) -> str | None:
        """Returns why `licenses` does not allow a source, or None if it does."""
        if self.licenses is None:
            return None
        allowed = {name.casefold() for name in self.licenses}
        if (source.license or "").casefold() not in allowed:
            return f"its license, {source.license or 'not given'}, is not in data.licenses"
        for generator in source.generator_records:
            if generator["license"].casefold() not in allowed:
                return f"the license of {generator['model']}, {generator['license']}, is not in data.licenses"
        return None


class TokenizerConfig(ConfigModel):
    """The tokenizer that all sources and models share."""

    SHORTHAND_KEY = "path"

    path: Location | None = None
    """The tokenizer's hub id, folder, `tokenizer.json` or SentencePiece model. Default: the base's tokenizer."""
    train: Names = []
    """The sources to train a new byte-level BPE tokenizer on. Give this or `path`."""
    vocab: Annotated[PositiveCount, Field(ge=257)] = 4096
    """The vocabulary size of the tokenizer that `tokenizer.train` trains."""
    eod: str | None = None
    """The token that is appended to every document to end it. Default: the tokenizer's `eos_token`, or else the
    base's."""
    chat_template: Location | None = None
    """The chat template of all probes on conversations: a `.jinja` file, or a folder or hub id of a model that has one.
    Default: the tokenizer's own, or else a plain one that needs no new token."""
    fast: bool = True
    """Whether a byte-level BPE tokenizer runs through a faster library, gigatoken or fastokens, which is checked
    against `tokenizers`."""

    @model_validator(mode="after")
    def has_one_origin(self) -> Self:
        if self.train and self.path:
            raise ValueError("give 'path' or 'train', not both")
        if "vocab" in self.model_fields_set and not self.train:
            raise ValueError("'vocab' applies only with 'train'")
        return self
