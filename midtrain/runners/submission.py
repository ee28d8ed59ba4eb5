"""A submission's folder under `slurm/`: its scripts, and copies of the recipe and the code as they were."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import astuple
from datetime import datetime
from functools import partial
from pathlib import Path

from data_prep.parts.step_inputs import submitted_settings
from data_prep.parts.streams import stamps_of
from data_prep.read.inputs import InputFile, find_inputs
from data_prep.remote.settings import variables as download_variables
from data_prep.steps.custom.source import StepCode
from midtrain.graph.build import Graph, build_graph
from midtrain.graph.scope import Scope
from midtrain.runners.mounted_paths import mounted_paths
from midtrain.runners.notify import notify_variables
from midtrain.workdir.fetching.remote_files import remote_patterns
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import Json, digest, read_json, write_bytes, write_json
from midtrain_common.installation import OWN_PACKAGES, ROOT
from midtrain_common.locks import locked_file
from midtrain_common.private_files import sets_slurm_env
from recipes.expand.runs import CheckpointRef
from recipes.loading.loader import notify_settings, parse_recipe
from recipes.schema.base import SourceStep
from recipes.schema.rlvr import RlvrStage
from recipes.schema.sources import Source
from recipes.schema.stages import BaseStage
from recipes.schema.steps.source_steps import step_name
from slurm.context import ScriptContext
from slurm.environment import write_environment, write_variables
from slurm.job import Job, JobKind
from slurm.journal import Journal
from slurm.script import render


class Submission:
    """All that a submission's jobs read, so that later edits to the recipe or the code do not reach them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recipe_path = folder / "recipe.json"
        self.notify_path = folder / "notify.env"
        """The private file with the `notify` command, if there is one. supervise.sh names it too."""

    @staticmethod
    def new(workspace: Workspace, suffix: str = "") -> "Submission":
        """A submission whose folder is named after the present time. Nothing is written yet."""
        return Submission(workspace.layout.submission(f"{datetime.now():%Y%m%d-%H%M%S-%f}{suffix}"))

    def script_path(self, job_name: str) -> Path:
        return self.folder / f"{job_name}.sbatch"

    def write(self, scope: Scope, jobs: Sequence[Job]) -> dict[Path, Job]:
        """Writes the folder, and returns the jobs by the paths of their scripts."""
        workspace = scope.workspace
        # The recipe's copy repeats `slurm.env`, which may hold secrets.
        is_private = sets_slurm_env(scope.recipe.written)
        self.folder.mkdir(0o700 if is_private else 0o777, parents=True, exist_ok=True)
        for package in OWN_PACKAGES:
            shutil.copytree(ROOT / package, self.folder / "code" / package, dirs_exist_ok=True)
        runs = [run.name for run in scope.runs]
        request = {"runs": runs, "stop_steps": scope.stop_steps, "amend": scope.amend}
        request["models"] = list(map(astuple, scope.models))
        write_json(self.recipe_path, {"recipe": frozen_recipe(workspace), **request})
        if is_private:
            self.recipe_path.chmod(0o600)
        self.write_notify(workspace)
        journal = Journal(workspace.root)
        mounts = mounted_paths(workspace) if any(job.slurm.container for job in jobs) else ()
        context = ScriptContext(journal, self.folder, Path.cwd(), mounts)
        if not scope.offline:
            # A job with ranks may be the first to ask, and has no network.
            for source in filter(remote_patterns, workspace.recipe.sources.values()):
                self._listed_once(workspace.list_inputs, source)
        reads_from_hub = workspace.reads_from_hub
        for job in jobs:
            # All else from the hub is fetched by now, and a node without a network would wait for it in vain.
            offline = {} if reads_from_hub and job.kind != "ranks" else {"HF_HUB_OFFLINE": "1"}
            write_environment(job, self.folder, download_variables() | offline)
            journal.folder_of(job.name).mkdir(parents=True, exist_ok=True)
            write_bytes(self.script_path(job.name), render(job, context).encode())
        return {self.script_path(job.name): job for job in jobs}

    def write_notify(self, workspace: Workspace) -> None:
        """Sets whom its jobs tell of events, also those that are running."""
        if notify := notify_settings(workspace.recipe):
            write_variables(self.notify_path, notify_variables(workspace, notify))
        else:
            self.notify_path.unlink(missing_ok=True)

    def save_shards(self, source: str, shards: Path) -> None:
        """Settles a source's shards, so that later jobs need not list its inputs, which may be remote or changed."""
        write_json(self.folder / "shards" / f"{source}.json", {"folder": str(shards)})

    def save_prepared_shards(self, workspace: Workspace) -> None:
        for source in filter(workspace.is_prepared, workspace.recipe.sources):
            self.save_shards(source, workspace.shards(source))

    def written_recipe(self) -> Json:
        return read_json(self.recipe_path)["recipe"]

    def _listed_once(self, list_inputs: Callable[[Source], list[InputFile]], source: Source) -> list[InputFile]:
        """A source's input files as `submit` or the first job that asked found them. No later job lists them."""
        path = self.folder / "inputs" / f"{digest([source.files, source.indexed, source.prepared])}.json"
        if not path.is_file():
            with locked_file(path.with_suffix(".lock")):
                if not path.is_file():
                    write_json(path, {"files": stamps_of(list_inputs(source))})
        return [InputFile(*stamp) for stamp in read_json(path)["files"]]

    def graph(self, kind: JobKind) -> Graph:
        """The graph that was submitted, for a job of that kind."""
        saved = read_json(self.recipe_path)
        shards = {path.stem: Path(read_json(path)["folder"]) for path in self.folder.glob("shards/*.json")}
        workspace = Workspace(parse_recipe(saved["recipe"], expand=False), shards)
        if kind != "allocation":
            workspace.list_inputs = partial(self._listed_once, workspace.list_inputs)
        runs = [workspace.runs.by_name[name] for name in saved["runs"]]
        models = [CheckpointRef(*model) for model in saved["models"]]
        return build_graph(Scope(workspace, runs, saved["amend"], stop_steps=saved["stop_steps"], models=models))


