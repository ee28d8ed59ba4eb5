"""What a recipe will do, as far as can be known now. It works before the base or the data is here."""

import contextlib
from functools import partial

import numpy as np

from data_prep.shards.indexed_dataset import token_type
from data_prep.shards.manifest import Manifest
from evals.suite import plan_remarks
from midtrain.graph import preflight
from midtrain.graph.build import build_graph
from midtrain.graph.data_estimates import prepare_cost
from midtrain.graph.scope import Scope
from midtrain.scoring.prerequisites import missing_prerequisites
from midtrain.views.plan_table import Plan, PrepareCost
from midtrain.workdir.changes import remark_on_changed_settings
from midtrain.workdir.fetching.remote_files import is_listed
from midtrain.workdir.offline import absence, stand_in_for_bases, unfetched_data
from midtrain.workdir.staleness import older_document_note
from midtrain.workdir.steering.amending import notes_on_former_parents
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from recipes.loading.loader import uses_slurm


class Planner:
    """Makes the checks that `run` would, and gathers the nodes' descriptions. What is absent becomes a remark."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.scope = Scope.for_stages(workspace, [], offline=True)
        self.remarks: list[str] = []
        self.has_base = False
        """After `make`: whether every base, or its `shape`, is here."""

    def make(self) -> Plan:
        scope = self.scope
        workspace = self.workspace
        if scope.runs or scope.models:
            self.has_base, self.remarks = stand_in_for_bases(workspace)
        workspace.check_prepared_sources()
        scope.has_architectures = self.has_base
        graph = build_graph(scope)
        if self.has_base:
            self.remarks += preflight.check_recipe(scope, graph)
            self._remark_on_changed_settings()
        if uses_slurm(scope.recipe):
            for node in graph:
                if node.resources.stage:
                    node.resources.check_ranks(scope.slurm(node.resources.stage).ranks)
        self._remark_on_unprepared_sources()
        self.remarks += unfetched_data(workspace)
        descriptions = [description for node in graph if (description := node.describe())]
        self.remarks += [note for description in descriptions for note in description.notes]
        prepared = sorted(scope.readable_sources)
        if self.has_base and not workspace.stand_ins and len(prepared) == len(scope.recipe.sources):
            preflight.check_data(graph)
        self.remarks += plan_remarks(scope.recipe)
        unprepared = [name for name in scope.recipe.sources if name not in prepared]
        self.remarks += missing_prerequisites(workspace, unprepared)
        self.remarks += [note for name in prepared if (note := older_document_note(workspace, name))]
        if not scope.runs:
            self.remarks.append("The recipe has no stages." + (" `run` scores its bases." if scope.models else ""))
        return Plan(
            workdir=str(workspace.root),
            steps=[description.entry for description in descriptions if description.entry],
            prepare=self._prepare_costs(),
            shard_bytes=sum(map(self._shard_bytes, prepared)),
            remarks=list(dict.fromkeys(self.remarks)),
        )

    def _bytes_per_token(self) -> int:
        """Returns the size of a token in a shard. A tokenizer that is not here yet is taken for a large one."""
        try:
            return token_type(self.workspace.tokenizer.size).itemsize
        except MidtrainError:
            return np.dtype(np.int32).itemsize

    def _shard_bytes(self, name: str) -> int:
        """Returns the bytes of a prepared source's tokens in this workdir."""
        manifest = Manifest.read(self.workspace.shards(name))
        tokens = manifest.tokens if self.scope.recipe.sources[name].files else manifest.heldout_tokens
        return tokens * self._bytes_per_token()

    def _prepare_costs(self) -> dict[str, PrepareCost]:
        recipe = self.scope.recipe
        costs = {}
        for name, source in recipe.sources.items():
            if name in self.scope.readable_sources:
                continue
            # A source whose files are not here has a remark instead.
            with contextlib.suppress(MidtrainError):
                inputs = self.workspace.list_inputs(source)
                has_benchmarks = source.decontaminate and bool(recipe.evals or recipe.data.decontaminate)
                costs[name] = prepare_cost(recipe, name, inputs, has_benchmarks, self._bytes_per_token())
        return costs

    def _remark_on_changed_settings(self) -> None:
        for run in self.scope.runs:
            if remark := remark_on_changed_settings(self.scope.lineage, run):
                self.remarks.append(remark)
        self.remarks += notes_on_former_parents(self.workspace, self.scope.runs)

    def _remark_on_unprepared_sources(self) -> None:
        """Says why each source has no shards. Sources with the same cause share a remark."""
        unprepared = [name for name in self.scope.recipe.sources if name not in self.scope.readable_sources]
        sources_by_cause: dict[str, list[str]] = {}
        for name in unprepared:
            try:
                build = self.workspace.build(name)
            except MidtrainError as error:
                # The tokenizer or a benchmark is at fault, and the error names it.
                self.remarks.append(str(error))
                continue
            try:
                if sources_by_cause and absence(partial(self.workspace.list_inputs, build.source)):
                    # Each such error would name another pattern, and a recipe may have dozens.
                    is_fetched = is_listed(build.source)
                    cause = "no file matches." if is_fetched else "not downloaded. Run `midtrain fetch`."
                    sources_by_cause.setdefault(cause, []).append(name)
                else:
                    self.workspace.shards_of(build)
            except MidtrainError as error:
                sources_by_cause.setdefault(str(error), []).append(name)
        self.remarks += [f"sources.{', '.join(names)}: {cause}" for cause, names in sources_by_cause.items()]
        if unprepared:
            self.remarks.append("Epochs are checked once the data is prepared.")
