"""From YAML files and `--set` to a checked Recipe."""

import os
import re
import reprlib
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from midtrain_common.errors import MidtrainError, suggest
from midtrain_common.files import Json
from midtrain_common.yaml_files import read_yaml
from recipes.loading.overrides import apply_override, merge, with_names_as_text
from recipes.loading.positions import NOT_EXPANDED, Position, is_at, is_template
from recipes.schema.recipe import Recipe
from recipes.schema.slurm import Slurm
from recipes.schema.stages import STAGE_KINDS, Stage, SweepStage, TrainStage
from recipes.schema.training import RuntimeConfig, StageConfig, TrainConfig

SHIPPED = Path(__file__).parents[1] / "shipped"
SITE_VARIABLE = "MIDTRAIN_SITE"
VARIABLE = re.compile(r"\$\{(\w+)\}")
MAX_EXTENDS = 100
# Of an error, which may quote what it found.
MAX_PROBLEMS, MAX_PROBLEM_LENGTH = 30, 1000
# Stand-ins for what `train` may leave to the stages, so that the rest of it can be checked alone.
LEFT_TO_STAGES = {"seq_len": 2, "batch_tokens": 2, "lr": {"peak": 0}}


def load_recipe(name: str, overrides: Sequence[str] = (), lenient: bool = False) -> Recipe:
    """If `lenient`, a variable that is not set stands for a place that is not there."""
    path = locate(name, Path())
    given = read_extended(path)
    for override in overrides:
        given = apply_override(given, override)
    unset = {name: f"/unset/{name}" for name in VARIABLE.findall(str(given))} if lenient else {}
    return parse_recipe(expand_variables({"workdir": f"runs/{path.stem}", **given}, (), unset), expand=False)


def parse_recipe(given: Json, expand: bool = True) -> Recipe:
    given = expand_variables(given) if expand else given
    defaults = mapping_at("train", given.get("train", {}))
    validate(TrainConfig, merge(LEFT_TO_STAGES, defaults), "train")
    stages = {
        str(name): parse_stage(str(name), stage, defaults)
        for name, stage in mapping_at("stages", given.get("stages", {})).items()
    }
    execution = {key: value for key, value in defaults.items() if key in RuntimeConfig.model_fields}
    workdir = Path(str(given.get("workdir", "runs/recipe"))).expanduser().absolute()
    recipe = validate(Recipe, {**given, "workdir": workdir, "train": execution, "stages": stages}, "")
    recipe._written = given
    return recipe


def uses_slurm(recipe: Recipe) -> bool:
    in_stages = any(getattr(stage, "slurm", None) for stage in recipe.stages.values())
    return bool(recipe.slurm or in_stages or os.environ.get(SITE_VARIABLE))


def slurm_settings(recipe: Recipe, stage: str | None = None) -> Slurm:
    """The site file, under the recipe's `slurm`, under the stage's."""
    own, given = recipe.slurm, recipe.stages.get(stage or "")
    for one in (recipe.stages.get(given.parents[0]) if isinstance(given, SweepStage) else None, given):
        own = merge(own, getattr(one, "slurm", {}))
    own = expand_variables(own, ("slurm",))
    if site := own.get("site") or os.environ.get(SITE_VARIABLE):
        if not (path := Path(site).expanduser()).is_file():
            raise MidtrainError(f"slurm.site: there is no file {site}.")
        shared = expand_variables(mapping_at(site, read_yaml(path, site, position=("slurm",))), (site,))
        validate(Slurm, shared, site)
        own = merge(shared, own)
    return validate(
        Slurm, own, f"stages.{stage}.slurm" if stage and getattr(recipe.stages[stage], "slurm", None) else "slurm"
    )


def parse_stage(stage_name: str, given: Any, defaults: Json) -> Stage:
    key, position = f"stages.{stage_name}", ("stages", stage_name)
    given = mapping_at(key, given)
    kind = next((kind for kind in STAGE_KINDS if given.keys() & set(kind.SELECTING_KEYS)), TrainStage)
    if issubclass(kind, StageConfig):
        inherited = {name: value for name, value in defaults.items() if name not in kind.NOT_INHERITED}
        given = merge(merge(inherited, kind.KIND_DEFAULTS), given, position)
    stage: Any = validate(kind, given, key)
    return stage


def mapping_at(key: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise MidtrainError(
            f"{key}: expected keys with values, found {'nothing' if value is None else reprlib.repr(value)}."
        )
    return value


def validate[Model: BaseModel](model: type[Model], given: Json, prefix: str) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        lines = []
        for problem in error.errors()[:MAX_PROBLEMS]:
            key = ".".join(str(part) for part in (prefix, *problem["loc"]) if part not in ("", "[key]"))
            message = problem["msg"].removeprefix("Value error, ").replace("Field required", "required")
            line = f"{key}: {message}" if key else message
            lines.append(line if len(line) <= MAX_PROBLEM_LENGTH else f"{line[:MAX_PROBLEM_LENGTH]}...")
        if (more := error.error_count() - MAX_PROBLEMS) > 0:
            lines.append(f"And {more:,} more.")
        raise MidtrainError("\n".join(lines)) from None


def locate(name: str, folder: Path) -> Path:
    for path in (folder / Path(name).expanduser(), SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
    raise MidtrainError(f"'{folder / name}' is neither a file nor a shipped recipe. {suggest(name, shipped)}")


def locate_shape(name: str) -> Path:
    shipped = SHIPPED / "shapes" / f"{name}.json"
    return shipped if shipped.is_file() else Path(name)


def read_extended(path: Path) -> Json:
    """A recipe's file, merged over those that it extends."""
    chain: dict[Path, Json] = {}
    while path.resolve() not in chain:
        given = chain[path.resolve()] = with_names_as_text(mapping_at(str(path), read_yaml(path, str(path))))
        if "extends" not in given:
            return reduce(merge, reversed(chain.values()), Json())
        if isinstance(parent := given.pop("extends"), dict | list):
            raise MidtrainError(f"extends: {path} must name one recipe.")
        if len(chain) >= MAX_EXTENDS:
            raise MidtrainError(f"extends: over {MAX_EXTENDS} files extend one another.")
        path = locate(expand_variables(str(parent), ("extends",)), path.parent)
    raise MidtrainError(f"extends: {path} extends itself, directly or through other files.")


def expand_variables(value: Any, position: Position = (), unset: Json | None = None) -> Any:
    """All that stands under `position`. `unset` has values for variables that the environment lacks."""

    def look_up(found: re.Match[str]) -> str:
        if (known := os.environ.get(found[1], (unset or {}).get(found[1]))) is None:
            raise MidtrainError(f"{'.'.join(position)}: the environment variable {found[1]} is not set.")
        return known

    if isinstance(value, dict):
        places = {key: (*position, str(key)) for key in value}
        return {
            key: inner if is_at(places[key], NOT_EXPANDED) else expand_variables(inner, places[key], unset)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [expand_variables(inner, position, unset) for inner in value]
    # In a template, "${price}" is a dollar sign and a field.
    if isinstance(value, str) and VARIABLE.search(value) and not is_template(position):
        return VARIABLE.sub(look_up, value)
    return value
