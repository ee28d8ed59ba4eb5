"""The scores that a workdir holds. Nothing here computes a score or writes a file."""

from functools import cached_property

from evals.measures.base import ScoreFiles
from evals.score_files import ModelScores
from evals.suite import Suite
from midtrain.scoring.outside import is_outside
from midtrain.workdir.changes import Changed, check_or_amend
from midtrain.workdir.definitions import weights_key
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.run_state import is_finished
from midtrain_common.errors import MidtrainError, NotBuiltYet, NotFound
from recipes.expand.runs import CheckpointRef

SEQ_LEN_WITHOUT_TRAINING = 4096
"""Text is scored in full sequences, and a base's whole context may not fit in memory."""


class NotScored(MidtrainError):
    """A summary was asked for that the stored scores cannot give. `ScoreStore.why_unscored` tells beforehand."""


class ScoreStore:
    """A read-only view of the models' scores under the recipe's present evaluations.

    It needs the sources' shards for their held-out text, and raises `NotBuiltYet` until they are prepared.
    """

    def __init__(self, lineage: Lineage) -> None:
        self.lineage = lineage
        self.workspace = lineage.workspace
        self.recipe = lineage.recipe

    @property
    def seq_len(self) -> int:
        """The length that text is cut to: the shortest sequence length of any of the recipe's own bases or stages."""
        workspace = self.workspace
        lengths = [stage.pretraining_seq_len for stage in self.recipe.stages.values() if stage.pretraining_seq_len]
        bases = (name for name in workspace.runs.bases if not is_outside(name))
        lengths += [workspace.base_named(name).architecture.max_length for name in bases]
        return min(lengths if self.recipe.sources else [*lengths, SEQ_LEN_WITHOUT_TRAINING])

    @cached_property
    def suite(self) -> Suite:
        """The recipe's measurements."""
        workspace = self.workspace
        seq_len = self.seq_len
        shards = {name: workspace.shards(name) for name in self.recipe.scored_sources}
        return Suite(self.recipe, shards, workspace.tokenizer, seq_len, workspace.tasks.describe)

    def results(self, model: CheckpointRef) -> ScoreFiles:
        """The model's score files, which are named by its weights and by each measurement's settings."""
        key = {"weights": weights_key(self.lineage, model), "precision": self.recipe.train.for_scoring().precision}
        run = self.workspace.runs.training.get(model.name)
        # An export shares its name with the run's last checkpoint, and may be rounded to less than it is scored in.
        is_rounded = run and run.precision != "fp32" and run.precision != key["precision"]
        if run and is_rounded and model.step in {run.last_step, *self.workspace.layout.former_ends(run.name)}:
            key["stored_in"] = "fp32"
        return ScoreFiles(self.workspace.layout.scores(model.name), key)

    def is_readable(self) -> bool:
        """Whether the shards and benchmark files are here, without which no score can be looked up."""
        try:
            _ = self.suite
        except (NotBuiltYet, NotFound):
            return False
        return True

    def can_look_up(self) -> bool:
        """Whether stored scores can be looked up, and no data job still to come could change which ones count."""
        return not self.workspace.stand_ins and self.workspace.has_all_data() and self.is_readable()

    def has_all_scores(self, model: CheckpointRef) -> bool:
        return not self.suite.missing(self.results(model))

    def is_scored(self, model: CheckpointRef) -> bool:
        """Whether the model has every score, and its `evals.json` is the summary of them."""
        path = self.workspace.layout.evals(model)
        return path.is_file() and self.suite.is_scored(self.results(model), path)

    def why_unscored(self, model: CheckpointRef) -> str | None:
        """A sentence on why the model has no valid summary, or None if it has one."""
        if run := self.lineage.runs.get(model.name):
            if not model.step and not is_finished(self.workspace, run):
                return f"'{model}' has not finished."
            try:
                check_or_amend(self.lineage, run, amend=False)
            except Changed:
                return f"'{model}' ran with another definition than the recipe's."
        return None if self.has_all_scores(model) else f"'{model}' is not scored yet."

    def summary(self, model: CheckpointRef) -> ModelScores:
        """What the model's `evals.json` should hold. Raises `NotScored` if a score is missing or stale."""
        if reason := self.why_unscored(model):
            raise NotScored(reason)
        return self.suite.model_scores(self.results(model))
