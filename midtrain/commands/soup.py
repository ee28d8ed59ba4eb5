"""`midtrain soup`, which needs no recipe."""

import math
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from data_prep.tokenization.tokenizer import Tokenizer
from evals.measures.base import take
from evals.measures.loss import MeanLoss
from evals.measures.texts import Texts
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.same_model import refuse_repeats
from megatron_ext.checkpoint.soup import Soup, check_compatible, greedy_shares
from megatron_ext.job_specs import SoupSpec
from megatron_ext.launch.local import WorkerPool, gpu_count
from midtrain.commands.convert import Output, choose_tokenizer, open_all, stored_precision, write
from midtrain.console import show_table
from midtrain.graph.evaluate import scorer
from midtrain.workdir.hub import is_hub_id
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.expand.runs import CheckpointRef
from recipes.loading.loader import validate
from recipes.schema.evals import LossSet
from recipes.schema.training import RuntimeConfig

LONGEST_PIECE = 2048


@dataclass(frozen=True)
class Choice:
    """Which checkpoints go in, and at what weight."""

    weights: str | None = None
    last: int | None = None
    greedy: bool = False
    score: str | None = None
    text: str = "{text}"


def last_checkpoints(run: Path, count: int) -> list[str]:
    """Of a midtrain stage, or a Megatron-LM, OLMo-core or Hugging Face run. Newest first."""
    folder = run / "checkpoints" if (run / "checkpoints").is_dir() else run
    names = ((re.fullmatch(r"(?:step|iter|checkpoint)[-_]?(\d+)", path.name), path) for path in folder.glob("*"))
    found = sorted(((int(name[1]), str(path)) for name, path in names if name), reverse=True)
    if len(found) < count:
        raise MidtrainError(f"--last: {folder} holds {len(found)} checkpoints, not {count}.")
    return [path for _, path in found[:count]]


def public_name(location: str, checkpoint: Checkpoint) -> str:
    """For the card and the record, which name no path."""
    if is_hub_id(location):
        return location
    if stage := checkpoint.record.get("stage"):
        return str(CheckpointRef(stage, checkpoint.record.get("stopped_at")))
    return checkpoint.path.resolve().name


def parse_weights(text: str | None, count: int) -> list[float]:
    try:
        shares = [float(part) for part in text.split(",")] if text else [1.0] * count
    except ValueError:
        shares = []
    if len(shares) != count or not all(0 < share < math.inf for share in shares):
        raise MidtrainError(f"--weights: give {count} numbers above zero, with commas between, such as 2,1.")
    return shares


def loss_meter(
    choice: Choice, checkpoints: list[Checkpoint], tokenizer: Tokenizer | None, ranks: WorkerPool
) -> Callable[[list[float]], float]:
    if not tokenizer:
        raise MidtrainError("--score needs a tokenizer, and the checkpoints hold none. Give --tokenizer.")
    texts = Texts.read(validate(LossSet, {"files": choice.score, "text": choice.text}, "--score"), None, tokenizer)
    measure = MeanLoss(texts, min(checkpoints[0].architecture.max_length, LONGEST_PIECE), tokenizer)
    execution = RuntimeConfig(precision="bf16" if gpu_count() else "fp32")
    return lambda shares: take([measure], scorer(ranks, execution, "soup", lambda: SoupSpec(checkpoints, shares)))[0][
        "loss"
    ]


def soup(locations: list[str], choice: Choice, output: Output) -> None:
    if choice.greedy and not choice.score:
        raise MidtrainError("--greedy needs held-out text to choose by. Give --score FILES.")
    if choice.last:
        locations = [path for run in locations for path in last_checkpoints(Path(run), choice.last)]
    checkpoints = open_all(locations, output)
    if len(checkpoints) < 2:
        raise MidtrainError("A soup takes two or more checkpoints, each once.")
    check_compatible(checkpoints)
    refuse_repeats(checkpoints)
    shares, tokenizer = parse_weights(choice.weights, len(checkpoints)), choose_tokenizer(checkpoints, output.tokenizer)
    notes: list[Json] = [{"name": public_name(*pair)} for pair in zip(locations, checkpoints, strict=True)]
    scored: Json = {}
    if choice.score:
        with closing(WorkerPool(gpu_count() or 1)) as ranks:
            loss_of = loss_meter(choice, checkpoints, tokenizer, ranks)
            for number, note in enumerate(notes):
                note["loss"] = loss_of([float(number == other) for other in range(len(notes))])
            shares = greedy_shares(shares, [note["loss"] for note in notes], loss_of) if choice.greedy else shares
            scored = {"loss": loss_of(shares), "scored_on": Path(choice.score).name}
    mean = Soup(checkpoints, shares)
    record = mean.record(notes) | scored
    write(mean, output, stored_precision(mean.ingredients[0]), tokenizer, record)
    entries = [one | {"name": location} for one, location in zip(record["ingredients"], locations, strict=True)]
    entries.append({"name": str(output.folder), "weight": 1, **scored})
    rows = [[one["name"], f"{one['weight']:.3f}", *([f"{one['loss']:.4f}"] if scored else [])] for one in entries]
    show_table("Ingredients, then the soup", ["checkpoint", "weight", *(["loss"] if scored else [])], rows)
