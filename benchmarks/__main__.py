"""Every speed figure, beside its peer: python -m benchmarks [ROW...]. Prints a line of JSON for each row.

Without names, it runs all that this machine can. MIDTRAIN_DATA is the folder that docs/results.md describes.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import feed_rows, model_rows, status_row
from benchmarks.speed.prepare import (
    change_rows,
    cluster_rows,
    data_rows,
    dedup_rows,
    draw_rows,
    held_out_rows,
    index_rows,
    reading_rows,
    serial_rows,
    step_rows,
)
from megatron_ext.launch.local import gpu_count

ON_CPUS = {
    "data": data_rows.beside_datatrove,
    "script": reading_rows.beside_script,
    "formats": reading_rows.formats,
    "steps": step_rows.source_steps,
    "text": held_out_rows.text_rates,
    "held-out": held_out_rows.held_out_search,
    "changes": change_rows.changes,
    "draw": draw_rows.draws,
    "dedup": dedup_rows.dedup_at_scale,
    "index": index_rows.large_index,
    "index-tasks": index_rows.index_tasks,
    "serial": serial_rows.serial_part,
    "scale": data_rows.scale,
    "start": feed_rows.start,
    "batches": feed_rows.batches,
    "startup": feed_rows.startup,
    "status": status_row.long_run,
    "soup": model_rows.soup,
}
ON_A_GPU = {"gpu-step": model_rows.gpu_step, "gpu-long-step": model_rows.gpu_long_step}
ON_SLURM = {"cluster": cluster_rows.killed_and_unbroken}
ROWS = ON_CPUS | {"cpu-step": model_rows.cpu_step} | ON_A_GPU | ON_SLURM


def main(names: list[str]) -> None:
    possible = [*ON_CPUS, *(ON_A_GPU if gpu_count() else ["cpu-step"])]
    if os.geteuid() == 0 and shutil.which("slurmctld"):
        possible += ON_SLURM
    if unknown := set(names) - set(possible):
        sys.exit(f"'{min(unknown)}' is no row that this machine can run. It can run: {', '.join(possible)}.")
    for name in names or possible:
        with tempfile.TemporaryDirectory() as scratch:
            figures = ROWS[name](Path(scratch), Path(os.environ.get("MIDTRAIN_DATA", "../shared/data")).absolute())
        print(json.dumps({name: figures}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
