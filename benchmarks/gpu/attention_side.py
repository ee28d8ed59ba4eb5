"""What the check `attention` runs inside a rank."""

import torch

from benchmarks.gpu.rank_side import batches_of
from benchmarks.gpu.work import Work
from megatron_ext.config.architecture import Architecture
from megatron_ext.model.backends.candidates import CANDIDATES, Candidate
from megatron_ext.model.backends.kernels import TorchAttention
from megatron_ext.model.parallel import model_parallel
from megatron_ext.training.attention_choice import windows_by_kind
from megatron_ext.training.attention_trial import AttentionTrial
from megatron_ext.training.kernel_check import check_kernels
from recipes.schema.training import ParallelConfig, RuntimeConfig

ON_CPUS = Candidate(lambda *inputs: TorchAttention(inputs[-1])(*inputs[:-1]), generations=None)
"""What `torch` is in miniature."""


def try_kernel(name: str, works: dict[str, Work]) -> dict:
    """Returns a candidate's outcome for each work and kind of layer, and the kernel check's verdict on the first."""
    is_on_cpus = name == "torch" and not torch.cuda.is_available()
    candidate = ON_CPUS if is_on_cpus else CANDIDATES[name]
    first_model = Architecture.from_config(next(iter(works.values())).config)
    if obstacle := candidate.obstacle(first_model.head_dim):
        return {"obstacle": obstacle}
    outcomes = {}
    for label, work in works.items():
        architecture = Architecture.from_config(work.config)
        batches = [batch.cu_seqlens for batch in batches_of(work)]
        # The long stage has 8 context-parallel ranks, each with an eighth of the heads.
        layout = ParallelConfig(context=8 if work.seq_len > 8192 else 1)
        for kind, window in windows_by_kind(architecture).items():
            outcomes[f"{label} {kind}"] = AttentionTrial(architecture, layout, window, batches).outcome(candidate)
    figures = {"outcomes": {label: outcome._asdict() for label, outcome in outcomes.items()}}
    if problems := [f"For {label} it {outcome.problem}." for label, outcome in outcomes.items() if outcome.problem]:
        return figures | {"fault": " ".join(problems)}
    choice = {} if is_on_cpus else dict.fromkeys(windows_by_kind(first_model), name)
    with model_parallel(RuntimeConfig()) as parallel:
        return figures | {"kernel_check": check_kernels(first_model, RuntimeConfig(), parallel, attention=choice)}
