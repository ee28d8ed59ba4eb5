"""Runs checks on a GPU, or their miniatures on CPUs. Each writes OUT/CHECK.json. docs/gpu.md describes them."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.gpu import attention, layouts, steps, wall_time
from benchmarks.gpu.check import ROOT, TE, TIME_LIMIT, Check, Options
from benchmarks.gpu.packages import use_torchs_cuda_libraries, versions
from benchmarks.gpu.work import WORKS

CHECKS: dict[str, Callable[[Check], None]] = {
    **{f"layouts-{precision}": partial(layouts.layouts, "torch", precision) for precision in ("bf16", "fp8", "fp32")},
    **{f"layouts-te-{precision}": partial(layouts.layouts, TE, precision) for precision in ("bf16", "fp8")},
    "families": partial(layouts.families, "torch"),
    "families-te": partial(layouts.families, TE),
    "attention": attention.attention,
    **{f"step-{name}": partial(steps.step, name, "bf16") for name in WORKS},
    "step-olmo3-fp8": partial(steps.step, "olmo3", "fp8"),
    "fp8-loss": steps.fp8_loss,
    "memory": steps.memory,
    "stage": wall_time.stage,
    "screen": wall_time.screen,
}


def gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def run_check(name: str, options: Options, pools: dict) -> Check:
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(name, options, Path(scratch), pools)
        check.write()
        CHECKS[name](check)
    return check


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"Default: all of {', '.join(CHECKS)}.")
    parser.add_argument("--miniature", action="store_true", help="Tiny models, for trying the checks without a GPU.")
    parser.add_argument("--only", default="", metavar="PATTERN", help="Only the cases whose names contain it.")
    parser.add_argument("--seconds", type=float, default=TIME_LIMIT, help="The time limit of each check.")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--packages", type=Path, default=ROOT / ".peers", help="Where the optional packages are.")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"'{min(unknown)}' is no check. The checks are {', '.join(CHECKS)}.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    machine = {"gpu": gpu_name(), **versions()}
    if not machine["gpu"] and not arguments.miniature:
        sys.exit("There is no GPU. To try the checks on CPUs, add --miniature.")
    use_torchs_cuda_libraries()
    data = Path(os.environ.get("MIDTRAIN_DATA", "../shared/data")).absolute()
    packages = arguments.packages.absolute()
    options = Options(arguments.out, packages, data, arguments.miniature, arguments.only, arguments.seconds, machine)
    pools: dict = {}
    try:
        checks = [run_check(name, options, pools) for name in arguments.checks or CHECKS]
    finally:
        for pool in pools.values():
            pool.close()
    for check in checks:
        statuses = [case["status"] for case in check.cases.values()]
        print(f"{check.name}:", ", ".join(f"{statuses.count(each)} {each}" for each in ("passed", "failed", "not run")))
    sys.exit(any(check.failed for check in checks))


if __name__ == "__main__":
    main()
