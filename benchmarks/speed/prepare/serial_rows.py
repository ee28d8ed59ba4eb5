"""The benchmark of what a source's build does on one machine, however many elements its arrays have.

Tasks are tiny, so the figures are the cost of their number. Run as a module, it measures one job.
"""

import json
import os
import random
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed import process
from data_prep.build.passes import Phase
from data_prep.read.tasks import map_here
from midtrain.cli import open_workspace
from midtrain.graph.build import build_graph
from midtrain.graph.scope import Scope
from midtrain.runners.local import prepare_sources
from midtrain.runners.slurm_job import run_nodes
from midtrain.runners.slurm_plan import missing_jobs
from midtrain.runners.submission import Submission

TASK_BYTES = 1000
FILE_EVENTS = ("open", "os.listdir", "os.scandir", "os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link")


def write_recipe(folder: Path, data: Path, num_tasks: int) -> Path:
    """Writes a source with a file for each task, in which every tenth file repeats a document of the one before."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "in").mkdir(parents=True)
    rng = random.Random(0)
    texts = [" ".join(f"word{rng.randrange(10**5)}" for _ in range(22)) for _ in range(3 * num_tasks)]
    for number in range(num_tasks):
        first = 3 * number - (number % 10 == 9)
        lines = (json.dumps({"text": text}) + "\n" for text in texts[first : first + 3])
        (folder / "in" / f"{number}.jsonl").write_text("".join(lines))
    gsm8k = {"name": "gsm8k", "files": f"{data}/benchmarks/gsm8k_test.jsonl.gz"}
    recipe = {
        "workdir": str(folder / "run"),
        "tokenizer": {"train": ["text"], "vocab": 300},
        "data": {"dedup": "near", "decontaminate": [gsm8k], "task_bytes": TASK_BYTES},
        "sources": {"text": {"files": f"{folder}/in/*"}},
        "slurm": {"cpu": {"cpus": 1}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def measured(*arguments: object) -> dict:
    """Returns the cost of one job in a process of its own, with its operations on files."""
    result = process.run(sys.executable, "-m", "benchmarks.speed.prepare.serial_rows", *arguments, one_thread=True)
    return {key: result[key] for key in ("cpu_seconds", "peak_mb")} | json.loads(result["output"].splitlines()[-1])


def serial_jobs(scratch: Path, data: Path, num_tasks: int) -> dict:
    """Returns the cost of each serial job, of an element that finds all passes done, and of a `prepare` after all."""
    recipe = write_recipe(scratch, data, num_tasks)
    workspace = open_workspace(recipe, [])
    with workspace.locked(shared=True):
        workspace.train_tokenizer()
        scope = Scope(workspace, [])
        jobs = missing_jobs(build_graph(scope), (), None, lambda _node: None)
        submission = Submission.new(workspace)
        submission.write(scope, jobs)

        def do_arrays(phase: Phase) -> None:
            workspace.build("text").run_share(phase, map_here, 0, 1)

        do_arrays("dedup")
        # The first job lists the input files, and compiles the copied code.
        measured(submission.folder, "dedup1-text", 2)
        rows = {"holdout": measured(submission.folder, "holdout-text", 1)}
        do_arrays("write")
        rows["an element"] = measured(submission.folder, jobs[-2].name, 2)
        rows["shards"] = measured(submission.folder, "shards-text", 1)
    return rows | {"prepare again": measured(recipe), "jobs": len(jobs)}


def serial_part(scratch: Path, data: Path, sizes: Sequence[int] = (3000, 30_000)) -> dict:
    """Returns `serial_jobs` for each of these numbers of tasks."""
    return {f"{num_tasks:,} tasks": serial_jobs(scratch, data, num_tasks) for num_tasks in sizes}


def main(path: str, job: str | None = None, num_shares: str = "1") -> None:
    """Runs a job of a submission, or `prepare` on a recipe. Prints how often it asked for the data or the inputs."""
    counts = Counter[str]()
    root = str(Path(path).parents[2] if job else Path(path).parent)
    real_stat = os.stat

    def count(target: object) -> None:
        # `shutil.rmtree` names files relative to their folder.
        if isinstance(target, str | Path) and (str(target).startswith(root) or not Path(target).is_absolute()):
            counts["file_operations"] += 1

    def stat(target: Any, **options: Any) -> os.stat_result:
        count(target)
        return real_stat(target, **options)

    os.stat = stat  # type: ignore[assignment]
    sys.addaudithook(lambda event, arguments: count(arguments[0]) if event in FILE_EVENTS else None)
    os.environ |= {"SLURM_ARRAY_TASK_ID": "1", "SLURM_CPUS_PER_TASK": "1"}
    if job:
        run_nodes(Submission(Path(path)), "cpu", job, None, int(num_shares))
    else:
        prepare_sources(open_workspace(Path(path), []), 1)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
