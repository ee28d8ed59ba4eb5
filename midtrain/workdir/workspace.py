"""A recipe with its folder: the base, the tokenizer and the sources' shards."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple
from functools import cache, cached_property, partial
from itertools import chain, islice
from pathlib import Path

from data_prep.build.source import SourceBuild
from data_prep.decontamination.detector import Benchmarks
from data_prep.decontamination.items import protected_items
from data_prep.read.documents import read_texts
from data_prep.read.inputs import find_inputs
from data_prep.tokenization.tokenizer import (
    PROBES,
    TRAINED_EOD,
    Tokenizer,
    TokenizerFile,
    find_tokenizer,
    train_tokenizer,
)
from megatron_ext.checkpoint.identify import Checkpoint, open_checkpoint, random_checkpoint
from midtrain.workdir.base_identity import identity_of_base
from midtrain.workdir.hub import download, fetch, is_hub_id, read_config
from midtrain.workdir.layout import Layout
from midtrain.workdir.lm_eval_tasks import Tasks
from midtrain_common.errors import MidtrainError, NotBuiltYet, NotFound, error_context
from midtrain_common.files import Json, digest, new_folder, read_json
from midtrain_common.locks import lock
from recipes.expand.run_graph import RunGraph
from recipes.expand.runs import BASE, CheckpointRef
from recipes.schema.recipe import Recipe

# Long enough for the tasks of a requeued job to be gone.
CLAIM_PATIENCE = 120
PIN = "stage.json"
TOKENIZER_TRAINING_DOCUMENTS = 200_000
"""From each source: BPE training holds its word counts in memory."""


def base_key(name: str) -> str:
    return name if name == BASE else f"bases.{name}"


class Workspace:
    def __init__(self, recipe: Recipe, pinned_shards: Mapping[str, Path] | None = None) -> None:
        self.recipe, self.root, self.pinned_shards = recipe, recipe.workdir, dict(pinned_shards or {})
        self.runs = self.steps = RunGraph(recipe)
        self.layout = Layout(self.root)
        self.writable = self.may_build = False
        self.builds: dict[str, SourceBuild] = {}
        self._sound_shards: dict[str, Path] = {}
        """Telling takes a look at every file of a build, and every stage asks."""
        self.fetched: set[Path] = set()
        self.absent: dict[str, NotFound] = {}
        self.stand_ins: dict[str, Checkpoint] = {}
        """For bases that are out of reach, in commands that only check."""
        self.tasks, self._given_base = Tasks(recipe), cache(self._open_base)
        self.base_named, self.base_identity = cache(self._base_named), cache(self._base_identity)

    @contextmanager
    def locked(self, shared: bool = False, builds: bool = True) -> Iterator[None]:
        """Only a holder may write. Slurm jobs share the lock, and each claims what it works on."""
        with lock(self.root / ".locks" / "workdir", str(self.root), shared, patience=1):
            self.writable, self.may_build = True, builds
            try:
                yield
            finally:
                self.writable = self.may_build = False
                self.tasks.close()

    def claim(self, name: str, patience: float = CLAIM_PATIENCE) -> AbstractContextManager[None]:
        return lock(self.root / ".locks" / name, f"'{name}' of {self.root}", False, patience)

    def stage_folder(self, name: str) -> Path:
        return self.root / "stages" / name

    def evals_path(self, model: CheckpointRef) -> Path:
        return self.stage_folder(model.name) / (f"evals-step-{model.step}.json" if model.step else "evals.json")

    def fetch(self, location: str, weights: bool = False) -> Path:
        if location in self.absent:
            raise self.absent[location]
        try:
            path = fetch(location, weights, self.root / "hub", pin=self.writable)
        except NotFound as error:
            raise self.absent.setdefault(location, error) from None
        # The files of a hub snapshot are links into the folder two levels up.
        self.fetched.add(path.parents[1] if is_hub_id(location) else path if path.is_dir() else path.parent)
        return path

    def fetch_all(self) -> None:
        """All that needs the network, so that no job does."""
        for name, base in self.recipe.all_bases.items():
            if base.path:
                with error_context(base_key(name)):
                    self.fetch(base.path, weights=True)
        if self.recipe.tokenizer.path:
            self.fetch(self.recipe.tokenizer.path)

    def fetch_tasks(self) -> None:
        if self.writable:
            with self.claim("tasks", patience=math.inf):
                self.tasks.fetch()

    def fetch_data_models(self) -> None:
        data, sources = self.recipe.data, self.recipe.sources.values()
        models = [model for source in sources for step in source.steps for model in step.models()]
        for model in [*models, *[data.embedding_model] * data.decontaminate_paraphrases]:
            if is_hub_id(model):
                self.fetched.add(download(model, None, ["*.json", "*.txt", "*.model", "model*.safetensors"]).parents[1])

    def _config(self, given: str | Json) -> Json:
        return given if isinstance(given, dict) else read_config(self.fetch(given))

    def _open_base(self, name: str) -> Checkpoint | None:
        base = self.recipe.all_bases.get(name)
        if not base or not base.path:
            return None
        with error_context(base_key(name)):
            config = self._config(base.architecture) if base.architecture else None
            return open_checkpoint(self.fetch(base.path), config)

    def _base_named(self, name: str) -> Checkpoint:
        """Its weights may not be downloaded yet."""
        if given := self.stand_ins.get(name) or self._given_base(name):
            return given
        with error_context(f"{base_key(name)}.init"):
            config = self._config(self.recipe.all_bases[name].init or {})
        try:
            implied = {"vocab_size": self.tokenizer.size, "eos_token_id": self.tokenizer.eod}
        except (NotBuiltYet, NotFound):
            implied = {"vocab_size": self.recipe.tokenizer.vocab}
        with error_context(f"{base_key(name)}.init"):
            return random_checkpoint({"bos_token_id": None, "pad_token_id": None} | implied | config)

    @property
    def base(self) -> Checkpoint:
        return self.base_named(BASE)

    def _base_identity(self, name: str) -> str:
        self.fetch_all()
        return identity_of_base(self.base_named(name), self.root / "bases" / f"{name}.json", self.writable)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if BASE in self.stand_ins and not (self.recipe.tokenizer.path or self.recipe.tokenizer.train):
            raise NotFound("tokenizer: it is the base's, which is not here.")
        wanted, base = self.recipe.tokenizer, None if BASE in self.stand_ins else self._given_base(BASE)
        own = find_tokenizer(base.tokenizer_folder) if base else None
        with error_context("tokenizer"):
            if wanted.train:
                path: Path | None = self._trained_tokenizer()
            elif not (path := find_tokenizer(self.fetch(wanted.path)) if wanted.path else own):
                lacking = f"there is no tokenizer.json or tokenizer.model at {wanted.path}"
                raise MidtrainError(f"{lacking}." if wanted.path else "required, because the base holds none.")
            assert path
            tokenizer = Tokenizer(TokenizerFile(path, wanted.eod, base.architecture.eod if base else None, wanted.fast))
            if (
                own
                and own != path
                and not tokenizer.agrees_with(Tokenizer(TokenizerFile(own, model_eod=0)), PROBES[:1])
            ):
                raise MidtrainError(f"it gives other ids than the base's own, {own}. Leave the key out.")
        return tokenizer

    def _trained_tokenizer(self) -> Path:
        wanted, sources = self.recipe.tokenizer, [self.recipe.sources[name] for name in self.recipe.tokenizer.train]
        if not all(source.files and source.template for source in sources):
            raise MidtrainError("it is trained on a source's 'text', which an indexed, chat or QA source lacks.")
        inputs = [(source.text, [astuple(file) for file in find_inputs(source.files)]) for source in sources]
        folder = self.root / "tokenizer" / f"trained-{digest([inputs, wanted.vocab, wanted.eod])}"
        if not folder.is_dir():
            if not self.may_build:
                raise NotBuiltYet("it is not trained yet.")
            texts = (islice(read_texts(source.files, source.text), TOKENIZER_TRAINING_DOCUMENTS) for source in sources)
            eod = wanted.eod or TRAINED_EOD
            self._make_once(folder, partial(train_tokenizer, chain.from_iterable(texts), wanted.vocab, eod))
        return folder / "tokenizer.json"

    @cached_property
    def tokenizer_folder(self) -> Path:
        """The files that go with every checkpoint and export."""
        folder = self.root / "tokenizer" / digest([self.tokenizer.fingerprint, self.tokenizer.settings])
        self._make_once(folder, self.tokenizer.save)
        return folder

    def _make_once(self, folder: Path, fill: Callable[[Path], None]) -> None:
        with self.claim("tokenizer", patience=math.inf):
            if not folder.is_dir():
                with new_folder(folder) as draft:
                    fill(draft)

    @cached_property
    def _benchmarks(self) -> dict[bool, Benchmarks]:
        """With and without the search for paraphrases."""
        self.fetch_tasks()
        items, folder = (*protected_items(self.recipe), *self.tasks.items()), self.root / "benchmarks"
        models = {True: self.recipe.data.embedding_model, False: None}
        return {slow: Benchmarks(items, model, folder) for slow, model in models.items() if items}

    def build(self, name: str) -> SourceBuild:
        if name not in self.builds:
            source, data = self.recipe.sources[name], self.recipe.data
            slow = data.decontaminate_paraphrases and source.decontaminate_paraphrases
            benchmarks = self._benchmarks.get(slow) if source.decontaminate else None
            rivals = tuple(map(self.build, self.recipe.rivals_of(name)))
            self.builds[name] = SourceBuild(
                folder := self.root / "data" / name,
                source,
                self.tokenizer,
                data,
                benchmarks,
                rivals,
                peers=lambda: list(map(self.build, self.recipe.sources)),
                is_sft_data=name in self.recipe.sft_sources,
                in_use=tuple(build for build in self._builds_in_use if build.parent == folder),
                may_write=self.writable,
            )
        return self.builds[name]

    @cached_property
    def _builds_in_use(self) -> list[Path]:
        pins = map(read_json, self.root.glob(f"stages/*/{PIN}"))
        return sorted({self.root / folder for pin in pins for folder in pin["shards"].values()})

    def check_sources(self) -> None:
        """Finds every source's inputs. Each build depends on them all, and an error should name the one at fault."""
        for name in self.recipe.sources:
            build = self.build(name)
            with error_context(f"sources.{name}"):
                _ = build.history.definition

    def shards(self, name: str) -> Path:
        if found := self.pinned_shards.get(name) or self._sound_shards.get(name):
            return found
        build = self.build(name)
        with error_context(f"sources.{name}"):
            _ = build.history.definition
            try:
                if build.done:
                    return self._sound_shards.setdefault(name, build.shards)
            except NotFound:
                raise NotBuiltYet("it is prepared together with another source, whose files are not here.") from None
            if not self.writable and (released := build.history.released_shards()):
                return released
            raise NotBuiltYet(f"{build.damage or 'it is not prepared yet.'} Run `midtrain prepare` first.")
