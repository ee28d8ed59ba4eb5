"""The checks of a training run that come before any work."""

import importlib.util
from collections.abc import Iterator

from data_prep.build.integrity import known_damage
from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from megatron_ext.config.experts import check_expert_runtime, router_losses
from megatron_ext.config.runtime_checks import check_runtime
from megatron_ext.config.sizes import SLIDING_ATTENTION
from midtrain.workdir.lineage import Lineage
from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.runs import TrainRun
from recipes.schema.experiments import VerdictDesign


def check_settings(lineage: Lineage, run: TrainRun) -> None:
    """Refuses settings that do not fit the model that the run starts from."""
    architecture = lineage.architecture(run.name)
    settings = run.settings
    with error_context(f"stages.{run.stage}"):
        architecture.check_layout(settings.parallel, settings.seq_len)
        check_expert_runtime(architecture, settings)
        check_runtime(architecture, settings)
        router_losses(architecture, settings.router)
        if settings.seq_len > architecture.max_length:
            raise MidtrainError(
                f"seq_len {settings.seq_len:,} is past the model's {architecture.max_length:,} positions. Extend them, "
                "as with rope: {type: yarn, factor: ...}, or say rope: {type: default} to train on unscaled positions."
            )
        if run.probe and settings.optimizer.state != "fresh":
            raise MidtrainError("a probe starts from an export, so optimizer.state must be 'fresh'.")
        if settings.optimizer.state == "keep" and not lineage.has_optimizer_state(run.parent.name):
            message = (
                f"optimizer.state is 'keep', and '{run.parent}' has no Adam moments. Set it to 'fresh' and state "
                "lr.warmup, or start from a checkpoint that has them."
            )
            if lineage.workspace.base_named(lineage.base_of(run.name)).kind == "megatron":
                message += " Megatron-LM saves them readably with --dist-ckpt-optim-fully-reshardable."
            raise MidtrainError(message)
        if not lineage.keeps_optimizer_state(run) and settings.lr.warmup is None:
            raise MidtrainError("lr.warmup must be stated, because Adam's moments start fresh. Write 0 for none.")
        if settings.wandb and not importlib.util.find_spec("wandb"):
            raise MidtrainError("wandb is not installed. Install midtrain's wandb extra, or take the key out.")


def notes_on_settings(lineage: Lineage, run: TrainRun) -> Iterator[str]:
    """Notes on settings that are allowed, but more often a slip than meant."""
    recipe = lineage.recipe
    settings = run.settings
    if settings.steps == 1 and settings.lr.peak and not settings.schedule.at(1):
        yield f"'{run.stage}' has one step, at which its rate has decayed to zero, so it changes nothing."
    experiment = lineage.workspace.runs.experiments.get(run.stage)
    if experiment and isinstance(experiment.settings.design, VerdictDesign):
        if any(len(arms[0]) == 1 for arms in experiment.runs.values()):
            yield f"'{run.stage}' has one seed, so its noise will be unknown and every verdict unclear. Give it three."
        if not any(capability.guard for capability in recipe.evals.values()):
            yield f"Nothing under evals has a guard, so '{run.stage}' will not look at forgetting."
    if not run.probe:
        for name in recipe.sources_in(settings):
            if name in recipe.probe_sources:
                yield f"'{run.stage}' trains on '{name}', which is a probe's data. The probe will favour it."
    rope = settings.rope
    if rope and rope.factor and rope.type != "llama3":
        original_length = rope.original_length or lineage.architecture(run.parent.name).original_length
        if original_length * rope.factor < settings.seq_len:
            yield (
                f"'{run.stage}' trains on {settings.seq_len:,} positions, and rope.factor {rope.factor:g} covers "
                f"{original_length * rope.factor:,.0f}. It counts from the unscaled length, {original_length:,}."
            )
    architecture = lineage.architecture(run.name)
    window = architecture.sliding_window
    if rope and window and window < settings.seq_len and set(architecture.layer_types) == {SLIDING_ATTENTION}:
        yield (
            f"'{run.stage}' trains on {settings.seq_len:,} positions, and every layer attends to only {window:,} "
            "tokens. `rope` leaves that window as it is. To attend further, start from a copy of the model whose "
            "config has a null sliding_window."
        )


def checked_epochs(lineage: Lineage, run: TrainRun, config: DataLoaderConfig) -> dict[str, float]:
    """The epochs of each source that the run and its ancestors will have read. Refuses more than `max_epochs`."""
    loader = DataLoader(config)
    epochs = {name: loader.samplers[name].epochs_read(count) for name, count in loader.counts(run.last_step).items()}
    sources = lineage.recipe.sources
    problems = [
        f"stages.{run.stage}: it reads {count:.4g} epochs of '{name}', counting any earlier stages, and "
        f"sources.{name}.max_epochs is {sources[name].max_epochs:g}. Raise that, lower the weight, or "
        f"{'raise its max_tokens' if sources[name].max_tokens else 'add data'}."
        for name, count in epochs.items()
        if name in sources and count > sources[name].max_epochs
    ]
    if problems:
        raise MidtrainError("\n".join(problems))
    return epochs


def check_shards(lineage: Lineage, run: TrainRun) -> None:
    """Refuses to go on with a damaged earlier build of a source. A damaged current build is simply made again."""
    for name, folder in lineage.loader_config(run).shards.items():
        is_current = name in lineage.recipe.sources and folder == lineage.workspace.shards(name)
        if not is_current and (damage := known_damage(folder)):
            raise MidtrainError(
                f"'{run.name}' reads an earlier build of '{name}', which is damaged: {damage} Restore it and delete "
                f"any damage.json beside it, or use --restart {run.stage}."
            )
