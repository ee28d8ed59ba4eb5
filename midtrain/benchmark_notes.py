"""The notes that `prepare` and `sources` print on benchmark items that decontamination cannot fully protect."""

from collections.abc import Iterable

from data_prep.shards.manifest import Manifest


def remarks_on_benchmarks(manifests: Iterable[Manifest]) -> list[str]:
    """Returns one line for each benchmark with questions or answers that are too short or common to search for."""
    benchmarks = {name: coverage for manifest in manifests for name, coverage in manifest.benchmarks.items()}
    return [
        f"{name}: of {coverage.items:,} items, too short or common to find alone: questions {coverage.too_short:,}, "
        f"answers {coverage.short_answers:,}, whole items {coverage.unprotected:,}."
        for name, coverage in benchmarks.items()
        if coverage.too_short or coverage.short_answers
    ]
