"""Refusing, before any work, what cannot run."""

import importlib.util
from collections.abc import Iterator, Sequence

from data_prep.build.integrity import known_damage
from data_prep.loader.data_loader import DataLoader, DataLoaderConfig
from data_prep.tokenization.tokenizer import Tokenizer, TokenizerFile, find_tokenizer
from megatron_ext.checkpoint.record import find_missing
from megatron_ext.checkpoint.stage_folder import saved_steps
from midtrain.workdir.changes import is_finished
from midtrain.workdir.lineage import Lineage
from midtrain.workdir.workspace import Workspace
from midtrain_common.errors import MidtrainError, error_context
from recipes.expand.run_graph import starts_from_export
from recipes.expand.runs import BASE, Run, TrainRun
from recipes.schema.training import RuntimeConfig


def check_model(lineage: Lineage, step: Run) -> None:
    architecture = lineage.architecture(step.name)
    if not isinstance(step, TrainRun):
        return
    settings = step.settings
    with error_context(f"stages.{step.stage}"):
        architecture.check_layout(settings.parallel, settings.seq_len)
        if settings.seq_len > architecture.max_length:
            raise MidtrainError(
                f"seq_len {settings.seq_len:,} is past the model's {architecture.max_length:,} positions. Extend them, "
                "as with rope: {type: yarn, factor: ...}, or say rope: {type: default} to train on unscaled positions."
            )
        if step.sft and settings.optimizer.state != "fresh":
            raise MidtrainError("an SFT probe starts from an export, so optimizer.state must be 'fresh'.")
        if settings.optimizer.state == "keep" and not lineage.has_moments(step.parent.name):
            hint = " Megatron-LM saves them readably with --dist-ckpt-optim-fully-reshardable."
            raise MidtrainError(
                f"optimizer.state is 'keep', and '{step.parent}' has no Adam moments. Set it to 'fresh' and state "
                "lr.warmup, or start from a checkpoint that has them."
                + (hint if lineage.workspace.base.kind == "megatron" else "")
            )
        if not lineage.keeps_moments(step) and settings.lr.warmup is None:
            raise MidtrainError("lr.warmup must be stated, because Adam's moments start fresh. Write 0 for none.")
        if settings.wandb and not importlib.util.find_spec("wandb"):
            raise MidtrainError("wandb is not installed. Install midtrain's wandb extra, or take the key out.")


def check_vocabulary(workspace: Workspace) -> None:
    tokenizer = workspace.tokenizer
    for name in workspace.steps.bases:
        base = workspace.base_named(name)
        if tokenizer.size > (rows := base.architecture.vocab):
            which = "the base" if name == BASE else f"'{name}'"
            raise MidtrainError(
                f"tokenizer: it has {tokenizer.size:,} ids, and {which} has only {rows:,} embedding rows."
            )
        own = find_tokenizer(base.tokenizer_folder) if name != BASE and base.kind != "random" else None
        if own and not tokenizer.agrees_with(Tokenizer(TokenizerFile(own, model_eod=0))):
            raise MidtrainError(f"bases.{name}: its tokenizer is not the recipe's, so it needs a recipe of its own.")


def check_ranks(key: str, execution: RuntimeConfig, ranks: int, sequences: int | None = None) -> None:
    copies, spare = divmod(ranks, execution.parallel.ranks)
    if spare or not copies:
        raise MidtrainError(
            f"{key}: parallel (tensor x pipeline x context) needs a multiple of {execution.parallel.ranks} ranks, "
            f"and there are {ranks}. Change the ranks (--procs, or slurm.nodes) or the layout."
        )
    if sequences and sequences % (copies * execution.micro_batch):
        raise MidtrainError(
            f"{key}: a batch of {sequences} sequences does not divide among {copies} data-parallel ranks with "
            f"micro_batch {execution.micro_batch}. Change the ranks, micro_batch or batch_tokens."
        )


def lineage_epochs(plan: DataLoaderConfig) -> dict[str, float]:
    feed = DataLoader(plan)
    return {
        name: read.tokens / feed.readings[name].corpus.tokens
        for name, read in feed.progress(plan.settings.steps).items()
    }


