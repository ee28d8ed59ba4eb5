"""The benchmark row on Slurm: a whole `prepare` of many tasks on the tests' two-node cluster. It needs root.

It builds 1 GB and 10 GB, and then the 10 GB once more while jobs are killed.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.speed import process
from benchmarks.speed.prepare.data_rows import benchmark_items, olmo_tokenizer
from benchmarks.speed.prepare.pool import write_files
from data_prep.shards.indexed_dataset import beside
from data_prep.shards.manifest import DROPPED, Manifest
from midtrain_common.files import digest, file_digest
from slurm import queue
from slurm.journal import Journal

LOCAL_SLURM = Path(__file__).parents[3] / "tests" / "slurm" / "local-slurm"
FILES = 3000
FILE_BYTES = 3_333_333
SOURCES = ("first", "second")
STEPS = [{"length": {"min": 32}}, "repetition"]
KILLS = 10
POLL_SECONDS = 0.3
TIMEOUT = 2 * 3600


@contextmanager
def cluster() -> Iterator[None]:
    """Inside the block, Slurm's commands reach a new cluster on this machine."""
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        subprocess.run([LOCAL_SLURM, "start", folder], check=True, timeout=90, stdout=subprocess.DEVNULL)
        environment = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{folder}/bin:{os.environ['PATH']}"}
        try:
            with mock.patch.dict(os.environ, environment | process.ONE_THREAD):
                yield
        finally:
            subprocess.run([LOCAL_SLURM, "stop", folder], check=True, timeout=60)


class ClusterBuild:
    """One workdir, prepared by `submit` from the input files that match `pattern` in each source's folder."""

    def __init__(self, scratch: Path, data: Path, name: str, pattern: str) -> None:
        self.folder = scratch / name
        self.usage = self.folder / "usage"
        self.usage.mkdir(parents=True)
        self.workdir = self.folder / "run"
        self.journal = Journal(self.workdir)
        python = self.folder / "python"
        watcher = shlex.join([sys.executable, "-S", "-c", process.WATCHER])
        python.write_text(f'#!/bin/sh\nexec {watcher} "{self.usage}/$SLURM_JOB_NAME $$" {sys.executable} "$@"\n')
        python.chmod(0o755)
        recipe = {
            "workdir": str(self.workdir),
            "tokenizer": {"path": str(olmo_tokenizer(data)), "eod": "<|endoftext|>"},
            "sources": {source: {"files": f"{scratch}/in/{source}/{pattern}", "steps": STEPS} for source in SOURCES},
            "data": {
                "dedup": "near",
                "dedup_across": list(SOURCES),
                "decontaminate": benchmark_items(data),
                # One file for each task.
                "task_bytes": int(FILE_BYTES * 1.2),
            },
            "slurm": {"gpus_per_node": 0, "cpu": {"cpus": 1}, "array_limit": 2, "python": str(python)},
        }
        self.recipe = self.folder / "recipe.yaml"
        self.recipe.write_text(json.dumps(recipe))

    def run(self, kill_after: dict[str, float]) -> list[str]:
        """Submits, and waits for the end. Each named job is killed after that many seconds. Returns those killed.

        By turns, a job crashes and is requeued, or all jobs are cancelled and the recipe is submitted again.
        """
        process.midtrain("submit", self.recipe)
        deadline = time.monotonic() + TIMEOUT
        started: dict[str, float] = {}
        killed: list[str] = []
        while jobs := queue.queued(self.journal):
            now = time.monotonic()
            if now > deadline or any(job.reason == "DependencyNeverSatisfied" for job in jobs.values()):
                sys.exit(process.run(sys.executable, "-m", "midtrain", "status", self.recipe)["output"])
            for name, job in jobs.items():
                is_due = job.state == "RUNNING" and name in kill_after and name not in killed
                if is_due and now - started.setdefault(name, now) >= kill_after[name]:
                    self.kill(job, cancel_all=len(killed) % 2 == 1)
                    killed.append(name)
                    break
            time.sleep(POLL_SECONDS)
        return killed

    def kill(self, job: queue.QueuedJob, cancel_all: bool) -> None:
        if cancel_all:
            process.midtrain("cancel", self.recipe)
            process.midtrain("submit", self.recipe)
        else:
            # Nothing handles this signal, so it ends the job's processes as SIGKILL does. That would cancel the job.
            queue.slurm("scancel", "--signal=USR2", job.id)

    def costs_by_job(self) -> dict[str, dict]:
        """Returns each job's CPU-seconds over all elements, its peak and its longest run, in the order of ending."""
        costs: dict[str, dict] = {}
        for path in sorted(self.usage.iterdir(), key=lambda path: path.stat().st_mtime):
            used = json.loads(path.read_text())
            name = path.name.rpartition(" ")[0].removesuffix(self.journal.mark)
            cost = costs.setdefault(name, {"cpu_seconds": 0, "peak_mb": 0, "longest_cpu_seconds": 0})
            cost["cpu_seconds"] += used["cpu_seconds"]
            cost["peak_mb"] = max(cost["peak_mb"], used["peak_mb"])
            cost["longest_cpu_seconds"] = max(cost["longest_cpu_seconds"], used["cpu_seconds"])
        return costs

    def figures(self) -> dict:
        """Returns the build's cost, its size, and a digest of each source's manifest, shards and dropped documents."""
        costs = self.costs_by_job()
        paths = list((self.workdir / "data").rglob("*"))
        sources = {}
        for source in SOURCES:
            folder = self.workdir / "data" / source
            manifest = Manifest.read(folder)
            prefixes = [folder / prefix for prefix in (*manifest.train, *manifest.heldout)]
            files = [beside(prefix, suffix) for prefix in prefixes for suffix in (".bin", ".idx")]
            files += sorted((folder / DROPPED).glob("*.jsonl"))
            sources[source] = {
                "shards": len(manifest.train),
                "documents": manifest.documents_in,
                "tokens": manifest.tokens,
                "dropped": manifest.dropped,
                "digest": digest([manifest.to_json(), list(map(file_digest, files))]),
            }
        return {
            "cpu_seconds": sum(cost["cpu_seconds"] for cost in costs.values()),
            "files_and_folders": len(paths),
            "disk_mb": sum(path.lstat().st_blocks for path in paths) * 512 / 1e6,
            "sources": sources,
            "jobs": costs,
        }


