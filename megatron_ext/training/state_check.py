"""Checks of a trainer's state: that an optimizer step is AdamW's, and that a checkpoint reads back as it was saved.

All ranks call each check together, and all get the same answer.
"""

import math
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from megatron_ext.checkpoint.formats.megatron_names import STATE_KINDS, StateKind
from megatron_ext.checkpoint.identify import open_checkpoint
from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.checkpoint.stage_folder import checkpoint_path
from megatron_ext.model.checksums import find_damage_together
from megatron_ext.model.parallel import current_device
from megatron_ext.training.checkpointer import CheckpointWriter
from megatron_ext.training.trainer import Trainer
from recipes.schema.training import OptimizerSettings

CHECKED_OPTIMIZER = OptimizerSettings(clip=0.01, no_decay=())
"""The settings of a trainer for `update_fault`: every gradient is clipped, and every parameter decays."""
LEARNING_RATE = 0.1
EARLIER_STEPS = 3
UPDATE_TOLERANCE = 1e-3
"""The allowed relative error of a step's change to the parameters, and to each moment."""


def state_digests(trainer: Trainer) -> dict[str, str]:
    """Returns a checksum of each piece of state that this rank saves, by a name for messages."""
    digests = {"Adam's step count": str(trainer.adam_step)}
    for shard in trainer.optimizer_shards:
        if not shard.param_shard.is_replica:
            mapping = shard.param_shard.mapping
            layer = "" if mapping.layer is None else f" in layer {mapping.layer}"
            for kind, flat in shard.state.items():
                digests[f"{kind} of {mapping.key}{layer}"] = xxhash.xxh3_64_hexdigest(flat.cpu().numpy().data)
    return digests


def changed_state(trainer: Trainer, earlier_digests: dict[str, str]) -> list[str]:
    """Returns the names of the pieces of state, on any rank, that no longer have their earlier bits."""
    changed = [name for name, digest in state_digests(trainer).items() if digest != earlier_digests[name]]
    return [name for names in trainer.parallel.all_gather_object(changed) for name in names]


def plain_adamw(state: dict[StateKind, Tensor], grad: Tensor, step: int) -> dict[StateKind, Tensor]:
    """Returns the state after update number `step`, by AdamW's formulas."""
    beta1, beta2 = CHECKED_OPTIMIZER.betas
    exp_avg = beta1 * state["exp_avg"] + (1 - beta1) * grad
    exp_avg_sq = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad.square()
    direction = exp_avg / (1 - beta1**step) / ((exp_avg_sq / (1 - beta2**step)).sqrt() + CHECKED_OPTIMIZER.eps)
    param = state["param"] - LEARNING_RATE * (direction + CHECKED_OPTIMIZER.weight_decay * state["param"])
    return {"param": param, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


@torch.no_grad()
def update_fault(trainer: Trainer, grad_norm: Tensor) -> str | None:
    """Takes a skipped step and a real one on the trainer's gradient, and says what was wrong with them, if anything."""
    shards = trainer.optimizer_shards
    grads = [shard.main_grad.double() * (CHECKED_OPTIMIZER.clip / grad_norm).clamp(max=1) for shard in shards]
    # From zero moments, the update would be the gradient's sign whatever its size. Padding rows must stay zero.
    for shard, grad in zip(shards, grads, strict=True):
        shard.state["exp_avg"].copy_(2 * grad)
        shard.state["exp_avg_sq"].copy_(3 * grad.square())
    trainer.adam_step = EARLIER_STEPS
    states = [{kind: flat.double() for kind, flat in shard.state.items()} for shard in shards]

    digests = state_digests(trainer)
    trainer.optimizer_step(LEARNING_RATE, grad_norm, skip=torch.tensor(True, device=current_device()))
    if changed := changed_state(trainer, digests):
        return f"a skipped step changed the {changed[0]}."

    trainer.optimizer_step(LEARNING_RATE, grad_norm, skip=torch.tensor(False, device=current_device()))
    trainer.adam_step += 1
    trainer.gather_params()
    squared_norms = torch.zeros(len(STATE_KINDS), 2, dtype=torch.float64, device=current_device())
    has_stale_weights = False
    for shard, before, grad in zip(shards, states, grads, strict=True):
        expected = plain_adamw(before, grad, trainer.adam_step)
        for sums, kind in zip(squared_norms, STATE_KINDS, strict=True):
            sums += (torch.stack([shard.state[kind], before[kind]]) - expected[kind]).square().sum(1)
        weights = shard.param_shard.parameter.view(-1)[shard.start : shard.end]
        has_stale_weights |= not torch.equal(weights, shard.state["param"].to(weights.dtype))
    errors, changes = trainer.parallel.all_reduce(squared_norms).sqrt().T
    for kind, error in zip(STATE_KINDS, (errors / changes).tolist(), strict=True):
        if not error <= UPDATE_TOLERANCE:
            return f"the change of {kind} is off by {error:.2g} of its size, and {UPDATE_TOLERANCE} is allowed."
    if trainer.parallel.on_any_rank(has_stale_weights)[0]:
        return "the model's weights are not the updated main parameters."
    return None


def reload_fault(trainer: Trainer, path: Path, saved_digests: dict[str, str]) -> str | None:
    """Loads a checkpoint into the trainer that saved it, and says how it differs from what was saved, if it does."""
    # A second trainer might not fit beside this one. So this one is wiped, and whatever is not loaded shows.
    for shard in trainer.optimizer_shards:
        for flat in shard.state.values():
            flat.fill_(math.nan)
    trainer.adam_step = 0
    trainer.copy_main_params_to_model()
    if damage := find_damage_together(path, trainer.parallel):
        return f"the checkpoint does not read back as it was written: {damage}"
    trainer.load(open_reader(open_checkpoint(path)), load_optimizer_state=True)
    if changed := changed_state(trainer, saved_digests):
        return f"{len(changed)} tensors differ from those that were saved, such as {changed[0]}."
    return None


def save_fault(trainer: Trainer, scratch: Path | None) -> str | None:
    """Saves into the folder `scratch`, reads that back and deletes it. Says what was wrong, if anything.

    With None it takes a temporary folder, which only ranks on one machine share.
    """
    is_first = trainer.parallel.rank == 0
    folder = scratch or Path(trainer.parallel.all_gather_object(tempfile.mkdtemp() if is_first else "")[0])
    try:
        digests = state_digests(trainer)
        writer = CheckpointWriter(trainer, folder)
        writer.begin(trainer.adam_step, {})
        writer.finish()
        fault = reload_fault(trainer, checkpoint_path(folder, trainer.adam_step), digests)
        dist.barrier()
        return fault
    finally:
        if is_first:
            shutil.rmtree(folder, ignore_errors=True)
