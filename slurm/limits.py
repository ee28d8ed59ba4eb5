"""Checking requests against the cluster, before anything is queued."""

import re
from collections.abc import Mapping
from pathlib import Path

from midtrain_common.errors import MidtrainError
from recipes.schema.slurm import slurm_seconds
from slurm.job import Job
from slurm.queue import slurm
from slurm.script import own_directives, requests


def largest_array() -> int | None:
    config = slurm("scontrol", "show", "config")
    limits = re.findall(r"^MaxArraySize\s*=\s*(\d+)|max_array_tasks=(\d+)", config, re.MULTILINE)
    return min((int(size or tasks) for size, tasks in limits), default=None)


def partitions() -> dict[str, dict[str, str]]:
    lines = slurm("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
    found = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    return {one["PartitionName"]: one for one in found if "PartitionName" in one}


def partition_problem(job: Job, known: Mapping[str, Mapping[str, str]]) -> str | None:
    """Unless a site enforces partition limits, sbatch takes a job that passes them, and it waits for ever."""
    asked = requests(job)
    names = (
        str(asked["partition"]).split(",") if asked["partition"] else [n for n in known if known[n]["Default"] == "YES"]
    )
    problems = []
    for name in names:
        if not (limits := known.get(name)):
            return f"there is no partition '{name}'. The cluster has: {', '.join(known)}"
        nodes = min(int(limits[key]) for key in ("MaxNodes", "TotalNodes") if limits[key].isdecimal())
        # A QoS may lift a partition's time limit, so sbatch is left to judge that case.
        capped = limits["MaxTime"][0].isdecimal() and not asked["qos"]
        if int(str(asked["nodes"])) > nodes:
            problems.append(f"it asks for {asked['nodes']} nodes, and partition '{name}' gives {nodes} at most")
        elif capped and slurm_seconds(str(asked["time"])) > slurm_seconds(limits["MaxTime"]):
            problems.append(f"it asks for {asked['time']}, and partition '{name}' gives {limits['MaxTime']} at most")
    return problems[0] if problems and len(problems) == len(names) else None


def check_requests(scripts: Mapping[Path, Job]) -> int:
    """Returns how many different requests there were."""
    known = partitions()
    distinct = {repr([requests(job), own_directives(job), job.array]): (script, job) for script, job in scripts.items()}
    for script, job in distinct.values():
        try:
            if problem := partition_problem(job, known):
                raise MidtrainError(f"{problem}.")
            slurm("sbatch", "--test-only", str(script))
        except MidtrainError as error:
            raise MidtrainError(f"slurm: the cluster would not run '{job.name}': {error}") from None
    return len(distinct)
