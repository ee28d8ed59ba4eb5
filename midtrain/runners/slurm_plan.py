"""The Slurm runner's first half: it turns the missing nodes of a graph into jobs, each after the jobs that it needs."""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import chain

from midtrain.graph.build import Graph
from midtrain.graph.names import CHECK
from midtrain.graph.node import Node
from midtrain.runners.diverged_runs import stands_diverged
from midtrain.runners.queued_training import join_queued_training
from recipes.schema.slurm import Slurm
from slurm.job import Job


def allocation_job_name(stage: str) -> str:
    """The name of the one job in which `slurm/train.sbatch` runs a stage with all that it needs."""
    return f"run-{stage}"


def missing_jobs(
    graph: Graph,
    queued: Collection[str],
    largest_array: int | None,
    run_here: Callable[[Node], None],
    most_elements: int | None = None,
) -> list[Job]:
    """The jobs that would finish the graph, besides the `queued` ones. Each comes after those that it waits for.

    A light node that waits for no job gets none: `run_here` is called with it, before any later node is looked at.
    Nor does a gate that is known to fail, a run that has diverged, or anything after them.
    """
    earlier_training = join_queued_training(graph, queued)
    nodes_by_job = graph.nodes_by_job()
    # The nodes that are left to a job, or that wait for one.
    pending: set[str] = set()
    new_jobs: dict[str, None] = {}
    left_out: set[str] = set()
    held_back: set[str] = set()
    behind_divergence: set[str] = set()
    # For each node, the pending gates that it comes after, however many nodes lie between.
    gates_before: dict[str, set[str]] = {}
    for node in graph:
        needs = graph.needs_of(node)
        gates_before[node.name] = {need.name for need in needs if need.IS_GATE and need.name in pending}.union(
            *(gates_before[need.name] for need in needs)
        )
        if any(need.name in held_back for need in needs):
            held_back.add(node.name)
            continue
        # An amendment that waits for a job to record it may be the answer to the divergence.
        is_being_amended = graph.scope.amend and CHECK in pending
        has_diverged = stands_diverged(graph[node.beside or node.name], queued) and not is_being_amended
        waits_for_divergence = any(need.name in behind_divergence for need in needs)
        # A checkpoint that was saved before is there for its branches.
        if has_diverged or (waits_for_divergence and (node.job or not node.is_done())):
            behind_divergence.add(node.name)
            continue
        if node.why_held_back():
            run_here(node)
            held_back.add(node.name)
            continue
        if node.is_only_for_arrays and node.job not in queued and job_for(node, (), largest_array).array == 1:
            left_out.add(node.name)
            if any(need.name in pending for need in graph.needs_of(node)):
                pending.add(node.name)
            continue
        if node.IS_CLOSING:
            is_missing = node.job in nodes_by_job and not node.is_light()
        elif not any(need.name in pending for need in graph.needs_of(node)) and node.is_light():
            run_here(node)
            is_missing = False
        elif node.completed_by and graph[node.completed_by].job in queued:
            # That job was queued with this node's, which has then run or is queued too.
            is_missing = False
        else:
            is_missing = not node.is_done()
        if is_missing or node.job in queued:
            pending.add(node.name)
        if is_missing and node.job and node.job not in queued:
            new_jobs[node.job] = None

    to_come = {*queued, *new_jobs}
    jobs = []
    for name in new_jobs:
        needed = (job for node in nodes_by_job[name] for job in jobs_before(graph, node, left_out))
        before = chain(needed, earlier_training.get(name, ()))
        after = tuple(dict.fromkeys(job for job in before if job != name and job in to_come))
        # A job waits for a gate through the jobs before it, unless those are done, as when the gate was added late.
        gates = {gate for node in nodes_by_job[name] for gate in gates_before[node.name]}
        awaited = {gate for job in after for node in nodes_by_job.get(job, ()) for gate in gates_before[node.name]}
        gate_jobs = {graph[gate].job for gate in gates - awaited}
        after += tuple(sorted(job for job in to_come - {name, *after} if job in gate_jobs))
        jobs.append(job_for(graph[name], after, largest_array))
    return with_fewer_elements(in_order(jobs), most_elements)


def with_fewer_elements(jobs: list[Job], most_elements: int | None) -> list[Job]:
    """The jobs with their largest arrays cut down, as far as two elements, until all have `most_elements` together."""
    if most_elements is None:
        return jobs
    sizes = [job.array for job in jobs if job.array]
    limits = range(2, max(sizes, default=0) + 1)
    num_fitting = bisect_right(limits, most_elements, key=lambda limit: sum(min(size, limit) for size in sizes))
    limit = max(num_fitting + 1, 2)
    return [replace(job, array=min(job.array, limit)) if job.array else job for job in jobs]


def jobs_before(graph: Graph, node: Node, left_out: Collection[str]) -> Iterator[str]:
    """The jobs of the node's needs. A need that has no job, or is left out, stands for its own needs.

    One that has no job and is done stands for nothing: a saved checkpoint waits no longer for the job of its run.
    """
    for need in graph.needs_of(node):
        if need.job and need.name not in left_out:
            yield need.job
        elif need.job or not need.is_done():
            yield from jobs_before(graph, need, left_out)


def in_order(jobs: list[Job]) -> list[Job]:
    """The jobs, each after those that it waits for. A job of several nodes waits for the needs of its last one too."""
    by_name = {job.name: job for job in jobs}
    ordered: dict[str, Job] = {}

    def place(job: Job) -> None:
        for name in (*job.after, job.beside):
            if name in by_name and name not in ordered:
                place(by_name[name])
        ordered.setdefault(job.name, job)

    for job in jobs:
        place(job)
    return list(ordered.values())


def job_for(node: Node, after: tuple[str, ...], largest_array: int | None) -> Job:
    """The job that is named after a node, with the resources that the node asks for."""
    resources = node.resources
    slurm = node.scope.slurm(resources.stage)
    if resources.runtime:
        if not resources.stage:
            slurm = with_fewest_nodes(slurm, resources.runtime.parallel.ranks, resources.nodes or 1)
        resources.check_ranks(slurm.ranks)
        return Job(node.name, "ranks", slurm, after, run_name=node.run_name, beside=node.beside)
    array = None
    if resources.tasks:
        limit = min(slurm.array_limit, largest_array or slurm.array_limit)
        array = min(math.ceil(resources.tasks / slurm.cpu.cpus), limit)
    return Job(node.name, "cpu", slurm, after, array, node.run_name)


def with_fewest_nodes(slurm: Slurm, model_ranks: int, at_least: int = 1) -> Slurm:
    """The settings with the fewest Slurm nodes, from `at_least` on, whose ranks hold whole copies of the model."""
    fewest = math.lcm(slurm.ranks_per_node, model_ranks) // slurm.ranks_per_node
    return slurm.model_copy(update={"nodes": fewest * math.ceil(at_least / fewest)})
