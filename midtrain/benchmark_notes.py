"""The notes that `prepare` and `sources` print on benchmark items that decontamination cannot fully protect."""

from midtrain_common.files import Json


def remarks_on_benchmarks(manifests: list[Json]) -> list[str]:
    """Returns one line for each benchmark with questions or answers that are too short or common to search for."""
    benchmarks = {name: counts for manifest in manifests for name, counts in manifest["benchmarks"].items()}
    return [
        f"{name}: of {counts['items']:,} items, too short or common to find alone: questions {counts['too_short']:,}, "
        f"answers {counts['short_answers']:,}, whole items {counts['unprotected']:,}."
        for name, counts in benchmarks.items()
        if counts["too_short"] or counts["short_answers"]
    ]
