"""Best-fit packing of 100 million documents, window by window: python benchmarks/best_fit.py [DOCUMENTS]

Lengths are drawn from a log-normal distribution. No text is read: packing works on lengths alone.
"""

import resource
import sys
import time

import numpy as np

from data_prep.loader.epoch import WINDOW_BLOCKS
from data_prep.loader.packing import best_fit
from data_prep.shards.blocks import MAX_BLOCKS

SEQ_LEN = 65_536


def main(documents: int) -> None:
    windows = MAX_BLOCKS // WINDOW_BLOCKS
    rng = np.random.default_rng(0)
    start = time.process_time()
    tokens = 0
    sequences = 0
    for _ in range(windows):
        lengths = rng.lognormal(7, 1.5, -(-documents // windows)).astype(np.int64) + 2
        tokens += int(lengths.sum())
        sequences += best_fit(lengths, SEQ_LEN).sequences
    print(
        f"{documents:,} documents, {tokens / 1e9:.0f}B tokens: {time.process_time() - start:.0f} CPU-seconds, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB, "
        f"{1 - tokens / sequences / SEQ_LEN:.4%} padding"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000_000)
