"""A recipe with its folder: the base, the tokenizer and the sources' shards."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import filelock

from data_prep.documents import read_texts
from data_prep.inputs import find_inputs
from data_prep.prepare import SourceBuild
from data_prep.tokenizer import PROBES, TRAINED_EOD, Tokenizer, TokenizerFile, find_tokenizer, train_tokenizer
from megatron_ext.formats.checkpoint import Checkpoint, open_checkpoint, random_checkpoint
from midtrain.hub import fetch, read_config
from recipes.errors import MidtrainError, about
from recipes.schema import Recipe
from recipes.steps import Origin, Steps
from recipes.storage import Json, digest, new_folder

TOKENIZER_TRAINING_DOCUMENTS = 200_000
"""From each source: BPE training holds its word counts in memory."""


class NotBuiltYet(MidtrainError):
    """Something that `prepare` makes, asked for by a command that only looks."""


class Workspace:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.root = recipe, recipe.workdir
        self.steps = Steps(recipe)
        self.writable = False
        self.builds: dict[str, SourceBuild] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Only the holder may write. The system lets go of the lock when the holder dies."""
        self.root.mkdir(parents=True, exist_ok=True)
        lock, holder = filelock.FileLock(self.root / ".lock"), self.root / ".lock-holder"
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            who = holder.read_text() if holder.is_file() else "another process"
            raise MidtrainError(f"{self.root} is in use by {who}. Wait for it, or choose another workdir.") from None
        try:
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
            self.writable = True
            yield
        finally:
            self.writable = False
            lock.release()

    def stage_folder(self, name: str) -> Path:
        return self.root / "stages" / name

    def evals_path(self, model: Origin) -> Path:
        return self.stage_folder(model.name) / (f"evals-step-{model.step}.json" if model.step else "evals.json")

    def fetch(self, location: str, weights: bool = False) -> Path:
        return fetch(location, weights, self.root / "hub", pin=self.writable)

    def _config(self, given: str | Json) -> Json:
        return given if isinstance(given, dict) else read_config(self.fetch(given))

    @cached_property
    def _given_base(self) -> Checkpoint | None:
        base = self.recipe.base
        if not base or not base.path:
            return None
        with about("base"):
            config = self._config(base.architecture) if base.architecture else None
            return open_checkpoint(self.fetch(base.path), config)

    @cached_property
    def base(self) -> Checkpoint:
        """Its weights may not be downloaded yet."""
        if self._given_base:
            return self._given_base
        assert self.recipe.base and self.recipe.base.init
        with about("base.init"):
            config = self._config(self.recipe.base.init)
        try:
            implied = {"vocab_size": self.tokenizer.size, "eos_token_id": self.tokenizer.eod}
        except NotBuiltYet:
            implied = {"vocab_size": self.recipe.tokenizer.vocab}
        with about("base.init"):
            return random_checkpoint({"bos_token_id": None, "pad_token_id": None} | implied | config)

    @cached_property
    def base_identity(self) -> str:
        if self.recipe.base and self.recipe.base.path:
            with about("base"):
                self.fetch(self.recipe.base.path, weights=True)
        return self.base.identity()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        wanted, base = self.recipe.tokenizer, self._given_base
        own = find_tokenizer(base.tokenizer_folder) if base else None
        with about("tokenizer"):
            if wanted.train:
                path: Path | None = self._trained_tokenizer()
            elif not (path := find_tokenizer(self.fetch(wanted.path)) if wanted.path else own):
                lacking = f"there is no tokenizer.json or tokenizer.model at {wanted.path}"
                raise MidtrainError(f"{lacking}." if wanted.path else "required, because the base holds none.")
            assert path
            tokenizer = Tokenizer(TokenizerFile(path, wanted.eod, base.architecture.eod if base else None))
            if own and own != path:
                theirs = Tokenizer(TokenizerFile(own, model_eod=0)).codec
                if theirs.encode(PROBES[:1]) != tokenizer.codec.encode(PROBES[:1]):
                    raise MidtrainError(f"it gives other ids than the base's own, {own}. Leave the key out.")
        return tokenizer

    def _trained_tokenizer(self) -> Path:
        wanted, sources = self.recipe.tokenizer, [self.recipe.sources[name] for name in self.recipe.tokenizer.train]
        if not all(source.files for source in sources):
            raise MidtrainError("an indexed source has no text to train on.")
        inputs = [(source.text, [astuple(file) for file in find_inputs(source.files)]) for source in sources]
        folder = self.root / "tokenizer" / f"trained-{digest([inputs, wanted.vocab, wanted.eod])}"
        if not folder.is_dir():
            if not self.writable:
                raise NotBuiltYet("it is not trained yet.")
            texts = (islice(read_texts(source.files, source.text), TOKENIZER_TRAINING_DOCUMENTS) for source in sources)
            with new_folder(folder) as draft:
                train_tokenizer(chain.from_iterable(texts), wanted.vocab, wanted.eod or TRAINED_EOD, draft)
        return folder / "tokenizer.json"

    @cached_property
    def tokenizer_folder(self) -> Path:
        """The files that go with every checkpoint and export."""
        folder = self.root / "tokenizer" / digest([self.tokenizer.fingerprint, self.tokenizer.settings])
        if not folder.is_dir():
            with new_folder(folder) as draft:
                self.tokenizer.save(draft)
        return folder

    def build(self, name: str) -> SourceBuild:
        if name not in self.builds:
            folder, holdout = self.root / "data" / name, self.recipe.data.holdout_tokens
            self.builds[name] = SourceBuild(folder, self.recipe.sources[name], self.tokenizer, holdout)
        return self.builds[name]

    def shards(self, name: str) -> Path:
        build = self.build(name)
        with about(f"sources.{name}"):
            if not build.done:
                raise NotBuiltYet("it is not prepared yet. Run `midtrain prepare` first.")
        return build.shards
