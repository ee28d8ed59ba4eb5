"""The checks that come before any work. `plan`, `run`, `submit` and `doctor` all make them through this module.

Each kind of node has its own, in `Node.check`, `check_data` and `check_start`. Nothing here writes.
"""

from collections.abc import Iterable, Sequence

from data_prep.parts.source_parts import check_source_tokens
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from evals.suite import check_lengths
from midtrain.graph.node import Node
from midtrain.graph.scope import Scope
from midtrain.workdir.changes import check_or_amend
from midtrain.workdir.large_logits import require_stated_settings
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.stage_record import StageRecord
from midtrain.workdir.staleness import export_damage
from midtrain_common.errors import MidtrainError, NotBuiltYet, NotFound, error_context
from recipes.schema.base import BASE


def check_recipe(scope: Scope, nodes: Iterable[Node]) -> list[str]:
    """Makes the checks that need the bases' architectures, and no data. Returns the nodes' notes."""
    check_vocabulary(scope)
    check_measured_lengths(scope)
    require_stated_settings(scope.workspace, scope.workspace.runs.bases, trains=bool(scope.workspace.runs.training))
    return [note for node in nodes for note in node.check()]


def check_vocabulary(scope: Scope) -> None:
    """Refuses a tokenizer that does not fit every base. One that is not at hand yet is checked once it is."""
    workspace = scope.workspace
    try:
        _ = workspace.chat_template
    except NotFound:
        if scope.offline:
            return
        raise
    try:
        tokenizer = workspace.tokenizer
    except NotBuiltYet:
        return
    except MidtrainError:
        may_be_elsewhere = scope.recipe.tokenizer.path or scope.recipe.tokenizer.train or workspace.stand_ins
        if scope.offline and may_be_elsewhere:
            return
        raise
    for name, source in scope.recipe.sources.items():
        with error_context(f"sources.{name}"):
            check_source_tokens(source, tokenizer)
    for name in workspace.runs.bases:
        base = workspace.base_named(name)
        if tokenizer.size > base.architecture.vocab_size:
            label = "the base" if name == BASE else f"'{name}'"
            raise MidtrainError(
                f"tokenizer: it has {tokenizer.size:,} ids, and {label} has only "
                f"{base.architecture.vocab_size:,} embedding rows."
            )
        # `Workspace.tokenizer` has compared the first base's.
        base_path = find_tokenizer(base.tokenizer_folder) if name != BASE and base.kind != "random" else None
        if base_path and not tokenizer.agrees_with(Tokenizer(TokenizerFile(base_path, model_eod=0))):
            raise MidtrainError(f"bases.{name}: its tokenizer is not the recipe's, so it needs a recipe of its own.")


def check_measured_lengths(scope: Scope) -> None:
    """Refuses a length under `evals` that is too short, if the tokenizer is at hand, so that no `prepare` is wasted."""
    if scope.workspace.has_all_data():
        # `check_data` builds the measures, which checks them.
        return
    try:
        tokenizer = scope.workspace.tokenizer
    except MidtrainError:
        # `check_vocabulary` has raised unless it is still to come.
        return
    check_lengths(scope.recipe, tokenizer)


def check_local_ranks(nodes: Iterable[Node], ranks: int) -> None:
    """Refuses a pool that some node could not run on. A finished stage may have had any layout."""
    for node in nodes:
        if node.resources.runtime and not (node.resources.stage and node.is_done()):
            node.resources.check_ranks(ranks)


def check_data(nodes: Iterable[Node]) -> None:
    """Makes the checks that need every source's shards."""
    for node in nodes:
        node.check_data()


def check_workdir(scope: Scope, nodes: Sequence[Node]) -> dict[str, StageRecord]:
    """Makes the checks that compare the recipe with what the workdir holds. They need every source's shards.

    Returns the record that each started run goes on with, amended if the scope says so. None is written here, so an
    amendment counts only if the plan that it leads to is sound.
    """
    lineage = Lineage(scope.workspace)
    records = {run.name: record for run in scope.runs if (record := check_or_amend(lineage, run, scope.amend))}
    for run in scope.runs:
        if damage := export_damage(scope.workspace, run):
            raise MidtrainError(damage)
    amended = Lineage(scope.workspace, records)
    for node in nodes:
        node.check_start(amended)
    return records
