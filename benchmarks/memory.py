"""Peak memory of conversion, soups and a long training step: python -m benchmarks.memory [convert|soup|long]...

Each figure is the resident peak of the largest process of one real command. Prints JSON.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.models import OLMO2_1B

# These two scripts run in processes of their own, since a child's peak memory starts from its parent's size.
WRITE_RANDOM = """
import json, sys
from pathlib import Path
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.reader import RandomInitReader
from megatron_ext.config.architecture import Architecture
export(RandomInitReader(Architecture.from_config(json.loads(sys.argv[1]))), Path(sys.argv[2]), "bf16", None, {})
"""
# A soup refuses copies of one model. These models share their large file, and differ in the final norm.
WRITE_VARIANTS = """
import json, sys
from pathlib import Path
from safetensors.torch import load_file, save_file
original, *folders = map(Path, sys.argv[1:])
weights = {name: tensor for path in original.glob("*.safetensors") for name, tensor in load_file(path).items()}
norm = weights.pop("model.norm.weight")
shared = original / "shared"
save_file(weights, shared, {"format": "pt"})
weight_map = dict.fromkeys(weights, "model-1.safetensors") | {"model.norm.weight": "model-2.safetensors"}
for number, folder in enumerate(folders):
    folder.mkdir()
    (folder / "config.json").hardlink_to(original / "config.json")
    (folder / "model-1.safetensors").hardlink_to(shared)
    save_file({"model.norm.weight": norm + number / 16}, folder / "model-2.safetensors", {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
"""


def peak_gb(*arguments: object) -> float:
    """Runs a midtrain command, and returns the peak resident memory of its largest process."""
    process = subprocess.Popen([sys.executable, "-m", "midtrain", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"midtrain {arguments[0]} failed")
    return round(usage.ru_maxrss * 1024 / 1e9, 3)


def write_random(config: dict, folder: Path) -> float:
    """Exports a random model in bf16, and returns its size in GB."""
    subprocess.run([sys.executable, "-c", WRITE_RANDOM, json.dumps(config), folder], check=True)
    return round(sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9, 3)


def write_ingredients(config: dict, folder: Path, count: int) -> tuple[float, list[Path]]:
    """Writes `count` different models for a soup. Returns the size of one in GB, and their folders."""
    size = write_random(config, folder / "original")
    folders = [folder / str(number) for number in range(count)]
    subprocess.run([sys.executable, "-c", WRITE_VARIANTS, folder / "original", *folders], check=True)
    return size, folders


def convert(folder: Path) -> dict[str, float]:
    """Returns the GB of a 1B model, and the peaks of converting it to Megatron's format and back."""
    return {
        "model": write_random(OLMO2_1B, folder / "hf"),
        "to_megatron": peak_gb("convert", folder / "hf", "--to", "megatron", "--out", folder / "megatron"),
        "to_hf": peak_gb("convert", folder / "megatron", "--to", "hf", "--precision", "bf16", "--out", folder / "back"),
    }


def soup(folder: Path) -> dict[str, float]:
    """Returns the GB of one ingredient, and the peaks of averaging 2 and 16 of them."""
    size, folders = write_ingredients(OLMO2_1B | {"num_hidden_layers": 1, "tie_word_embeddings": True}, folder, 16)
    peaks = {f"of_{n}": peak_gb("soup", *folders[:n], "--out", folder / f"soup{n}") for n in (2, 16)}
    return {"model": size, **peaks}


def long(folder: Path) -> dict[str, float]:
    """Returns the peak of one training step of a tiny model at 65,536 tokens, with a full-size vocabulary."""
    rng = random.Random(0)
    (folder / "text.txt").write_text("".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=70_000)))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2}
    stage = {"tokens": 65_536, "seq_len": 65_536, "batch_tokens": 65_536, "lr": {"peak": 1e-3, "warmup": 0}}
    recipe = {
        "workdir": str(folder / "run"),
        "base": {"init": {"model_type": "olmo3", "vocab_size": 100_352, "max_position_embeddings": 8192, **sizes}},
        "tokenizer": {"train": "text", "vocab": 257},
        "sources": {"text": {"files": str(folder / "text.txt")}},
        "train": {"precision": "fp32"},
        "stages": {"long": stage | {"rope": {"type": "yarn", "factor": 8}, "mix": {"text": 1}}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return {"step": peak_gb("run", folder / "recipe.yaml")}


if __name__ == "__main__":
    measures = {"convert": convert, "soup": soup, "long": long}
    results = {}
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = measures[name](Path(scratch))
    print(json.dumps(results))
