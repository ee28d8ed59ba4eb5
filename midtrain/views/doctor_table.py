"""What the doctor jobs have measured, as `doctor` and `status` show it."""

from collections.abc import Mapping

from midtrain.console import show_table
from midtrain_common.files import Json

GB = 1e9


def result_row(name: str, result: Json) -> list[str]:
    row = [name, result["node_list"]]
    if not (trial := result.get("trial")):
        return [*row, "CPU"]
    capacity = f" of {trial['device_memory'] / GB:.0f}" if trial["device_memory"] else ""
    return [
        *row,
        trial["device"],
        str(trial.get("micro_batch", "")),
        f"{trial['tokens_per_second_per_rank']:,.0f}",
        f"{trial['mfu']:.0%}" if trial["mfu"] else "",
        f"{trial['peak_memory'] / GB:.1f}{capacity}",
        f"{result['bus_bandwidth'] / GB:.3g}" if result["bus_bandwidth"] else "",
        f"{trial['load_seconds']:.0f}",
        f"{trial['save_seconds']:.0f}",
    ]


def show_doctor_results(results: Mapping[str, Json]) -> None:
    """Shows the stored results, which are given by the names of their jobs."""
    if results:
        header = [
            "job",
            "nodes",
            "device",
            "micro-batch",
            "tokens/s per rank",
            "MFU",
            "peak GB",
            "all-reduce GB/s",
            "load s",
            "save s",
        ]
        show_table("Doctor jobs that have passed", header, (result_row(*item) for item in results.items()), 3)
