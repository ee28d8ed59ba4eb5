"""A source's parts: its documents after its own steps, as text and tokens. They depend on no other source.

They are cached in `data/SOURCE/parts/`, so that a new benchmark, source or file repeats no step and no tokenizing. A
*version* of the source is its files and settings at one time. Its folder `parts-DIGEST/` lists its parts. The first
release kept the parts themselves there, by number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path

from data_prep.parts import draw
from data_prep.parts.array_parts import IndexArrayTask, array_part, ranges_of
from data_prep.parts.conversations import ConversationReader, conversation_settings
from data_prep.parts.pairs import PairReader, pair_settings
from data_prep.parts.part import Part, PretokenizedPart, TokenizedPart, has_released_parts
from data_prep.parts.part_list import PartList
from data_prep.parts.prepared_part import other_build, prepared_inputs, prepared_parts
from data_prep.parts.step_inputs import config_for_build, stated_definition, step_definition
from data_prep.parts.store import STORE, PartStore, StoredPart, StorePartTask, digest_of
from data_prep.parts.streams import Feed, Stream, cut_again, is_slow, max_passes_before, stamps_of, without_output
from data_prep.parts.tokenize_task import TokenizeTask
from data_prep.read import tasks
from data_prep.read.documents import words_of
from data_prep.read.inputs import InputFile, find_inputs, input_patterns, on_disk
from data_prep.read.readers import reader_revision
from data_prep.read.tasks import RunPass, Task, missing_paths
from data_prep.read.token_arrays import TokenArray, arrays_among, check_width
from data_prep.shards.indexed_dataset import Shard
from data_prep.shards.manifest import Manifest
from data_prep.spills.regroup import REGROUP_REVISION
from data_prep.steps.array_rows import RowReader
from data_prep.steps.discovery import transform_for
from data_prep.tokenization.chat_format import chat_format
from data_prep.tokenization.chat_template import template_digest
from data_prep.tokenization.fim_order import TextOrderDecoder
from data_prep.tokenization.identity import TokenizerIdentity
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, shared_tokenizer
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_json, remove_folder, update_json
from recipes.schema.base import SourceStep
from recipes.schema.sources import Source

LISTING = "parts.json"
"""In a version's folder: its parts, and what else it uses of the store. It is written once they all exist."""
RELEASED_TASKS = "tasks.json"
"""In a folder of the first release's parts: how many the source has."""
RELEASED_SCRATCH = "halts"
"""The first release's spills and splits. They are pickles of classes that have since moved."""
PROMPT_REVISION = 2
"""The revision of the code that makes the documents of a source with a `prompt`."""
TOKENS_REVISION = 1
"""The same for a source with `dtype` or `special_tokens`."""


def inputs_of(source: Source) -> list[InputFile]:
    """Returns the source's input files. Of `.bin/.idx` shards they are all .idx files, and then all .bin files."""
    if source.files:
        return find_inputs(source.files)
    if source.prepared:
        return prepared_inputs(source)
    files = find_inputs(input_patterns(source))
    return on_disk(arrays_among(files) if source.dtype else files)


def check_source_tokens(source: Source, tokenizer: Tokenizer) -> None:
    """Refuses a `dtype`, `special_tokens` or chat template that does not fit the tokenizer. It reads no input."""
    tokenizer.check_special_tokens(source.special_tokens or ())
    if source.is_chat:
        chat_format(tokenizer)
    if source.dtype:
        check_width(source.dtype, tokenizer.size)


def decoded_texts(source: Source, inputs: Sequence[InputFile], tokenizer_file: TokenizerFile) -> Iterator[str]:
    """Yields the text of each document of an `indexed` source, straight from its files."""
    tokenizer = shared_tokenizer(tokenizer_file)
    decoder = TextOrderDecoder(tokenizer)
    for file in inputs:
        if source.dtype:
            array = TokenArray.open(Path(file.url), source.dtype)
            yield from map(decoder.decode, RowReader(array, tokenizer).each_document())
        elif file.suffix == ".idx":
            yield from map(decoder.decode, Shard.open(Path(file.url).with_suffix("")).each_document())


