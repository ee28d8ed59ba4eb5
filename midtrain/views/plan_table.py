"""The output of `midtrain plan`, and its tables."""

from typing import TypedDict

from midtrain.console import echo, show_table
from midtrain_common.files import Json
from recipes.schema.units import short_count

GB = 1e9


class Plan(TypedDict):
    """The output of `plan --json`."""

    workdir: str
    steps: list[Json]
    """One entry for each run, from `Node.describe`, with `name`, `state`, `from` and `kind`, and its kind's keys."""
    shard_bytes: int
    remarks: list[str]


def schedule_in_words(lr: Json) -> str:
    warmup = f"by step {lr['warmup_steps']} up to " if lr["warmup_steps"] else ""
    decay = "constant" if lr["decay"] == "constant" else f"{lr['decay']} to {lr['final']:g}"
    return f"{warmup}{lr['peak']:g}, {decay}"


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


def cost_row(name: str, cost: Json) -> list[str]:
    def cell(key: str, unit: float = 1) -> str:
        if not cost.get(key):
            return ""
        amount = cost[key] / unit
        return f"{amount:,.0f}" if amount >= 100 else f"{amount:.2g}"

    return [name, cell("gpus"), cell("memory_per_gpu", GB), cell("gpu_hours"), cell("disk", GB)]


def show_costs(plan: Plan) -> None:
    if not (costs := {entry["name"]: entry["estimate"] for entry in plan["steps"] if "estimate" in entry}):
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
    show_costs(plan)
    for entry in entries:
        if context := entry.get("context"):
            echo(
                f"{entry['name']}: {context['beyond_window']:.1%} of its tokens have over {context['window']:,} "
                "tokens of their own document before them."
            )
    for remark in plan["remarks"]:
        echo(f"Note: {remark}")
