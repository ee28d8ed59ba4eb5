"""Loading a checked Recipe from YAML files and `--set` options."""

import os
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from midtrain_common.errors import MidtrainError, suggest
from midtrain_common.files import Json
from midtrain_common.yaml_files import read_yaml
from recipes.loading.overrides import apply_override, merge, with_names_as_text
from recipes.loading.validation import require_mapping, validate
from recipes.loading.variables import VARIABLE, expand_variables
from recipes.schema.recipe import Recipe
from recipes.schema.site import Notify, SiteDownloads, SiteNotify
from recipes.schema.slurm import Slurm
from recipes.schema.stage_kinds import STAGE_KINDS, Stage
from recipes.schema.training import RuntimeConfig, StageConfig, TrainConfig

SHIPPED = Path(__file__).parents[1] / "shipped"
SITE_VARIABLE = "MIDTRAIN_SITE"
MAX_EXTENDS = 100
# Placeholders for the required keys that `train` may leave to the stages, so that the rest of it can be checked alone.
LEFT_TO_STAGES = {"seq_len": 2, "batch_tokens": 2, "lr": {"peak": 0}}


def load_recipe(name: str, overrides: Sequence[str] = (), lenient: bool = False) -> Recipe:
    """Returns the recipe in the file `name`, or the shipped one of that name, with the `--set` overrides applied.

    If `lenient`, an environment variable that is not set becomes a path that does not exist. Rehearsals use that.
    """
    path = locate(name, Path())
    given = read_extended(path)
    for override in overrides:
        given = apply_override(given, override)
    fallbacks = {variable: f"/unset/{variable}" for variable in VARIABLE.findall(str(given))} if lenient else {}
    given = expand_variables({"workdir": f"runs/{path.stem}", **given}, (), fallbacks)
    recipe = parse_recipe(given, expand=False)
    recipe._file = path.resolve()
    recipe._overrides = tuple(overrides)
    return recipe


def parse_recipe(given: Json, expand: bool = True) -> Recipe:
    """Returns the checked recipe for a mapping that has no `extends`. `expand` replaces its `${VARIABLES}` first."""
    if expand:
        given = expand_variables(given)
    train = require_mapping("train", given.get("train", {}))
    validate(TrainConfig, merge(LEFT_TO_STAGES, train), "train")
    stages = {
        str(name): parse_stage(str(name), stage, train)
        for name, stage in require_mapping("stages", given.get("stages", {})).items()
    }
    runtime = {key: value for key, value in train.items() if key in RuntimeConfig.model_fields}
    workdir = given.get("workdir", "runs/recipe")
    if isinstance(workdir, dict | list):
        raise MidtrainError("workdir: expected the path of one folder.")
    workdir = Path(str(workdir)).expanduser().absolute()
    recipe = validate(Recipe, {**given, "workdir": workdir, "train": runtime, "stages": stages}, "")
    recipe._written = given
    return recipe


def parse_stage(name: str, given: Any, train: Json) -> Stage:
    """Returns the checked stage `name`. A stage that trains takes its defaults from `train`."""
    key = f"stages.{name}"
    settings = require_mapping(key, given)
    kind = stage_kind(key, settings)
    if issubclass(kind, StageConfig):
        inherited = {setting: value for setting, value in train.items() if setting not in kind.NOT_INHERITED}
        settings = merge(merge(inherited, kind.KIND_DEFAULTS), settings, ("stages", name))
    stage: Any = validate(kind, settings, key)
    return stage


def stage_kind(key: str, settings: Json) -> type[Stage]:
    """Returns the kind of the stage that stands under `key`, by the selecting key that it has."""
    for kind in STAGE_KINDS:
        if settings.keys() & set(kind.SELECTING_KEYS):
            return kind
    selecting_keys = [name for kind in reversed(STAGE_KINDS) for name in kind.SELECTING_KEYS]
    known = dict.fromkeys(name for kind in reversed(STAGE_KINDS) for name in kind.recipe_keys())
    for name in settings:
        if name not in known:
            raise MidtrainError(f"{key}: unknown key '{name}'. {suggest(str(name), known)}")
    raise MidtrainError(f"{key}: nothing says what this stage does. Give it one of {', '.join(selecting_keys)}.")


def uses_slurm(recipe: Recipe) -> bool:
    """Returns whether the recipe, one of its stages or a site file has any Slurm settings."""
    in_stages = any(stage.slurm_overrides for stage in recipe.stages.values())
    return bool(recipe.slurm or in_stages or os.environ.get(SITE_VARIABLE))


