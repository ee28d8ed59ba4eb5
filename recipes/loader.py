"""From YAML files and `--set` to a checked Recipe."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError

from recipes.errors import MidtrainError, suggest
from recipes.schema import Recipe
from recipes.slurm import Slurm
from recipes.stages import KINDS, SftStage, Stage, SweepStage, TrainStage
from recipes.storage import Json
from recipes.training import Execution, Train

SHIPPED = Path(__file__).parent / "shipped"
SITE_VARIABLE = "MIDTRAIN_SITE"
TEMPLATE_KEYS = {"text", "question", "answer", "solution", "reference", "code", "tests", "trace", "evidence", "prompt"}
# Weights: a merged one would keep names that its author meant to be gone.
REPLACED_WHOLE = re.compile(
    r"[^.]*\.(mix|rope)|mixes\..*|(microanneal|fit_mix|integration)\.(anchor|objective)|sft\.data"
)
# Fine-tuning has a rate of its own, starts with fresh moments, and keeps each example whole.
SFT_LEAVES = {"lr", "short_context", "instance_filter"}
SFT_DEFAULTS = {
    "lr": {"warmup": "10%"},
    "optimizer": {"state": "fresh", "skip_step": False},
    **{"packing": "best_fit", "mask_documents": True, "mask_prompts": True},
}
MOST_RECIPE_BYTES = 1 << 20
# Stand-ins for what `train` may leave to the stages, so that the rest of it can be checked alone.
LEFT_TO_STAGES = {"seq_len": 2, "batch_tokens": 2, "lr": {"peak": 0}}


def load_recipe(name: str, overrides: Sequence[str] = (), lenient: bool = False) -> Recipe:
    """If `lenient`, a variable that is not set stands for a place that is not there."""
    path = locate(name, Path())
    given = read_extended(path, ())
    for override in overrides:
        given = apply_override(given, override)
    unset = {name: f"/unset/{name}" for name in re.findall(r"\$\{(\w+)\}", str(given))} if lenient else {}
    return parse_recipe(expand_variables({"workdir": f"runs/{path.stem}", **given}, "", unset), expand=False)


def parse_recipe(given: Json, expand: bool = True) -> Recipe:
    given = expand_variables(given, "") if expand else given
    defaults = mapping_at("train", given.get("train", {}))
    validate(Train, merge(LEFT_TO_STAGES, defaults), "train")
    stages = {
        str(name): parse_stage(f"stages.{name}", stage, defaults)
        for name, stage in mapping_at("stages", given.get("stages", {})).items()
    }
    execution = {key: value for key, value in defaults.items() if key in Execution.model_fields}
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
    own = expand_variables(own, "slurm")
    if site := own.get("site") or os.environ.get(SITE_VARIABLE):
        if not (path := Path(site).expanduser()).is_file():
            raise MidtrainError(f"slurm.site: there is no file {site}.")
        shared = expand_variables(mapping_at(site, parse_yaml(path, site)), site)
        validate(Slurm, shared, site)
        own = merge(shared, own)
    return validate(
        Slurm, own, f"stages.{stage}.slurm" if stage and getattr(recipe.stages[stage], "slurm", None) else "slurm"
    )


def parse_stage(key: str, given: Any, defaults: Json) -> Stage:
    kind = next((kind for name, kind in KINDS.items() if name in mapping_at(key, given)), TrainStage)
    if kind is SftStage:
        defaults = merge({name: value for name, value in defaults.items() if name not in SFT_LEAVES}, SFT_DEFAULTS)
    stage: Any = validate(kind, merge(defaults, given) if issubclass(kind, Train) else given, key)
    return stage


def mapping_at(key: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise MidtrainError(f"{key}: expected keys with values, found {'nothing' if value is None else repr(value)}.")
    return value


def validate[Model: BaseModel](model: type[Model], given: Json, prefix: str) -> Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            key = ".".join(str(part) for part in (prefix, *problem["loc"]) if part not in ("", "[key]"))
            message = problem["msg"].removeprefix("Value error, ").replace("Field required", "required")
            lines.append(f"{key}: {message}" if key else message)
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


def parse_yaml(text: str | Path, origin: str) -> Any:
    if isinstance(text, Path) and text.stat().st_size > MOST_RECIPE_BYTES:
        raise MidtrainError(f"{origin} has over {MOST_RECIPE_BYTES:,} bytes, the most for a recipe. Is it data?")
    try:
        return YAML(typ="safe").load(text)
    except YAMLError as error:
        raise MidtrainError(f"{origin} is not valid YAML: {str(error).split('To suppress')[0].strip()}") from None


def read_extended(path: Path, extended_by: tuple[Path, ...]) -> Json:
    if path.resolve() in extended_by:
        raise MidtrainError(f"extends: {path} extends itself, directly or through other files.")
    given = mapping_at(str(path), parse_yaml(path, str(path)))
    if "extends" not in given:
        return merge({}, given)
    parent = locate(str(expand_variables(given.pop("extends"), "extends")), path.parent)
    return merge(read_extended(parent, (*extended_by, path.resolve())), given)


def merge(under: Json, over: Json, within: str = "") -> Json:
    """Merge deeply. A null takes its key out."""
    merged = dict(under)
    for key, value in over.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and not REPLACED_WHOLE.fullmatch(f"{within}.{key}"):
            inherited = merged.get(key)
            merged[key] = merge(inherited if isinstance(inherited, dict) else {}, value, str(key))
        else:
            merged[key] = value
    return merged


def apply_override(given: Json, override: str) -> Json:
    path, equals, text = override.partition("=")
    if not equals or not path or not text.strip():
        raise MidtrainError(f"--set {override}: write it as key.path=value. The value null takes a key out.")
    # A template starts with a brace, which YAML would read as a mapping.
    is_template = path.rpartition(".")[2] in TEMPLATE_KEYS and text.startswith("{")
    value = text.replace("\\n", "\n") if is_template else parse_yaml(text, f"--set {override}")
    return set_at(given, path.strip(), value)


def set_at(given: Json, path: str, value: Any, within: str = "") -> Json:
    """Change one key, even inside a `mix` or `rope`, whose other keys then stay."""
    # Names and points such as 12.5% may hold dots, so an existing key wins over the first dot.
    key = max((k for k in map(str, given) if f"{path}.".startswith(f"{k}.")), key=len, default=path.split(".")[0])
    if key == path:
        return merge(given, {key: value}, within)
    inner = given.get(key, {})
    if isinstance(inner, list):
        raise MidtrainError(f"--set: '{key}' is a list, and a list is replaced whole: {key}=[...].")
    if key in ("base", "tokenizer") and isinstance(inner, str):
        inner = {"path": inner}
    return {**given, key: set_at(inner if isinstance(inner, dict) else {}, path[len(key) + 1 :], value, key)}


def expand_variables(value: Any, key: str, unset: Json | None = None) -> Any:
    def look_up(found: re.Match[str]) -> str:
        if found[1] not in (known := {**(unset or {}), **os.environ}):
            raise MidtrainError(f"{key}: the environment variable {found[1]} is not set.")
        return known[found[1]]

    if isinstance(value, dict):
        # `slurm` is expanded only when it is used, since its variables may exist only on the cluster. A key never is.
        return {
            name: inner
            if name in ("slurm", "api_key_env")
            else expand_variables(inner, f"{key}.{name}".lstrip("."), unset)
            for name, inner in value.items()
        }
    if isinstance(value, list):
        return [expand_variables(inner, key, unset) for inner in value]
    # In a template, "${price}" is a dollar sign and a field.
    if isinstance(value, str) and key.rpartition(".")[2] not in TEMPLATE_KEYS:
        return re.sub(r"\$\{(\w+)\}", look_up, value)
    return value
