"""A kind of node that midtrain does not have. A test copies this file into `midtrain/graph/nodes/`."""

import os
from collections.abc import Iterator

from data_prep.shards.manifest import Manifest
from midtrain.graph.names import shards_of
from midtrain.graph.node import Node, RunContext
from midtrain.graph.scope import Scope
from midtrain_common.files import write_json


class CensusNode(Node):
    """Writes down how many tokens a source has, and which Slurm job counted them."""

    def __init__(self, scope: Scope, source: str) -> None:
        super().__init__(scope, f"census-{source}", needs=[shards_of(source)])
        self.source = source
        self.path = scope.layout.source(source) / "census.json"

    def is_done(self) -> bool:
        return self.path.is_file()

    def run(self, context: RunContext) -> None:
        tokens = Manifest.read(self.workspace.shards(self.source)).tokens
        write_json(self.path, {"tokens": tokens, "job": os.environ.get("SLURM_JOB_NAME")})


def build_nodes(scope: Scope) -> Iterator[Node]:
    for source in scope.recipe.census:
        yield CensusNode(scope, source)
