"""`Trainer`: the model inside Megatron's DDP wrapper and distributed optimizer."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey
from torch import Tensor

from data_prep.loader.batch import PackedBatch
from megatron_ext.checkpoint.formats.megatron_names import MOMENT_KINDS, STATE_KINDS, StateKind
from megatron_ext.checkpoint.reader import CheckpointReader
from megatron_ext.config.architecture import Architecture
from megatron_ext.config.sizes import RouterLosses
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.loss import TokenScores
from megatron_ext.model.parallel import ParallelState, current_device
from megatron_ext.model.runtime_fields import ddp_fields
from megatron_ext.model.sharding import ParamShard, param_shards
from megatron_ext.ops.adam import GroupStepAdamW
from megatron_ext.training.routers import Routers
from recipes.schema.training import OptimizerSettings, RuntimeConfig

NO_DECAY_PATTERNS = {
    "embedding": ("*word_embeddings.weight",),
    "head": ("*output_layer.weight",),
    "norms": ("*norm.weight", "*norm.bias"),
    # Gated DeltaNet's `A_log` is the bias of a head's decay rate, in log space.
    "biases": ("*.bias", "*.dt_bias", "*.A_log"),
}
"""The parameter names that each value of `optimizer.no_decay` stands for."""


@dataclass(frozen=True)
class OptimizerShard:
    """The elements `[start, end)` of one flattened local parameter, which this data-parallel rank updates."""

    param_shard: ParamShard
    start: int
    end: int
    state: dict[StateKind, Tensor]
    """The optimizer's own tensors, each [end - start] in fp32: the main parameter and Adam's two moments."""

    @property
    def main_grad(self) -> Tensor:
        """A view of these elements' fp32 gradient, in DDP's buffer."""
        return vars(self.param_shard.parameter)["main_grad"].view(-1)[self.start : self.end]


def no_decay_patterns(config: OptimizerSettings, tied_embeddings: bool) -> tuple[str, ...]:
    """Returns the name patterns of the parameters without weight decay. A tied matrix is exempt under either name."""
    exempt = set(config.no_decay)
    if tied_embeddings and exempt & {"embedding", "head"}:
        exempt |= {"embedding", "head"}
    return tuple(pattern for name in sorted(exempt) for pattern in NO_DECAY_PATTERNS[name])


def create_optimizer_state(optimizer: DistributedOptimizer, shard: ParamShard) -> OptimizerShard:
    """Creates zero moments now, where Adam would at its first step, so that a checkpoint can be read into them."""
    adam = optimizer.optimizer
    group_index, param_index = optimizer.model_param_group_index_map[shard.parameter]
    main_param = adam.param_groups[group_index]["params"][param_index]
    moments = {kind: torch.zeros_like(main_param) for kind in MOMENT_KINDS}
    adam.state[main_param] = dict(moments)
    param_range = optimizer._get_model_param_range_map(shard.parameter)["param"]
    return OptimizerShard(shard, param_range.start, param_range.end, {"param": main_param.detach(), **moments})


class Trainer:
    """This rank's model and optimizer state, and the two halves of a step: `compute_grads` and `optimizer_step`.

    Megatron shards the state and runs the update. The gradient norm, clipping and the learning rate are done here.
    Without `router_losses`, a mixture of experts gets the gradient of the language model's loss alone.
    """

    def __init__(
        self,
        architecture: Architecture,
        runtime: RuntimeConfig,
        config: OptimizerSettings,
        parallel: ParallelState,
        router_losses: RouterLosses | None = None,
    ) -> None:
        self.config = config
        self.parallel = parallel
        self.model = PackedGPTModel(architecture, runtime, parallel)
        self.routers = Routers(self.model, router_losses) if router_losses else None
        # This sets attributes of the parameters that DDP and the optimizer read, so it comes first.
        local_shards = param_shards(self.model)
        transformer_config = self.model.config
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            **ddp_fields(runtime, has_peers=parallel.dp_size * parallel.cp_size > 1),
        )
        # As in Megatron-LM, only a rank's first chunk is cut into buckets: the others' collectives are hidden anyway.
        self.ddp_chunks = [
            DistributedDataParallel(transformer_config, ddp_config, chunk, disable_bucketing=index > 0)
            for index, chunk in enumerate(self.model.chunks)
        ]
        if ddp_config.align_param_gather:
            transformer_config.param_sync_func = [chunk.start_param_sync for chunk in self.ddp_chunks]
        if ddp_config.overlap_grad_reduce:
            no_sync = [chunk.no_sync for chunk in self.ddp_chunks]
            transformer_config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        optimizer_config = OptimizerConfig(
            lr=0.0,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            bf16=transformer_config.bf16,
            params_dtype=transformer_config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=ddp_config.overlap_param_gather,
        )
        # Any override replaces Megatron's default, which exempts the norms and decays the embedding.
        overrides = {ParamKey(name=no_decay_patterns(config, architecture.tied_embeddings)): {"wd_mult": 0.0}}
        chain = get_megatron_optimizer(optimizer_config, self.ddp_chunks, overrides)
        self.optimizers = [optimizer for optimizer in chain.chained_optimizers if not optimizer.is_stub_optimizer]
        """Megatron's distributed optimizers. Experts have their own, since other ranks share their state."""
        self.optimizer_shards = [
            create_optimizer_state(optimizer, shard)
            for shard in local_shards
            for optimizer in self.optimizers
            if shard.parameter in optimizer.model_param_group_index_map
        ]
        self.adam_step = 0
        """How many updates Adam has made, over all stages that kept its moments."""

    @property
    def adams(self) -> list[GroupStepAdamW]:
        """The Adam inside each of Megatron's distributed optimizers."""
        return [optimizer.optimizer for optimizer in self.optimizers]

    @torch.no_grad()
    def load(self, reader: CheckpointReader, load_optimizer_state: bool) -> None:
        """Loads a checkpoint. Each rank reads only the elements that it updates, straight into its main parameters."""
        kinds: tuple[StateKind, ...] = STATE_KINDS if load_optimizer_state else ("param",)
        for shard in self.optimizer_shards:
            for kind in kinds:
                shard.state[kind].copy_(shard.param_shard.read(reader, kind, shard.start, shard.end))
        self.adam_step = (reader.adam_step or 0) if load_optimizer_state else 0
        self.copy_main_params_to_model()

    def copy_main_params_to_model(self) -> None:
        """Sets the model's parameters from the fp32 main parameters of all data-parallel ranks."""
        for optimizer in self.optimizers:
            optimizer._copy_main_params_to_model_params()
        self.gather_params()

    def gather_params(self) -> None:
        """Brings in the other data-parallel ranks' updates now, and not during the next forward pass."""
        for chunk in self.ddp_chunks:
            chunk.start_param_sync(force_sync=True)

    def compute_grads(
        self, micro_batches: Sequence[PackedBatch], z_loss_coeff: float
    ) -> tuple[list[TokenScores], Tensor]:
        """Leaves the gradient of the global batch's mean loss in `main_grad`. Returns the scores and its norm."""
        for chunk in self.ddp_chunks:
            chunk.zero_grad_buffer()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        with self.routers.step(micro_batches) if self.routers else nullcontext():
            scores = self.model.forward_backward(micro_batches, z_loss_coeff, self.ddp_chunks)
        for optimizer in self.optimizers:
            optimizer.prepare_grads()
        # Megatron's own gradient norm makes the host wait for the device.
        local_norm = torch.nn.utils.get_total_norm(self.unique_grads(), foreach=True).to(current_device())
        return scores, self.parallel.all_reduce(local_norm.square()).sqrt()

    def unique_grads(self) -> list[Tensor]:
        """Returns this rank's flat gradient shards. Over all ranks, they hold each element of the gradient once."""
        return [shard.main_grad for shard in self.optimizer_shards if not shard.param_shard.is_replica]

    def optimizer_step(self, lr: float, grad_norm: Tensor, skip: Tensor) -> None:
        """Clips the gradient and updates the parameters, unless `skip`. Both tensors are scalars on the device.

        The learning rate and weight decay are set at every step, so that neither can come from a checkpoint.
        """
        for group in (group for adam in self.adams for group in adam.param_groups):
            group.update(lr=lr, weight_decay=self.config.weight_decay * group["wd_mult"], step=self.adam_step)
        clip_divisor = ((grad_norm + 1e-6) / (self.config.clip or math.inf)).clamp(min=1)
        for adam in self.adams:
            adam.grad_divisor = clip_divisor
            adam.skip = skip.float()
        for optimizer in self.optimizers:
            optimizer.step_with_ready_grads()
