"""A submission's folder: the recipe and the code as they were, the sources' shards, and the scripts."""

import importlib.util
import shutil
from pathlib import Path

import fsspec

from data_prep.parts.step_inputs import model_folders
from data_prep.read.inputs import find_inputs
from data_prep.steps.custom.source import OWN_PACKAGES, StepCode
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, digest, file_digest, read_json, write_bytes, write_json
from recipes.loading.loader import parse_recipe
from recipes.schema.base import FILE_KEYS
from recipes.schema.recipe import Recipe
from recipes.schema.source_steps import Python
from slurm.job import Job
from slurm.journal import Journal
from slurm.script import Setting, render

RECIPE = "recipe.json"


class Submission:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def freeze(self, workspace: Workspace) -> None:
        for package in OWN_PACKAGES:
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
        folders = [workspace.root, Path.cwd(), *sorted(workspace.fetched), *folders_of_steps(workspace.recipe)]
        setting = Setting(Journal(workspace.root), self.folder, Path.cwd(), tuple(folders))
        write_bytes(path := self.folder / f"{job.name}.sbatch", render(job, setting).encode())
        setting.journal.folder_of(job.name).mkdir(parents=True, exist_ok=True)
        return path


def folders_of_steps(recipe: Recipe) -> list[Path]:
    """Those beside a step's code and those of local models, which a container must see too."""
    steps = [step for source in recipe.sources.values() for step in source.steps]
    folders = {StepCode.of(step.file).file.parent for step in steps if isinstance(step, Python)}
    folders |= {folder.absolute() for step in steps for folder in model_folders(step)}
    return sorted(folder for folder in folders if not folder.is_relative_to(Path.cwd()))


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
        """A step's own files, such as a function's code with the modules that it imports."""
        if key == "python" and isinstance(value, dict) and "function" in value:
            code = StepCode.of(str(Path(value["file"]).expanduser()))
            return value | {"file": str(code.freeze(workspace.root / "fetched"))}
        if key in FILE_KEYS and isinstance(value, str):
            content = (path := Path(value).expanduser()).read_bytes()
            write_bytes(copy := workspace.root / "fetched" / file_digest(path) / path.name, content)
            return str(copy)
        if isinstance(value, dict) and key not in ("options", "fields"):
            return {name: copied(inner, name) for name, inner in value.items()}
        return [copied(inner) for inner in value] if isinstance(value, list) else value

    written = workspace.recipe.written
    # The user's own names, which may be `files` or `options`, are no keys.
    return written | {
        "evals": {name: fetched(capability) for name, capability in written.get("evals", {}).items()},
        "data": fetched(written.get("data", {})),
        "workdir": str(workspace.root),
        "sources": {name: copied(source) for name, source in written["sources"].items()},
    }
