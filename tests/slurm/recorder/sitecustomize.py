"""Loaded into a test's ranks through PYTHONPATH. Each writes down the tokens that it trains on, under $RECORDS.

While the file `hold-N` is there, step N waits, so that a test can look at a stage that is under way.
"""

import json
import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

RECORDS = Path(os.environ["RECORDS"])


def record_steps(loop_class):
    real_step = loop_class._train_step

    def recorded_step(self, step, micro_batches):
        while (RECORDS / f"hold-{step}").exists() and not self.reporter.stop_requested:
            time.sleep(0.1)
        tokens = [token for batch in micro_batches for token in batch.tokens.tolist()]
        with (RECORDS / f"{self.job.name}.{self.parallel.rank}.jsonl").open("a") as file:
            print(json.dumps({"step": step, "tokens": tokens}), file=file)
        return real_step(self, step, micro_batches)

    loop_class._train_step = recorded_step


class AfterImport:
    """Patches the training loop once it is imported. Importing it here would load torch into every process."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "megatron_ext.training.loop":
            return None
        spec = PathFinder.find_spec(name, path)
        real_exec = spec.loader.exec_module

        def exec_module(module):
            real_exec(module)
            record_steps(module.TrainLoop)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterImport)
