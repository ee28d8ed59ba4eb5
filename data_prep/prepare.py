"""Building one source's folder under `data/`, doing only what is missing."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property, partial
from pathlib import Path

from data_prep import tasks
from data_prep.assemble import assemble
from data_prep.inputs import InputFile, find_inputs
from data_prep.parts import AdoptedPart, Part, TextPart
from data_prep.pipeline import extra_passes, lay_out
from data_prep.tokenizer import Tokenizer
from recipes.errors import MidtrainError
from recipes.sources import Source
from recipes.storage import Json, digest, new_folder, read_json, write_json

MANIFEST = "manifest.json"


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


def passes_and_tasks(source: Source) -> tuple[int, int]:
    """How many passes build the source's parts, and about how many tasks each has."""
    inputs = inputs_of(source)
    if source.indexed:
        return 1, len(inputs) // 2
    return bool(tasks.large_files(inputs)) + extra_passes(source) + 1, tasks.estimate_tasks(inputs)


class SourceBuild:
    """Each build has a folder named by all that it depends on, so a started stage's shards never change."""

    def __init__(self, folder: Path, source: Source, tokenizer: Tokenizer, holdout: int | None) -> None:
        self.folder, self.source, self.tokenizer, self.holdout = folder, source, tokenizer, holdout

    @cached_property
    def inputs(self) -> list[InputFile]:
        return inputs_of(self.source)

    @cached_property
    def parts_key(self) -> str:
        settings = self.source.model_dump(mode="json", exclude={"files", "indexed", "bucket", "license", "max_epochs"})
        return digest([settings, [astuple(file) for file in self.inputs], self.tokenizer.fingerprint])

    @property
    def shards(self) -> Path:
        return self.folder / digest([self.parts_key, self.holdout])

    @property
    def scratch(self) -> Path:
        return self.folder / f"parts-{self.parts_key}"

    @property
    def done(self) -> bool:
        return self.shards.is_dir()

    def run(self, map_tasks: tasks.Map = tasks.map_here) -> Path:
        """Returns the folder of the shards."""
        if not self.done:
            parts = self._build_parts(partial(run_share, map_tasks, 0, 1))
            with new_folder(self.shards) as draft:
                manifest = assemble(parts, draft, self.holdout, self.tokenizer.fingerprint, map_tasks)
                write_json(draft / MANIFEST, manifest)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._point_at_shards()
        return self.shards

    def do_share(self, map_tasks: tasks.Map, share: int, shares: int) -> None:
        """One machine's tasks, up to the first pass that other machines have yet to finish."""
        with contextlib.suppress(PassUnfinished):
            if not self.done:
                self._build_parts(partial(run_share, map_tasks, share, shares))

    def _build_parts(self, run_pass: tasks.RunPass) -> list[Part]:
        file, scratch = self.tokenizer.file, self.scratch
        if self.source.indexed:
            prefixes = [Path(found.url).with_suffix("") for found in self.inputs if found.suffix == ".idx"]
            parts: list[Part] = [AdoptedPart(scratch / f"{n:05d}", file, prefix) for n, prefix in enumerate(prefixes)]
        else:
            large = tasks.large_files(self.inputs)
            counts = [tasks.Count(scratch / f"pass-count-{n:05d}", found) for n, found in enumerate(large)]
            run_pass(counts, "counting")
            split = tasks.split(self.inputs, {one.file.url: read_json(one.output)["records"] for one in counts})
            pipelines = lay_out(self.source, split, file, scratch, run_pass)
            parts = [TextPart(scratch / f"{n:05d}", file, pipeline) for n, pipeline in enumerate(pipelines)]
        run_pass(parts, "reading")
        return parts

    def _point_at_shards(self) -> None:
        """Make `manifest.json` and `dropped/` in the source's own folder those of this build."""
        manifest: Json = read_json(self.shards / MANIFEST) | {"license": self.source.license}
        for side in ("train", "heldout"):
            manifest[side] = [str(self.shards.name / Path(prefix)) for prefix in manifest[side]]
        current, drops = self.folder / MANIFEST, self.folder / "dropped"
        if not (current.is_file() and drops.is_dir()) or read_json(current) != manifest:
            shutil.rmtree(drops, ignore_errors=True)
            drops.unlink(missing_ok=True)
            drops.symlink_to(Path(self.shards.name, "dropped"))
            write_json(current, manifest)
