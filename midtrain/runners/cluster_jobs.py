"""The Slurm jobs that would finish a recipe: only what is missing, each after what it needs."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from data_prep.parts.source_parts import passes_and_tasks
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.commands.prepare import unprepared_sources
from midtrain.commands.run import references_of
from midtrain.experiments.judge import Judge
from midtrain.graph.evaluate import Evaluator, NotScored
from midtrain.graph.gates import before_growth, gate_failures
from midtrain.graph.preflight import check_ranks
from midtrain.workdir import rope_factors as longrope
from midtrain.workdir.changes import is_finished
from midtrain_common.errors import NotBuiltYet, error_context
from recipes.expand.run_graph import starts_from_export
from recipes.expand.runs import CheckpointRef, Run, SoupRun, TrainRun
from recipes.loading.loader import slurm_settings
from recipes.schema.experiments import FitMix
from recipes.schema.slurm import Slurm
from slurm.job import Job

CHECK = "check"
SOURCE_ACTIONS = ("read", "holdout", "match", "shards")
"""What the jobs that prepare a source do, in order."""


def scoring_settings(slurm: Slurm, model_ranks: int) -> Slurm:
    """The fewest nodes that hold whole copies of the model."""
    return slurm.model_copy(update={"nodes": math.lcm(slurm.ranks_per_node, model_ranks) // slurm.ranks_per_node})


def score_job(model: CheckpointRef) -> str:
    return f"score-{model}"


class JobGraph:
    def __init__(self, evaluator: Evaluator, steps: Sequence[Run], largest_array: int | None, blind: bool) -> None:
        """`blind` is for a dry run where the base or the data is absent."""
        self.blind = blind
        self.evaluator, self.workspace, self.recipe = evaluator, evaluator.workspace, evaluator.recipe
        self.steps, self.slurm = steps, slurm_settings(self.recipe)
        self.scoring = scoring_settings(self.slurm, self.recipe.train.parallel.ranks)
        self.array_limit = min(self.slurm.array_limit, largest_array or self.slurm.array_limit)

    def missing(self, amend: bool) -> list[Job]:
        data, steps = list(self._data_jobs()), self.steps
        if not steps:
            return data
        arguments = ["amend" if amend else CHECK, *(step.name for step in steps)]
        check = [self._job(CHECK, arguments, "cpu", [job.name for job in data])] if data else []
        jobs = [*data, *check]
        for step in steps:
            for reference in references_of(self.workspace, step):
                if reference.step or reference.name in self.workspace.steps.bases:
                    jobs += self._score_job(reference, self._ready(reference), bool(data))
            jobs += self._train_jobs(step) if isinstance(step, TrainRun) else self._soup_jobs(step, bool(data))
            made_by = f"{'export' if isinstance(step, TrainRun) else 'soup'}-{step.name}"
            jobs += self._score_job(CheckpointRef(step.name), [made_by], bool(data))
        jobs += [] if data else self._verdict_jobs()
        return list({job.name: job for job in jobs}.values())

    def _verdict_jobs(self) -> Iterator[Job]:
        """Any scoring job draws the verdicts, and scores shuffled words for them. This is for when no other is due."""
        for experiment in self.workspace.steps.experiments.values():
            last = experiment.steps[-1]
            is_judged = last in self.steps and not isinstance(experiment.settings.design, FitMix)
            if is_judged and Judge(self.evaluator).awaits_shuffled_scores(experiment):
                yield from self._score_job(CheckpointRef(last.name), [], is_due=True)

    def _job(
        self,
        name: str,
        arguments: Sequence[str],
        kind: Literal["cpu", "ranks"],
        after: Sequence[str],
        slurm: Slurm | None = None,
        folder: str = "",
        array: int | None = None,
    ) -> Job:
        progress = self.workspace.root / (folder or "data")
        return Job(name, tuple(arguments), kind, slurm or self.slurm, progress, tuple(after), array)

    def _data_jobs(self) -> Iterator[Job]:
        missing = list(dict.fromkeys([*self.recipe.data.dedup_across, *self.recipe.sources]))
        try:
            if not self.blind:
                unprepared = unprepared_sources(self.workspace)
                missing = [name for name in missing if name in unprepared]
        except NotBuiltYet:
            yield self._job("tokenizer", ["tokenizer"], "cpu", [])
        # Every source is searched for the held-out documents and the SFT data of all.
        is_searched = self.recipe.data.holdout_tokens != 0 or bool(self.recipe.sft_sources)
        last_pass, sizes = {}, {}
        for name in missing:
            with error_context(f"sources.{name}"):
                passes, tasks = passes_and_tasks(self.recipe.sources[name], not self.blind)
            sizes[name], last_pass[name] = min(-(-tasks // self.slurm.cpu.cpus), self.array_limit), "tokenizer"
            for number in range(1, passes + 1):
                yield self._source_job(f"read{number}", "read", name, [last_pass[name]], sizes[name])
                last_pass[name] = f"read{number}-{name}"
            action = "holdout" if is_searched else "shards"
            rivals = [f"{action}-{rival}" for rival in self.recipe.rivals_of(name)]
            yield self._source_job(action, action, name, [last_pass[name], *rivals])
        for name in missing if is_searched else ():
            yield self._source_job("match", "match", name, [f"holdout-{other}" for other in missing], sizes[name])
            yield self._source_job("shards", "shards", name, [f"match-{name}"])

    def _source_job(self, label: str, action: str, source: str, after: list[str], array: int | None = None) -> Job:
        arguments = [action, source, *([str(array)] if array else [])]
        return self._job(f"{label}-{source}", arguments, "cpu", after, None, f"data/{source}", array)

    def _ready(self, origin: CheckpointRef) -> list[str]:
        """The jobs after which a model can be started from."""
        step = self.workspace.steps.by_name.get(origin.name)
        if not isinstance(step, TrainRun):
            return [f"soup-{origin.name}"] if step else []
        return [f"train-{step.name}", *([score_job(CheckpointRef(step.name))] if step.settings.gate else [])]

    def _train_jobs(self, step: TrainRun) -> Iterator[Job]:
        if is_finished(self.workspace, step):
            return
        settings, folder = step.settings, f"stages/{step.name}"
        slurm = slurm_settings(self.recipe, step.stage)
        check_ranks(f"stages.{step.stage}", settings, slurm.ranks, settings.batch_sequences)
        after, search = [CHECK, *self._ready(step.parent)], f"search-{step.stage}"
        after += [f"export-{step.parent.name}"] * starts_from_export(step)
        searches = settings.rope and settings.rope.needs_search and not longrope.searched(self.workspace, step)
        if searches and step is next(one for one in self.steps if one.stage == step.stage):
            yield self._job(search, ["search", step.name], "ranks", after, slurm, folder)
        if step.last_step not in saved_steps(self.workspace.stage_folder(step.name)):
            yield self._job(f"train-{step.name}", ["train", step.name], "ranks", [*after, search], slurm, folder)
        yield self._job(
            f"export-{step.name}", ["export", step.name], "cpu", [CHECK, f"train-{step.name}"], slurm, folder
        )

    def _soup_jobs(self, step: SoupRun, data_is_missing: bool) -> Iterator[Job]:
        if is_finished(self.workspace, step):
            return
        for origin in (origin for origin in step.origins if origin.step):
            yield from self._score_job(origin, self._ready(origin), data_is_missing)
        after = [CHECK, *(name for origin in step.origins for name in (*self._ready(origin), score_job(origin)))]
        greedy = step.settings.select == "greedy"
        kind: Literal["cpu", "ranks"] = "ranks" if greedy else "cpu"
        yield self._job(f"soup-{step.name}", ["soup", step.name], kind, after, self.scoring, f"stages/{step.name}")

    def _score_job(self, model: CheckpointRef, after: list[str], is_due: bool) -> Iterator[Job]:
        step = None if model.step else self.workspace.steps.by_name.get(model.name)
        if isinstance(step, TrainRun) and step.settings.gate:
            reference = before_growth(self.workspace, step)
            if reference.step:
                yield from self._score_job(reference, self._ready(reference), is_due)
            after = [*after, score_job(reference)]
        if is_due or not self._is_scored(model, step):
            arguments = ["score", model.name, str(model.step or 0)]
            yield self._job(score_job(model), arguments, "ranks", [CHECK, *after], self.scoring, f"stages/{model.name}")

    def _is_scored(self, model: CheckpointRef, step: Run | None) -> bool:
        """A stage that fails its gate keeps its job, whose failure holds back what follows."""
        if not self.workspace.evals_path(model).is_file():
            return False
        try:
            self.evaluator.evaluate(model)
            return not (step and gate_failures(self.evaluator, step))
        except NotScored:
            return False
