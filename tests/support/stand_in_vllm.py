"""The part of the `vllm` package that midtrain calls, with the names, defaults and checks of release 0.36.

It is copied into an environment that has no other package, and leaves the computing to an `EngineServer`.
"""

import json
import os
import shutil
import socket
import tempfile
from dataclasses import asdict, dataclass
from types import SimpleNamespace


@dataclass(kw_only=True)
class SamplingParams:
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: list | None = None
    stop_token_ids: list | None = None
    ignore_eos: bool = False
    max_tokens: int = 16
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    detokenize: bool = True

    def __post_init__(self):
        if self.max_tokens < 1 or not all(self.stop or ()) or (self.stop and not self.detokenize):
            raise ValueError(self)


class LLM:
    def __init__(self, model, *, dtype, generation_config, gpu_memory_utilization, tensor_parallel_size=1, **kwargs):
        self.socket_path = os.environ["STAND_IN_ENGINE"]
        if unknown := kwargs.keys() - {"max_model_len", "max_num_seqs", "seed", "tokenizer", "enable_sleep_mode"}:
            raise TypeError(f"EngineArgs.__init__() got an unexpected keyword argument '{min(unknown)}'")
        print("vLLM logs to its standard output.")
        self.folder = model
        self.tokenizer = kwargs.get("tokenizer")
        self.asleep = set()
        if kwargs.get("enable_sleep_mode"):
            assert "RANK" not in os.environ and "MASTER_PORT" not in os.environ
            self.collective_rpc("reload_weights", kwargs={"weights_path": model})
        with open(f"{model}/config.json") as file:
            max_model_len = kwargs.get("max_model_len") or json.load(file)["max_position_embeddings"]
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=max_model_len))

    def sleep(self, level=1):
        self.asleep = {"weights", "kv_cache"}
        if level == 2:
            self.folder = None

    def wake_up(self, tags=None):
        self.asleep -= set(tags or self.asleep)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        """A copy of the files stands for the GPU's memory."""
        assert method == "reload_weights" and "weights" not in self.asleep
        self.folder = tempfile.mkdtemp(dir=os.path.dirname(self.socket_path))
        for folder in (self.tokenizer, kwargs["weights_path"]):
            shutil.copytree(folder, self.folder, dirs_exist_ok=True)

    def reset_prefix_cache(self):
        return True

    def generate(self, prompts, sampling_params=None, *, use_tqdm=True):
        assert self.folder and not self.asleep
        if not isinstance(sampling_params, list):
            sampling_params = [sampling_params] * len(prompts)
        requests = [
            [prompt["prompt_token_ids"], asdict(params)]
            for prompt, params in zip(prompts, sampling_params, strict=True)
        ]
        body = json.dumps({"folder": self.folder, "requests": requests, "process": os.getpid()}).encode()
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.socket_path)
            connection.sendall(body + b"\n")
            return list(map(self._output, json.load(connection.makefile()), requests))

    def _output(self, result, request):
        prompt, settings = request
        prompt_logprobs = [
            entries and {int(token): SimpleNamespace(logprob=logprob) for token, logprob in entries.items()}
            for entries in result["logprobs"]
        ]
        completion = SimpleNamespace(
            text=result["text"],
            finish_reason=result["finish_reason"],
            token_ids=result["ids"][len(prompt) :],
            logprobs=None if settings["logprobs"] is None else prompt_logprobs[len(prompt) :],
        )
        return SimpleNamespace(prompt_logprobs=prompt_logprobs, outputs=[completion])
