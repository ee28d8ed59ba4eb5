"""Every speed figure, beside its peer: python -m benchmarks [ROW...]. Prints a line of JSON for each row.

Without names, it runs all that this machine can. MIDTRAIN_DATA is the folder that docs/results.md describes.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import data_rows, feed_rows, model_rows
from megatron_ext.launch.local import gpu_count

ON_CPUS = {
    "data": data_rows.beside_datatrove,
    "scale": data_rows.scale,
    "start": feed_rows.start,
    "batches": feed_rows.batches,
    "startup": feed_rows.startup,
    "soup": model_rows.soup,
}
ON_A_GPU = {"gpu-step": model_rows.gpu_step, "gpu-long-step": model_rows.gpu_long_step}
ROWS = ON_CPUS | {"cpu-step": model_rows.cpu_step} | ON_A_GPU


def main(names: list[str]) -> None:
    possible = [*ON_CPUS, *(ON_A_GPU if gpu_count() else ["cpu-step"])]
    if unknown := set(names) - set(possible):
        sys.exit(f"'{min(unknown)}' is no row that this machine can run. It can run: {', '.join(possible)}.")
    for name in names or possible:
        with tempfile.TemporaryDirectory() as scratch:
            figures = ROWS[name](Path(scratch), Path(os.environ.get("MIDTRAIN_DATA", "../shared/data")).absolute())
        print(json.dumps({name: figures}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