def merge_slurm(under: Json, over: Json) -> Json:
    """Returns `over` merged onto `under`. Its `memory` also replaces a `memory_per_cpu`, which would otherwise win."""
    merged = merge(under, over)
    for section, given in ((merged, over), (merged.get("cpu"), over.get("cpu"))):
        if section and isinstance(given, dict) and "memory" in given and "memory_per_cpu" not in given:
            section.pop("memory_per_cpu", None)
    return merged


def slurm_settings(recipe: Recipe, stage: str | None = None) -> Slurm:
    """Returns the checked Slurm settings: the site file's, overridden by the recipe's, and those by the stage's."""
    settings = recipe.slurm
    key = "slurm"
    if stage:
        stage_config = recipe.stages[stage]
        if stage_config.slurm_parent in recipe.stages:
            settings = merge_slurm(settings, recipe.stages[stage_config.slurm_parent].slurm_overrides)
        if stage_config.slurm_overrides:
            settings = merge_slurm(settings, stage_config.slurm_overrides)
            key = f"stages.{stage}.slurm"
    settings = expand_variables(settings, ("slurm",))
    if site := settings.get("site") or os.environ.get(SITE_VARIABLE):
        settings = merge_slurm(read_site_file(str(site)), settings)
    return validate(Slurm, settings, key)


def site_sections(site: str) -> tuple[Json, Json, Notify | None]:
    """Returns a site file's keys for Slurm and those for downloads, as they are written, and its checked `notify`."""
    path = Path(site).expanduser()
    if not path.is_file():
        raise MidtrainError(f"slurm.site: there is no file {site}.")
    settings = require_mapping(site, read_yaml(path, site, position=("slurm",)))
    for_downloads = {key: settings.pop(key) for key in SiteDownloads.recipe_keys() if key in settings}
    notify = validate(SiteNotify, {"notify": settings.pop("notify", None)}, site).notify
    return settings, for_downloads, notify


def read_site_file(site: str) -> Json:
    """Returns the Slurm settings in a site file. They are checked here, so that an error names the file."""
    settings = expand_variables(site_sections(site)[0], (site,))
    validate(Slurm, settings, site)
    return settings


def site_file_here(recipe: Recipe | None) -> str | None:
    """Returns the site file, if this machine has it. The file that a recipe names may exist only on the cluster."""
    named = str(recipe.slurm.get("site") or "") if recipe else ""
    if all(variable in os.environ for variable in VARIABLE.findall(named)):
        site = expand_variables(named) or os.environ.get(SITE_VARIABLE)
        if site and Path(site).expanduser().is_file():
            return site
    return None


def site_downloads(recipe: Recipe | None) -> SiteDownloads:
    """Returns the site file's settings for downloads."""
    if site := site_file_here(recipe):
        return validate(SiteDownloads, expand_variables(site_sections(site)[1], (site,)), site)
    return SiteDownloads()


def notify_settings(recipe: Recipe) -> Notify | None:
    """Returns the recipe's `notify`, which may be `false`, or else the site file's."""
    if "notify" in recipe.model_fields_set or not (site := site_file_here(recipe)):
        return recipe.notify
    return site_sections(site)[2]


def locate(name: str, folder: Path) -> Path:
    """Returns the path of the recipe `name`: a file relative to `folder`, or else a shipped recipe."""
    for path in (folder / Path(name).expanduser(), SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
    raise MidtrainError(f"'{folder / name}' is neither a file nor a shipped recipe. {suggest(name, shipped)}")


def locate_shape(name: str) -> Path:
    """Returns the path of the Hugging Face config that `base.shape` names: a shipped one, or else a file."""
    shipped = SHIPPED / "shapes" / f"{name}.json"
    return shipped if shipped.is_file() else Path(name)


def read_extended(path: Path) -> Json:
    """Returns a recipe file's content, merged over that of the files which it extends."""
    chain: dict[Path, Json] = {}
    while path.resolve() not in chain:
        content = with_names_as_text(require_mapping(str(path), read_yaml(path, str(path))))
        chain[path.resolve()] = content
        if "extends" not in content:
            return reduce(merge, reversed(chain.values()), Json())
        parent = content.pop("extends")
        if isinstance(parent, dict | list):
            raise MidtrainError(f"extends: {path} must name one recipe.")
        if len(chain) >= MAX_EXTENDS:
            raise MidtrainError(f"extends: over {MAX_EXTENDS} files extend one another.")
        path = locate(expand_variables(str(parent), ("extends",)), path.parent)
    raise MidtrainError(f"extends: {path} extends itself, directly or through other files.")
