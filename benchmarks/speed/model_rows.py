"""The benchmark rows about models: training steps against a transformers loop, and a soup against mergekit."""

import json
import shutil
from pathlib import Path

from benchmarks.memory import write_ingredients
from benchmarks.models import OLMO2_1B
from benchmarks.speed import process


def step(*arguments: object) -> dict:
    """Returns the result of `benchmarks.speed.training_step` with these arguments, run in a process of its own."""
    return process.printed("training_step", *arguments, "--profile")


def side_by_side(*arguments: object) -> dict:
    """Returns the results of midtrain and of transformers on one batch, and the ratio of their speeds."""
    sides = {side: step(side, *arguments, "whole") for side in ("midtrain", "transformers")}
    return sides | {"ratio": sides["midtrain"]["tokens_per_second"] / sides["transformers"]["tokens_per_second"]}


def cpu_step(_scratch: Path, _data: Path) -> dict:
    """Times SmolLM2-135M on steps of four sequences of 512 tokens."""
    return side_by_side("smollm2-135m", 512, 4, 4)


def gpu_step(_scratch: Path, _data: Path) -> dict:
    """Times OLMo 2 1B on steps of 128Ki tokens, at two micro-batch sizes."""
    return {f"micro_batch {size}": side_by_side("olmo2-1b", 4096, size, 32) for size in (4, 1)}


def gpu_long_step(_scratch: Path, _data: Path) -> dict:
    """Times OLMo 2 1B at a length of 32K, and gives its TFLOP/s as a share of those at 4K."""
    short = step("midtrain", "olmo2-1b", 4096, 4, 32, "whole")
    rows = {documents: step("midtrain", "olmo2-1b", 32_768, 1, 6, documents) for documents in ("longmino", "whole")}
    return {"4K": short} | {name: row | {"share_of_4K": row["tflops"] / short["tflops"]} for name, row in rows.items()}


def soup(scratch: Path, _data: Path) -> dict:
    """Times the soup of three random 1B models in bf16. mergekit sums in fp32, and midtrain in fp64."""
    size, linked = write_ingredients(OLMO2_1B, scratch, 3)
    # The models share one hard-linked file. Copies keep one from being read out of another's page cache.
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