def moments_to_kill(costs: dict[str, dict]) -> dict[str, float]:
    """Returns KILLS jobs from the first to the last, among the longer half, each with a time within its run."""
    longer = sorted(costs, key=lambda name: -costs[name]["longest_cpu_seconds"])[: max(len(costs) // 2, KILLS)]
    in_order = [name for name in costs if name in longer]
    chosen = [in_order[round(index * (len(in_order) - 1) / (KILLS - 1))] for index in range(KILLS)]
    return {name: 0.6 * costs[name]["longest_cpu_seconds"] for name in chosen}


def killed_and_unbroken(scratch: Path, data: Path, num_files: int = FILES) -> dict:
    """Returns the figures of a tenth of the files, of all, and of all with kills, and whether the last two agree."""
    # The first tenth of the files is a pool of its own, since a copy's original is in an earlier file.
    paths = (
        scratch / "in" / SOURCES[index % 2] / f"{index * 10 // num_files}-{index}.jsonl" for index in range(num_files)
    )
    rows: dict = {"input_mb": sum(write_files(data, paths, FILE_BYTES))}
    with cluster():
        for name, pattern in {"tenth": "0-*", "unbroken": "*", "killed": "*"}.items():
            build = ClusterBuild(scratch, data, name, pattern)
            kills = build.run(moments_to_kill(rows["unbroken"]["jobs"]) if name == "killed" else {})
            rows[name] = build.figures() | {"killed_jobs": kills}
            print(f"{name}: {json.dumps(rows[name])}", file=sys.stderr, flush=True)
            shutil.rmtree(build.folder)
    return rows | {
        "equal": rows["killed"]["sources"] == rows["unbroken"]["sources"],
        "cost_ratio": rows["unbroken"]["cpu_seconds"] / rows["tenth"]["cpu_seconds"],
    }
