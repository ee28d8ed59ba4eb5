"""A rehearsal's data: a sample of the files that are on this machine, and labelled, generated text for the rest."""

import json
import random
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.parts.source_parts import decoded_texts
from data_prep.read import builtin
from data_prep.read.inputs import find_inputs
from data_prep.read.readers import read_records
from data_prep.shards.dataset import TokenizedDataset
from data_prep.tokenization.tokenizer import TRAINED_EOD, train_tokenizer
from evals.measures.probe_tasks import ADJECTIVES, NOUNS
from midtrain.commands.rehearsal.chats import as_conversation, shortened_conversations
from midtrain.commands.rehearsal.pairs import PAIR_TEMPLATES, as_pair, shortened_pairs
from midtrain.commands.rehearsal.scale import BASE_LENGTH, Scale
from midtrain.workdir.offline import absence
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, write_bytes
from recipes.schema.base import SourceStep
from recipes.schema.sources import INHERITED_KEYS, Source
from recipes.schema.steps.filters import Length
from recipes.schema.steps.transforms import AggregationTasks, Fim

SAMPLE_BYTES = 200_000
MIN_SAMPLE_ROWS = 8
MAX_SAMPLE_ROWS = 2000
MAX_TOKENS = 20_000
"""What a source's `max_tokens` is lowered to. A whole sample has more, so the draw is rehearsed too."""
VOCAB_SIZE = 1024
LABEL = "Generated stand-in for {}, not real data."
VERBS = ("finds", "keeps", "moves", "needs", "paints", "sells", "watches")


def generate_rows(name: str, count: int, sentences: int, section: str = "") -> Iterator[Json]:
    """Yields `count` records whose `text` has one to three times `sentences` random sentences.

    The text depends only on `section` and `name`.
    """
    rng = random.Random(section + name)

    def noun_phrase() -> str:
        return f"{rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}"

    for index in range(count):
        sentence_count = rng.randint(sentences, 3 * sentences)
        text = " ".join(f"The {noun_phrase()} {rng.choice(VERBS)} a {noun_phrase()}." for _ in range(sentence_count))
        yield {"id": f"stand-in-{index}", "prompt": f"[{LABEL.format(name)}]\n", "text": text, "answer": str(index)}


def first_rows(rows: Iterable[Json]) -> Iterator[Json]:
    """Yields about SAMPLE_BYTES of the rows, from their start."""
    size = 0
    for index, row in enumerate(islice(rows, MAX_SAMPLE_ROWS)):
        if index >= MIN_SAMPLE_ROWS and size > SAMPLE_BYTES:
            return
        size += len(str(row))
        yield row


