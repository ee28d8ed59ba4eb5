"""The checks `step-*`, `fp8-loss` and `memory`: a step's speed beside OLMo-core's, FP8's loss, and `plan`'s memory."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.gpu.check import ROOT, TE, Check, NotRun
from benchmarks.gpu.work import Work, work_named
from megatron_ext.config.architecture import Architecture
from midtrain.graph.estimates import memory_per_gpu
from recipes.schema.training import RuntimeConfig, StageConfig

PEER = "olmo_core"
PEER_ATTENTIONS = ("flash_3", "flash_4", "flash_2", "te", "torch")
RATIO_AIM = 1.3
TFLOPS_AIMS = {"olmo2": 560, "olmo2-web": 560, "olmo3": 600, "olmo3-64k": 472}
OUR_SIDES = {"default": {}, "any attention": {"attention": "all"}, TE: {"backend": TE}}
"""The settings that our step is timed with. The aims are judged on the first."""
NOVELS = "corpus/chapters_en.jsonl.gz"
MEMORY_CASES = {
    "olmo2": ("olmo2", 4, {}),
    "olmo2 micro_batch 1": ("olmo2", 1, {}),
    "olmo3": ("olmo3", 1, {}),
    "olmo3 fp8": ("olmo3", 1, {"precision": "fp8"}),
    "olmo3-64k recompute": ("olmo3-64k", 1, {"recompute": True}),
    "experts": ("experts", 2, {}),
    "hybrid": ("hybrid", 1, {}),
}
"""Each case's work, micro-batch size and other settings."""


def our_step(check: Check, work: Work, runtime: RuntimeConfig) -> dict:
    packages = (TE,) if runtime.backend == TE or ("all" in runtime.attention and check.has(TE)) else ()
    # Both sides get the Gated DeltaNet kernels that are installed with the peer.
    if work.model["model_type"] == "olmo_hybrid" and check.has(PEER):
        packages += (PEER,)
    return check.call("rank_side:time_step", work, runtime, packages=packages)


def peer_tflops(check: Check, work: Work, precision: str) -> float | None:
    """Times OLMo-core with each of its attention back ends that is installed, and returns the best TFLOP/s."""

    def peer_step(attention: str) -> dict:
        packages = (PEER, TE) if attention == "te" else (PEER,)
        # Asking costs no new process.
        if reason := check.call("olmo_core_side:obstacle", work, attention, packages=packages, is_fresh=False):
            raise NotRun(reason)
        # OLMo-core builds only one train module in a process.
        with closing(check.ranks(1, packages)):
            return check.call("olmo_core_side:time_step", work, attention, precision, packages=packages)

    cases = [check.case(f"OLMo-core {attention}", partial(peer_step, attention)) for attention in PEER_ATTENTIONS]
    return max((case["tflops"] for case in cases if case), default=None)


def step(name: str, precision: str, check: Check) -> None:
    work = work_named(name, check.is_miniature)

    def side(label: str, precision: str) -> dict | None:
        runtime = RuntimeConfig(precision=precision, **OUR_SIDES[label])
        return check.case(f"{label} {precision}", partial(our_step, check, work, runtime))

    ours = side("default", precision)
    if ours and precision == "fp8" and (bf16 := side("default", "bf16")):
        check.aim("over our bf16", ours["tflops"] / bf16["tflops"], at_least=RATIO_AIM)
    if ours and precision == "bf16" and name in TFLOPS_AIMS:
        check.aim("TFLOP/s", ours["tflops"], at_least=TFLOPS_AIMS[name])
    if (peer := peer_tflops(check, work, precision)) and ours:
        check.aim("over OLMo-core", ours["tflops"] / peer, at_least=RATIO_AIM)
    for label in list(OUR_SIDES)[1:]:
        side(label, precision)


def fp8_loss(check: Check) -> None:
    """Trains from the same weights on the same text in bf16 and in FP8, and compares the last tenth of the losses."""
    work = work_named("olmo3", check.is_miniature)
    path, steps = (ROOT / "README.md", 10) if check.is_miniature else (check.options.data / NOVELS, 500)

    def losses(precision: str) -> dict:
        if not path.is_file():
            raise NotRun(f"{path} is missing. MIDTRAIN_DATA names the folder that docs/results.md describes.")
        return check.call("rank_side:train_on_text", work, RuntimeConfig(precision=precision), path, steps)

    bf16, fp8 = (check.case(precision, partial(losses, precision)) for precision in ("bf16", "fp8"))
    if bf16 and fp8:
        bf16_mean, fp8_mean = (float(np.mean(run["loss"][-steps // 10 :])) for run in (bf16, fp8))
        check.aim("relative difference", abs(fp8_mean / bf16_mean - 1), at_most=0.0025)


def memory(check: Check) -> None:
    """Compares the estimate that `plan` shows before any doctor job with the peak of one rank."""

    def measure(name: str, micro_batch: int, overrides: dict) -> dict:
        work = replace(work_named(name, check.is_miniature), micro_batch=micro_batch, sequences=2 * micro_batch)
        tokens = work.sequences * work.seq_len
        sizes = {"seq_len": work.seq_len, "batch_tokens": tokens, "tokens": tokens, "micro_batch": micro_batch}
        settings = StageConfig.model_validate({"lr": {"peak": 0}, **sizes, **overrides})
        planned = memory_per_gpu(Architecture.from_config(work.config), settings, 1)
        return {"planned_bytes": planned} | check.call("rank_side:step_memory", work, settings.runtime_config())

    for label, arguments in MEMORY_CASES.items():
        if case := check.case(label, partial(measure, *arguments)):
            check.aim(f"{label}: planned over peak", case["planned_bytes"] / case["peak_bytes"], 0.9, 1.1)
