"""The base class of all decisions."""

import json
from abc import ABC, abstractmethod
from pathlib import Path

from evals.measures.loss import MeanLoss
from midtrain.experiments.criteria import changed_sections, why_changed
from midtrain.scoring.store import ScoreStore
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from midtrain_common.faults import suppress_unless_passing
from midtrain_common.files import Json, read_foreign_json, update_bytes, write_json
from recipes.expand.runs import CheckpointRef

LossesByModel = dict[CheckpointRef, list[MeanLoss]]


def outdated_path(path: Path) -> Path:
    """Returns where a decision's file is kept for display while the scores do not bear it out, with the reason.

    It leaves its own name, so that nothing which reads that can act on it.
    """
    return path.with_suffix(".outdated.json")


class Decision[Result](ABC):
    """A conclusion that is computed from stored scores, and kept in one file of a stage's folder.

    Only `write` changes the workdir, and no method scores a model.
    """

    def __init__(self, workspace: Workspace, name: str) -> None:
        """`name` is the stage or run that the decision is about."""
        self.workspace = workspace
        self.name = name

    @property
    @abstractmethod
    def path(self) -> Path:
        """The file that holds the result."""

    @abstractmethod
    def models(self) -> list[CheckpointRef]:
        """Returns the models that must be finished and scored first. It reads only the recipe."""

    @abstractmethod
    def decide(self, scores: ScoreStore) -> Result:
        """Returns the conclusion. Raises NotScored while `waiting_for` gives a reason."""

    @abstractmethod
    def file_content(self, result: Result) -> Json | None:
        """Returns the JSON object that stores the result, or None if there should be no file."""

    def missing_measures(self, scores: ScoreStore) -> LossesByModel:
        """Returns the losses beyond the recipe's `evals` that are still to be scored for a final conclusion.

        Which these are may depend on the other scores, so it is empty while one of `models()` is not scored.
        """
        return {}

    def waiting_for(self, scores: ScoreStore) -> str | None:
        """Returns a sentence on the first score that is missing or stale, or None if `decide` can be called."""
        for model in self.models():
            if reason := scores.why_unscored(model):
                return reason
        return None

    def is_done(self, scores: ScoreStore) -> bool:
        """Whether nothing is left to score for it, and `write` would change nothing.

        So a decision that waits for a model is done for now, unless it has a stale file.
        """
        with error_context(f"stages.{self.name}"):
            if self.missing_measures(scores):
                return False
            if self.waiting_for(scores):
                return not self.path.is_file()
            return not outdated_path(self.path).is_file() and self.is_saved(self.decide(scores))

    def is_saved(self, result: Result) -> bool:
        """Whether the file holds this result."""
        try:
            saved = read_foreign_json(self.path) if self.path.is_file() else None
        except MidtrainError:
            return False
        # As text, because a diverged run's NaN is not equal to itself.
        return json.dumps(saved, sort_keys=True) == json.dumps(self.file_content(result), sort_keys=True)

    def write(self, scores: ScoreStore) -> None:
        """Decides and saves the result. If a score is missing or stale, it sets the file aside as outdated."""
        with error_context(f"stages.{self.name}"):
            if reason := self.waiting_for(scores):
                self._set_aside(reason)
            else:
                self.save(self.decide(scores))
                outdated_path(self.path).unlink(missing_ok=True)

    def _set_aside(self, waiting_for: str) -> None:
        # A file that is absent or damaged has nothing to show.
        with suppress_unless_passing(MidtrainError):
            content = read_foreign_json(self.path)
            reason = why_changed(self.workspace, self.name, changed_sections(self.workspace)) or waiting_for
            write_json(outdated_path(self.path), {"reason": reason, "decision": content})
        self.path.unlink(missing_ok=True)

    def save(self, result: Result) -> None:
        """Writes the file, unless it already holds the result."""
        content = self.file_content(result)
        if content is None:
            self.path.unlink(missing_ok=True)
        else:
            update_bytes(self.path, (json.dumps(content, indent=1) + "\n").encode())
