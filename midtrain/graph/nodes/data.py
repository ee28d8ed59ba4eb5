"""The nodes that turn a recipe's sources into shards.

A source is read and deduplicated. If the recipe holds documents out or has probe data, each source then chooses its
held-out documents, and is searched for those of all sources. Last, its shards are written. Each pass has a node.
"""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress

from data_prep.build.integrity import known_damage
from data_prep.build.passes import Phase, source_progress
from data_prep.build.phases import PhaseSize, plan_phases
from data_prep.build.source import SourceBuild
from data_prep.read.inputs import InputFile
from data_prep.read.tasks import TASK_BYTES, Map
from data_prep.shards.manifest import Manifest
from data_prep.shards.turns import TURNS_CUT
from data_prep.steps.discovery import transform_for
from midtrain.benchmark_notes import remarks_on_benchmarks
from midtrain.console import echo
from midtrain.graph.finished_phases import forget_finished, has_finished, mark_finished
from midtrain.graph.names import DATA, shards_of
from midtrain.graph.node import Node, Resources, RunContext
from midtrain.graph.scope import Scope
from midtrain.workdir.damage import look_over_runs
from midtrain.workdir.stage_record import replace_damaged_builds
from midtrain.workdir.staleness import older_document_note
from midtrain_common.errors import MidtrainError, NotBuiltYet, NotFound, error_context
from recipes.schema.recipe import Recipe

TOKENIZER = "tokenizer"
VERIFY = "verify"
MANY_SOURCES = 6
"""In a recipe with so many sources, the small ones share their Slurm jobs."""
SMALL_SHARE = 1 / 8
"""The most input that a small source has, as a share of one task's."""
SHARED_JOBS = {"small-read": "read1", "small-holdout": "holdout", "small-shards": "shards"}
"""Each shared job, and the nodes of a source that it runs."""


def map_for(scope: Scope, source: str, context: RunContext) -> Map:
    """Returns the `map` of a source's tasks. The watch on what a `python` step opens would outlast it in the driver."""
    is_watched = any(transform_for(step).has_unstated_inputs() for step in scope.recipe.sources[source].steps)
    return context.data_map(source, is_watched)


class TokenizerNode(Node):
    """Trains the tokenizer that `tokenizer.train` asks for."""

    def is_done(self) -> bool:
        try:
            _ = self.workspace.tokenizer_identity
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
    """Fetches lm-eval's tasks, finds the input files, and marks damaged shards so that they are built again.

    It also mends or names what is damaged in the runs' folders.
    """

    def run(self, context: RunContext) -> None:
        for sentence in look_over_runs(self.workspace):
            context.note(sentence)
        self.workspace.fetch_tasks()
        self.workspace.verify_sources()


class PreparedNode(BookkeepingNode):
    """Points each source's folder at the recipe's build, and each started run away from damaged shards."""

    def run(self, context: RunContext) -> None:
        for name in self.scope.recipe.sources:
            with error_context(f"sources.{name}"):
                # It builds nothing now. A source may be done with an earlier build, or have a new description.
                self.workspace.build(name).run(map_for(self.scope, name, context))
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
            self.advance(build, map_for(self.scope, self.source, context), context)

    @abstractmethod
    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        """Does this node's part of the build."""


class PassNode(SourceNode):
    """A Slurm array that finishes one more pass of a phase. A single process goes on to the end of that phase."""

    def __init__(
        self, scope: Scope, phase: Phase, number: int, source: str, needs: Sequence[str], size: PhaseSize
    ) -> None:
        super().__init__(scope, f"{phase}{number}", source, needs, size.tasks)
        self.phase = phase
        self.is_only_for_arrays = (phase, number) != ("read", 1)
        # The last pass of reading scans the parts.
        self.makes_parts = phase == "read" and number < size.passes

    def is_done(self) -> bool:
        if super().is_done():
            return True
        with suppress(MidtrainError):
            build = self.workspace.build(self.source)
            if has_finished(build, self.phase):
                return True
            return self.makes_parts and build.parts.finished(build.cache) is not None
        return False

    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        if build.run_share(self.phase, map_tasks, context.share, context.num_shares) and context.num_shares > 1:
            mark_finished(build, self.phase)


class HoldoutNode(SourceNode):
    """Ends the first half of the source's build, after which its held-out documents are known."""

    def is_done(self) -> bool:
        if super().is_done():
            return True
        with suppress(MidtrainError):
            # The search begins only after this node.
            return has_finished(self.workspace.build(self.source), "match")
        return False

    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        build.end_first_half(map_tasks)


class ShardsNode(SourceNode):
    """Finishes the source's build, after doing whatever its passes still lack."""

    def advance(self, build: SourceBuild, map_tasks: Map, context: RunContext) -> None:
        previous_shards = build.builds.pointed_at()
        damaged = build.damaged_builds()
        for damage in damaged.values():
            echo(f"{self.source}: {damage} It is built again.")
        shards = build.run(map_tasks)
        forget_finished(build)
        # A build that only lacked a shard is whole again.
        for folder in filter(known_damage, damaged):
            echo(f"{self.source}: {folder} may be deleted.")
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


