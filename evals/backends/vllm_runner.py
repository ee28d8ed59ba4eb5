"""The program that runs vLLM, under an interpreter that may have nothing else. It imports nothing of midtrain's.

Its arguments are two file descriptors, since vLLM logs to the standard output. It reads calls from the first, and
writes a reply to each to the second, all as lines of JSON. It ends, with all that it started, when the first closes.
"""

import json
import os
import queue
import signal
import sys
import threading
import traceback
from typing import Any


class Runner:
    """Its methods are the calls. `Engine` in engine_model.py explains `score` and `generate`."""

    def load(self, arguments: dict) -> int:
        """Loads the model, and returns the greatest length of a sequence."""
        import vllm

        self.vllm = vllm
        self.llm = vllm.LLM(**arguments)
        return self.llm.llm_engine.model_config.max_model_len

    def _run(self, prompts: list, settings: Any) -> list:
        return self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)

    def score(self, sequences: list, counts: list) -> list:
        settings = self.vllm.SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1, detokenize=False)
        results = []
        for ids, count, output in zip(sequences, counts, self._run(sequences, settings), strict=True):
            # Each position has the entries of its own token and of the likeliest one.
            positions = [(output.prompt_logprobs[index], ids[index]) for index in range(len(ids) - count, len(ids))]
            logprobs = [entries[token].logprob for entries, token in positions]
            best = [max(entry.logprob for entry in entries.values()) for entries, _ in positions]
            results.append([logprobs, logprobs == best])
        return results

    def generate(self, prompts: list, settings: list) -> list:
        outputs = self._run(prompts, [self.vllm.SamplingParams(**entry) for entry in settings])
        return [[output.outputs[0].text, output.outputs[0].finish_reason] for output in outputs]

    def sample(self, prompts: list, settings: list) -> list:
        """Returns each response's tokens, their log-probabilities, and whether it was cut off."""
        results = []
        for output in self._run(prompts, [self.vllm.SamplingParams(logprobs=0, **entry) for entry in settings]):
            response = output.outputs[0]
            tokens = list(response.token_ids)
            logprobs = [entries[token].logprob for token, entries in zip(tokens, response.logprobs, strict=True)]
            results.append([tokens, logprobs, response.finish_reason == "length"])
        return results

    def sleep(self) -> None:
        """Frees the GPU. At this level the weights are dropped, and not moved to the host."""
        self.llm.sleep(level=2)

    def wake_with_weights(self, folder: str) -> None:
        """Loads another folder's weights. The cache comes back last, so that loading has its room."""
        self.llm.wake_up(tags=["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        self.llm.wake_up()
        self.llm.reset_prefix_cache()


def read_calls(descriptor: int, calls: queue.Queue) -> None:
    for line in os.fdopen(descriptor):
        calls.put(json.loads(line))
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    calls_descriptor, replies_descriptor = map(int, sys.argv[1:])
    # Held open by one of vLLM's own processes, it would hide this one's death.
    os.set_inheritable(replies_descriptor, False)
    calls: queue.Queue = queue.Queue()
    threading.Thread(target=read_calls, args=(calls_descriptor, calls), daemon=True).start()
    replies = os.fdopen(replies_descriptor, "w")
    runner = Runner()
    while True:
        name, *arguments = calls.get()
        try:
            reply = {"result": getattr(runner, name)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
