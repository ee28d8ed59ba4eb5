"""What nothing needs in a workdir, given the recipes, stages, submissions and other workdirs that use it."""

import re
from collections.abc import Collection
from pathlib import Path

from data_prep.build.builds import Builds
from data_prep.build.integrity import readable_manifest
from data_prep.build.source import SourceBuild
from midtrain.commands.cleaning.checkpoints import HeldCheckpoints
from midtrain.commands.cleaning.leftovers import INDEX_KEY, Leftovers, entries, folders_in
from midtrain.commands.cleaning.source_folders import SourceFolder
from midtrain.workdir.sharing.recipe_records import RecipeRecord, named_paths, own_record_path, read_recipe_records
from midtrain.workdir.steering.moving_aside import DESCENDANTS
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import digest, read_json

TIMESTAMP = r"\d{8}-\d{6}(-\d{6})?"
INDEX = re.compile(rf"(?P<kind>index-|heldout-)?(?P<key>{INDEX_KEY})(\.\w+)?")
"""An entry of `benchmarks/`. One of the first release has no `kind`."""


def submitted_builds(workspace: Workspace) -> set[Path]:
    """Returns the builds that the last submission and the dry runs since have settled on. Their scripts may yet run."""
    builds = set()
    for submission in reversed(entries(workspace.layout.submission(""), f"{TIMESTAMP}(-dry-run)?")):
        for path in submission.glob("shards/[!.]*.json"):
            # The workdir may have been spelled otherwise then.
            builds.add(workspace.layout.source(path.stem) / Path(read_json(path)["folder"]).name)
        if not submission.name.endswith("-dry-run"):
            break
    return builds


class Inventory:
    """One look at what a workdir holds, and at what uses it. It writes nothing."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.layout = workspace.layout
        self.other_recipes = read_recipe_records(self.layout)
        self.own_path = own_record_path(workspace.recipe) or Path()
        self.own_record = self.other_recipes.get(self.own_path)
        # The same file with other options counts as another recipe, until the next `prepare` replaces its record.
        if self.own_record and self.own_record.overrides == digest(workspace.recipe.overrides):
            del self.other_recipes[self.own_path]
        named = named_paths(workspace.recipe)
        named += [path for record in self.other_recipes.values() for path in record.named_paths]
        self.leftovers = Leftovers(workspace.root, {workspace.root / path for path in named})
        self.builds = {name: build for name in workspace.recipe.sources if (build := self._finished_build(name))}
        self.submitted = submitted_builds(workspace)

    def _finished_build(self, name: str) -> SourceBuild | None:
        try:
            if self.workspace.is_prepared(name):
                return self.workspace.build(name)
            cause = "it is not prepared as the recipe has it now."
        except MidtrainError as error:
            cause = str(error)
        if self.layout.source(name).is_dir():
            self.leftovers.remarks.append(f"The parts and shards of '{name}' are all kept: {cause}")
        return None

    def find_leftovers(self) -> Leftovers:
        leftovers = self.leftovers
        folders = folders_in(self.layout.source(""))
        sources = [source for folder in folders if (source := self._source_folder(folder))]
        index_keys = self._index_keys() if len(sources) == len(folders) else None
        for source in sources:
            source.find_leftovers(index_keys)
        if index_keys is not None:
            self._find_indexes(index_keys, [build for source in sources for build in source.kept_builds])
        leftovers.add("restarted work", entries(self.layout.restarted(""), TIMESTAMP))
        for stage in folders_in(self.layout.stage("")):
            for rewind in entries(self.layout.rewinds(stage.name), r"\d+"):
                # Its record, curves and scores are small, and the report draws them.
                leftovers.add("rewound work", entries(rewind, f"checkpoints|hf|ends|{DESCENDANTS}"))
                leftovers.add_drafts(rewind)
            leftovers.add("damaged checkpoint", entries(stage / "checkpoints", r"damaged-step-\d+-\d+"))
            leftovers.add_drafts(stage, stage / "checkpoints", self.layout.scores(stage.name))
            for soup in folders_in(self.layout.mix_soups(stage.name)):
                leftovers.add_drafts(soup, soup / "scores")
        self._find_held_checkpoints()
        leftovers.add_drafts(self.layout.root, self.layout.benchmark_indexes, self.layout.tokenizer(""))
        return leftovers

    def _find_held_checkpoints(self) -> None:
        for kind, path in HeldCheckpoints(self.workspace).leftovers():
            # Another recipe's record does not say which checkpoints its stages need.
            for record_path, record in self.other_recipes.items():
                self._remark_on(record_path, record)
            if not self.other_recipes:
                self.leftovers.add(kind, [path])

    def _source_folder(self, folder: Path) -> SourceFolder | None:
        """Returns what uses a source's folder, or None if that may be more than this workdir knows of."""
        name = folder.name
        if self.leftovers.is_behind_a_link(folder):
            return None
        others = {path: record for path, record in self.other_recipes.items() if name in record.keys}
        is_own = name in self.workspace.recipe.sources
        was_own = self.own_record and name in (*self.own_record.keys, *self.own_record.former_sources)
        if not (is_own or was_own):
            self.leftovers.remarks.append(f"{folder} is no source of this recipe, and is left as it is.")
            return None
        in_use = self.workspace.builds_in_use(name)
        of_recipes = {self.builds[name].shards} if name in self.builds else set()
        for path, record in others.items():
            build = Builds(folder).of(record.keys[name])
            if build not in of_recipes:
                self._remark_on(path, record)
            of_recipes.add(build)
        return SourceFolder(
            folder,
            self.leftovers,
            used_builds={*of_recipes, *in_use, *(build for build in self.submitted if build.parent == folder)},
            has_started_stages=bool(in_use),
            is_in_a_recipe=is_own or bool(others),
            is_settled=(name in self.builds or not is_own) and all(map(is_of_this_release, of_recipes)),
        )

    def _remark_on(self, path: Path, record: RecipeRecord) -> None:
        remark = f"What the recipe {record.file} uses is kept. If it no longer shares this workdir, delete {path}."
        if path == self.own_path:
            remark = "The recipe was last prepared with other --set options, and what it used then is kept."
        if remark not in self.leftovers.remarks:
            self.leftovers.remarks.append(remark)

    def _index_keys(self) -> set[str] | None:
        """Returns the keys of the indexes that are in use, or None if some source may be searched with others."""
        own_keys = {(name, build.key) for name, build in self.builds.items()}
        other_keys = {item for record in self.other_recipes.values() for item in record.keys.items()}
        if len(self.builds) < len(self.workspace.recipe.sources) or not other_keys <= own_keys:
            return None
        names = (path.name for build in self.builds.values() for path in build.indexes_used())
        return {key for name in names for key in re.findall(INDEX_KEY, name)}

    def _find_indexes(self, index_keys: Collection[str], kept_builds: Collection[Path]) -> None:
        # A build of the first release is recognized by the names of that release's indexes.
        has_released_builds = not all(map(is_of_this_release, kept_builds))
        for path in entries(self.layout.benchmark_indexes):
            match = INDEX.fullmatch(path.name)
            if match and match["key"] not in index_keys and (match["kind"] or not has_released_builds):
                self.leftovers.add("index", [path])


def is_of_this_release(build: Path) -> bool:
    """Returns whether a build is finished, and says what it was made from."""
    manifest = readable_manifest(build)
    return bool(manifest and manifest.made_from)
