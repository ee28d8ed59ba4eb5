"""Runs seeded faults: `python -m tests.faults [SEED...]`. See `--help`."""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import closing
from functools import cache
from pathlib import Path

from tests.faults.machine import Machine
from tests.faults.plan import SAMPLE, SEEDS, fault_of, out_of_reach, ranks_of
from tests.faults.recipe import write_recipe
from tests.faults.trial import Failure, Trial
from tests.faults.unbroken import Unbroken

IN_NAMESPACE = "MIDTRAIN_FAULTS_IN_NAMESPACE"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.faults", description="Each fault must end in the same result.")
    parser.add_argument("seeds", nargs="*", type=int, help=f"Default: 0 to {SEEDS[-1]}.")
    parser.add_argument("--sample", action="store_true", help=f"Seeds 0 to {SAMPLE[-1]}.")
    parser.add_argument(
        "--stop-early",
        action="store_true",
        help="End each run as soon as its whole workdir is as the unbroken run had it before the same node.",
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir(), "midtrain-faults"),
        help="Takes results.jsonl, and the output of each failure.",
    )
    return parser.parse_args()


def enter_namespace():
    """Starts this command again where no other sees its mounts. The disk that fills up is a tmpfs."""
    if not os.environ.get(IN_NAMESPACE):
        os.environ[IN_NAMESPACE] = "1"
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", *as_root, "--mount", sys.executable, *sys.orig_argv[1:]])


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


def run_seeds(options):
    folder = options.folder.resolve()
    with closing(Machine(folder)) as machine, (folder / "results.jsonl").open("w", buffering=1) as results:
        recipe = write_recipe(folder / "inputs", machine.workdir)

        @cache
        def unbroken_on(ranks):
            return Unbroken(machine, ["run", recipe, *(["branch", "--procs", ranks] if ranks > 1 else [])])

        if not options.seeds and (missed := out_of_reach(unbroken_on(1), unbroken_on(2))):
            sys.exit(f"No seed reaches: {', '.join(missed)}. Add to recipe.py, or raise SEEDS.")
        for seed in options.seeds or (SAMPLE if options.sample else SEEDS):
            row = run_seed(machine, unbroken_on(ranks_of(seed)), seed, folder, options.stop_early)
            print(json.dumps(row), file=results)
            print(f"{seed}: {row['fault']}, {row.get('file', row['node'])}: {row['failure'] or 'same'}", flush=True)
            yield row


def main():
    options = parse_arguments()
    enter_namespace()
    rows = list(run_seeds(options))
    for key in ("fault", "node_kind"):
        counts = Counter(row[key] for row in rows)
        print("\n" + "\n".join(f"{count:4} {name}" for name, count in sorted(counts.items())))
    failed = [str(row["seed"]) for row in rows if row["failure"]]
    advised = sum(bool(row["user"]) for row in rows if not row["failure"])
    print(f"\n{len(rows) - len(failed)} of {len(rows)} ended in the unbroken run's result, {advised} after a remedy.")
    sys.exit(f"Failed: {' '.join(failed)}. Their output is in {options.folder}." if failed else 0)


if __name__ == "__main__":
    main()
