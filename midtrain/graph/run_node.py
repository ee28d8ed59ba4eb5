"""`RunNode`, the base class of the nodes that make a run's model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.record import CheckpointRecord
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.graph.node import Node, Resources
from midtrain.graph.scope import Scope
from midtrain.workdir.branching.kept import refuse_unkept, stage_claim
from midtrain.workdir.branching.reading import reading_of
from midtrain.workdir.changes import check_or_amend
from midtrain.workdir.definitions import new_stage_record
from midtrain.workdir.export_settings import present_generation, settings_digests, tokenizer_files_digest
from midtrain.workdir.provenance import provenance_of
from midtrain.workdir.run_state import is_finished
from midtrain.workdir.stage_record import StageRecord, write_stage_record
from midtrain.workdir.staleness import run_state
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.expand.runs import CheckpointRef, Run

if TYPE_CHECKING:
    from megatron_ext.checkpoint.reader import CheckpointReader


class RunNode[Kind: Run](Node):
    """A node named `ACTION-RUN` that works in one run's folder. By default it is done when the run is exported."""

    def __init__(
        self,
        scope: Scope,
        action: str,
        spec: Kind,
        needs: Sequence[str],
        *,
        provides: Sequence[str] = (),
        resources: Resources | None = None,
    ) -> None:
        super().__init__(
            scope, f"{action}-{spec.name}", needs, provides=provides, resources=resources, run_name=spec.name
        )
        self.spec = spec
        """The run that it belongs to."""
        self.folder = scope.layout.stage(spec.name)
        self.claim = stage_claim(spec.name)

    def is_done(self) -> bool:
        return is_finished(self.workspace, self.spec)

    def hold_to_record(self) -> StageRecord:
        """Writes `stage.json`, or holds a started run to it."""
        lineage = self.scope.lineage
        # A job may run long after `submit` checked, when another submission has started the run otherwise.
        stage_record = check_or_amend(lineage, self.spec, amend=False)
        if not stage_record:
            stage_record = new_stage_record(lineage, self.spec)
            write_stage_record(self.workspace, self.spec.name, stage_record)
        # A job may also start after its parent's job has passed the step.
        self.check_origins()
        return stage_record

    def begin(self) -> tuple[list[Checkpoint], CheckpointRecord]:
        """Calls `hold_to_record`. Returns the models that the run starts from, and the lineage for its checkpoints."""
        lineage = self.scope.lineage
        stage_record = self.hold_to_record()
        open_origin = lineage.served if self.spec.starts_from_export else lineage.checkpoint
        origins = [open_origin(origin) for origin in self.spec.origins]
        ancestors = {identity for origin in origins for identity in origin.ancestors}
        if not ancestors:
            bases = [origin.name for origin in self.spec.origins if origin.name in self.workspace.runs.bases]
            ancestors = set(map(self.workspace.base_identity, bases))
        return origins, self.checkpoint_record(sorted({*ancestors, stage_record.identity}))

    def checkpoint_record(self, ancestors: list[str]) -> CheckpointRecord:
        """The lineage that the run's checkpoints and export store in `midtrain.json`."""
        record = CheckpointRecord(stage=self.spec.name, ancestors=ancestors)
        record.update(provenance_of(self.scope.lineage, CheckpointRef(self.spec.name)))
        record["reading"] = reading_of(self.scope.lineage, self.spec)
        tokenizer_digest = tokenizer_files_digest(self.workspace)
        record["settings_digests"] = settings_digests(self.scope.lineage, self.spec, tokenizer_digest)
        return record

    def add_generation_config(self, reader: "CheckpointReader") -> None:
        """Gives a model the base's present generation settings. Its checkpoint holds earlier ones, or none."""
        lineage = self.scope.lineage
        generation = present_generation(lineage, self.spec)
        if generation is None:
            generation = reader.architecture.generation or lineage.architecture(self.spec.name).generation
        reader.architecture = replace(reader.architecture, generation=generation)

    def check_origins(self) -> None:
        """Refuses to start from a checkpoint that its run has passed and not kept."""
        if is_finished(self.workspace, self.spec) or saved_steps(self.folder) or self.spec.starts_from_export:
            return
        for origin in self.spec.origins:
            refuse_unkept(self.scope.lineage, origin, f"stages.{self.spec.stage}")

    def plan_entry(self) -> Json:
        """The keys of an entry in `plan --json` that every kind of run has."""
        return {
            "name": self.spec.name,
            "state": run_state(self.scope.lineage, self.spec),
            "from": [str(origin) for origin in self.spec.origins],
            "kind": self.spec.KIND,
        }


def nothing_held_out(run: Run) -> MidtrainError:
    """The error for a run that is judged on held-out loss in a recipe that holds nothing out."""
    return MidtrainError(
        f"stages.{run.stage}: it is judged on held-out loss, and nothing is held out. Set data.holdout_tokens."
    )
