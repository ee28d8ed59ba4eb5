"""Building one source's folder under `data/`, doing only what is missing."""

import shutil
from dataclasses import astuple
from functools import cached_property
from pathlib import Path

from data_prep import tasks
from data_prep.assemble import assemble
from data_prep.inputs import InputFile, find_inputs
from data_prep.parts import AdoptedPart, Part, TextPart, build_part
from data_prep.pipeline import lay_out
from data_prep.tokenizer import Tokenizer
from recipes.errors import MidtrainError
from recipes.sources import Source
from recipes.storage import Json, digest, new_folder, read_json, write_json

MANIFEST = "manifest.json"


class SourceBuild:
    """Each build has a folder named by all that it depends on, so a started stage's shards never change."""

    def __init__(self, folder: Path, source: Source, tokenizer: Tokenizer, holdout: int | None) -> None:
        self.folder, self.source, self.tokenizer, self.holdout = folder, source, tokenizer, holdout

    @cached_property
    def inputs(self) -> list[InputFile]:
        if self.source.files:
            return find_inputs(self.source.files)
        stems = [prefix.removesuffix(".bin").removesuffix(".idx") for prefix in self.source.indexed]
        if remote := [stem for stem in stems if "://" in stem]:
            raise MidtrainError(f"indexed files are read in place, so they must be on a file system: {remote[0]}")
        return find_inputs([stem + suffix for suffix in (".idx", ".bin") for stem in stems])

    @cached_property
    def parts_key(self) -> str:
        settings = self.source.model_dump(mode="json", exclude={"files", "indexed", "bucket", "license", "max_epochs"})
        return digest([settings, [astuple(file) for file in self.inputs], self.tokenizer.fingerprint])

    @property
    def shards(self) -> Path:
        return self.folder / digest([self.parts_key, self.holdout])

    @property
    def done(self) -> bool:
        return self.shards.is_dir()

    def run(self, map_tasks: tasks.Map = tasks.map_here) -> Path:
        """Returns the folder of the shards."""
        scratch = self.folder / f"parts-{self.parts_key}"
        if not self.done:
            parts = self._parts(scratch, map_tasks)
            map_tasks(build_part, [part for part in parts if not part.folder.is_dir()], "reading")
            with new_folder(self.shards) as draft:
                manifest = assemble(parts, draft, self.holdout, self.tokenizer.fingerprint, map_tasks)
                write_json(draft / MANIFEST, manifest)
        for leftover in self.folder.glob("parts-*"):
            shutil.rmtree(leftover)
        self._point_at_shards()
        return self.shards

    def _parts(self, scratch: Path, map_tasks: tasks.Map) -> list[Part]:
        file = self.tokenizer.file
        if self.source.indexed:
            prefixes = [Path(found.url).with_suffix("") for found in self.inputs if found.suffix == ".idx"]
            return [AdoptedPart(scratch / f"{n:05d}", file, prefix) for n, prefix in enumerate(prefixes)]
        counts = scratch / "records.json"
        if not counts.is_file():
            large = tasks.large_files(self.inputs)
            counted = map_tasks(tasks.count_records, large, "counting")
            write_json(counts, {"records": {found.url: count for found, count in zip(large, counted, strict=True)}})
        split = tasks.split(self.inputs, read_json(counts)["records"])
        pipelines = lay_out(self.source, split, file, scratch, map_tasks)
        return [TextPart(scratch / f"{n:05d}", file, pipeline) for n, pipeline in enumerate(pipelines)]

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
