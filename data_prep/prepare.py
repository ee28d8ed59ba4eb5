"""Building one source's folder under `data/`, doing only what is missing."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path

from data_prep import tasks
from data_prep.assemble import Split, assemble
from data_prep.cutting import Cut
from data_prep.decontamination.detector import Benchmarks, Scan, load_detector
from data_prep.dedup import Sign, find_duplicates
from data_prep.inputs import InputFile, find_inputs
from data_prep.parts import AdoptedPart, Part, TextPart
from data_prep.pipeline import lay_out, needs_whole_source
from data_prep.tokenizer import Tokenizer
from recipes.errors import MidtrainError
from recipes.generation import Generate
from recipes.source_steps import SourceStep, step_name
from recipes.sources import Data, Description, Source
from recipes.storage import digest, file_digest, new_folder, read_json, update_json, write_json

MANIFEST = "manifest.json"
TASKS = "tasks.json"


class PassUnfinished(Exception):
    """Other machines have tasks left in this pass."""


def run_share(map_tasks: tasks.Map, share: int, shares: int, works: Sequence[tasks.Work], label: str) -> None:
    map_tasks(tasks.do, [work for work in works[share::shares] if not work.output.exists()], label)
    if not all(work.output.exists() for work in works):
        raise PassUnfinished


def inputs_of(source: Source) -> list[InputFile]:
    if source.files:
        return find_inputs(source.files)
    stems = [prefix.removesuffix(".bin").removesuffix(".idx") for prefix in source.indexed]
    if remote := [stem for stem in stems if "://" in stem]:
        raise MidtrainError(f"indexed files are read in place, so they must be on a file system: {remote[0]}")
    return find_inputs([stem + suffix for suffix in (".idx", ".bin") for stem in stems])


def passes_and_tasks(source: Source, is_here: bool) -> tuple[int, int]:
    """How many passes build and scan the source's parts, and about how many tasks each has."""
    inputs = inputs_of(source) if is_here else []
    if source.indexed:
        return 2, max(len(inputs) // 2, 1)
    return bool(tasks.large_files(inputs)) + sum(map(needs_whole_source, source.steps)) + 2, tasks.estimate_tasks(
        inputs
    )


def step_definition(step: SourceStep) -> list:
    """With the content of the files that it reads in place of their paths."""
    for path in (path for path in step.files() if not Path(path).is_file()):
        raise MidtrainError(f"{step_name(step)}: there is no file {path}.")
    return [step_name(step), step.definition(), [file_digest(Path(path)) for path in step.files()]]


@dataclass(frozen=True)
class SourceBuild:
    """Each build has a folder named by all that it depends on, so a started stage's shards never change.

    Parts depend on the source alone, and are kept: a new benchmark or rival repeats no step and no tokenizing.
    """

    folder: Path
    source: Source
    tokenizer: Tokenizer
    data: Data
    benchmarks: Benchmarks | None = None
    rivals: tuple["SourceBuild", ...] = ()
    """The sources before this one in `dedup_across`."""

    @cached_property
    def inputs(self) -> list[InputFile]:
        return inputs_of(self.source)

    @cached_property
    def cache(self) -> Path:
        steps, inputs = list(map(step_definition, self.source.steps)), list(map(astuple, self.inputs))
        tokenizer = [self.tokenizer.fingerprint, self.tokenizer.file.fast]
        return self.folder / f"parts-{digest([self.source.template, self.source.prompt, steps, inputs, tokenizer])}"

    @property
    def rivals_key(self) -> str:
        return digest([(rival.folder.name, rival.cache.name) for rival in self.rivals])

    @cached_property
    def shards(self) -> Path:
        scans = [self.data.dedup, self.rivals_key, self.benchmarks and self.benchmarks.key]
        return self.folder / digest([self.cache.name, self.data.holdout_tokens, *scans])

    @property
    def done(self) -> bool:
        return self.shards.is_dir()

    def run(self, map_tasks: tasks.Map = tasks.map_here) -> Path:
        """Returns the folder of the shards."""
        if not self.done:
            splits = self._splits(partial(run_share, map_tasks, 0, 1))
            with new_folder(self.shards) as draft:
                manifest = assemble(splits, draft, self.data.holdout_tokens, map_tasks)
                coverage = load_detector(self.benchmarks.saved()).coverage() if self.benchmarks else {}
                write_json(draft / MANIFEST, manifest | {"benchmarks": coverage})
        self._point_at_shards()
        return self.shards

    def do_share(self, map_tasks: tasks.Map, share: int, shares: int) -> None:
        """One machine's tasks, up to the first pass that other machines have yet to finish."""
        with contextlib.suppress(PassUnfinished):
            if not self.done:
                self._scanned_parts(partial(run_share, map_tasks, share, shares))

    def _with_caches(self) -> Source:
        """Replies are kept beside the builds, and so outlive every change to the source."""
        default = str(self.folder / "generated")
        steps = [
            one.model_copy(update={"cache": one.cache or default}) if isinstance(one, Generate) else one
            for one in self.source.steps
        ]
        return self.source.model_copy(update={"steps": steps})

    def _outputs(self) -> list[Path]:
        count = read_json(self.cache / TASKS)["tasks"] if (self.cache / TASKS).is_file() else 0
        return [self.cache / f"{n:05d}" for n in range(count)]

    def _parts(self, run_pass: tasks.RunPass) -> list[Part]:
        file, cache = self.tokenizer.file, self.cache
        if self.source.indexed:
            prefixes = [Path(found.url).with_suffix("") for found in self.inputs if found.suffix == ".idx"]
            adopted: list[Part] = [AdoptedPart(cache / f"{n:05d}", file, prefix) for n, prefix in enumerate(prefixes)]
            run_pass(adopted, "reading")
            return adopted
        if (outputs := self._outputs()) and all(path.is_dir() for path in outputs):
            return [TextPart(path, file, None) for path in outputs]
        large = enumerate(tasks.large_files(self.inputs))
        run_pass(
            cuts := [Cut(cache / "halts" / f"pass-cut-{n:05d}", one, tasks.TASK_BYTES) for n, one in large], "cutting"
        )
        split = tasks.split(self.inputs, {one.file.url: one.pieces() for one in cuts})
        update_json(cache / TASKS, {"tasks": len(split)})
        outputs = self._outputs()
        pipelines = lay_out(self._with_caches(), split, file, cache / "halts", run_pass)
        parts: list[Part] = [
            TextPart(path, file, one, self.source.prompt) for path, one in zip(outputs, pipelines, strict=True)
        ]
        run_pass(parts, "reading")
        # Without their pipelines, parts are light enough to send to every later task.
        return [TextPart(path, file, None) for path in outputs]

    def _signs(self, parts: list[Part]) -> list[Sign]:
        return [Sign(part, "exact" if self.data.dedup == "exact" else "near", self.folder.name) for part in parts]

    def _scanned_parts(self, run_pass: tasks.RunPass) -> tuple[list[Part], list[Scan]]:
        parts = self._parts(run_pass)
        signed = self.data.dedup != "none" or self.folder.name in self.data.dedup_across
        scans = [Scan(part, self.benchmarks.saved()) for part in parts] if self.benchmarks else []
        run_pass([*scans, *(self._signs(parts) if signed else ())], "scanning")
        return parts, scans

    def _splits(self, run_pass: tasks.RunPass) -> list[Split]:
        parts, scans = self._scanned_parts(run_pass)
        shutil.rmtree(self.cache / "halts", ignore_errors=True)
        signs, within, across = self._signs(parts), [], []
        if self.data.dedup != "none":
            within = find_duplicates([], signs, self.cache / f"within-{self.data.dedup}", run_pass)
        if rivals := [sign for rival in self.rivals for sign in rival._signs(rival._parts(run_pass))]:
            run_pass(rivals, "scanning")
            across = find_duplicates(
                rivals, signs, self.cache / f"across-{signs[0].method}-{self.rivals_key}", run_pass
            )
        hits = [scan.output for scan in scans]
        return [
            Split(part, tuple(within[n : n + 1]), (*hits[n : n + 1], *across[n : n + 1]), self.tokenizer.fingerprint)
            for n, part in enumerate(parts)
        ]

    def _point_at_shards(self) -> None:
        """Make `manifest.json` and `dropped/` in the source's own folder those of this build."""
        manifest = self.source.model_dump(include=set(Description.model_fields)) | read_json(self.shards / MANIFEST)
        manifest |= {
            "synthetic": self.source.is_synthetic,
            "generators": [one.record() for one in self.source.generators],
        }
        for side in ("train", "heldout"):
            manifest[side] = [str(self.shards.name / Path(prefix)) for prefix in manifest[side]]
        current, drops, target = self.folder / MANIFEST, self.folder / "dropped", Path(self.shards.name, "dropped")
        if not (current.is_file() and drops.is_dir()) or read_json(current) != manifest:
            shutil.rmtree(drops, ignore_errors=True)
            drops.unlink(missing_ok=True)
            drops.symlink_to(target)
            write_json(current, manifest)
