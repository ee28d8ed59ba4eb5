"""What a look across a source's parts found against their documents: copies, and benchmark items."""

import json
from collections.abc import Iterable
from pathlib import Path

from midtrain_common.files import Json, write_bytes


def write_findings(path: Path, findings: Iterable[Json]) -> None:
    """Each has the document's `number` in its part, a `reason` and `evidence`."""
    write_bytes(path, "".join(json.dumps(finding) + "\n" for finding in findings).encode())


def read_findings(paths: Iterable[Path]) -> dict[int, Json]:
    """One for each document: the first file that names it has the say."""
    found: dict[int, Json] = {}
    for line in (line for path in paths for line in path.read_text().splitlines()):
        finding = json.loads(line)
        found.setdefault(finding.pop("number"), finding)
    return found
