"""`ProbeNode`, which every kind of probe is trained by, and the nodes of SFT probes."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import cast

from data_prep.loader.batch import scoring_batches
from data_prep.loader.data_loader import DataLoader
from megatron_ext.checkpoint.identify import Checkpoint
from megatron_ext.checkpoint.stage_folder import saved_steps
from megatron_ext.job_specs import CosineJob
from midtrain.console import activity
from midtrain.graph.node import Node, RunContext
from midtrain.graph.nodes.train import ExportNode, TrainNode, first_draws
from midtrain.graph.run_node import nothing_held_out
from midtrain.graph.scope import Scope
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.probe_data import refuse_other_data
from midtrain_common.spares import write_json_with_spare
from recipes.expand.runs import TrainRun
from recipes.schema.probes import ProbeDesign, Sft


class ProbeNode[Design: ProbeDesign](TrainNode):
    """Post-trains one model."""

    @property
    def design(self) -> Design:
        return cast(Design, self.spec.probe)

    @property
    def held_out_anchors(self) -> list[str]:
        """The probe's anchor sources that have held-out text."""
        held_out = self.scope.scores.suite.held_out
        return [name for name in self.design.anchor_sources(self.scope.recipe) if name in held_out]

    def check_data(self) -> None:
        if not self.held_out_anchors:
            raise nothing_held_out(self.spec)

    def check_start(self, lineage: Lineage) -> None:
        refuse_other_data(lineage, self.spec)
        super().check_start(lineage)


class SftNode(ProbeNode[Sft]):
    """Fine-tunes one model, after it has compared that model's gradients on the probe's data and on the anchor."""

    def before_training(self, context: RunContext, parent: Checkpoint) -> None:
        if saved_steps(self.folder):
            return
        run = self.spec
        count = self.design.gradient_sequences
        loader = DataLoader(self.scope.lineage.loader_config(run))
        target_rows = [loader.sequence(*draw) for draw in first_draws(loader, run, count)]
        anchor_texts = [self.scope.scores.suite.held_out[name].texts for name in self.held_out_anchors]
        rows_by_source = [
            scoring_batches(texts.documents, texts.prompts, run.settings.seq_len) for texts in anchor_texts
        ]
        interleaved = [row for rows in zip_longest(*rows_by_source) for row in rows if row]
        job = CosineJob(parent, run.settings.runtime_config(), target_rows, interleaved[:count])
        with activity(f"{run.name}: comparing gradients") as reporter:
            write_json_with_spare(self.scope.layout.gradient_cosine(run.name), context.ranks.run(job, reporter))


def probe_nodes[Design: ProbeDesign](
    scope: Scope, design_type: type[Design], node_type: type[ProbeNode[Design]]
) -> Iterator[Node]:
    """Yields the training and the export of each wanted run of one kind of probe."""
    for run in scope.runs_of(TrainRun):
        if isinstance(run.probe, design_type):
            training = node_type(scope, run)
            yield training
            yield ExportNode(scope, training)


def build_nodes(scope: Scope) -> Iterator[Node]:
    return probe_nodes(scope, Sft, SftNode)
