"""A kind of node that midtrain does not have. A test copies this file into `midtrain/graph/nodes/`."""

import os
from collections.abc import Iterator

from data_prep.shards.manifest import Manifest
from midtrain.graph.names import shards_of
from midtrain.graph.node import Description, Node, RunContext
from midtrain.graph.scope import Scope
from midtrain_common.files import read_json, write_json


class CensusNode(Node):
    """Writes down how many tokens a source has, and which Slurm job counted them."""

    def __init__(self, scope: Scope, source: str) -> None:
        super().__init__(scope, f"census-{source}", needs=[shards_of(source)])
        self.source = source
        self.path = scope.layout.source(source) / "census.json"

    def is_done(self) -> bool:
        """Whether the count is of the source's present build. The file's existence alone would keep a stale count."""
        if not self.path.is_file() or not self.workspace.is_prepared(self.source):
            return False
        return read_json(self.path)["build"] == self.workspace.shards(self.source).name

    def run(self, context: RunContext) -> None:
        shards = self.workspace.shards(self.source)
        tokens = Manifest.read(shards).tokens
        write_json(self.path, {"tokens": tokens, "build": shards.name, "job": os.environ.get("SLURM_JOB_NAME")})

    def describe(self) -> Description | None:
        if self.is_done():
            return None
        return Description(entry=None, notes=[f"The tokens of '{self.source}' are still to be counted."])


def build_nodes(scope: Scope) -> Iterator[Node]:
    """One node for each listed source. A kind that needs a run takes it from `scope.runs`, which may be empty."""
    for source in scope.recipe.census:
        yield CensusNode(scope, source)
