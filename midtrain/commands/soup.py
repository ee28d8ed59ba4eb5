"""`midtrain soup`: averages checkpoints outside the graph, into a folder of the user's."""

import math
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from data_prep.remote.store import is_remote, public_url
from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.base import score_measures
from evals.measures.loss import MeanLoss
from evals.measures.texts import Texts
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.record import CheckpointRecord, Ingredient
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from megatron_ext.config.architecture import Architecture
from megatron_ext.job_specs import SoupSpec
from megatron_ext.launch.local import RankPool, gpu_count
from midtrain.averaging import SoupMaker
from midtrain.checkpoint_io import OutputOptions, choose_tokenizer, open_checkpoints, stored_precision, write_checkpoint
from midtrain.console import echo, show_table
from midtrain.scoring.evaluator import scorer
from midtrain.workdir.branching.kept import is_kept, kept_in_words, step_of
from midtrain.workdir.checkpoint_folders import SavedStep, kept_from_pruning
from midtrain.workdir.hub import is_hub_id
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.decay_merge import (
    decay_in_words,
    linear_decay_shares,
    refuse_changing_rate,
    refuse_several_runs,
)
from recipes.expand.runs import CheckpointRef
from recipes.loading.loader import validate
from recipes.schema.measures import LossSet
from recipes.schema.soup_weights import LINEAR_DECAY
from recipes.schema.training import RuntimeConfig

MAX_SCORING_LENGTH = 2048


@dataclass(frozen=True)
class SoupOptions:
    """The command-line options that say which checkpoints go into the soup, and at what weight."""

    weights: str | None = None
    """Numbers with commas between, or `linear_decay`. None makes the weights equal."""
    last: int | None = None
    """Take this many of the newest checkpoints in each folder that is given."""
    greedy: bool = False
    score: str | None = None
    """The files of held-out text on which each ingredient and the soup are scored."""
    text: str = "{text}"
    """The template that makes a text of each record in those files."""


def last_checkpoints(run_folder: Path, count: int, up_to: float = math.inf) -> list[str]:
    """The newest checkpoints of a midtrain stage or of a Megatron-LM, OLMo-core or Hugging Face run, newest first."""
    folder = run_folder / "checkpoints" if (run_folder / "checkpoints").is_dir() else run_folder
    numbered = [
        (int(match[1]), str(path))
        for path in folder.glob("*")
        if (match := re.fullmatch(r"(?:step|iter|checkpoint)[-_]?(\d+)", path.name)) and int(match[1]) <= up_to
    ]
    if len(numbered) < count:
        raise MidtrainError(f"--last: {folder} holds {len(numbered)} checkpoints, not {count}.")
    return [path for _, path in sorted(numbered, reverse=True)[:count]]


def folders_in_workdir(workspace: Workspace, reference: str, last: int | None) -> list[str]:
    """The checkpoints that a name from the recipe stands for, with `last` the newest up to each.

    Anything but such a name is returned as it is.
    """
    if base := workspace.recipe.all_bases.get(reference):
        if not base.path or last:
            raise MidtrainError(f"'{reference}' has {'no earlier checkpoints' if base.path else 'random weights'}.")
        return [base.path]
    if "/" in reference or (Path(reference).exists() and not workspace.recipe.stage_of(reference)):
        return last_checkpoints(Path(reference), last) if last else [reference]
    folders = []
    for model in workspace.runs.resolve(reference, "soup"):
        stage = workspace.layout.stage(model.name)
        if last and not model.step:
            folders += last_checkpoints(stage, last)
        elif is_kept(workspace, model):
            step = step_of(workspace, model)
            folders += last_checkpoints(stage, last, step) if last else [str(checkpoint_path(stage, step))]
        elif not model.step and workspace.layout.export(model.name).is_dir():
            folders.append(str(workspace.layout.export(model.name)))
        else:
            raise MidtrainError(
                f"'{model.name}' has no checkpoint of step {step_of(workspace, model)}. "
                f"{kept_in_words(workspace, model.name)}"
            )
    return folders


def public_name(location: str, checkpoint: Checkpoint) -> str:
    """An ingredient's name for the soup's card and record, which are published and so hold no path."""
    if is_hub_id(location):
        return location
    if is_remote(location):
        return public_url(location)
    if stage := checkpoint.record.get("stage"):
        return str(CheckpointRef(stage, checkpoint.record.get("stopped_at")))
    return checkpoint.path.resolve().name


def parse_weights(text: str | None, count: int) -> list[float] | None:
    if not text:
        return None
    try:
        weights = [float(part) for part in text.split(",")]
    except ValueError:
        weights = []
    if len(weights) != count or not all(0 < weight < math.inf for weight in weights):
        raise MidtrainError(
            f"--weights: give {count} numbers above zero, with commas between, such as 2,1. Or give {LINEAR_DECAY}."
        )
    return weights


