"""vLLM in its own process, since it pins another torch and numba. `VllmProcess` is the `vllm` back end's `Engine`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from evals.backends import vllm_runner
from evals.backends.memory import VLLM_SHARE
from evals.backends.specs import ScoredModel
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from midtrain_common.processes import WorkerDied

NOT_FOR_VLLM = {"max_length", "max_gen_toks", "max_batch_size", "data_parallel_size", "device", "swap_space"}
"""Arguments of lm-eval's own vLLM back end that `vllm.LLM` does not take. Each worker is one data-parallel copy."""
WHERE_TO_LOOK = "Its output is in tasks/lm-eval*.log."


def llm_arguments(model: ScoredModel) -> Json:
    """Returns the keyword arguments of `vllm.LLM`."""
    given = model.harness.args
    arguments = {"model": str(model.location), "dtype": model.dtype, "generation_config": "vllm"}
    limits = {"max_model_len": model.given_max_length, "max_num_seqs": given.get("max_batch_size")}
    return {
        **arguments,
        "gpu_memory_utilization": VLLM_SHARE,
        **{key: value for key, value in limits.items() if value},
        **{key: value for key, value in given.items() if key not in NOT_FOR_VLLM},
        "tensor_parallel_size": model.gpus,
    }


def environment_of(python: str, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Returns the inherited variables, without those that would lead another interpreter to our packages."""
    variables = {name: value for name, value in inherited.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    if libraries := variables.get("LD_LIBRARY_PATH"):
        # NGC's images list their own torch's libraries here.
        variables["LD_LIBRARY_PATH"] = ":".join(path for path in libraries.split(":") if "-packages/" not in path)
    # vLLM compiles kernels with its environment's ninja.
    return variables | {"PATH": f"{Path(python).parent}:{variables.get('PATH', os.defpath)}"}


class RunnerProcess:
    """vllm_runner.py with the model loaded. It ends when this object is closed or collected, or its process dies."""

    def __init__(
        self,
        given: str | None,
        arguments: Json,
        key: str,
        where_to_look: str,
        inherited: Mapping[str, str] = os.environ,
    ) -> None:
        """`given` is the interpreter that the recipe names under `key`, and `arguments` are those of `vllm.LLM`."""
        self.where_to_look = where_to_look
        if not (python := shutil.which(given) if given else sys.executable):
            raise MidtrainError(f"{key}.python: there is no program {given} here.")
        variables = environment_of(python, inherited) if given else dict(inherited)
        # A forked process would keep the runner's pipes open.
        variables["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        calls_reader, calls_writer = os.pipe()
        replies_reader, replies_writer = os.pipe()
        descriptors = (calls_reader, replies_writer)
        command = [python, vllm_runner.__file__, *map(str, descriptors)]
        self.process = subprocess.Popen(command, pass_fds=descriptors, env=variables, start_new_session=True)
        for descriptor in descriptors:
            os.close(descriptor)
        self.calls = os.fdopen(calls_writer, "wb")
        self.replies = os.fdopen(replies_reader, "rb")
        reply = self._exchange("load", arguments)
        if "error" in reply:
            self.close()
            if "No module named 'vllm'" in reply["error"]:
                raise MidtrainError(
                    f"{key}: {python} has no vLLM. Install it in an environment of its own, and set {key}.python."
                )
            raise MidtrainError(f"{key}: vLLM does not start: {reply['error'][:600]} {where_to_look}")
        self.max_length: int | None = reply["result"]

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _exchange(self, *call: Any) -> Json:
        # A dead runner is noticed when its reply is read.
        with suppress(BrokenPipeError):
            self.calls.write(json.dumps(call).encode() + b"\n")
            self.calls.flush()
        if not (line := self.replies.readline()).endswith(b"\n"):
            self.close()
            raise WorkerDied(f"vLLM died with status {self.process.returncode}. {self.where_to_look}")
        return json.loads(line)

    def call(self, *call: Any) -> Any:
        reply = self._exchange(*call)
        if error := reply.get("error"):
            error_type = WorkerDied if error.startswith("EngineDeadError") else MidtrainError
            raise error_type(f"vLLM failed: {error[:600]} {self.where_to_look}")
        return reply["result"]


class VllmProcess(RunnerProcess):
    """The runner of a model that lm-eval scores."""

    def __init__(self, model: ScoredModel) -> None:
        super().__init__(model.harness.python, llm_arguments(model), "lm_eval", WHERE_TO_LOOK)

    def score(self, sequences: list[list[int]], counts: list[int]) -> list[tuple[list[float], bool]]:
        return self.call("score", sequences, counts)

    def generate(self, prompts: list[list[int]], settings: list[Json]) -> list[tuple[str, str]]:
        return self.call("generate", prompts, settings)
