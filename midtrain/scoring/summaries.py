"""Mending the summaries of the scores along a run. No node is due for them once their checkpoints are scored."""

from collections.abc import Iterator

from evals.score_files import read_model_scores, write_model_scores
from midtrain.scoring.store import ScoreStore
from midtrain_common.errors import Damaged
from recipes.expand.runs import CheckpointRef


def mend_step_summaries(scores: ScoreStore, name: str) -> Iterator[str]:
    """Writes each damaged `evals-step-N.json` of a run again from its scores, and yields a sentence on it."""
    for path in sorted(scores.workspace.layout.stage(name).glob("evals-step-*.json")):
        try:
            read_model_scores(path)
        except Damaged:
            model = CheckpointRef(name, int(path.stem.rpartition("-")[2]))
            if scores.why_unscored(model):
                yield f"{path} is damaged. Delete it. `midtrain eval` scores {model} again, if it is kept."
            else:
                write_model_scores(path, scores.summary(model))
                yield f"{path} had been changed, and was mended from the stored scores."