def as_text(value: object) -> str:
    """Returns a record's value that JSON has no type for, such as bytes or a date, as text."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


class StandIns:
    """Writes a rehearsal's input files into `folder`, and returns the parts of the recipe that name them.

    It is also the `StandInMaker` with which each kind of measurement shrinks its own inputs.
    """

    def __init__(self, workspace: Workspace, folder: Path, scale: Scale) -> None:
        self.workspace = workspace
        self.folder = folder
        self.scale = scale
        self.replaced: dict[str, list[str]] = {}
        """The names of the sources, benchmarks and tasks that were replaced, by the reason that the user is told."""

    def tokenizer(self) -> str:
        """Trains a small tokenizer, and returns its folder. A real vocabulary would be nearly all of the model."""
        sources = self.workspace.recipe.sources.values()
        controls = {token for source in sources for token in source.special_tokens or []}
        controls |= {
            token for source in sources for step in source.steps if isinstance(step, Fim) for token in step.tokens
        }
        sentinels = sorted(controls - {TRAINED_EOD})
        rows = chain(builtin.python_docs(), islice(builtin.math(), 500), generate_rows("tokenizer", 50, 10))
        folder = self.folder / "tokenizer"
        folder.mkdir(parents=True)
        train_tokenizer((row["text"] for row in rows), VOCAB_SIZE, TRAINED_EOD, folder, sentinels)
        return str(folder)

    def source(self, name: str, source: Source, written: Json) -> Json:
        """Returns the source's entry for the rehearsal's recipe. `written` is its entry in the real one."""
        entry = {key: value for key, value in written.items() if key not in ("indexed", "dtype", "prepared")}
        entry["max_epochs"] = 10**6
        if source.max_tokens:
            entry["max_tokens"] = min(source.max_tokens, MAX_TOKENS)
        if source.prepared:
            entry |= source.model_dump(include=set(INHERITED_KEYS), exclude_none=True)
            if not source.prepared_build and self.workspace.recipe.data.licenses:
                # The licence of a source that is not here cannot be checked.
                entry.setdefault("license", self.workspace.recipe.data.licenses[0])
        if source.shape == "pairs":
            return self._pairs(name, source, entry)
        if source.shape == "chats":
            return self._conversations(name, source, entry)
        if not self._is_readable(source):
            return entry | self._generated_source(name, source, "sources that are not here")
        if source.generators:
            return entry | self._generated_source(name, source, "sources that call a server")
        if source.prepared_build:
            path = self._write_rows(f"sample-{name}", first_rows(self._prepared_rows(source.prepared_build)))
            return entry | {"files": path} | ({"prompt": "{prompt}"} if source.has_prompts else {})
        rows = self._decoded_rows(source) if source.indexed else self._rows(source)
        steps = [self._step(*pair) for pair in zip(source.steps, written.get("steps", []), strict=True)]
        return entry | {"files": self._write_rows(f"sample-{name}", first_rows(rows)), "steps": steps}

    def protected_sets(self) -> list[Json]:
        """Returns the rehearsal's `data.decontaminate`."""
        entries = []
        for index, protected in enumerate(self.workspace.recipe.data.decontaminate):
            if self.is_absent(protected.files):
                path = self._generate("data", f"decontaminate.{index}", "benchmarks that are not here", 4, 2)
                entries.append({"name": protected.name, "files": path, "question": "{text}"})
            else:
                entries.append(protected.model_dump(exclude_unset=True))
        return entries

    def is_absent(self, files: list[str]) -> bool:
        return bool(absence(lambda: find_inputs(files)))

    def generated_rows(self, name: str, count: int, sentences: int) -> Iterable[Json]:
        return generate_rows(name, count, sentences)

    def generated_file(self, name: str, reason: str, count: int, sentences: int) -> str:
        return self._generate("evals", name, reason, count, sentences)

    def write_file(self, file_name: str, content: str) -> str:
        path = self.folder / file_name
        write_bytes(path, content.encode())
        return str(path)

    def note(self, reason: str, name: str) -> None:
        self.replaced.setdefault(reason, []).append(name)

    def scaled_length(self, tokens: int, least: int = BASE_LENGTH) -> int:
        return self.scale.length(tokens, least)

    def _write_rows(self, name: str, rows: Iterable[Json]) -> str:
        return self.write_file(f"{name}.jsonl", "".join(json.dumps(row, default=as_text) + "\n" for row in rows))

    def _generate(self, section: str, name: str, reason: str, count: int, sentences: int) -> str:
        """Writes generated records, notes that they stand in for `reason`, and returns their path.

        Each section of the recipe has a folder and texts of its own, since two sections may use one name.
        """
        self.note(f"Generated text stands in for {reason}", name)
        return self._write_rows(f"{section}/generated-{name}", generate_rows(name, count, sentences, section))

    def _is_readable(self, source: Source) -> bool:
        """Returns whether the source's files are here, and for one of tokens the tokenizer to decode them with."""
        if absence(lambda: self.workspace.list_inputs(source)):
            return False
        return bool(source.files) or not absence(lambda: self.workspace.tokenizer)

    def _generated_source(self, name: str, source: Source, reason: str) -> Json:
        """Returns the keys that make a source read generated text. Each document starts with the label."""
        templates = {"prompt": "{prompt}", "text": "{text}"} if source.has_prompts else {"text": "{prompt}{text}"}
        if source.reference:
            templates = {"prompt": "{prompt}{text}", "reference": "{answer}"}
        elif source.tests:
            templates = {"prompt": "{prompt}{text}", "tests": "assert answer() == {answer}"}
        path = self._generate("sources", name, reason, count=24, sentences=15)
        return templates | {"files": path, "steps": [], "origin": LABEL.format(name), "synthetic": True}

    def _conversations(self, name: str, source: Source, entry: Json) -> Json:
        """Returns the entry of a source of conversations, with messages that are short enough for the miniature."""
        entry = {key: value for key, value in entry.items() if key not in ("text", "prompt", "chat", "max_length")}
        if self._is_readable(source) and not source.generators:
            rows = first_rows(shortened_conversations(self.workspace.list_inputs(source), source))
        else:
            self.note("Generated text stands in for sources that are not here or call a server", name)
            entry |= {"origin": LABEL.format(name), "synthetic": True}
            rows = map(as_conversation, generate_rows(name, 200, 1, "sources"))
        return entry | {"files": self._write_rows(f"sample-{name}", rows), "messages": "messages", "steps": []}

    def _pairs(self, name: str, source: Source, entry: Json) -> Json:
        """Returns the entry of a source of pairs, with texts that are short enough for the miniature."""
        entry = {key: value for key, value in entry.items() if key not in ("messages", "max_length")}
        if self._is_readable(source) and not source.generators:
            rows = first_rows(shortened_pairs(self.workspace.list_inputs(source), source))
        else:
            self.note("Generated text stands in for sources that are not here or call a server", name)
            entry |= {"origin": LABEL.format(name), "synthetic": True}
            rows = map(as_pair, generate_rows(name, 200, 1, "sources"))
        path = self._write_rows(f"sample-{name}", rows)
        return entry | PAIR_TEMPLATES | {"files": path, "chat": source.is_chat, "steps": []}

    def _rows(self, source: Source) -> Iterator[Json]:
        for file in self.workspace.list_inputs(source):
            for record in read_records(file):
                yield record.fields()

    def _decoded_rows(self, source: Source) -> Iterator[Json]:
        """Returns an `indexed` source's documents as text, for the rehearsal's tokenizer to encode anew."""
        texts = decoded_texts(source, self.workspace.list_inputs(source), self.workspace.tokenizer.file)
        return ({"text": text} for text in texts)

    def _prepared_rows(self, build: Path) -> Iterator[Json]:
        """Yields the training documents of another workdir's build as text, each divided after its prompt."""
        dataset = TokenizedDataset(build)
        for block in range(len(dataset.block_tokens)):
            documents = dataset.documents_in(np.array([block]))
            for number, start, length in np.column_stack(
                [documents.number, documents.start, documents.length]
            ).tolist():
                prompt, text = np.split(dataset.read(number, start, length), [dataset.prompt_length(number)])
                yield {"prompt": self._decode(prompt), "text": self._decode(text)}

    def _decode(self, tokens: np.ndarray) -> str:
        tokenizer = self.workspace.tokenizer
        return tokenizer.codec.decode([token for token in tokens.tolist() if token != tokenizer.eod])

    def _step(self, step: SourceStep, written: Any) -> Any:
        """Returns a source step as it is written, unless it depends on lengths that a sample may not have."""
        if isinstance(step, Length):
            return {"length": {"min": 1}}
        if isinstance(step, AggregationTasks):
            settings = step.model_dump(exclude_unset=True) | {"section": self.scale.length(step.section)}
            return {"aggregation_tasks": settings}
        return written
