"""Runs seeded faults: `python -m tests.faults [SEED...]`. See `--help`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

from tests.faults.machine import Machine
from tests.faults.plan import FAULTS, SEEDS, fault_of, ranks_of
from tests.faults.recipe import write_recipe
from tests.faults.trial import Failure, Trial
from tests.faults.unbroken import Unbroken

IN_NAMESPACE = "MIDTRAIN_FAULTS_IN_NAMESPACE"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.faults", description="Each fault must end in the same result.")
    parser.add_argument("seeds", nargs="*", type=int, help=f"Default: 0 to {SEEDS[-1]}.")
    parser.add_argument("--sample", action="store_true", help="One seed for each kind of fault, and one on two ranks.")
    parser.add_argument(
        "--stop-early",
        action="store_true",
        help="End each run as soon as its whole workdir is as the unbroken run had it before the same node.",
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir(), "midtrain-faults"),
        help="Takes results.jsonl, and the output of each failure. A seed that has passed on this commit is skipped.",
    )
    return parser.parse_args()


def sample(faults):
    """Of each kind of fault, the one in the latest node, after which least is left to run. And one on two ranks."""
    latest = {
        fault.kind: fault
        for fault in sorted(faults, key=lambda fault: fault.node)
        if fault.path or not is_damage(fault)
    }
    return [*(latest[kind].seed for kind in FAULTS), next(seed for seed in SEEDS if ranks_of(seed) == 2)]


def is_damage(fault):
    return fault.kind in FAULTS[-3:]


def run_seed(machine, unbroken, seed, folder, stops_early):
    """Returns the seed's row of results.jsonl."""
    fault = fault_of(seed, unbroken)
    node = unbroken.nodes[fault.node]
    trial = Trial(machine, unbroken, fault, stops_early)
    seconds = machine.cpu_seconds()
    failure = None
    try:
        trial.run()
    except (Failure, TimeoutError) as error:
        failure = str(error)
        (folder / f"{seed}.log").write_text("\n--- the next command ---\n".join(trial.outputs))
    row = {"seed": seed, "fault": fault.kind, "node": node.name, "node_kind": node.kind, "ranks": fault.ranks}
    return row | trial.facts | {"cpu_seconds": round(machine.cpu_seconds() - seconds, 1), "failure": failure}


def main():
    options = parse_arguments()
    if not os.environ.get(IN_NAMESPACE):
        # The disk that fills up is a tmpfs, which is mounted where nothing else sees it.
        os.environ[IN_NAMESPACE] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", *sys.orig_argv])
    folder = options.folder.resolve()
    machine = Machine(folder)
    recipe = write_recipe(folder / "inputs", machine.workdir)
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True).stdout.strip()

    @cache
    def unbroken_on(ranks):
        return Unbroken(machine, ["run", recipe, *(["branch", "--procs", ranks] if ranks > 1 else [])])

    seeds = options.seeds or SEEDS
    if options.sample:
        faults = [fault_of(seed, unbroken_on(1)) for seed in SEEDS if ranks_of(seed) == 1]
        (folder / "kinds.json").write_text(json.dumps([unbroken_on(1).nodes[fault.node].kind for fault in faults]))
        seeds = sample(faults)
    with (folder / "results.jsonl").open("a+", buffering=1) as results:
        results.seek(0)
        rows = {row["seed"]: row for row in map(json.loads, results) if row["commit"] == commit}
        for seed in seeds:
            if seed not in rows or rows[seed]["failure"]:
                row = run_seed(machine, unbroken_on(ranks_of(seed)), seed, folder, options.stop_early)
                row = rows[seed] = row | {"commit": commit}
                print(json.dumps(row), file=results)
                print(f"{seed}: {row['fault']}, {row.get('file', row['node'])}: {row['failure'] or 'same'}", flush=True)
    machine.close()
    for key in ("fault", "node_kind"):
        counts = Counter(rows[seed][key] for seed in seeds)
        print("\n" + "\n".join(f"{count:4} {name}" for name, count in sorted(counts.items())))
    failed = [seed for seed in seeds if rows[seed]["failure"]]
    print(f"\n{len(seeds) - len(failed)} of {len(seeds)} ended in the unbroken run's result.")
    sys.exit(f"Failed: {' '.join(map(str, failed))}. Their output is in {folder}." if failed else 0)


if __name__ == "__main__":
    main()
