"""An RLVR probe's sampling through vLLM. Each rank starts one, on its own GPU, which sleeps while the rank trains."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from evals.backends.vllm_process import RunnerProcess
from megatron_ext.checkpoint.export import write_tensors
from megatron_ext.checkpoint.formats.megatron_names import RowRange
from megatron_ext.checkpoint.reader import StateDictReader
from megatron_ext.config.serving import served_config
from megatron_ext.rlvr.sampler import Request, Sample, Sampler, SamplerSetup
from midtrain_common.files import Json, fresh_folder, remove_folder

MEMORY_SHARE = 0.4
"""vLLM's share of a GPU. The trainer's weights, gradients and optimizer state stay beside it."""
LAUNCHER_VARIABLE = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")
"""These would lead vLLM's own process group to the trainer's."""


def environment_for_rank() -> dict[str, str]:
    """Returns this rank's variables, with only its own GPU visible."""
    variables = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLE.fullmatch(name)}
    # vLLM's sleep mode has an allocator of its own, which refuses expandable segments.
    variables.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    variables.pop("PYTORCH_ALLOC_CONF", None)
    if torch.cuda.is_available():
        index = torch.cuda.current_device()
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return variables


class VllmSampler(Sampler):
    """It gets each step's weights through a Hugging Face folder, which rank 0 writes."""

    def __init__(self, setup: SamplerSetup) -> None:
        super().__init__(setup)
        self.runner: RunnerProcess | None = None
        self.num_loads = 0

    @property
    def folder(self) -> Path:
        """Each load has its own, since a shared file system may show another node a file's earlier content."""
        return self.setup.scratch / f"weights-{self.num_loads}"

    def load(self, weights: Iterable[tuple[RowRange, Tensor]]) -> None:
        self.num_loads += 1
        self._write_model(weights)
        dist.barrier()
        torch.cuda.empty_cache()
        if self.runner:
            self.runner.call("wake_with_weights", str(self.folder))
        else:
            python = self.setup.design.sampler.python
            self.runner = RunnerProcess(
                python, self._arguments(), "rlvr.sampler", "Its output is the rank's.", environment_for_rank()
            )
        # No rank may still be reading the files when they are deleted.
        dist.barrier()
        if dist.get_rank() == 0:
            remove_folder(self.setup.scratch)

    def _write_model(self, weights: Iterable[tuple[RowRange, Tensor]]) -> None:
        setup = self.setup
        is_writer = dist.get_rank() == 0
        shapes = setup.architecture.shapes() if is_writer else {}
        tensors = {name: torch.full(shape, torch.nan, dtype=setup.dtype) for name, shape in shapes.items()}
        for rows, values in weights:
            if is_writer:
                tensors[rows.name][rows.start : rows.start + rows.count] = values
        if is_writer:
            fresh_folder(self.folder)
            write_tensors(StateDictReader(setup.architecture, tensors), self.folder, setup.dtype)
            (self.folder / "config.json").write_text(json.dumps(served_config(setup.architecture)))

    def _arguments(self) -> Json:
        setup = self.setup
        return {
            "gpu_memory_utilization": MEMORY_SHARE,
            **setup.design.sampler.args,
            "model": str(self.folder),
            "tokenizer": str(setup.tokenizer_folder),
            "dtype": str(setup.dtype).removeprefix("torch."),
            "max_model_len": setup.seq_len,
            "generation_config": "vllm",
            "enable_sleep_mode": True,
        }

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        assert self.runner
        stops = self.setup.stops
        settings = {
            "temperature": 1.0,
            "max_tokens": self.setup.design.max_new_tokens,
            "ignore_eos": True,
            "stop_token_ids": sorted(stops.ids),
            "stop": list(stops.strings),
            "detokenize": bool(stops.strings),
            "skip_special_tokens": False,
        }
        prompts = [request.prompt for request in requests for _ in request.seeds]
        seeded = [settings | {"seed": seed} for request in requests for seed in request.seeds]
        results = iter(self.runner.call("sample", prompts, seeded))
        return [[Sample(*next(results)) for _ in request.seeds] for request in requests]

    def release(self) -> None:
        assert self.runner
        self.runner.call("sleep")

    def close(self) -> None:
        if self.runner:
            self.runner.close()
