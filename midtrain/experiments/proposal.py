"""The decision of a `fit_mix` experiment: a proposed mix, saved as `fit.json` and as a recipe to review."""

import io
from datetime import datetime
from itertools import chain
from pathlib import Path

from ruamel.yaml import YAML

from evals.report.words import fit_in_words
from evals.stats.records import Proposal
from evals.stats.verdicts import is_like_salad
from midtrain.experiments.base import Decision, LossesByModel
from midtrain.experiments.metrics import experiment_models
from midtrain.experiments.mix_soups import SoupScores, mix_soups
from midtrain.experiments.proposer import Proposer
from midtrain.experiments.verdicts import VerdictsDecision
from midtrain.experiments.word_salad import SaladSources
from midtrain.scoring.store import NotScored, ScoreStore
from midtrain.workdir.workspace import Workspace
from midtrain_common.files import FORMAT, Json, file_digest, write_json
from midtrain_common.private_files import write_recipe
from recipes.expand.runs import CheckpointRef
from recipes.schema.experiments import Microanneal
from recipes.schema.fit_mix import FitMix

EXPERIMENT_KEYS = ("fit_mix", "judge_after", "seeds")
"""The keys of the experiment's stage that the proposed training stage does not inherit."""


def set_aside(path: Path) -> None:
    """Renames a proposed recipe, if there is one, to a name with the time. The user may have edited it."""
    if path.is_file():
        path.rename(path.with_stem(f"{path.stem}-before-{datetime.now():%Y%m%d-%H%M%S-%f}"))


class ProposalDecision(Decision[Proposal]):
    """The mix that a `fit_mix` experiment proposes, or the reason why it proposes none."""

    def __init__(self, workspace: Workspace, name: str, design: FitMix, salad_sources: SaladSources) -> None:
        super().__init__(workspace, name)
        self.experiment = workspace.runs.experiments[name]
        self.design = design
        self.salad_sources = salad_sources
        self.screen: VerdictsDecision | None = None
        if design.screened_by:
            microanneal = workspace.runs.experiments[design.screened_by].settings.design
            assert isinstance(microanneal, Microanneal), "FitMix.check refuses any other screen."
            self.screen = VerdictsDecision(workspace, design.screened_by, microanneal, salad_sources)

    @property
    def path(self) -> Path:
        return self.workspace.layout.mix_fit(self.name)

    @property
    def recipe_path(self) -> Path:
        return self.workspace.layout.proposal(self.name)

    def models(self) -> list[CheckpointRef]:
        screen_models = self.screen.models() if self.screen else []
        return screen_models + experiment_models(self.experiment)

    def missing_measures(self, scores: ScoreStore) -> LossesByModel:
        return self.screen.missing_measures(scores) if self.screen else {}

    def waiting_for(self, scores: ScoreStore) -> str | None:
        """Also waits for the screen's word order test, without which a winner may yet turn out to be like salad."""
        if reason := super().waiting_for(scores):
            return reason
        if self.missing_measures(scores):
            return f"the winners of '{self.design.screened_by}' are not scored on shuffled words yet."
        if self.design.merges:
            soup_scores = SoupScores(scores, self.design)
            for soup in chain.from_iterable(mix_soups(self.workspace, self.experiment, self.design)):
                if not soup_scores.is_scored(soup):
                    return f"the soup for '{soup.label}' is not scored yet."
        return None

    def decide(self, scores: ScoreStore) -> Proposal:
        if reason := self.waiting_for(scores):
            raise NotScored(reason)
        return Proposer(scores, self.experiment, self.design, self.salad_sources).propose(self._screened_out(scores))

    def _screened_out(self, scores: ScoreStore) -> set[str]:
        """Returns the candidates that the screen dropped, or found to gain no more than word salad would."""
        if not self.screen:
            return set()
        verdicts = self.screen.decide(scores)
        rejected = {name for name, verdict in verdicts.items() if verdict.verdict == "drop" or is_like_salad(verdict)}
        return rejected & set(self.design.candidates)

    def file_content(self, result: Proposal) -> Json:
        return {"format": FORMAT, **result.to_json()}

    def is_saved(self, result: Proposal) -> bool:
        """Whether `fit.json` holds the result, and there is a proposed recipe just if there is a mix."""
        return super().is_saved(result) and self.recipe_path.is_file() == bool(result.mix)

    def save(self, result: Proposal) -> None:
        """Writes both files. While the result stays the same, the user's edits to the proposed recipe stay too."""
        if self.is_saved(result):
            return
        if result.mix:
            self._write_recipe(result)
        else:
            set_aside(self.recipe_path)
        # Last, so that an interruption cannot leave an old recipe beside a new fit.
        super().save(result)

    def _write_recipe(self, proposal: Proposal) -> None:
        """Writes the user's whole recipe with one more stage, which trains on the proposed mix."""
        recipe: Json = self.workspace.recipe.written | {"workdir": str(self.workspace.root)}
        stage = {key: value for key, value in recipe["stages"][self.name].items() if key not in EXPERIMENT_KEYS}
        if isinstance(stage.get("from"), list):
            stage["from"] = stage["from"][0]
        stage |= {"tokens": proposal.for_tokens, "mix": proposal.mix}
        stage_name = f"{self.name}-mix"
        # `stages` goes last, so that the new stage ends the file.
        proposed = {key: value for key, value in recipe.items() if key != "stages"}
        proposed["stages"] = recipe["stages"] | {stage_name: stage}

        text = io.StringIO()
        text.write(f"# Proposed by '{self.name}'. Review the last stage, '{stage_name}', before you run it.\n")
        text.writelines(f"# {sentence}\n" for sentence in [*map(fit_in_words, proposal.fits), *proposal.caveats])
        yaml = YAML(typ="safe")
        yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        yaml.width = 120
        yaml.dump(proposed, text)
        content = text.getvalue().encode()
        if self.recipe_path.is_file() and self.recipe_path.read_bytes() != content:
            set_aside(self.recipe_path)
        write_recipe(self.recipe_path, content, recipe)
        write_json(self.workspace.layout.proposal_checksum(self.name), {"proposal": file_digest(self.recipe_path)})
