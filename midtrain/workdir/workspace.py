"""A recipe together with its workdir: its bases, its tokenizer and its sources' shards."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import astuple
from functools import cache, cached_property, partial
from itertools import chain, islice
from pathlib import Path

from data_prep.build.source import SourceBuild
from data_prep.decontamination.benchmarks import Benchmarks
from data_prep.decontamination.item_sets import file_item_sets
from data_prep.parts.source_parts import inputs_of
from data_prep.read.documents import read_texts
from data_prep.read.inputs import InputFile
from data_prep.remote.settings import downloads_folder, mirrored
from data_prep.remote.store import is_remote
from data_prep.tokenization.chat_template import read_template
from data_prep.tokenization.folders import is_whole, write_unless_whole
from data_prep.tokenization.identity import TokenizerIdentity, inputs_digest, saved_identity
from data_prep.tokenization.tokenizer import (
    SAMPLE_TEXTS,
    TRAINED_EOD,
    Tokenizer,
    TokenizerFile,
    find_tokenizer,
    shared_tokenizer,
    train_tokenizer,
)
from data_prep.tokenization.tokenizer_settings import refuse_two_eos_tokens
from megatron_ext.checkpoint.identify import Checkpoint, open_checkpoint, random_checkpoint, refuse_adapter
from midtrain.workdir.base_identity import identity_of_base
from midtrain.workdir.dpo_lengths import count_dpo_steps
from midtrain.workdir.fetching.downloading import download_unasked
from midtrain.workdir.fetching.remote_files import is_fetched, is_listed, remote_patterns, wanted_files
from midtrain.workdir.hub import cache_of, download, fetch, is_hub_id, read_config
from midtrain.workdir.layout import Layout
from midtrain.workdir.lm_eval_tasks import LmEvalTasks
from midtrain.workdir.sharing.prepared_sources import folders_read, record_use, refuse_unusable, with_other_build
from midtrain.workdir.sharing.recipe_records import write_recipe_record
from midtrain.workdir.steering.parents import ParentsAtStart
from midtrain_common.errors import MidtrainError, NotBuiltYet, NotFound, error_context
from midtrain_common.faults import is_passing, with_retries
from midtrain_common.files import Json, digest
from midtrain_common.locks import hold_lock
from midtrain_common.spares import read_json_or_spare
from recipes.expand.run_graph import RunGraph
from recipes.schema.base import BASE
from recipes.schema.recipe import Recipe
from recipes.schema.sources import Source
from recipes.schema.stages import ProbeStage

CLAIM_TIMEOUT = 120
"""Seconds to wait for a claim by default: long enough for the tasks of a requeued job to be gone."""
TOKENIZER_TRAINING_DOCUMENTS = 200_000
"""The most documents of one source that a tokenizer is trained on. BPE training holds its word counts in memory."""
DATA_MODEL_FILES = ["*.json", "*.txt", "*.model", "model*.safetensors"]


def base_key(name: str) -> str:
    """The recipe key of the named base, for messages."""
    return name if name == BASE else f"bases.{name}"


class Workspace:
    """Finds a recipe's inputs and what has been built from them. It writes only inside `locked`."""

    def __init__(self, recipe: Recipe, submitted_shards: Mapping[str, Path] | None = None) -> None:
        self.recipe = recipe.model_copy(update={"sources": dict(recipe.sources), "stages": dict(recipe.stages)})
        """The recipe, with what the other workdir says of each `prepared` source, and the length of each DPO probe."""
        self.root = recipe.workdir
        self.layout = Layout(self.root)
        self._prepared_as_written = {name: source for name, source in recipe.sources.items() if source.prepared}
        self._find_other_builds()
        self.submitted_shards = dict(submitted_shards or {})
        """Inside a Slurm job: the shards that its submission settled on, by source. Their inputs are not looked at."""
        count_dpo_steps(self.recipe, self.layout, self._last_build)
        self.runs = RunGraph(self.recipe, ParentsAtStart(self.recipe, self.layout))
        self.tasks = LmEvalTasks(self.recipe)
        self.list_inputs: Callable[[Source], list[InputFile]] = self._list_inputs_once
        """Lists a source's input files. A Slurm job replaces it, so that a submission lists them only once."""
        self._inputs: dict[tuple[str | None, ...], list[InputFile] | MidtrainError] = {}
        self.writable = False
        self.fetched: set[Path] = set()
        """The folders of the models and tokenizers that have been looked up, which a container must mount."""
        self.stand_ins: dict[str, Checkpoint] = {}
        """Random models that take the place of absent bases, in commands that only check."""
        self.base_named = cache(self._base_named)
        self.base_identity = cache(self._base_identity)
        self._base_checkpoint = cache(self._open_base)
        self._builds: dict[str, SourceBuild] = {}
        self._prepared: dict[str, Path] = {}
        """Shards found whole, by source. Finding that out looks at every file of a build, and every run asks."""
        self._not_found: dict[tuple[str, bool, bool], NotFound] = {}

    def expect_changes(self, restart: Sequence[str], amend: bool) -> None:
        """Expands the recipe as `--restart` and `--amend` will leave the workdir. Call it before using `runs`."""
        if restart or amend:
            restarted = {run.stage for run in self.runs.with_descendants(restart)}
            count_dpo_steps(self.recipe, self.layout, self._last_build, restarted)
            self.runs = RunGraph(self.recipe, ParentsAtStart(self.recipe, self.layout, restarted, amend))

    def _last_build(self, name: str) -> Path:
        """The folder with the manifest of the source as it was last prepared. Finding it looks at no input."""
        return self.submitted_shards.get(name) or self.layout.source(name)

    def recount_steps(self) -> bool:
        """Expands the recipe again if the sources, as now prepared, give a probe another length. Returns whether so."""
        if has_changed := count_dpo_steps(self.recipe, self.layout, self.shards):
            self.runs = RunGraph(self.recipe, self.runs.parent_at_start)
        return has_changed

    # Locks.

    @contextmanager
    def locked(self, shared: bool = False) -> Iterator[None]:
        """Holds the workdir's lock, which permits writing. Slurm jobs share it, and each claims what it works on."""
        with hold_lock(self.layout.lock("workdir"), str(self.root), shared=shared, timeout=1):
            self.writable = True
            try:
                yield
            finally:
                self.writable = False
                self.tasks.close()

    def claim(self, name: str, timeout: float = CLAIM_TIMEOUT) -> AbstractContextManager[None]:
        """Holds an exclusive lock on one piece of work, among processes that share the workdir's lock."""
        return hold_lock(self.layout.lock(name), f"'{name}' of {self.root}", shared=False, timeout=timeout)

    # Downloads.

    def fetch(self, location: str, weights: bool = False) -> Path:
        """The local path of a folder, a file, a URL or a hub id. A remote model's weights come only with `weights`."""
        key = (location, weights, self.writable)
        if key in self._not_found:
            raise self._not_found[key]
        try:
            path = fetch(location, weights, self.layout.hub_commits, pin=self.writable)
        except NotFound as error:
            # A writer's node is tried again after a passing fault.
            if not (self.writable and is_passing(error)):
                self._not_found[key] = error
            raise
        if is_remote(location):
            self.fetched.add(downloads_folder())
        elif is_hub_id(location):
            self.fetched.add(cache_of(path))
        else:
            self.fetched.add(path if path.is_dir() else path.parent)
        return path

    def base_folder(self, location: str) -> Path:
        """A base's folder, with what `open_checkpoint` reads: of a hub model its config, and at a URL all files."""
        return self.fetch(location, weights=is_remote(location))

    def fetch_bases(self) -> None:
        """Downloads the bases' weights and the tokenizer."""
        for name, base in self.recipe.all_bases.items():
            if base.path and not (name in self.stand_ins and is_remote(base.path)):
                with error_context(base_key(name)):
                    self.fetch(base.path, weights=True)
        if self.recipe.tokenizer.path:
            self.fetch(self.recipe.tokenizer.path)

    def fetch_tasks(self) -> None:
        """Downloads the items of lm-eval's tasks, if the workdir is writable."""
        if self.writable:
            with self.claim("tasks", timeout=math.inf):
                self.tasks.fetch()

    def fetch_arrays(self, source: Source) -> None:
        """Downloads the remote files of an `indexed` source, which are read in place. Only a writer does."""
        if not (source.indexed and (patterns := remote_patterns(source))):
            return
        if self.writable:
            download_unasked(with_retries(wanted_files, "an indexed source", patterns))
        elif not is_listed(source):
            raise NotFound("its files are not downloaded yet. Run `midtrain fetch`.")

    @property
    def data_models(self) -> list[str]:
        """The hub ids of the models that source steps and decontamination load."""
        models = [model for source in self.recipe.sources.values() for step in source.steps for model in step.models()]
        if self.recipe.data.decontaminate_paraphrases:
            models.append(self.recipe.data.embedding_model)
        return list(filter(is_hub_id, dict.fromkeys(models)))

    def fetch_all(self) -> None:
        """Downloads all that jobs can read only from disk: every model, task and `indexed` source."""
        self.fetch_bases()
        for model in self.data_models:
            self.fetched.add(cache_of(download(model, None, DATA_MODEL_FILES)))
        for name, source in self.recipe.sources.items():
            with error_context(f"sources.{name}"):
                self.fetch_arrays(source)
            if source.prepared_build:
                self.fetched |= folders_read(source.prepared_build)
            if remote_patterns(source) and downloads_folder().is_dir():
                self.fetched.add(downloads_folder())
        self.fetch_tasks()

    @cached_property
    def reads_from_hub(self) -> bool:
        """Whether a data job may have to read a source's files from the hub, because not all of them are fetched."""
        patterns = (pattern for source in self.recipe.sources.values() for pattern in remote_patterns(source))
        return not all(is_fetched(pattern) for pattern in patterns if mirrored(pattern).startswith("hf://"))

    # Bases.

    def _config(self, given: str | Json) -> Json:
        return given if isinstance(given, dict) else read_config(self.fetch(given))

    def _open_base(self, name: str) -> Checkpoint | None:
        """The named base's checkpoint, or None if it has random weights."""
        base = self.recipe.all_bases.get(name)
        if not base or not base.path:
            return None
        with error_context(base_key(name)):
            config = self._config(base.architecture) if base.architecture else None
            checkpoint = open_checkpoint(self.base_folder(base.path), config)
            # Started stages go on from the weights that they began with.
            if checkpoint.has_adapter and not any(self.layout.stage(run).is_dir() for run in self.runs.by_name):
                refuse_adapter(checkpoint)
            return checkpoint

    def _base_named(self, name: str) -> Checkpoint:
        """The named base, or its stand-in. Its weights may not be downloaded yet."""
        if checkpoint := self.stand_ins.get(name) or self._base_checkpoint(name):
            return checkpoint
        with error_context(f"{base_key(name)}.init"):
            config = self._config(self.recipe.all_bases[name].init or {})
        try:
            from_tokenizer = {"vocab_size": self.tokenizer.size, "eos_token_id": self.tokenizer.eod}
        except (NotBuiltYet, NotFound):
            from_tokenizer = {"vocab_size": self.recipe.tokenizer.vocab}
        with error_context(f"{base_key(name)}.init"):
            return random_checkpoint({"bos_token_id": None, "pad_token_id": None} | from_tokenizer | config)

    @property
    def base(self) -> Checkpoint:
        return self.base_named(BASE)

    def _base_identity(self, name: str) -> str:
        self.fetch_bases()
        return identity_of_base(self.base_named(name), self.layout.base_checksums(name), self.writable)

    # The tokenizer.

    @cached_property
    def chat_template(self) -> str | None:
        """The text of the chat template that the recipe names, if it names one."""
        if not (location := self.recipe.tokenizer.chat_template):
            return None
        with error_context("tokenizer.chat_template"):
            return read_template(Path(location) if location.endswith(".jinja") else self.fetch(location))

    @cached_property
    def _tokenizer_inputs(self) -> tuple[list[TokenizerFile], str]:
        """The recipe's tokenizer and then the base's, if that is another; and their digest before they are loaded."""
        config = self.recipe.tokenizer
        if BASE in self.stand_ins and not (config.path or config.train):
            raise NotFound("tokenizer: it is the base's, which is not here.")
        base = None if BASE in self.stand_ins else self._base_checkpoint(BASE)
        base_path = find_tokenizer(base.tokenizer_folder) if base else None
        chat_template = self.chat_template
        with error_context("tokenizer"):
            path = self._tokenizer_path(base_path)
            base_eod = base.architecture.eod if base else None
            files = [TokenizerFile(path, config.eod, base_eod, config.fast, chat_template=chat_template)]
            if base_path and base_path != path:
                files.append(TokenizerFile(base_path, model_eod=0))
            return files, inputs_digest(files)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The recipe's tokenizer. Raises `NotBuiltYet` if it is one to be trained, and has not been."""
        (file, *base_files), _ = self._tokenizer_inputs
        with error_context("tokenizer"):
            # Shards that exist have settled the question.
            if not file.eod and not any(self.layout.manifest(name).is_file() for name in self.recipe.sources):
                refuse_two_eos_tokens(file.path.parent, "Name one in tokenizer.eod.")
            tokenizer = shared_tokenizer(file)
            for base_file in base_files:
                if not tokenizer.agrees_with(Tokenizer(base_file), SAMPLE_TEXTS[:1]):
                    raise MidtrainError(f"it gives other ids than the base's own, {base_file.path}. Leave the key out.")
        return tokenizer

    @cached_property
    def tokenizer_identity(self) -> TokenizerIdentity:
        """What builds need to know of `tokenizer`. That is loaded and checked only if its files have changed."""
        files, inputs = self._tokenizer_inputs
        return saved_identity(self.layout.tokenizer_identity, files[0], inputs, lambda: self.tokenizer, self.writable)

    def _tokenizer_path(self, base_path: Path | None) -> Path:
        config = self.recipe.tokenizer
        if config.train:
            if not is_whole(self._trained_tokenizer_folder):
                raise NotBuiltYet("it is not trained yet.")
            return self._trained_tokenizer_folder / "tokenizer.json"
        if config.path:
            if not (path := find_tokenizer(self.fetch(config.path))):
                raise MidtrainError(f"there is no tokenizer.json or tokenizer.model at {config.path}.")
            return path
        if not base_path:
            raise MidtrainError("required, because the base holds none.")
        return base_path

    @cached_property
    def _trained_tokenizer_folder(self) -> Path:
        config = self.recipe.tokenizer
        sources = [self.recipe.sources[name] for name in config.train]
        if not all(source.files and source.template for source in sources):
            raise MidtrainError(
                "it is trained on a source's 'text', which an indexed, prepared, chat or QA source lacks."
            )
        inputs = [(source.text, [astuple(file) for file in self.list_inputs(source)]) for source in sources]
        return self.layout.tokenizer(f"trained-{digest([inputs, config.vocab, config.eod])}")

    def train_tokenizer(self) -> None:
        """Trains the tokenizer that `tokenizer.train` asks for, unless it exists."""
        config = self.recipe.tokenizer
        sources = [self.recipe.sources[name] for name in config.train]
        texts = (islice(read_texts(source.files, source.text), TOKENIZER_TRAINING_DOCUMENTS) for source in sources)
        train = partial(train_tokenizer, chain.from_iterable(texts), config.vocab, config.eod or TRAINED_EOD)
        with error_context("tokenizer"):
            self.write_tokenizer_once(self._trained_tokenizer_folder, train)
        # A random base takes its vocabulary from the tokenizer.
        self.base_named.cache_clear()
        self.base_identity.cache_clear()

    @property
    def tokenizer_folder(self) -> Path:
        """The tokenizer's files, which every checkpoint and export gets. They are written if absent or damaged."""
        folder = self.layout.tokenizer(self.tokenizer.export_digest)
        self.write_tokenizer_once(folder, self.tokenizer.save)
        return folder

    def write_tokenizer_once(self, folder: Path, write: Callable[[Path], None]) -> None:
        with self.claim("tokenizer-files", timeout=math.inf):
            write_unless_whole(folder, write)

    # Other workdirs' sources.

    def _find_other_builds(self) -> None:
        for name, written in self._prepared_as_written.items():
            with error_context(f"sources.{name}"):
                source = with_other_build(written, self.layout.source(name), self.builds_in_use(name))
                if source.prepared_build and (objection := self.recipe.data.license_objection(source)):
                    raise MidtrainError(objection)
            self.recipe.sources[name] = source

    def check_prepared_sources(self) -> None:
        """Refuses a `prepared` source whose build is damaged or of another tokenizer. One that is absent passes."""
        for name, source in self.recipe.sources.items():
            if source.prepared_build:
                fingerprint = None
                # A tokenizer that is not at hand is reported elsewhere.
                with suppress(MidtrainError):
                    fingerprint = self.tokenizer_identity.fingerprint
                with error_context(f"sources.{name}"):
                    refuse_unusable(source.prepared_build, fingerprint)

    # Sources.

    def _list_inputs_once(self, source: Source) -> list[InputFile]:
        key = (source.prepared, *source.files, None, *source.indexed)
        # What a command that only checks could not find, a writer may download, or try again.
        if key not in self._inputs or (self.writable and isinstance(self._inputs[key], MidtrainError)):
            try:
                self.fetch_arrays(source)
                self._inputs[key] = inputs_of(source)
            except MidtrainError as error:
                self._inputs[key] = error
        if isinstance(listed := self._inputs[key], MidtrainError):
            raise listed
        return listed

    @cached_property
    def _benchmarks(self) -> dict[bool, Benchmarks]:
        """The items that training data must not hold, keyed by whether paraphrases are searched for too."""
        self.fetch_tasks()
        folder = self.layout.benchmark_indexes
        item_sets = (*file_item_sets(self.recipe, folder, self.writable), *self.tasks.item_sets(folder, self.writable))
        if not item_sets:
            return {}
        return {
            True: Benchmarks(item_sets, self.recipe.data.embedding_model, folder),
            False: Benchmarks(item_sets, None, folder),
        }

    @cached_property
    def _mixed_sources(self) -> set[str]:
        """The sources that stages other than probes name."""
        stages = [stage for stage in self.recipe.stages.values() if not isinstance(stage, ProbeStage)]
        names = [name for stage in stages for names in stage.data_names.values() for name in names]
        return set(self.recipe.members(names))

    def build(self, name: str) -> SourceBuild:
        """The builder of the named source's shards. Getting it builds nothing."""
        if name not in self._builds:
            source = self.recipe.sources[name]
            folder = self.layout.source(name)
            with_paraphrases = self.recipe.data.decontaminate_paraphrases and source.decontaminate_paraphrases
            benchmarks = self._benchmarks.get(with_paraphrases) if source.decontaminate else None
            self._builds[name] = SourceBuild(
                folder,
                source,
                self.tokenizer_identity,
                self.recipe.data,
                benchmarks,
                tuple(map(self.build, self.recipe.earlier_sources(name))),
                peers=lambda: list(map(self.build, self.recipe.sources)),
                is_sft_data=name in self.recipe.probe_sources,
                is_mixed=name in self._mixed_sources,
                in_use=self.builds_in_use(name),
                may_write=self.writable,
                list_inputs=self.list_inputs,
            )
        return self._builds[name]

    @cached_property
    def _shards_in_use(self) -> list[Path]:
        """The builds that started runs read."""
        records = map(read_json_or_spare, self.layout.stage_records())
        return sorted({self.root / folder for record in records for folder in record["shards"].values()})

    def builds_in_use(self, name: str) -> tuple[Path, ...]:
        """The builds of the named source that started runs read."""
        return tuple(shards for shards in self._shards_in_use if shards.parent == self.layout.source(name))

    def forget_started_runs(self) -> None:
        """Drops all that follows from which builds started runs read. Call it after their work was moved."""
        vars(self).pop("_shards_in_use", None)
        self._builds.clear()
        self._prepared.clear()
        self._find_other_builds()

    def verify_sources(self) -> None:
        """Finds every source's input files, and looks for damage in its shards, which it marks for rebuilding."""
        self.check_prepared_sources()
        for name in self._prepared_as_written:
            record_use(self.recipe.sources[name], self.layout.source(name))
        # Every build depends on all inputs, so they come first: an error then names the source at fault.
        for name in self.recipe.sources:
            build = self.build(name)
            with error_context(f"sources.{name}"):
                _ = build.history.definition
        for name in self.recipe.sources:
            self.build(name).verify()
        write_recipe_record(self.recipe, {name: self.build(name).key for name in self.recipe.sources})
        self._prepared.clear()

    def shards(self, name: str) -> Path:
        """The folder of the named source's shards. Raises `NotBuiltYet` if the source is not prepared."""
        if shards := self.submitted_shards.get(name) or self._prepared.get(name):
            return shards
        build = self.build(name)
        with error_context(f"sources.{name}"):
            return self.shards_of(build)

    def shards_of(self, build: SourceBuild) -> Path:
        """Like `shards`, with errors that do not name the source.

        A command that only reads also gets shards of the first release, which `prepare` has yet to check.
        """
        _ = build.history.definition
        try:
            if self.is_done(build):
                return build.shards
        except NotFound:
            raise NotBuiltYet("it is prepared together with another source, whose files are not here.") from None
        if not self.writable and (released := build.history.released_shards()):
            return released
        raise NotBuiltYet(f"{build.damage or 'it is not prepared yet.'} Run `midtrain prepare` first.")

    def is_done(self, build: SourceBuild) -> bool:
        """`build.done`, which is found out only once if it is true."""
        if build.name not in self._prepared and build.done:
            self._prepared[build.name] = build.shards
        return build.name in self._prepared

    def is_prepared(self, name: str) -> bool:
        """Whether the named source has whole shards under the present recipe, with nothing left to check."""
        try:
            self.shards(name)
        except (NotBuiltYet, NotFound):
            return False
        return name in self.submitted_shards or name in self._prepared

    def has_all_data(self) -> bool:
        return all(map(self.is_prepared, self.recipe.sources))
