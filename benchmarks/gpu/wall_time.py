"""The checks `stage` and `screen`: how much of a whole run's time goes to its steps."""

import statistics
import time

from benchmarks.gpu.check import ROOT, Check, metrics_rows, text_recipe
from benchmarks.gpu.work import Work
from benchmarks.models import OLMO2_1B

STAGE = Work(OLMO2_1B | {"num_hidden_layers": 8}, 4096, 4, 32)
SMALL_SIZES = {"vocab_size": 8192, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 6}
SCREEN = Work(OLMO2_1B | SMALL_SIZES | {"num_hidden_layers": 12}, 1024, 32, 64)
SCORED_FILES = {"code": "slurm/job.py", "tests": "tests/support/corpus.py"}
"""What the screen judges each of its candidates by."""


def recipe_for(work: Work) -> dict:
    """Returns a recipe without stages. It leaves the back end and the micro-batch size at their defaults."""
    return text_recipe(512, 4 * work.seq_len) | {
        "base": {"init": work.config},
        "train": {
            "seq_len": work.seq_len,
            "batch_tokens": work.seq_len * work.sequences,
            "lr": {"peak": 3e-4, "warmup": "1 steps"},
            "keep_checkpoints": 1,
        },
    }


def time_run(check: Check, recipe: dict) -> dict:
    """Runs a recipe on a new rank, and sums the steps of all its runs.

    Each step counts as its run's median, so that compiling and waiting for a save do not count as steps.
    """
    pool = check.ranks(is_fresh=True)
    start = time.monotonic()
    stages = check.run_recipe(check.name, recipe, pool)
    wall_seconds = time.monotonic() - start
    by_run = {}
    for path in sorted(stages.glob("*/metrics.jsonl")):
        seconds = [recipe["train"]["batch_tokens"] / row["tokens_per_second"] for row in metrics_rows(path.parent)]
        by_run[path.parent.name] = {"steps": len(seconds), "median": statistics.median(seconds), "sum": sum(seconds)}
    step_seconds = sum(run["steps"] * run["median"] for run in by_run.values())
    return {"wall_seconds": wall_seconds, "share": step_seconds / wall_seconds, "runs": by_run}


def stage(check: Check) -> None:
    """A stage with three saves and three evaluations, from preparing its data to its export and report."""
    work, steps = (STAGE.miniature(), 6) if check.is_miniature else (STAGE, 240)
    intervals = dict.fromkeys(("save_every", "eval_every"), f"{steps // 3} steps")
    anneal = {"tokens": steps * work.sequences * work.seq_len, "mix": {"prose": 1, "code": 1}, **intervals}
    recipe = recipe_for(work) | {"stages": {"anneal": anneal}}
    if case := check.case("stage", lambda: time_run(check, recipe)):
        check.aim("share of the time in steps", case["share"], at_least=0.95)


def screen(check: Check) -> None:
    """A microanneal of two candidates and a control, with three seeds each."""
    work, steps = (SCREEN.miniature(), 2) if check.is_miniature else (SCREEN, 128)
    design = {"anchor": "prose", "candidates": ["code", "tests"], "share": 0.5}
    arms = {"tokens": steps * work.sequences * work.seq_len, "seeds": [1, 2, 3], "microanneal": design}
    evals = {name: {"loss": [{"files": str(ROOT / file)}]} for name, file in SCORED_FILES.items()}
    recipe = recipe_for(work) | {"stages": {"screen": arms}, "evals": evals}
    if case := check.case("screen", lambda: time_run(check, recipe)):
        check.aim("share of the time in steps", case["share"], at_least=0.85)
