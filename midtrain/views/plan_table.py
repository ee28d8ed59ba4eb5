"""A plan, as tables."""

from midtrain.console import echo, show_table
from midtrain_common.files import Json
from recipes.schema.units import short_count


def schedule_in_words(lr: Json) -> str:
    warmup = f"by step {lr['warmup_steps']} up to " if lr["warmup_steps"] else ""
    decay = "constant" if lr["decay"] == "constant" else f"{lr['decay']} to {lr['final']:g}"
    return f"{warmup}{lr['peak']:g}, {decay}"


def stage_row(step: Json) -> list[str]:
    row = [step["name"], step["state"], ", ".join(step["from"])]
    if step["kind"] == "soup":
        return [*row, "soup"]
    sizes = [f"{step['steps']:,}", short_count(step["tokens"]), f"{step['seq_len']:,}"]
    roles = " / ".join(f"{share:.0%}" for share in step["roles"].values())
    return [*row, schedule_in_words(step["lr"]), step.get("optimizer_state", ""), *sizes, roles]


def source_row(step: Json, name: str) -> list[str]:
    read = step["sources"][name]
    known = ["?", "?"] if read["epochs"] is None else [f"{read['epochs']:.3g}", f"{read['padding']:.1%}"]
    return [step["name"], name, f"{read['tokens'] / step['tokens']:.1%}", short_count(read["tokens"]), *known]


def cost_row(name: str, cost: Json) -> list[str]:
    def amount(key: str, unit: float = 1) -> str:
        if not cost.get(key):
            return ""
        return f"{cost[key] / unit:,.0f}" if cost[key] >= 100 * unit else f"{cost[key] / unit:.2g}"

    return [name, amount("gpus"), amount("memory_per_gpu", 1e9), amount("gpu_hours"), amount("disk", 1e9)]


def show_plan(plan: Json) -> None:
    echo(f"workdir: {plan['workdir']}")
    steps = plan["steps"]
    header = [
        "stage",
        "state",
        "from",
        "learning rate",
        "Adam",
        "steps",
        "tokens",
        "length",
        "anchor / capability / format",
    ]
    show_table("Stages", header, map(stage_row, steps), 5)
    rows = [source_row(step, name) for step in steps for name in step.get("sources", ())]
    show_table(
        "Data (epochs count the stages before too)",
        ["stage", "source", "share", "tokens", "epochs", "padding"],
        rows,
        2,
    )
    if costs := {step["name"]: step["estimate"] for step in steps if "estimate" in step}:
        costs["(shards so far)"] = {"disk": plan["shard_bytes"]}
        costs["(all)"] = {key: sum(cost.get(key) or 0 for cost in costs.values()) for key in ("gpu_hours", "disk")}
        header = ["stage", "GPUs", "GB per GPU", "GPU-hours", "GB of disk"]
        show_table("Estimated cost", header, (cost_row(*item) for item in costs.items()))
    for step in (step for step in steps if "context" in step):
        share, window = step["context"]["beyond_window"], step["context"]["window"]
        echo(
            f"{step['name']}: {share:.1%} of its tokens have over {window:,} tokens of their own document before them."
        )
    for remark in plan["remarks"]:
        echo(f"Note: {remark}")
