"""Best-fit packing of 100 million documents, window by window: python benchmarks/best_fit.py [DOCUMENTS]

Lengths are drawn from a log-normal distribution. No text is read: packing works on lengths alone.
"""

import resource
import sys
import time

import numpy as np

from data_prep.build.blocks import BLOCKS
from data_prep.loader.epoch import WINDOW_BLOCKS
from data_prep.loader.packing import best_fit

SEQ_LEN = 65_536

if __name__ == "__main__":
    documents, windows = int(sys.argv[1]) if sys.argv[1:] else 100_000_000, BLOCKS // WINDOW_BLOCKS
    chance, start = np.random.default_rng(0), time.process_time()
    tokens = sequences = 0
    for _ in range(windows):
        lengths = chance.lognormal(7, 1.5, -(-documents // windows)).astype(np.int64) + 2
        tokens, sequences = tokens + int(lengths.sum()), sequences + best_fit(lengths, SEQ_LEN).sequences
    print(
        f"{documents:,} documents, {tokens / 1e9:.0f}B tokens: {time.process_time() - start:.0f} CPU-seconds, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB, "
        f"{1 - tokens / sequences / SEQ_LEN:.4%} padding"
    )
