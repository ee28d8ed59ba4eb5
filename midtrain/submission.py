"""A submission's folder: the recipe and the code as they were, the sources' shards, and the scripts."""

import importlib.util
import shutil
from pathlib import Path

import fsspec

from data_prep.inputs import find_inputs
from midtrain.workspace import Workspace
from recipes.loader import parse_recipe
from recipes.schema import Recipe
from recipes.section import FILE_KEYS
from recipes.storage import Json, digest, file_digest, read_json, write_bytes, write_json
from slurm.job import Job
from slurm.journal import Journal
from slurm.script import Setting, render

PACKAGES = ("midtrain", "slurm", "evals", "megatron_ext", "data_prep", "recipes")
RECIPE = "recipe.json"


class Submission:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def freeze(self, workspace: Workspace) -> None:
        for package in PACKAGES:
            spec = importlib.util.find_spec(package)
            assert spec and spec.origin
            shutil.copytree(Path(spec.origin).parent, self.folder / "code" / package, dirs_exist_ok=True)
        write_json(self.folder / RECIPE, {"recipe": frozen_recipe(workspace)})

    @property
    def written(self) -> Json:
        return read_json(self.folder / RECIPE)["recipe"]

    @property
    def recipe(self) -> Recipe:
        return parse_recipe(self.written, expand=False)

    def pin_shards(self, name: str, shards: Path) -> None:
        """So that later jobs need not list the inputs, which may be remote, or have changed."""
        write_json(self.folder / "shards" / f"{name}.json", {"folder": str(shards)})

    def workspace(self) -> Workspace:
        pinned = {path.stem: Path(read_json(path)["folder"]) for path in self.folder.glob("shards/*.json")}
        return Workspace(self.recipe, pinned)

    def write_script(self, workspace: Workspace, job: Job) -> Path:
        folders = [workspace.root, Path.cwd(), *sorted(workspace.fetched)]
        setting = Setting(Journal(workspace.root), self.folder, Path.cwd(), tuple(folders))
        write_bytes(path := self.folder / f"{job.name}.sbatch", render(job, setting).encode())
        setting.journal.folder_of(job.name).mkdir(parents=True, exist_ok=True)
        return path


def frozen_recipe(workspace: Workspace) -> Json:
    """With copies of remote benchmarks, since compute nodes often have no network, and of the files that steps read."""

    def local(pattern: str) -> list[str]:
        copies = []
        for file in find_inputs([pattern]) if "://" in pattern else ():
            copy = workspace.root / "fetched" / digest([file.url, file.version]) / Path(file.url).name
            if not copy.is_file():
                with fsspec.open(file.url) as remote:
                    write_bytes(copy, remote.read())
            copies.append(str(copy))
        return copies or [pattern]

    def fetched(value: object) -> object:
        if isinstance(value, dict) and "files" in value:
            patterns = value["files"] if isinstance(value["files"], list) else [value["files"]]
            return value | {"files": [copy for pattern in patterns for copy in local(pattern)]}
        if isinstance(value, dict):
            return {key: fetched(inner) for key, inner in value.items()}
        return [fetched(inner) for inner in value] if isinstance(value, list) else value

    def copied(value: object, key: str = "") -> object:
        """A step's own files, such as a function's code."""
        if key in FILE_KEYS and isinstance(value, str):
            content = (path := Path(value).expanduser()).read_bytes()
            write_bytes(copy := workspace.root / "fetched" / file_digest(path) / path.name, content)
            return str(copy)
        if isinstance(value, dict) and key not in ("options", "fields"):
            return {name: copied(inner, name) for name, inner in value.items()}
        return [copied(inner) for inner in value] if isinstance(value, list) else value

    written = workspace.recipe.written
    remote = {key: fetched(written.get(key, {})) for key in ("evals", "data")}
    return written | remote | {"workdir": str(workspace.root), "sources": copied(written["sources"])}
