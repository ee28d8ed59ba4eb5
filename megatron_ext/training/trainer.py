"""A model with Megatron's distributed optimizer: its state, and one update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey
from torch import Tensor

from data_prep.loader.batch import PackedBatch
from megatron_ext.checkpoint.formats.megatron_names import KINDS, Kind
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.config.architecture import Architecture
from megatron_ext.model.gpt import Model
from megatron_ext.model.loss import Scores
from megatron_ext.model.parallel import ParallelState, device
from megatron_ext.model.sharding import ParamShard, placements
from megatron_ext.ops.adam import GroupStepAdamW
from recipes.schema.training import OptimizerSettings, RuntimeConfig

NAME_PATTERNS = {"embedding": "*word_embeddings.weight", "head": "*output_layer.weight", "norms": "*norm.weight"}


@dataclass(frozen=True)
class OptimizerShard:
    """The elements of one parameter that this rank updates, with their fp32 master and moments."""

    placement: ParamShard
    start: int
    end: int
    state: dict[Kind, Tensor]

    @property
    def gradient(self) -> Tensor:
        return vars(self.placement.parameter)["main_grad"].view(-1)[self.start : self.end]


def spared_from_decay(settings: OptimizerSettings, tied: bool) -> tuple[str, ...]:
    spared = set(settings.no_decay)
    if tied and spared & {"embedding", "head"}:
        spared |= {"embedding", "head"}
    return tuple(NAME_PATTERNS[name] for name in sorted(spared))


class Trainer:
    def __init__(
        self, architecture: Architecture, execution: RuntimeConfig, settings: OptimizerSettings, world: ParallelState
    ) -> None:
        self.settings, self.world = settings, world
        self.model = Model(architecture, execution, world)
        placed, config = placements(self.model), self.model.config
        overlap = world.dp_size * world.cp_size > 1
        sharing = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
        )
        self.wrapped = DistributedDataParallel(config, sharing, self.model)
        config.no_sync_func = self.wrapped.no_sync if overlap else None
        optimizer_config = OptimizerConfig(
            lr=0.0,
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            adam_eps=settings.eps,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=overlap,
        )
        # Any override replaces Megatron's default, which spares the norms and decays the embedding.
        overrides = {ParamKey(name=spared_from_decay(settings, architecture.tied)): {"wd_mult": 0.0}}
        (self.optimizer,) = get_megatron_optimizer(optimizer_config, [self.wrapped], overrides).chained_optimizers
        self.groups = self.optimizer.optimizer.param_groups
        self.slices = [
            self._slice(one) for one in placed if one.parameter in self.optimizer.model_param_group_index_map
        ]
        self.adam_step = 0

    def _slice(self, placement: ParamShard) -> OptimizerShard:
        group, order = self.optimizer.model_param_group_index_map[placement.parameter]
        master = self.groups[group]["params"][order]
        moments: dict[Kind, Tensor] = {kind: torch.zeros_like(master) for kind in KINDS[1:]}
        self.optimizer.optimizer.state[master] = dict(moments)
        span = self.optimizer._get_model_param_range_map(placement.parameter)["param"]
        return OptimizerShard(placement, span.start, span.end, {"param": master.detach(), **moments})

    @torch.no_grad()
    def load(self, weights: CheckpointReader, with_moments: bool) -> None:
        """Each rank reads only what it updates, straight into the masters. The model's weights follow from those."""
        for one in self.slices:
            for kind in KINDS if with_moments else KINDS[:1]:
                one.state[kind].copy_(one.placement.read(weights, kind, one.start, one.end))
        self.adam_step = (weights.adam_step or 0) if with_moments else 0
        self.follow_masters()

    def follow_masters(self) -> None:
        self.optimizer._copy_main_params_to_model_params()
        self.wrapped.start_param_sync(force_sync=True)

    def gradients(self, rows: Sequence[PackedBatch], z_loss_coeff: float) -> tuple[list[Scores], Tensor]:
        """Leaves the mean loss's gradient. Returns the scores, and the gradient's norm."""
        self.wrapped.zero_grad_buffer()
        self.optimizer.zero_grad()
        scores = self.model.run(rows, z_loss_coeff, self.wrapped)
        self.optimizer.prepare_grads()
        # Megatron's own norm makes the host wait for it.
        norm = torch.nn.utils.get_total_norm(self.own_gradients(), foreach=True).to(device())
        return scores, self.world.sum(norm.square()).sqrt()

    def own_gradients(self) -> list[Tensor]:
        """Over all ranks, these hold each element of the gradient once."""
        return [one.gradient for one in self.slices if not one.placement.is_copy]

    def update(self, learning_rate: float, grad_norm: Tensor, skip: Tensor) -> None:
        """Clips and steps, unless `skip`. Rates are set at every step, so that none can come from a checkpoint."""
        for group in self.groups:
            decay = self.settings.weight_decay * group["wd_mult"]
            group.update(lr=learning_rate, weight_decay=decay, step=self.adam_step)
        divisor = ((grad_norm + 1e-6) / (self.settings.clip or math.inf)).clamp(min=1)
        if isinstance(adam := self.optimizer.optimizer, GroupStepAdamW):
            adam.divisor, adam.skip = divisor, skip.float()
        elif skip:
            return
        else:
            torch._foreach_div_([one.gradient for one in self.slices], divisor)
        self.optimizer.step_with_ready_grads()