class SharedJobNode(Node):
    """Gives its name to a Slurm job that small sources share. It has no work of its own."""

    def is_done(self) -> bool:
        return True

    def run(self, context: RunContext) -> None:
        pass


def describe_manifest(manifest: Manifest) -> str:
    """A line on what a build kept and dropped."""
    dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in manifest.dropped.items())
    line = (
        f"{manifest.documents_kept:,} of {manifest.documents_in:,} documents kept{dropped}; "
        f"{manifest.train_tokens:,} tokens to train on and {manifest.heldout_tokens:,} held out."
    )
    if turns_cut := manifest.edits.get(TURNS_CUT):
        line += f" {turns_cut:,} replies are left off the ends of conversations that are longer than max_length."
    if manifest.unknown_tokens:
        line += f" {manifest.unknown_tokens:,} tokens are the unknown token."
    if manifest.documents_without_eod:
        line += (
            f" {manifest.documents_without_eod:,} documents lack an end-of-document token, and are used as they are."
        )
    return line


def list_inputs(scope: Scope, name: str) -> list[InputFile]:
    """The source's input files, which decide the number of its passes and tasks. Empty where they are not listed."""
    settled = scope.workspace.submitted_shards
    unsettled = [source for source in scope.recipe.sources if source not in settled]
    if name in settled and not any(name in scope.recipe.earlier_sources(source) for source in unsettled):
        return []
    try:
        with error_context(f"sources.{name}"):
            return scope.workspace.list_inputs(scope.recipe.sources[name])
    except MidtrainError:
        if scope.offline:
            return []
        raise


def is_searched(recipe: Recipe) -> bool:
    """Whether the sources are searched for each other's held-out documents or probe data."""
    return recipe.holds_out or bool(recipe.probe_sources)


def is_small(recipe: Recipe, name: str, inputs: list[InputFile]) -> bool:
    """Whether the source takes less time than a Slurm job needs to start. A step may be slow on any size."""
    # Its shards would wait for those of a large source, which may in turn wait for a small one's.
    waits_for_shards = recipe.earlier_sources(name) and not is_searched(recipe)
    if not inputs or recipe.sources[name].steps or waits_for_shards:
        return False
    return sum(file.size for file in inputs) <= SMALL_SHARE * (recipe.data.task_bytes or TASK_BYTES)


def build_nodes(scope: Scope) -> Iterator[Node]:
    inputs = {name: list_inputs(scope, name) for name in scope.recipe.sources}
    nodes = list(data_nodes(scope, inputs))
    yield from nodes
    if len(inputs) >= MANY_SOURCES:
        small = {name for name in inputs if is_small(scope.recipe, name, inputs[name])}
        for job, action in SHARED_JOBS.items():
            yield SharedJobNode(scope, job)
            for node in nodes:
                if isinstance(node, SourceNode) and node.source in small and node.name == f"{action}-{node.source}":
                    node.job = job


def data_nodes(scope: Scope, inputs: dict[str, list[InputFile]]) -> Iterator[Node]:
    recipe = scope.recipe
    if recipe.tokenizer.train:
        yield TokenizerNode(scope, TOKENIZER)
    yield VerifyNode(scope, VERIFY, [TOKENIZER] if recipe.tokenizer.train else [])
    phases = plan_phases(recipe, inputs)

    def pass_nodes(name: str, phase: Phase, needs: list[str]) -> Generator[Node, None, list[str]]:
        """Yields a phase's nodes, each after the one before. Returns what the node after them needs."""
        for number in range(1, phases[name][phase].passes + 1):
            node = PassNode(scope, phase, number, name, needs, phases[name][phase])
            yield node
            needs = [node.name]
        return needs

    read_by = {}
    for name in recipe.sources:
        read_by[name] = yield from pass_nodes(name, "read", [VERIFY])
    for name in recipe.sources:
        # A source is deduplicated against the parts of those before it in `dedup_across`.
        needs = [node for source in (name, *recipe.earlier_sources(name)) for node in read_by[source]]
        needs = yield from pass_nodes(name, "dedup", needs)
        if is_searched(recipe):
            yield HoldoutNode(scope, "holdout", name, needs)
            needs = yield from pass_nodes(name, "match", [f"holdout-{source}" for source in recipe.sources])
        else:
            # Its dedup ids are followed through the earlier sources' drop lists, which their last jobs may write.
            needs = [*needs, *map(shards_of, recipe.earlier_sources(name))]
        needs = yield from pass_nodes(name, "write", needs)
        yield ShardsNode(scope, "shards", name, needs)
    yield PreparedNode(scope, DATA, [shards_of(name) for name in recipe.sources])