def local_copies(workspace: Workspace, pattern: str) -> list[str]:
    """Downloads the files of a remote pattern, and returns their paths. A local pattern is returned as it is."""
    if "://" not in pattern:
        return [pattern]
    paths = []
    for file in find_inputs([pattern]):
        path = workspace.layout.fetched / digest([file.url, file.version]) / Path(file.url).name
        if not path.is_file():
            with file.open_stored() as remote:
                write_bytes(path, remote.read())
        paths.append(str(path))
    return paths


def with_local_files(workspace: Workspace, value: object) -> object:
    """A part of the written recipe, with local copies in the place of the remote patterns under every `files`."""
    if isinstance(value, list):
        return [with_local_files(workspace, item) for item in value]
    if not isinstance(value, dict):
        return value
    if "files" in value:
        patterns = value["files"] if isinstance(value["files"], list) else [value["files"]]
        return value | {"files": [path for pattern in patterns for path in local_copies(workspace, pattern)]}
    return {key: with_local_files(workspace, item) for key, item in value.items()}


def written_settings(step: SourceStep, written_step: Json | str) -> Json:
    """The keys that the recipe gives a step, also if it is written as a bare name or with its `SHORTHAND_KEY`."""
    if isinstance(written_step, str):
        return {}
    settings = written_step[step_name(step)] or {}
    if step.SHORTHAND_KEY and isinstance(settings, str):
        return {step.SHORTHAND_KEY: settings}
    return settings


def with_copied_step_files(workspace: Workspace, source: Source, written: Json) -> Json:
    """A source as the recipe writes it, with its steps reading copies of their files and code."""
    if source.prepared:
        # Its jobs read the build that `submit` saw, also if the other workdir moves on.
        return written | {"prepared": source.prepared}
    if not source.steps:
        return written
    steps = []
    for step, written_step in zip(source.steps, written["steps"], strict=True):
        if overrides := submitted_settings(step, workspace.layout.fetched):
            written_step = {step_name(step): written_settings(step, written_step) | overrides}
        steps.append(written_step)
    return written | {"steps": steps}


def with_copied_template(workspace: Workspace, written: Json) -> Json:
    """The recipe as it is written, with a copy of the chat template that it names."""
    if not (template := workspace.chat_template):
        return written
    write_bytes(path := workspace.layout.fetched / f"chat-{digest(template)}.jinja", template.encode())
    return written | {"tokenizer": written["tokenizer"] | {"chat_template": str(path)}}


def with_copied_reward(workspace: Workspace, stage: BaseStage, written: Json) -> Json:
    """A stage as the recipe writes it, with a copy of its reward function's code if it has one."""
    if not (isinstance(stage, RlvrStage) and stage.rlvr.reward):
        return written
    copy = StepCode.of(stage.rlvr.reward.file).freeze(workspace.layout.fetched)
    return written | {"rlvr": written["rlvr"] | {"reward": written["rlvr"]["reward"] | {"file": str(copy)}}}


def frozen_recipe(workspace: Workspace) -> Json:
    """The recipe as jobs get it. It names copies of the files that could change or be out of a compute node's reach."""
    recipe = workspace.recipe
    # `notify` may hold a secret, and has a file of its own.
    written = {key: value for key, value in recipe.written.items() if key != "notify"}
    # Capabilities and sources are taken one by one, since a user's name for one, such as `files`, is no key.
    return with_copied_template(workspace, written) | {
        "workdir": str(workspace.root),
        "evals": {name: with_local_files(workspace, entry) for name, entry in written.get("evals", {}).items()},
        "data": with_local_files(workspace, written.get("data", {})),
        "sources": {
            name: with_copied_step_files(workspace, source, written["sources"][name])
            for name, source in recipe.sources.items()
        },
        "stages": {
            name: with_copied_reward(workspace, stage, written["stages"][name]) for name, stage in recipe.stages.items()
        },
    }
