"""Drawing every conclusion that the scores so far allow. A file that they no longer bear out is removed."""

import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evals.stats.verdicts import is_like_salad
from midtrain.experiments.judge import Judge
from midtrain.experiments.proposal import Proposer, set_aside, write_proposal
from midtrain.graph.evaluate import Evaluator, NotScored
from midtrain.workdir.run_files import COSINE, CRITERIA, FIT, GUARDS, PROBE, PROPOSAL, VERDICTS, criteria
from midtrain_common.errors import error_context
from midtrain_common.files import FORMAT, Json, read_json, update_bytes, update_json
from recipes.expand.runs import CheckpointRef, Experiment, TrainRun
from recipes.expand.targets import sft_anchor
from recipes.schema.experiments import FitMix, Sft
from recipes.schema.stages import SftStage


def probe_row(judge: Judge, step: TrainRun, design: Sft) -> Json:
    before, after = judge.summary(step.parent), judge.summary(CheckpointRef(step.name))

    def held_out(summary: Json, names: list[str]) -> float | None:
        losses = [loss for name, loss in summary["heldout_loss"].items() if name in names]
        return statistics.fmean(losses) if losses else None

    anchor, target = sft_anchor(judge.recipe, design), judge.recipe.members(list(design.data))
    sampled = {name: one["pass_at_k"] for name, one in after["capabilities"].items() if "pass_at_k" in one}
    return {
        "target_loss": held_out(after, target),
        "anchor_loss": held_out(after, anchor),
        "anchor_loss_before": held_out(before, anchor),
        "gradient_cosine": read_json(judge.workspace.stage_folder(step.name) / COSINE)["cosine"],
        "pass_at_k": sampled,
    }


class Decisions:
    def __init__(self, evaluator: Evaluator) -> None:
        self.judge, self.workspace, self.steps = Judge(evaluator), evaluator.workspace, evaluator.workspace.steps
        self.waiting: dict[str, str] = {}
        """By experiment, why it has no decision yet."""

    @contextmanager
    def _or_removed(self, name: str, file: str) -> Iterator[Path]:
        path = self.workspace.stage_folder(name) / file
        try:
            with error_context(f"stages.{name}"):
                yield path
        except NotScored as error:
            path.unlink(missing_ok=True)
            self.waiting |= {name: str(error).partition(": ")[2]} if name in self.steps.experiments else {}

    def _verdicts(self, experiment: Experiment) -> None:
        with self._or_removed(experiment.name, VERDICTS) as path:
            # Each entry carries the format, since any name may be a candidate's.
            found = {label: {"format": FORMAT, **one} for label, one in self.judge.verdicts(experiment).items()}
            update_bytes(path, (json.dumps(found, indent=1) + "\n").encode())

    def _proposal(self, experiment: Experiment, design: FitMix) -> None:
        with self._or_removed(experiment.name, FIT) as path:
            screen = self.judge.verdicts(self.steps.experiments[design.screened_by]) if design.screened_by else {}
            screened = {name: screen[name] for name in design.candidates if name in screen}
            dropped = {name for name, one in screened.items() if one["verdict"] == "drop" or is_like_salad(one)}
            found = Proposer(self.judge, experiment, design).propose(dropped)
            is_new = update_json(path, found) or not path.with_name(PROPOSAL).is_file()
            if not found["mix"]:
                set_aside(path.with_name(PROPOSAL))
            elif is_new:
                written = self.workspace.recipe.written | {"workdir": str(self.workspace.root)}
                write_proposal(path.with_name(PROPOSAL), written, experiment.name, design, found)

    def _probe(self, name: str, design: Sft) -> Json:
        steps = [step for step in self.steps.named(name) if isinstance(step, TrainRun)]
        return {"models": {str(step.parent): probe_row(self.judge, step, design) for step in steps}}

    def draw(self) -> dict[str, str]:
        for step in self.steps.by_name.values():
            with self._or_removed(step.name, GUARDS) as path:
                update_json(path, {"guards": found}) if (found := self.judge.guards(step)) else path.unlink(
                    missing_ok=True
                )
        for experiment in self.steps.experiments.values():
            design = experiment.settings.design
            self._proposal(experiment, design) if isinstance(design, FitMix) else self._verdicts(experiment)
        for name, stage in self.workspace.recipe.stages.items():
            if isinstance(stage, SftStage):
                with self._or_removed(name, PROBE) as path:
                    update_json(path, self._probe(name, stage.sft))
        update_json(self.workspace.root / CRITERIA, criteria(self.workspace))
        return self.waiting