def stream_bytes(source: Source, inputs: Sequence[InputFile], task_bytes: int | None) -> int:
    """Returns the most bytes of input that one task reads. A draw ignores `task_bytes`, which changes no result."""
    return draw.stream_bytes(inputs) if source.max_tokens else task_bytes or tasks.TASK_BYTES


def estimate_tasks(source: Source, inputs: Sequence[InputFile], task_bytes: int | None = None) -> int:
    """Returns about how many tasks of full size each pass over these input files has, without reading them."""
    if source.prepared and inputs:
        return len(Manifest.read(other_build(source)).train)
    task_bytes = task_bytes or tasks.TASK_BYTES
    if source.dtype:
        return max(math.ceil(sum(file.size for file in inputs) / task_bytes), 1)
    if not source.files:
        return max(len(inputs) // 2, 1)
    num_tasks = tasks.count_splits(inputs, task_bytes)
    if source.max_tokens and not any(transform_for(step).needs_whole_source for step in source.steps):
        return min(num_tasks, math.ceil(source.max_tokens * draw.BYTES_PER_TOKEN / task_bytes))
    return num_tasks


def estimate_parts(source: Source, inputs: Sequence[InputFile], task_bytes: int | None) -> int:
    """Returns about how many parts the source has. A draw for `max_tokens` may make them smaller than a full task."""
    return estimate_tasks(source, inputs, stream_bytes(source, inputs, task_bytes))


def max_passes(source: Source, inputs: Sequence[InputFile], task_bytes: int | None) -> int:
    """Returns how many passes of several tasks `SourceParts.make` has at most."""
    if not source.files:
        return 1
    max_bytes = stream_bytes(source, inputs, task_bytes)
    cuts = any(file.size > max_bytes for file in inputs)
    num_tasks = tasks.count_splits(inputs, max_bytes)
    transforms = [transform for transform in map(transform_for, source.steps) if transform.needs_whole_source]
    before_steps = sum(cuts + max_passes_before(transform, num_tasks) for transform in transforms)
    return before_steps + (cuts + (cuts + 1) * draw.MAX_ROUNDS if source.max_tokens else cuts + 1)


def step_revisions(step: SourceStep) -> list[int]:
    return [step.REVISION, REGROUP_REVISION] if transform_for(step).regroups else [step.REVISION]


def strings_in(settings: object) -> Iterator[str]:
    """Yields the values that are text, at any depth. Templates and the names of fields are among them."""
    if isinstance(settings, str):
        yield settings
    elif isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from strings_in(value)


@dataclass(frozen=True)
class SourceParts:
    """Names the present version of a source, and runs the passes that make its parts."""

    folder: Path
    """The source's folder."""
    source: Source
    tokenizer: Tokenizer | TokenizerIdentity
    task_bytes: int | None = None
    list_inputs: Callable[[Source], list[InputFile]] = inputs_of

    @cached_property
    def inputs(self) -> list[InputFile]:
        return self.list_inputs(self.source)

    @property
    def store(self) -> PartStore:
        return PartStore(self.folder / STORE)

    @cached_property
    def _tokenizer_file(self) -> TokenizerFile:
        """The tokenizer as this source's text is encoded with it."""
        return replace(self.tokenizer.file, special_tokens=tuple(sorted(set(self.source.special_tokens or ()))))

    @property
    def _token_settings(self) -> list[object]:
        """What else in the recipe decides the tokens. It is empty by default, as it was in the first release."""
        source = self.source
        problems = source.shape == "problems" and ("tests" if source.tests else "reference")
        pairs = source.shape == "pairs" and pair_settings(source)
        chats = source.shape == "chats" and conversation_settings(source)
        template = source.is_chat and self._template_digest
        settings = (self._tokenizer_file.special_tokens, source.dtype, problems, pairs, chats, template)
        return [setting for setting in settings if setting]

    @cached_property
    def _template_digest(self) -> str:
        return template_digest(self.tokenizer.file)

    @property
    def _token_revisions(self) -> list[int]:
        return [TOKENS_REVISION] if self._token_settings else []

    @cached_property
    def definition(self) -> str:
        """A digest of all that the user decides about the parts: input files, templates, steps and tokenizer."""
        return self._digest(self._step_definitions, self.inputs)

    @cached_property
    def settings(self) -> str:
        """The same digest without the input files."""
        return self._digest(self._step_definitions, [])

    @cached_property
    def released_definition(self) -> str:
        """The first release's `definition`, which left out what steps import and read."""
        return self.released_definition_for(self.inputs)

    def released_definition_for(self, inputs: Sequence[InputFile]) -> str:
        """Returns the `released_definition` that the source would have with other input files."""
        return self._digest([stated_definition(step) for step in self.source.steps], inputs)

    @cached_property
    def _step_definitions(self) -> list[list]:
        return [step_definition(step, self.folder) for step in self.source.steps]

    def _digest(self, steps: list[list], inputs: Sequence[InputFile]) -> str:
        tokenizer = [self.tokenizer.fingerprint, self.tokenizer.file.fast, *self._token_settings]
        max_tokens = [self.source.max_tokens] if self.source.max_tokens else []
        return digest([self.source.template, self.source.prompt, steps, stamps_of(inputs), tokenizer, *max_tokens])

    @cached_property
    def revisions(self) -> list[int]:
        """The revisions of the code that makes these documents. All are 0 if it does what the first release did."""
        revisions = [revision for step in self.source.steps for revision in step_revisions(step)]
        if self.source.files:
            revisions += [*sorted(set(map(reader_revision, self.inputs))), self.tokenizer.revision]
        if self.source.prompt:
            revisions.append(PROMPT_REVISION)
        return [*revisions, *self._token_revisions]

    @cached_property
    def name(self) -> str:
        """The name of the version's folder under today's code. It is the first release's, if its parts will do."""
        released_name = f"parts-{self.definition}"
        if any(self.revisions) or self._was_left_unfinished(self.folder / released_name):
            return f"parts-{digest([self.definition, self.revisions])}"
        return released_name

    def _was_left_unfinished(self, cache: Path) -> bool:
        """Returns whether the first release was stopped while it made these parts.

        Its scratch files cannot be read, and its parts may cover other splits than today's, so none of it is used.
        """
        if not self.source.files or released_part_folders(cache):
            return False
        return (cache / RELEASED_SCRATCH).is_dir() or has_released_parts(cache)

    def finished(self, cache: Path) -> PartList | None:
        """Returns the parts of the version whose folder is `cache`, if they all exist."""
        if folders := self._released_folders(cache):
            stored = [StoredPart.of(folder) for folder in folders]
            return PartList(self._parts_in(folders), stored, cache.name, cache)
        if not (stored := listed_parts(cache)):
            return None
        listed = self._part_list(stored)
        return None if missing_paths(part.output for part in listed.parts) else listed

    def make(self, cache: Path, run_pass: RunPass) -> PartList:
        """Runs what is missing of the passes that make the parts, and lists those in the version's folder `cache`."""
        if finished := self.finished(cache):
            return finished
        kept: Sequence[Path] = ()
        if self.source.files:
            stored, kept = self._tokenize(partial(self._store_streams, run_pass), run_pass)
        elif self.source.dtype:
            stored = self._index_arrays(self.source.dtype, run_pass)
        else:
            drafts = [replace(part, output=self.store.draft(part.output.name)) for part in self._parts_in_place]
            keys = [part.output.name for part in self._parts_in_place]
            stored = self._store(self._store_tasks(keys, keys, drafts), run_pass, "reading")
        # Every element that comes this far writes the same.
        update_json(cache / LISTING, {"parts": stored, "uses": [path.name for path in kept]})
        return self._part_list(stored)

    def tasks_that_make(self, parts: Sequence[Part], run_pass: RunPass) -> list[TokenizeTask]:
        """Returns a task that writes each of these existing parts again, after the passes that those tasks need."""
        streams_by_name: dict[str, tuple[Feed, Stream]] = {}

        def store_and_note(feed: Feed, streams: Sequence[Stream], label: str) -> list[StoredPart]:
            stored = self._store_streams(run_pass, feed, streams, label)
            streams_by_name.update({part.name: (feed, stream) for part, stream in zip(stored, streams, strict=True)})
            return stored

        self._tokenize(store_and_note, run_pass)
        if lost := [part.output for part in parts if part.output.name not in streams_by_name]:
            raise MidtrainError(f"{lost[0]} is damaged, and this midtrain makes other parts. Delete it and run again.")
        wanted = [streams_by_name[part.output.name] for part in parts]
        cut_again([stream for _, stream in wanted], run_pass)
        return [self._tokenize_task(feed, stream) for feed, stream in wanted]

    def remove_scratch(self, cache: Path) -> None:
        """Deletes what was needed only to make the parts."""
        remove_folder(self.store.scratch)
        remove_folder(cache / RELEASED_SCRATCH)

    def _part_list(self, stored: list[StoredPart]) -> PartList:
        parts = self._parts_in([self.store.folder / part.name for part in stored])
        return PartList(parts, stored, digest_of(stored), self.store.folder_of_whole(stored))

    def _parts_in(self, folders: Sequence[Path]) -> list[Part]:
        if self.source.files:
            return [TokenizedPart(folder, self._tokenizer_file) for folder in folders]
        if self.source.dtype:
            return [array_part(folder, self.tokenizer.file) for folder in folders]
        return [replace(part, output=folder) for part, folder in zip(self._parts_in_place, folders, strict=True)]

    def _released_folders(self, cache: Path) -> list[Path]:
        if not self.source.indexed or self.source.dtype:
            return released_part_folders(cache)
        folders = numbered_folders(cache, len(self._parts_in_place))
        return [] if missing_paths(folders) else folders

    @cached_property
    def _parts_in_place(self) -> Sequence[PretokenizedPart]:
        """The parts of an `indexed` or `prepared` source, each with its key for the name of its output."""
        if self.source.prepared:
            return prepared_parts(other_build(self.source), self.store.folder, self.tokenizer.file)
        files = {file.url: file for file in self.inputs}
        parts = []
        for prefix in (file.url.removesuffix(".idx") for file in self.inputs if file.suffix == ".idx"):
            pair = [files[url] for url in (f"{prefix}.idx", f"{prefix}.bin") if url in files]
            key = digest([stamps_of(pair), self.tokenizer.fingerprint])
            parts.append(PretokenizedPart(self.store.folder / key, self.tokenizer.file, Path(prefix)))
        return parts

    def _index_arrays(self, dtype: str, run_pass: RunPass) -> list[StoredPart]:
        check_width(dtype, self.tokenizer.size)
        keys, origins, drafts = [], [], []
        for file, start, stop in ranges_of(self.inputs, dtype, self.task_bytes or tasks.TASK_BYTES):
            origins.append(digest([self.tokenizer.fingerprint, dtype, file.url, start, stop]))
            keys.append(digest([origins[-1], stamps_of([file]), *self._token_revisions]))
            drafts.append(IndexArrayTask(self.store.draft(keys[-1]), self.tokenizer.file, dtype, file, start, stop))
        return self._store(self._store_tasks(keys, origins, drafts), run_pass, "reading")

    def _tokenize(self, make_parts: draw.MakeParts, run_pass: RunPass) -> tuple[list[StoredPart], Sequence[Path]]:
        """Takes a `files` source through its steps. Returns its parts, and what else of the store it should keep."""
        source = self.source
        tokenizer = [
            self.tokenizer.fingerprint,
            self.tokenizer.file.fast,
            self.tokenizer.revision,
            *self._token_settings,
            *self._token_revisions,
        ]
        key = digest([source.template, source.prompt, source.prompt and PROMPT_REVISION, tokenizer])
        root = draw.pool_folder(self.inputs) if source.max_tokens else ""
        max_bytes = stream_bytes(source, self.inputs, self.task_bytes)
        group_bytes = max_bytes if source.max_tokens else tasks.group_bytes(self.inputs, max_bytes)
        feed = Feed.of_files(self.store, self.inputs, source.template, key, max_bytes, group_bytes, root)
        feed = replace(feed, step_words=words_of(" ".join(strings_in([step.definition() for step in source.steps]))))
        if source.shape == "chats":
            feed = feed.then(ConversationReader(source), "conversations")
        if source.shape == "pairs":
            feed = feed.then(PairReader(source), "pairs")
        for step, definition in zip(self._runnable_source.steps, self._step_definitions, strict=True):
            transform = transform_for(step)
            step_key = [definition, step_revisions(step)]
            if transform.needs_whole_source:
                feed = feed.past(transform, step_key, self._tokenizer_file, run_pass)
            else:
                feed = feed.then(transform, step_key, is_slow(transform))
        if source.max_tokens:
            return draw.draw(feed, source.max_tokens, make_parts, run_pass), feed.kept
        return make_parts(feed, feed.streams(run_pass), "reading"), feed.kept

    def _tokenize_task(self, feed: Feed, stream: Stream) -> TokenizeTask:
        draft = self.store.draft(feed.key_of(stream))
        return TokenizeTask(draft, self._tokenizer_file, feed.pipeline(stream), self.source)

    def _store_streams(self, run_pass: RunPass, feed: Feed, streams: Sequence[Stream], label: str) -> list[StoredPart]:
        store_tasks = self._store_tasks(
            [feed.key_of(stream) for stream in streams],
            [f"{self.tokenizer.fingerprint} {stream.name}" for stream in streams],
            [self._tokenize_task(feed, stream) for stream in streams],
        )
        cut_again(without_output(streams, [task.output for task in store_tasks]), run_pass)
        return self._store(store_tasks, run_pass, label)

    def _store_tasks(self, keys: Sequence[str], origins: Sequence[str], drafts: Sequence[Task]) -> list[StorePartTask]:
        store = self.store
        known = store.parts_by_key()
        outputs = (store.folder / known[key].name if key in known else store.done_marker(key) for key in keys)
        return list(map(StorePartTask, outputs, repeat(store), keys, origins, drafts))

    def _store(self, store_tasks: Sequence[StorePartTask], run_pass: RunPass, label: str) -> list[StoredPart]:
        run_pass(store_tasks, label)
        known = self.store.parts_by_key()
        return [known[task.key] for task in store_tasks]

    @cached_property
    def _runnable_source(self) -> Source:
        """The source with steps that know where to keep their replies and records."""
        return self.source.model_copy(
            update={"steps": [config_for_build(step, self.folder) for step in self.source.steps]}
        )


def listed_parts(cache: Path) -> list[StoredPart]:
    """Returns the parts that a version's folder lists, which may have been deleted since. Unfinished, it lists none."""
    return [StoredPart(*row) for row in read_json(cache / LISTING)["parts"]] if (cache / LISTING).is_file() else []


def listed_part_folders(cache: Path) -> list[Path]:
    """Returns the folders of a version's parts in order, or none unless all exist."""
    folders = [cache.with_name(STORE) / part.name for part in listed_parts(cache)] or released_part_folders(cache)
    return [] if missing_paths(folders) else folders


def paths_of_version(cache: Path) -> set[Path]:
    """Returns a version's folder, and what it uses of the store but for the files beside its parts."""
    if not (stored := listed_parts(cache)):
        return {cache}
    store = PartStore(cache.with_name(STORE))
    names = [*(part.name for part in stored), *read_json(cache / LISTING)["uses"]]
    return {cache, store.folder_of_whole(stored), store.receipts_folder, *(store.folder / name for name in names)}


def numbered_folders(cache: Path, count: int) -> list[Path]:
    return [cache / f"{index:05d}" for index in range(count)]


def released_part_folders(cache: Path) -> list[Path]:
    """Returns the parts that the first release made of a `files` source in this folder, or none unless all exist."""
    count = read_json(cache / RELEASED_TASKS)["tasks"] if (cache / RELEASED_TASKS).is_file() else 0
    folders = numbered_folders(cache, count)
    return [] if missing_paths(folders) else folders
