"""`plan`: what a recipe will do, as far as can be known now."""

import shutil
from collections.abc import Callable
from functools import cache, partial

from data_prep.loader.context_use import context_use
from data_prep.loader.data_loader import DataLoader
from data_prep.loader.mixture import Mixture
from midtrain.commands.prepare import remarks_on_older_documents
from midtrain.commands.status import state_of
from midtrain.graph import preflight as checks
from midtrain.graph.estimates import estimate, soup_disk
from midtrain.graph.evaluate import Evaluator
from midtrain.graph.gates import check_judgeable
from midtrain.workdir.changes import changed_settings
from midtrain.workdir.exposure import exposure
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.offline import stand_in_for_bases
from midtrain.workdir.stage_record import mix_as_written, read_pin
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError
from midtrain_common.files import Json
from recipes.expand.runs import Run, TrainRun
from recipes.loading.loader import slurm_settings, uses_slurm


class Planner:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.lineage = workspace, Lineage(workspace)
        self.remarks: list[str] = []
        self.has_base = False
        self.on_cluster = uses_slurm(workspace.recipe)
        self.slurm = cache(partial(slurm_settings, workspace.recipe))

    def _available(self, what: Callable[[], object], consequence: str) -> bool:
        """The data, or a base on another machine, may not exist yet. That is no fault of the recipe."""
        try:
            what()
        except MidtrainError as error:
            self.remarks.append(f"{error} {consequence}")
            return False
        return True

    def _prepared(self) -> set[str]:
        """Sources that lack the same thing share a remark."""
        lacking: dict[str, list[str]] = {}
        for name in self.workspace.recipe.sources:
            try:
                self.workspace.shards(name)
            except MidtrainError as error:
                cause = str(error).removeprefix(f"sources.{name}: ")
                lacking.setdefault("no file matches." if cause.startswith("No file") and lacking else cause, []).append(
                    name
                )
        self.remarks += [
            cause if cause.startswith("evals.") else f"sources.{', '.join(names)}: {cause}"
            for cause, names in lacking.items()
        ]
        self.remarks += ["Epochs are checked once the data is prepared."] * bool(lacking)
        return self.workspace.recipe.sources.keys() - {name for names in lacking.values() for name in names}

    def make(self) -> Json:
        if steps := list(self.workspace.steps.by_name.values()):
            self.has_base, self.remarks = stand_in_for_bases(self.workspace)
        has_base = self.has_base
        if has_base:
            for step in steps:
                checks.check_model(self.lineage, step)
                self.remarks += checks.remarks_on(self.lineage, step)
                if changes := changed_settings(self.lineage, step):
                    self.remarks.append(
                        f"'{step.name}' ran with other settings, so `run` needs --restart: {'; '.join(changes)}."
                    )
            wanted = self.workspace.recipe.tokenizer
            may_lack = wanted.path or self.workspace.stand_ins
            if not wanted.train and (not may_lack or self._available(lambda: self.workspace.tokenizer, "")):
                checks.check_vocabulary(self.workspace)
        prepared = self._prepared()
        planned = [self._step(step, prepared, has_base) for step in steps]
        checks.check_origins(self.workspace, steps)
        if has_base and not self.workspace.stand_ins and len(prepared) == len(self.workspace.recipe.sources):
            check_judgeable(Evaluator(self.lineage, None), steps)
        self.remarks += [
            f"evals.{name}: the program '{command.run[0]}' is not found here."
            for name, capability in self.workspace.recipe.evals.items()
            for command in capability.commands
            if not shutil.which(command.run[0])
        ]
        self.remarks += remarks_on_older_documents(self.workspace, sorted(prepared))
        self.remarks += [] if steps else ["The recipe has no stages."]
        shards = sum(path.stat().st_size for name in prepared for path in self.workspace.shards(name).iterdir())
        return {
            "workdir": str(self.workspace.root),
            "steps": planned,
            "shard_bytes": shards,
            "remarks": list(dict.fromkeys(self.remarks)),
        }

    def _step(self, step: Run, prepared: set[str], has_base: bool) -> Json:
        common: Json = {
            "name": step.name,
            "state": state_of(self.workspace, step),
            "from": [str(o) for o in step.origins],
        }
        if not isinstance(step, TrainRun):
            return common | {"kind": "soup"} | ({"estimate": self._soup_estimate(step)} if has_base else {})
        settings = step.settings
        with_data = all(
            set(self.workspace.recipe.sources_in(one.settings)) <= prepared for one in self._trained_before(step)
        )
        planned: Json = common | {
            "kind": "train",
            "seed": step.seed,
            "steps": settings.steps,
            "tokens": settings.steps * settings.batch_tokens,
            "seq_len": settings.seq_len,
            "batch_tokens": settings.batch_tokens,
            "lr": {"decay": settings.lr.decay, **settings.schedule.model_dump(exclude={"cosine", "steps"})},
            "mix": mix_as_written(list(settings.mix)),
            "sources": self._sources(step) if with_data else self._shares(step),
        }
        planned["roles"] = self._roles(step, planned["sources"])
        if self.on_cluster:
            slurm = self.slurm(step.stage)
            checks.check_ranks(f"stages.{step.stage}", settings, slurm.ranks, settings.batch_sequences)
        if has_base:
            planned["optimizer_state"] = "keep" if self.lineage.keeps_moments(step) else "fresh"
            if with_data and settings.seq_len > (window := self.workspace.base.architecture.original_length):
                planned["context"] = self._context(step, window)
            planned["estimate"] = self._estimate(step)
        return planned

    def _roles(self, step: TrainRun, read: Json) -> dict[str, float]:
        """Before the data is prepared, a bucket's share is spread evenly over its sources."""
        recipe, total = self.workspace.recipe, sum(one["tokens"] for one in read.values())
        shares = dict.fromkeys(("anchor", "capability", "format"), 0.0)
        for name, one in read.items():
            for member in (members := recipe.buckets.get(name, [name])):
                if member in recipe.sources:
                    shares[recipe.sources[member].role_as(member)] += one["tokens"] / total / len(members)
        remark = f"'{step.stage}' has no anchor, so nothing guards against forgetting. Mark one with `role: anchor`."
        if not (shares["anchor"] or step.is_arm or step.sft):
            self.remarks.append(remark)
        return shares

    def _estimate(self, step: TrainRun) -> Json:
        steps, model = self.workspace.steps, self.lineage.architecture(step.name)
        needed = len(steps.checkpoints_needed(step.name)) if steps.keeps_checkpoints(step) else None
        return estimate(model, step.settings, self.slurm(step.stage), needed)

    def _soup_estimate(self, step: Run) -> Json:
        model, lineage = self.lineage.architecture(step.name), self.lineage
        return {"disk": soup_disk(model, lineage.has_moments(step.name), lineage.precision(step.name))}

    def _context(self, step: TrainRun, window: int) -> Json:
        use = context_use(DataLoader(self.lineage.feed_plan(step)), window)
        if use["in_long_documents"] < 0.5:
            self.remarks.append(
                f"'{step.name}' is mostly short texts joined: only {use['in_long_documents']:.0%} of its text is in "
                f"documents longer than the original {window:,} tokens."
            )
        return use

    def _trained_before(self, step: Run) -> list[TrainRun]:
        return [one for one in self.workspace.steps.needed_for([step.name]) if isinstance(one, TrainRun)]

    def _shares(self, step: TrainRun) -> Json:
        settings = step.settings
        total = settings.steps * settings.batch_sequences
        counts = Mixture({0: settings.mix}, total).counts(total)
        return {name: {"sequences": n, "tokens": n * settings.seq_len, "epochs": None} for name, n in counts.items()}

    def _sources(self, step: TrainRun) -> Json:
        plan = self.lineage.feed_plan(step)
        pin, mix = read_pin(self.workspace, step.name), self.lineage.recipe_mix(step)
        self.remarks += exposure(self.workspace, step.name)
        if pin and pin.written_mix != mix_as_written(list(step.settings.mix)) and pin.mix != mix:
            self.remarks.append(
                f"'{step.name}' was started with another mix. This plan shows the recipe's, from step 1."
            )
            names = self.workspace.recipe.sources_in(step.settings)
            plan = self.lineage.plan_with(step, {0: mix}, {name: self.workspace.shards(name) for name in names})
        epochs, feed = checks.lineage_epochs(plan), DataLoader(plan)
        checks.check_epochs(self.lineage, step, epochs)
        sources = {}
        for name, count in feed.counts(step.settings.steps).items():
            reading, places = feed.readings[name], count * step.settings.seq_len
            text = reading.progress(count).tokens - reading.before.tokens
            padding = 1 - text / places if places else 0.0
            sources[name] = {"sequences": count, "tokens": places, "epochs": epochs[name], "padding": padding}
            if not count:
                self.remarks.append(f"'{step.name}' is too short for the weight of '{name}', and reads none of it.")
        return sources