def steps_at_constant_rate(locations: list[str]) -> list[int]:
    """The steps of checkpoints that are to be merged for a decay. Their run's record must show a constant rate."""
    saved_steps = []
    for location in locations:
        if not (saved := SavedStep.at(location)) or not (schedule := saved.schedule()):
            raise MidtrainError(
                f"{LINEAR_DECAY} needs the step and the learning rates of {location}, and knows them only for the "
                "checkpoints in a training stage's folder. For others, give numbers: docs/soups.md has the formula."
            )
        saved_steps.append(saved)
    refuse_several_runs([str(saved.stage_folder) for saved in saved_steps])
    steps = [saved.step for saved in saved_steps]
    if len(set(steps)) < max(len(steps), 2):
        raise MidtrainError("A soup takes two or more checkpoints, each once.")
    assert schedule
    refuse_changing_rate(saved_steps[0].run, schedule, steps)
    return steps


def loss_function(
    choice: SoupOptions, architecture: Architecture, tokenizer: Tokenizer | None, pool: RankPool
) -> Callable[[SoupSpec], float]:
    """A function that gives a trial soup's loss on the text of `--score`."""
    if not tokenizer:
        raise MidtrainError("--score needs a tokenizer, and the checkpoints hold none. Give --tokenizer.")
    texts = Texts.read(validate(LossSet, {"files": choice.score, "text": choice.text}, "--score"), None, tokenizer)
    measure = MeanLoss(texts, min(architecture.max_length, MAX_SCORING_LENGTH), tokenizer)
    runtime = RuntimeConfig(precision="bf16" if gpu_count() and not architecture.spec.may_have_large_logits else "fp32")

    def loss_of(trial: SoupSpec) -> float:
        (result,) = score_measures([measure], scorer(pool, runtime, "soup", lambda: trial))
        return result["loss"]

    return loss_of


def show_ingredients(locations: list[str], folder: Path, record: CheckpointRecord) -> None:
    header = ["checkpoint", "weight"]
    ingredients = record["ingredients"]
    rows = [[location, f"{entry['weight']:.3f}"] for location, entry in zip(locations, ingredients, strict=True)]
    rows.append([str(folder), "1.000"])
    if "loss" in record:
        header.append("loss")
        for row, loss in zip(rows, [*(entry["loss"] for entry in ingredients), record["loss"]], strict=True):
            row.append(f"{loss:.4f}")
    show_table("Ingredients, then the soup", header, rows)


def soup(locations: list[str], choice: SoupOptions, output: OutputOptions, workspace: Workspace | None = None) -> None:
    """Averages the checkpoints at those locations. With a workspace, they may also be models of its recipe."""
    if choice.greedy and not choice.score:
        raise MidtrainError("--greedy needs held-out text to choose by. Give --score FILES.")
    if choice.greedy and choice.weights == LINEAR_DECAY:
        raise MidtrainError(f"--greedy leaves checkpoints out, and {LINEAR_DECAY} needs them all. Give one of the two.")
    if workspace:
        locations = [path for name in locations for path in folders_in_workdir(workspace, name, choice.last)]
    elif names := [name for name in locations if re.fullmatch(r"[^/]+@step-\d+", name) and not Path(name).exists()]:
        raise MidtrainError(f"'{names[0]}' is a checkpoint of which recipe? Give --recipe, or the checkpoint's folder.")
    elif choice.last:
        locations = [path for folder in locations for path in last_checkpoints(Path(folder), choice.last)]
    with kept_from_pruning(locations):
        if choice.weights != LINEAR_DECAY:
            write_soup(locations, parse_weights(choice.weights, len(locations)), choice, output)
            return
        with error_context("--weights"):
            steps = steps_at_constant_rate(locations)
        # The newest comes first, so that the soup takes its moments.
        newest_first = dict(sorted(zip(steps, locations, strict=True), reverse=True))
        write_soup(list(newest_first.values()), linear_decay_shares(list(newest_first)), choice, output)
        echo(decay_in_words(steps))


def write_soup(locations: list[str], weights: list[float] | None, choice: SoupOptions, output: OutputOptions) -> None:
    """Averages the checkpoints in those folders, scores them if `choice` asks for it, and prints their table."""
    checkpoints = open_checkpoints(locations, output)
    if len(checkpoints) < 2:
        raise MidtrainError("A soup takes two or more checkpoints, each once.")
    maker = SoupMaker(checkpoints, weights)
    tokenizer = choose_tokenizer(checkpoints, output.tokenizer)
    ingredients = [Ingredient(name=name) for name in map(public_name, locations, checkpoints)]
    scored = CheckpointRecord()
    if choice.score:
        with closing(RankPool(gpu_count() or 1)) as pool:
            loss_of = loss_function(choice, checkpoints[0].architecture, tokenizer, pool)
            for index, ingredient in enumerate(ingredients):
                alone = [float(other == index) for other in range(len(checkpoints))]
                ingredient["loss"] = loss_of(SoupSpec(checkpoints, alone))
            if choice.greedy:
                maker.select_greedily([ingredient["loss"] for ingredient in ingredients], loss_of)
            scored["loss"] = loss_of(SoupSpec(checkpoints, maker.shares))
            scored["scored_on"] = Path(choice.score).name
    mean, record = maker.average(ingredients)
    record.update(scored)
    write_checkpoint(mean, output, stored_precision(mean.ingredients[0]), tokenizer, record)
    show_ingredients(locations, output.folder, record)
