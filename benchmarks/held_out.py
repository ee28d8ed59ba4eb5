"""How many documents of real sources are dropped as copies of held-out ones: python -m benchmarks.held_out DATA"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from data_prep.shards.dataset import TokenizedDataset
from midtrain.runners.local import prepare_sources
from midtrain.workdir.workspace import Workspace
from recipes.loading.loader import parse_recipe

FILES = {
    "novels": ("corpus/chapters_en", {}),
    "textbook": ("corpus/textbook_d2l_en", {}),
    "chinese": ("corpus/classical_zh", {}),
    "wikitext": ("corpus/wikitext2_articles", {}),
    "traces": ("corpus/tau_bench_airline_traces", {"steps": ["flatten_chat"]}),
    "gsm8k_train": ("benchmarks/gsm8k_train", {"text": "{question}\n{answer}"}),
    "mmlu": ("benchmarks/mmlu_test", {"text": "{question}\n{choices}\n{answer}"}),
    "bbh": ("benchmarks/bbh", {"text": "{input}\n{target}"}),
    "xquad": ("benchmarks/xquad_en", {"text": "{context}\n{question}"}),
    # The same questions with other answers, and so the only two that should lose much to each other.
    "gsm8k_test": ("benchmarks/gsm8k_test", {"text": "{question}\n{answer}"}),
    "gsm8k_socratic": ("benchmarks/gsm8k_test_socratic", {"steps": ["render_qa"]}),
}


def measure(data: Path, workdir: Path) -> dict:
    """Returns, for each source, its documents, those held out, and those dropped by each method and source."""
    sources = {name: {"files": str(data / f"{file}.jsonl.gz"), **keys} for name, (file, keys) in FILES.items()}
    sources |= {name: {"files": f"builtin:{name}"} for name in ("python_code", "math")}
    tokenizer = {"path": str(data / "tokenizers/dolma2.json"), "eod": "<|endoftext|>"}
    workspace = Workspace(parse_recipe({"workdir": str(workdir), "tokenizer": tokenizer, "sources": sources}))
    prepare_sources(workspace, 1)
    rows = {}
    for name in sources:
        dataset = TokenizedDataset(workspace.shards(name))
        drops = [
            json.loads(line) for path in dataset.folder.glob("dropped/*") for line in path.read_text().splitlines()
        ]
        hits = [drop["evidence"][0] for drop in drops if drop["reason"] == "heldout_copy"]
        rows[name] = {
            "documents": dataset.manifest.documents_in,
            "held_out": len(list(dataset.held_out())),
            "dropped": dict(Counter(f"{hit['method']} of {hit['source']}" for hit in hits)),
        }
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for source, row in measure(Path(sys.argv[1]), Path(scratch)).items():
            print(source, json.dumps(row))
