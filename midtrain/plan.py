"""`plan`: what a recipe will do, as far as can be known now."""

from collections.abc import Callable
from functools import partial

from data_prep.context_use import context_use
from data_prep.feed import Feed
from data_prep.mixture import Mixture
from midtrain import checks
from midtrain.console import say, show_table
from midtrain.lineage import Lineage
from midtrain.pins import mix_as_written
from midtrain.status import state_of
from midtrain.workspace import Workspace
from recipes.errors import MidtrainError
from recipes.steps import Step, TrainStep
from recipes.storage import Json
from recipes.units import short_count


class Planner:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.lineage = workspace, Lineage(workspace)
        self.remarks: list[str] = []

    def _available(self, what: Callable[[], object], consequence: str) -> bool:
        """The data, or a base on another machine, may not exist yet. That is no fault of the recipe."""
        try:
            what()
        except MidtrainError as error:
            if (remark := f"{error} {consequence}") not in self.remarks:
                self.remarks.append(remark)
            return False
        return True

    def _base_is_here(self) -> bool:
        location = self.workspace.recipe.base and self.workspace.recipe.base.path
        if not location:
            return True

        def look() -> None:
            if not self.workspace.fetch(location).exists():
                raise MidtrainError(f"base: there is no folder {location}.")

        return self._available(look, "The model is not checked.")

    def make(self) -> Json:
        has_base = bool(self.workspace.steps.by_name) and self._base_is_here()
        steps = list(self.workspace.steps.by_name.values())
        if has_base:
            for step in steps:
                checks.check_model(self.lineage, step)
            if not self.workspace.recipe.tokenizer.train and self._available(lambda: self.workspace.tokenizer, ""):
                checks.check_vocabulary(self.workspace)
        unknown = "Epochs are checked once the data is prepared."
        prepared = {
            name
            for name in self.workspace.recipe.sources
            if self._available(partial(self.workspace.shards, name), unknown)
        }
        planned = [self._step(step, prepared, has_base) for step in steps]
        checks.check_origins(self.workspace, steps)
        return {"workdir": str(self.workspace.root), "steps": planned, "remarks": self.remarks}

    def _step(self, step: Step, prepared: set[str], has_base: bool) -> Json:
        common: Json = {
            "name": step.name,
            "state": state_of(self.workspace, step),
            "from": [str(o) for o in step.origins],
        }
        if not isinstance(step, TrainStep):
            return common | {"kind": "soup"}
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
        if has_base:
            planned["optimizer_state"] = "keep" if self.lineage.keeps_moments(step) else "fresh"
            if with_data and settings.seq_len > (window := self.workspace.base.architecture.original_length):
                planned["context"] = self._context(step, window)
            planned["flops"] = planned["tokens"] * self.lineage.architecture(step.name).flops_per_token(
                settings.seq_len
            )
        return planned

    def _context(self, step: TrainStep, window: int) -> Json:
        use = context_use(Feed(self.lineage.feed_plan(step)), window)
        if use["in_long_documents"] < 0.5:
            self.remarks.append(
                f"'{step.name}' is mostly short texts joined: only {use['in_long_documents']:.0%} of its text is in "
                f"documents longer than the original {window:,} tokens."
            )
        return use

    def _trained_before(self, step: Step) -> list[TrainStep]:
        return [one for one in self.workspace.steps.needed_for([step.name]) if isinstance(one, TrainStep)]

    def _shares(self, step: TrainStep) -> Json:
        settings = step.settings
        total = settings.steps * settings.batch_sequences
        counts = Mixture({0: settings.mix}, total).counts(total)
        return {name: {"sequences": n, "tokens": n * settings.seq_len, "epochs": None} for name, n in counts.items()}

    def _sources(self, step: TrainStep) -> Json:
        plan = self.lineage.feed_plan(step)
        if plan.mixes[max(plan.mixes)] != (mix := self.lineage.recipe_mix(step)):
            self.remarks.append(
                f"'{step.name}' was started with another mix. This plan shows the recipe's, from step 1."
            )
            names = self.workspace.recipe.sources_in(step.settings)
            plan = self.lineage.plan_with(step, {0: mix}, {name: self.workspace.shards(name) for name in names})
        epochs, feed = checks.lineage_epochs(plan), Feed(plan)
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


def schedule_in_words(lr: Json) -> str:
    warmup = f"{lr['warmup_steps']} steps up to " if lr["warmup_steps"] else ""
    decay = "constant" if lr["decay"] == "constant" else f"{lr['decay']} to {lr['final']:g}"
    return f"{warmup}{lr['peak']:g}, {decay}"


def show_plan(plan: Json) -> None:
    say(f"workdir: {plan['workdir']}")
    stages, sources = [], []
    for step in plan["steps"]:
        row = [step["name"], step["state"], ", ".join(step["from"])]
        if step["kind"] == "soup":
            stages.append([*row, "soup"])
            continue
        sizes = [f"{step['steps']:,}", short_count(step["tokens"]), f"{step['seq_len']:,}"]
        flops = f"{step['flops']:.2g}" if "flops" in step else ""
        stages.append([*row, schedule_in_words(step["lr"]), step.get("optimizer_state", ""), *sizes, flops])
        for name, read in step["sources"].items():
            share = f"{read['tokens'] / step['tokens']:.1%}"
            known = [f"{read['epochs']:.3g}", f"{read['padding']:.1%}"] if read["epochs"] is not None else ["?", "?"]
            sources.append([step["name"], name, share, short_count(read["tokens"]), *known])
    show_table(
        "Stages", ["stage", "state", "from", "learning rate", "Adam", "steps", "tokens", "length", "FLOP"], stages, 5
    )
    show_table(
        "Data (epochs count the stages before too)",
        ["stage", "source", "share", "tokens", "epochs", "padding"],
        sources,
        2,
    )
    for step in (step for step in plan["steps"] if "context" in step):
        share, window = step["context"]["beyond_window"], step["context"]["window"]
        say(f"{step['name']}: {share:.1%} of its tokens have over {window:,} tokens of their own document before them.")
    for remark in plan["remarks"]:
        say(f"Note: {remark}")
