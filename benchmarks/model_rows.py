"""Training steps beside a transformers loop, and a soup beside mergekit."""

import json
import shutil
from pathlib import Path

from benchmarks import process
from benchmarks.memory import write_ingredients
from benchmarks.models import OLMO2_1B


def step(*arguments: object) -> dict:
    return process.printed("training_step", *arguments, "--profile")


def side_by_side(*arguments: object) -> dict:
    sides = {side: step(side, *arguments, "whole") for side in ("midtrain", "transformers")}
    return sides | {"ratio": sides["midtrain"]["tokens_per_second"] / sides["transformers"]["tokens_per_second"]}


def cpu_step(_scratch: Path, _data: Path) -> dict:
    return side_by_side("smollm2-135m", 512, 4, 4)


def gpu_step(_scratch: Path, _data: Path) -> dict:
    """Steps of 128Ki tokens."""
    return {f"micro_batch {size}": side_by_side("olmo2-1b", 4096, size, 32) for size in (4, 1)}


def gpu_long_step(_scratch: Path, _data: Path) -> dict:
    short = step("midtrain", "olmo2-1b", 4096, 4, 32, "whole")
    rows = {documents: step("midtrain", "olmo2-1b", 32_768, 1, 6, documents) for documents in ("longmino", "whole")}
    return {"4K": short} | {name: one | {"share_of_4K": one["tflops"] / short["tflops"]} for name, one in rows.items()}


def soup(scratch: Path, _data: Path) -> dict:
    """Three random models, in bf16. mergekit sums in fp32, and we in fp64."""
    size, linked = write_ingredients(OLMO2_1B, scratch, 3)
    # So that no file is read from the page cache of another.
    folders = [shutil.copytree(folder, folder.with_name(f"copy-{folder.name}")) for folder in linked]
    models = [{"model": str(folder), "parameters": {"weight": 1}} for folder in folders]
    config = {"models": models, "merge_method": "linear", "dtype": "float32", "out_dtype": "bfloat16"}
    (scratch / "merge.yaml").write_text(json.dumps(config))
    ours = process.midtrain("soup", *folders, "--out", scratch / "ours")
    shutil.rmtree(scratch / "ours")
    peer = process.cost(
        process.PEERS / "mergekit-yaml", scratch / "merge.yaml", scratch / "theirs", "--no-copy-tokenizer"
    )
    ratios = {"ratio": peer["seconds"] / ours["seconds"], "share_of_memory": ours["peak_mb"] / peer["peak_mb"]}
    return {"model_gb": size, "midtrain": ours, "mergekit": peer, **ratios}
