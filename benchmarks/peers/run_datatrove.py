"""datatrove's side of a row, under the peers' own Python: run_datatrove.py STEP INPUT_FOLDER OUT [ARGUMENT...]"""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def run(out: Path, name: str, pipeline: list, tasks: int = 1) -> None:
    LocalPipelineExecutor(pipeline, tasks=tasks, workers=1, logging_dir=str(out / "logs" / name)).run()


def tokenize(reader: JsonlReader, out: Path, tokenizer: str) -> None:
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    run(out, "tokenize", [reader, MegatronDocumentTokenizer(str(out), tokenizer_name_or_path=tokenizer)])


def dedup(reader: JsonlReader, out: Path) -> None:
    from datatrove.pipeline.dedup import minhash

    config = minhash.MinhashConfig()
    signatures = str(out / "signatures")
    buckets = str(out / "buckets")
    copies = str(out / "copies")
    run(out, "signatures", [reader, minhash.MinhashDedupSignature(signatures, config)])
    run(out, "buckets", [minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets)
    run(out, "clusters", [minhash.MinhashDedupCluster(buckets, copies, config)])
    run(out, "filter", [reader, minhash.MinhashDedupFilter(copies), JsonlWriter(str(out / "kept"), compression=None)])


def decontaminate(reader: JsonlReader, out: Path, *benchmarks: str) -> None:
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter, NGramsDecontIndexer

    config = NGramsDecontConfig(find_query_ngrams=True)
    hashes = set()
    # Its indexer's own run needs lighteval, even for one's own items.
    NGramsDecontIndexer._requires_dependencies = []
    indexer = NGramsDecontIndexer(str(out / "index"), config=config)
    for path, question, answer in (benchmark.split(",") for benchmark in benchmarks):
        with gzip.open(path, "rt") as lines:
            for row in map(json.loads, lines):
                hashes.update(indexer.compute_hashes(row[answer], row[question]))
    (out / "index").mkdir(parents=True, exist_ok=True)
    np.array(list(hashes), config.hash_config.np_descr).tofile(out / "index" / "items.index.hashes")
    run(
        out,
        "filter",
        [reader, NGramsDecontFilter(str(out / "index"), config), JsonlWriter(str(out / "kept"), compression=None)],
    )


if __name__ == "__main__":
    step, folder, out, *arguments = sys.argv[1:]
    {"tokenize": tokenize, "dedup": dedup, "decontaminate": decontaminate}[step](
        JsonlReader(folder), Path(out), *arguments
    )
