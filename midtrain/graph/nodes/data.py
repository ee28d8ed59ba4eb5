"""The nodes that turn a recipe's sources into shards.

A source is read in one or more passes. If the recipe holds documents out or has SFT data, each source then chooses
its held-out documents, and is searched for those of all sources. Last, its shards are written.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from data_prep.build.passes import source_progress
from data_prep.build.source import SourceBuild, read_passes
from data_prep.parts.source_parts import estimate_tasks, inputs_of
from data_prep.read.inputs import InputFile
from data_prep.read.tasks import Map
from data_prep.shards.manifest import Manifest
from midtrain.benchmark_notes import remarks_on_benchmarks
from midtrain.console import echo
from midtrain.graph.names import DATA, shards_of
from midtrain.graph.node import Node, Resources, RunContext
from midtrain.graph.scope import Scope
from midtrain.workdir.stage_record import replace_damaged_builds
from midtrain.workdir.staleness import older_document_note
from midtrain_common.errors import MidtrainError, NotBuiltYet, NotFound, error_context

TOKENIZER = "tokenizer"
VERIFY = "verify"


class TokenizerNode(Node):
    """Trains the tokenizer that `tokenizer.train` asks for."""

    def is_done(self) -> bool:
        try:
            _ = self.workspace.tokenizer
        except (NotBuiltYet, NotFound):
            return False
        return True

    def run(self, context: RunContext) -> None:
        self.workspace.train_tokenizer()
        self.scope.reload()
        echo(f"The tokenizer has {self.workspace.tokenizer.size:,} ids.")


class BookkeepingNode(Node):
    """A quick node that runs every time, and never in a Slurm job of its own."""

    def __init__(self, scope: Scope, name: str, needs: Sequence[str]) -> None:
        super().__init__(scope, name, needs)
        self.job = None

    def is_done(self) -> bool:
        return False

    def is_light(self) -> bool:
        return True


class VerifyNode(BookkeepingNode):
    """Fetches lm-eval's tasks, finds the input files, and marks damaged shards so that they are built again."""

    def run(self, context: RunContext) -> None:
        self.workspace.fetch_tasks()
        self.workspace.verify_sources()


class PreparedNode(BookkeepingNode):
    """Points each source's folder at the recipe's build, and each started run away from damaged shards."""

    def run(self, context: RunContext) -> None:
        for name in self.scope.recipe.sources:
            with error_context(f"sources.{name}"):
                # It builds nothing now. A source may be done with an earlier build, or have a new description.
                self.workspace.build(name).run(context.data_map(name))
        replace_damaged_builds(self.workspace)


class SourceNode(Node):
    """One part of building a source, named `ACTION-SOURCE`. Each skips the tasks whose outputs exist."""

    def __init__(self, scope: Scope, action: str, source: str, needs: Sequence[str], tasks: int | None = None) -> None:
        super().__init__(scope, f"{action}-{source}", needs, resources=Resources(tasks=tasks))
        self.source = source
        self.claim = f"source-{source}"
        self.completed_by = shards_of(source)

    def is_done(self) -> bool:
        return self.workspace.is_prepared(self.source)

    def progress(self) -> int:
        return source_progress(self.scope.recipe.sources[self.source], self.scope.layout.source(self.source))

    def run(self, context: RunContext) -> None:
        build = self.workspace.build(self.source)
        with error_context(f"sources.{self.source}"):
            self.advance(build, context.data_map(self.source), context)

    @abstractmethod
    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        """Does this node's part of the build."""


class ReadNode(SourceNode):
    """One pass over the source: cutting large files, a step that needs all documents, tokenizing, or scanning."""

    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        build.read_share(map_tasks, context.share, context.num_shares)


class HoldoutNode(SourceNode):
    """Removes the source's duplicates, and chooses its held-out documents."""

    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        build.protected(map_tasks)


class MatchNode(SourceNode):
    """Searches the source for every source's held-out documents and SFT data."""

    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        build.search_share(map_tasks, context.share, context.num_shares)


class ShardsNode(SourceNode):
    """Writes the source's shards, after doing whatever else its build still lacks."""

    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        previous_shards = build.builds.pointed_at()
        for folder, damage in build.damaged_builds().items():
            echo(f"{self.source}: {damage} It is built again, and {folder} may be deleted.")
        shards = build.run(map_tasks)
        context.on_shards(self.source, shards)
        if shards == previous_shards:
            echo(f"{self.source}: its shards stay as they are.")
        else:
            manifest = Manifest.read(shards)
            echo(f"{self.source}: {describe_manifest(manifest)}")
            for remark in remarks_on_benchmarks([manifest]):
                context.note(remark)
        if note := older_document_note(self.workspace, self.source):
            context.note(note)


def describe_manifest(manifest: Manifest) -> str:
    """A line on what a build kept and dropped."""
    dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in manifest.dropped.items())
    line = (
        f"{manifest.documents_kept:,} of {manifest.documents_in:,} documents kept{dropped}; "
        f"{manifest.train_tokens:,} tokens to train on and {manifest.heldout_tokens:,} held out."
    )
    if manifest.unknown_tokens:
        line += f" {manifest.unknown_tokens:,} tokens are the unknown token."
    if manifest.documents_without_eod:
        line += (
            f" {manifest.documents_without_eod:,} documents lack an end-of-document token, and are used as they are."
        )
    return line


def list_inputs(scope: Scope, name: str) -> list[InputFile]:
    """The source's input files, which decide the number of its passes and tasks. Empty where they are not listed."""
    if name in scope.workspace.submitted_shards:
        return []
    try:
        with error_context(f"sources.{name}"):
            return inputs_of(scope.recipe.sources[name])
    except MidtrainError:
        if scope.offline:
            return []
        raise


def build_nodes(scope: Scope) -> Iterator[Node]:
    recipe = scope.recipe
    if recipe.tokenizer.train:
        yield TokenizerNode(scope, TOKENIZER)
    yield VerifyNode(scope, VERIFY, [TOKENIZER] if recipe.tokenizer.train else [])
    is_searched = recipe.data.holdout_tokens != 0 or bool(recipe.sft_sources)
    holdouts = [f"holdout-{name}" for name in recipe.sources]
    for name, source in recipe.sources.items():
        inputs = list_inputs(scope, name)
        tasks = estimate_tasks(source, inputs)
        last_pass = VERIFY
        for number in range(1, len(read_passes(source, inputs)) + 1):
            node = ReadNode(scope, f"read{number}", name, [last_pass], tasks)
            yield node
            last_pass = node.name
        # A source is deduplicated against those before it in `dedup_across`.
        earlier_sources = recipe.earlier_sources(name)
        if is_searched:
            yield HoldoutNode(scope, "holdout", name, [last_pass, *(f"holdout-{other}" for other in earlier_sources)])
            yield MatchNode(scope, "match", name, holdouts, tasks)
            yield ShardsNode(scope, "shards", name, [f"match-{name}"])
        else:
            yield ShardsNode(scope, "shards", name, [last_pass, *map(shards_of, earlier_sources)])
    yield PreparedNode(scope, DATA, [shards_of(name) for name in recipe.sources])
