"""An integration test's comparison of its sources' gradients: what is measured, and the file that holds it."""

import random
from contextlib import suppress
from pathlib import Path

from data_prep.loader.batch import PackedBatch
from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from data_prep.shards.dataset import TokenizedDataset
from evals.stats.records import Conflicts
from midtrain.workdir.definitions import identity_of
from midtrain.workdir.lineage import Lineage, source_key
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import Damaged, MidtrainError
from midtrain_common.files import digest, read_json, write_json
from recipes.expand.runs import Experiment, TrainRun
from recipes.schema.experiments import GRADIENT_BATCHES, Integration
from recipes.schema.mix import MixPoint

DEFAULT_SEQUENCES = 128
SKETCH_SIZE = 1 << 18
"""The length of each rank's sketch of one batch's gradient. A cosine's standard error from it is about 0.002."""
DECIDING_SETTINGS = {"seq_len", "mask_documents", "mask_prompts", "instance_filter", "short_context", "rope"}


class GradientComparison:
    """The sources of all of an integration test's mixes, and the models at which their gradients are compared."""

    def __init__(self, workspace: Workspace, experiment: Experiment, design: Integration) -> None:
        self.workspace = workspace
        self.name = experiment.name
        self.sources = sorted(set(workspace.recipe.members(design.names())))
        self.first_runs = {str(arms[0][0].parent): arms[0][0] for arms in experiment.runs.values()}
        """By each model that the arms start from, the control's run from it. Of a parent's seeds, the first counts."""
        settings = experiment.all_runs[0].settings
        # By default, no source is read further than a whole arm reads.
        default = min(DEFAULT_SEQUENCES, max(settings.steps * settings.batch_sequences, GRADIENT_BATCHES))
        sequences = default if design.gradient_sequences is None else design.gradient_sequences
        self.batch_sequences = sequences // GRADIENT_BATCHES

    @property
    def sequences(self) -> int:
        """The number of sequences of each source."""
        return GRADIENT_BATCHES * self.batch_sequences

    @property
    def path(self) -> Path:
        return self.workspace.layout.conflicts(self.name)

    def key(self, lineage: Lineage, run: TrainRun) -> str:
        """Returns a digest of what decides the result at the run's parent."""
        sources = {name: source_key(self.workspace.shards(name)) for name in self.sources}
        settings = run.settings.model_dump(mode="json", include=DECIDING_SETTINGS, exclude_defaults=True)
        return digest([identity_of(lineage, run.parent), run.parent.step, sources, settings, self.sequences])

    def batches(self, run: TrainRun, source: str) -> list[list[PackedBatch]]:
        """Returns independent batches of one source's training text.

        Each sequence is drawn from all of the source. Those that follow each other in a run may share a document.
        """
        shards = self.workspace.shards(source)
        # Under best fit, a sequence is found only by packing all that come before it.
        settings = run.settings.model_copy(update={"packing": "concat"})
        loader = DataLoader(DataLoaderConfig(settings, 0, {0: [MixPoint(0, {source: 1.0})]}, {source: shards}, {}))
        in_an_epoch = -(-TokenizedDataset(shards).tokens // settings.seq_len)
        # Two names for the same documents must not get the same draws.
        rng = random.Random(source)
        draws = [[rng.randrange(in_an_epoch) for _ in range(self.batch_sequences)] for _ in range(GRADIENT_BATCHES)]
        return [[loader.sequence(source, index) for index in indices] for indices in draws]

    def saved(self) -> dict[str, Conflicts]:
        """Returns the file's entries for the models that the arms start from now. A damaged file has none."""
        with suppress(Damaged):
            if self.path.is_file():
                entries = read_json(self.path)["models"]
                return {model: Conflicts(**entries[model]) for model in self.first_runs if model in entries}
        return {}

    def current(self, lineage: Lineage) -> dict[str, Conflicts]:
        """Returns those saved entries that were measured on the present models, sources and settings."""
        saved = self.saved()
        return {
            model: entry for model, entry in saved.items() if entry.key == self.key(lineage, self.first_runs[model])
        }

    def save(self, model: str, conflicts: Conflicts) -> None:
        entries = self.saved() | {model: conflicts}
        write_json(self.path, {"models": {name: entry.to_json() for name, entry in entries.items()}})


def gradient_comparisons(workspace: Workspace) -> list[GradientComparison]:
    """Returns one for each integration test that has two or more sources, and has not turned it off."""
    comparisons = (
        GradientComparison(workspace, experiment, design)
        for experiment in workspace.runs.experiments.values()
        if isinstance(design := experiment.settings.design, Integration)
    )
    return [comparison for comparison in comparisons if comparison.sequences and len(comparison.sources) > 1]


def read_conflicts(workspace: Workspace) -> dict[str, dict[str, Conflicts]]:
    """Returns what is to be shown, by experiment and then by model. What the recipe has outdated is left out."""
    lineage = Lineage(workspace)
    shown = {}
    for comparison in gradient_comparisons(workspace):
        try:
            shown[comparison.name] = comparison.current(lineage)
        except MidtrainError:
            # Without the sources or the base at hand, nothing shows that it is outdated.
            shown[comparison.name] = comparison.saved()
    return shown
