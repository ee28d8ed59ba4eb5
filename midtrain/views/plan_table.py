"""The output of `midtrain plan`, and its tables."""

import json
from typing import TypedDict

from midtrain.console import echo, show_table
from midtrain_common.files import Json
from recipes.schema.units import short_count

GB = 1e9


class PrepareCost(TypedDict):
    """What preparing one source is estimated to cost. `disk` is the peak, in bytes."""

    text_bytes: int
    cpu_hours: float
    disk: int
    not_counted: list[str]
    """The steps and searches whose speed cannot be known beforehand, and is left out of `cpu_hours`."""


class Plan(TypedDict):
    """The output of `plan --json`."""

    workdir: str
    steps: list[Json]
    """One entry for each run, from `Node.describe`, with `name`, `state`, `from` and `kind`, and its kind's keys."""
    prepare: dict[str, PrepareCost]
    """For each source that is not prepared yet, and whose files are here."""
    shard_bytes: int
    remarks: list[str]


def schedule_in_words(lr: Json) -> str:
    warmup = f"by step {lr['warmup_steps']} up to " if lr["warmup_steps"] else ""
    decay = "constant" if lr["decay"] == "constant" else f"{lr['decay']} to {lr['final']:g}"
    floor = f", cut off at {lr['floor']:g}" if lr.get("floor", 0) > lr["final"] else ""
    rewarmup = f", rewarmup {lr['rewarmup']:,} steps" if lr.get("rewarmup") else ""
    return f"{warmup}{lr['peak']:g}, {decay}{floor}{rewarmup}"


def stage_row(entry: Json) -> list[str]:
    """A run's row in the table of stages. A run that takes no optimizer steps shows only its kind."""
    row = [entry["name"], entry["state"], ", ".join(entry["from"])]
    if "lr" not in entry:
        return [*row, entry["kind"]]
    sizes = [f"{entry['steps']:,}", short_count(entry["tokens"]), f"{entry['seq_len']:,}"]
    roles = " / ".join(f"{share:.0%}" for share in entry["roles"].values())
    return [*row, schedule_in_words(entry["lr"]), entry.get("optimizer_state", ""), *sizes, roles]


def source_row(entry: Json, name: str) -> list[str]:
    source = entry["sources"][name]
    row = [entry["name"], name, f"{source['tokens'] / entry['tokens']:.1%}", short_count(source["tokens"])]
    if source["epochs"] is None:
        return [*row, "?", "?"]
    return [*row, f"{source['epochs']:.3g}", f"{source['padding']:.1%}"]


def amount_cell(value: float | None, unit: float = 1) -> str:
    if not value:
        return ""
    amount = value / unit
    return f"{amount:,.0f}" if amount >= 10 else f"{max(amount, 0.001):.2g}"


def cost_row(name: str, cost: Json) -> list[str]:
    units = {"gpus": 1, "memory_per_gpu": GB, "gpu_hours": 1, "disk": GB}
    return [name, *(amount_cell(cost.get(key), unit) for key, unit in units.items())]


def show_prepare_costs(costs: dict[str, PrepareCost]) -> None:
    if not costs:
        return
    total = PrepareCost(
        text_bytes=sum(cost["text_bytes"] for cost in costs.values()),
        cpu_hours=sum(cost["cpu_hours"] for cost in costs.values()),
        disk=sum(cost["disk"] for cost in costs.values()),
        not_counted=[],
    )
    rows = (
        [
            name,
            amount_cell(cost["text_bytes"], GB),
            amount_cell(cost["cpu_hours"]),
            amount_cell(cost["disk"], GB),
            ", ".join(cost["not_counted"]),
        ]
        for name, cost in (costs | {"(all)": total}).items()
    )
    show_table("Estimated cost of prepare", ["source", "GB of text", "CPU-hours", "GB of disk", "not counted"], rows)


def layout_in_words(keys: Json) -> str:
    """A recipe's `parallel` and `recompute`, from their keys that are not at their defaults."""
    words = [f"{key} {json.dumps(value)}" for key, value in keys.get("parallel", {}).items()]
    if recompute := keys.get("recompute"):
        words.append("recompute" if recompute is True else f"recompute {' '.join(recompute)}")
    return ", ".join(words) or "data parallel"


def layout_row(entry: Json) -> list[str]:
    layout = entry["layout"]
    advice = [] if layout["fits"] else [f"may not fit in {layout['gpu_memory'] / GB:.0f} GB"]
    if layout["suggested"] is not None:
        advice.append(f"try {layout_in_words(layout['suggested'])}")
    sizes = [short_count(entry["parameters"]), str(layout["micro_batch"])]
    return [entry["name"], layout_in_words(layout["stated"]), "; ".join(advice), *sizes]


def show_layouts(plan: Plan) -> None:
    if rows := [layout_row(entry) for entry in plan["steps"] if "layout" in entry]:
        show_table("Layouts", ["stage", "layout", "advice", "parameters", "micro-batch"], rows, 3)


def show_costs(plan: Plan) -> None:
    # What a doctor job has measured takes the place of the estimate.
    costs = {
        entry["name"]: entry["estimate"] | entry.get("measured", {}) for entry in plan["steps"] if "estimate" in entry
    }
    if not costs:
        return
    costs["(shards so far)"] = {"disk": plan["shard_bytes"]}
    costs["(all)"] = {key: sum(cost.get(key) or 0 for cost in costs.values()) for key in ("gpu_hours", "disk")}
    header = ["stage", "GPUs", "GB per GPU", "GPU-hours", "GB of disk"]
    show_table("Estimated cost", header, (cost_row(name, cost) for name, cost in costs.items()))


def show_plan(plan: Plan) -> None:
    echo(f"workdir: {plan['workdir']}")
    entries = plan["steps"]
    header = ["stage", "state", "from", "learning rate", "Adam", "steps", "tokens", "length"]
    show_table("Stages", [*header, "anchor / capability / format"], map(stage_row, entries), 5)
    rows = [source_row(entry, name) for entry in entries for name in entry.get("sources", ())]
    header = ["stage", "source", "share", "tokens", "epochs", "padding"]
    show_table("Data (epochs count the stages before too)", header, rows, 2)
    show_prepare_costs(plan["prepare"])
    show_layouts(plan)
    show_costs(plan)
    for entry in entries:
        if context := entry.get("context"):
            echo(
                f"{entry['name']}: {context['beyond_window']:.1%} of its tokens have over {context['window']:,} "
                "tokens of their own document before them."
            )
    for remark in plan["remarks"]:
        echo(f"Note: {remark}")