def check_epochs(lineage: Lineage, step: TrainRun, epochs: dict[str, float]) -> None:
    sources = lineage.recipe.sources
    over = [
        f"stages.{step.stage}: it reads {count:.4g} epochs of '{name}', counting any earlier stages, and "
        f"sources.{name}.max_epochs is {sources[name].max_epochs:g}. Raise that, lower the weight, or add data."
        for name, count in epochs.items()
        if name in sources and count > sources[name].max_epochs
    ]
    if over:
        raise MidtrainError("\n".join(over))


def export_damage(workspace: Workspace, step: Run) -> str | None:
    folder = workspace.stage_folder(step.name) / "hf"
    if is_finished(workspace, step) and (missing := find_missing(folder)):
        return f"{missing} Delete {folder}, and run again to redo it."
    return None


def check_export(workspace: Workspace, step: Run) -> None:
    if damage := export_damage(workspace, step):
        raise MidtrainError(damage)


def check_shards(lineage: Lineage, step: TrainRun) -> None:
    """A source's current build is made again when it is damaged. An earlier one that a stage began on cannot be."""
    for name, folder in lineage.feed_plan(step).shards.items():
        is_current = name in lineage.recipe.sources and folder == lineage.workspace.shards(name)
        if not is_current and (damage := known_damage(folder)):
            raise MidtrainError(
                f"'{step.name}' reads an earlier build of '{name}', which is damaged: {damage} Restore it and delete "
                f"any damage.json beside it, or use --restart {step.stage}."
            )


def remarks_on(lineage: Lineage, step: Run) -> Iterator[str]:
    """What is allowed, and more often a slip than meant."""
    if not isinstance(step, TrainRun):
        return
    settings = step.settings
    if settings.steps == 1 and settings.lr.peak and not settings.schedule.at(1):
        yield f"'{step.stage}' has one step, at which its rate has decayed to zero, so it changes nothing."
    if (experiment := lineage.workspace.steps.experiments.get(step.stage)) and not getattr(
        experiment.settings, "fit_mix", None
    ):
        if any(len(arms[0]) == 1 for arms in experiment.runs.values()):
            yield f"'{step.stage}' has one seed, so its noise will be unknown and every verdict unclear. Give it three."
        if not any(capability.guard for capability in lineage.recipe.evals.values()):
            yield f"Nothing under evals has a guard, so '{step.stage}' will not look at forgetting."
    for name in () if step.sft else lineage.recipe.sources_in(settings):
        if name in lineage.recipe.sft_sources:
            yield f"'{step.stage}' trains on '{name}', which is an SFT probe's data. The probe will favour it."
    if settings.rope and settings.rope.factor and settings.rope.type != "llama3":
        original = settings.rope.original_length or lineage.architecture(step.parent.name).original_length
        if original * settings.rope.factor < settings.seq_len:
            yield (
                f"'{step.stage}' trains on {settings.seq_len:,} positions, and rope.factor {settings.rope.factor:g} "
                f"covers {original * settings.rope.factor:,.0f}. It counts from the unscaled length, {original:,}."
            )


def check_origins(workspace: Workspace, steps: Sequence[Run]) -> None:
    """A checkpoint that is asked for late may be gone."""
    for step in steps:
        folder = workspace.stage_folder(step.name)
        for origin in () if is_finished(workspace, step) or saved_steps(folder) else step.origins:
            if origin.name in workspace.steps.bases or starts_from_export(step):
                continue
            parent, saved = workspace.steps.by_name[origin.name], saved_steps(workspace.stage_folder(origin.name))
            wanted = origin.step or parent.last_step
            if wanted not in saved and (is_finished(workspace, parent) or max(saved, default=0) > wanted):
                raise MidtrainError(
                    f"stages.{step.stage} needs step {wanted} of '{origin.name}', which has passed it and keeps steps "
                    f"{saved}. Start from one of those, or use --restart {origin.name}."
                )
