"""The checks `layouts-*` and `families`: short runs in each back end, precision and layout, against one rank."""

from functools import partial

import numpy as np

from benchmarks.gpu.check import TE, Check, metrics_rows, text_recipe

LAYOUTS = {
    "data": (2, {}),
    "tensor": (2, {"parallel": {"tensor": 2}}),
    "pipeline": (2, {"parallel": {"pipeline": 2}}),
    "context": (2, {"parallel": {"context": 2}}),
    "virtual": (2, {"parallel": {"pipeline": 2, "virtual": 2}}),
    "tensor-alone": (2, {"parallel": {"tensor": 2, "sequence": False}}),
    "recompute": (1, {"recompute": True}),
    "tensor-context": (4, {"parallel": {"tensor": 2, "context": 2}}),
    "pipeline-data": (4, {"parallel": {"pipeline": 2}}),
    "expert": (2, {"parallel": {"expert": 2}}),
}
"""Each layout's number of ranks, and its settings."""
FAMILIES = {
    "olmo3": ({"sliding_window": 48}, [name for name in LAYOUTS if name != "expert"]),
    "llama": ({"tie_word_embeddings": True}, ["pipeline"]),
    "qwen3": ({"head_dim": 128}, ["tensor"]),
    "olmoe": ({"num_experts": 4, "num_experts_per_tok": 3}, ["expert"]),
    "olmo_hybrid": ({"rope_theta": 10_000}, ["context"]),
}
"""Each family's own config fields, and the layouts that it is tried in."""
TOLERANCES = {
    "fp32": {"loss": 1e-4, "grad_norm": 1e-3},
    "bf16": {"loss": 0.01, "grad_norm": 0.03},
    "fp8": {"loss": 0.02, "grad_norm": 0.1},
}
"""The allowed relative difference of any step's loss, and of the first step's gradient norm."""


def train(check: Check, family: str, backend: str, precision: str, layout: str | None) -> dict:
    """Runs a stage, and another from its checkpoint. Returns their losses, and the first gradient norm."""
    count, settings = LAYOUTS[layout] if layout else (1, {})
    hidden_size, seq_len, steps = (64, 64, 2) if check.is_miniature else (256, 512, 10)
    sizes = {"hidden_size": hidden_size, "intermediate_size": 2 * hidden_size, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"model_type": family, "max_position_embeddings": seq_len, **sizes, **heads, **FAMILIES[family][0]}
    batch_tokens = 4 * seq_len
    name = f"{backend}-{precision}-{layout or 'one'}"
    common = {"backend": backend, "precision": precision, "mix": {"prose": 1, "code": 1}, **settings}
    stages = {
        name: common | {"tokens": steps * batch_tokens},
        f"{name}-next": common | {"from": name, "tokens": steps // 2 * batch_tokens, "packing": "best_fit"},
    }
    schedule = {"lr": {"peak": 1e-3, "warmup": 0, "decay": "constant"}, "save_every": "4 steps", "timeout": "3min"}
    recipe = text_recipe(512, 2 * seq_len) | {
        "base": {"init": config},
        "train": {"seq_len": seq_len, "batch_tokens": batch_tokens, "micro_batch": 1, **schedule},
        "stages": stages,
    }
    folder = check.run_recipe(family, recipe, check.ranks(count, (TE,) if backend == TE else ()))
    rows = [row for stage in stages for row in metrics_rows(folder / stage)]
    return {"ranks": count, "loss": [row["loss"] for row in rows], "grad_norm": rows[0]["grad_norm"]}


def compared(run: dict, reference: dict, precision: str) -> dict:
    """Returns a run's figures with their differences from the reference's, and a `fault` if one is too large."""
    tolerances = TOLERANCES[precision]
    differences = {key: float(np.abs(np.divide(run[key], reference[key]) - 1).max()) for key in tolerances}
    faults = [
        f"The {key} is off by {difference:.2g}, and {tolerances[key]} is allowed."
        for key, difference in differences.items()
        if not difference <= tolerances[key]
    ]
    return run | {"differences": differences, "fault": " ".join(faults)}


def check_family(check: Check, family: str, backend: str, precision: str) -> None:
    """Compares one rank with one rank of the torch back end in fp32, and then each layout with the former."""

    def against(reference: dict, layout: str | None) -> dict:
        return compared(train(check, family, backend, precision, layout), reference, precision)

    name = f"{family} {backend} {precision}"
    layout_by_case = {f"{name} {layout}": layout for layout in FAMILIES[family][1]}
    if not any(map(check.wants, [name, *layout_by_case])):
        return
    one_rank = check.case(f"{family} torch fp32", partial(train, check, family, "torch", "fp32", None), is_needed=True)
    if one_rank and precision != "fp32":
        one_rank = check.case(name, partial(against, one_rank, None), is_needed=True)
    if one_rank:
        for case, layout in layout_by_case.items():
            check.case(case, partial(against, one_rank, layout))


def layouts(backend: str, precision: str, check: Check) -> None:
    check_family(check, "olmo3", backend, precision)


def families(backend: str, check: Check) -> None:
    for family in FAMILIES:
        if family != "olmo3":
            check_family(check, family, backend, "bf16")
