"""`train.megatron`: those of Megatron's own settings that a recipe may give. None changes a result beyond rounding."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from recipes.schema.base import ConfigModel
from recipes.schema.megatron_refusals import why_refused


class MegatronSettings(ConfigModel):
    """Fields of Megatron's transformer, DDP and optimizer configs, under their own names."""

    DDP_KEYS: ClassVar[frozenset[str]] = frozenset(
        {
            "overlap_grad_reduce",
            "overlap_param_gather",
            "align_param_gather",
            "bucket_size",
            "pad_buckets_for_high_nccl_busbw",
        }
    )
    """The keys of `DistributedDataParallelConfig`. All others are `TransformerConfig`'s."""

    recompute_method: Literal["uniform", "block"] | None = None
    """With `recompute: true`: `uniform` keeps one input for every `recompute_num_layers` layers, and `block` recomputes
    only that many layers of each pipeline stage. Default: `uniform`."""
    recompute_num_layers: PositiveInt | None = None
    """The number of layers that `recompute_method` goes by. Default: 1."""
    distribute_saved_activations: bool | None = None
    """With `recompute: true` and without sequence parallelism, each tensor-parallel rank keeps only its share of a
    layer's input. Default: `false`."""
    deallocate_pipeline_outputs: bool | None = None
    """Frees a pipeline stage's output once it is sent. Default: `false`."""
    batch_p2p_comm: bool | None = None
    """Whether a pipeline stage's sends and receives go in one batch. Default: `true`, and never with virtual stages."""
    batch_p2p_sync: bool | None = None
    """Whether the host waits for the device after each such batch. Default: `true`."""
    microbatch_group_size_per_vp_stage: PositiveInt | None = None
    """How many micro-batches pass a virtual stage before the rank turns to its next. Default: `parallel.pipeline`."""
    overlap_p2p_comm: bool | None = None
    """Whether sends and receives between virtual stages overlap with computation. Default: `true`."""
    overlap_p2p_comm_warmup_flush: bool | None = None
    """Whether they also do while the pipeline fills and drains. Default: `false`."""
    tp_comm_overlap: bool | None = None
    """Overlaps the layers' tensor-parallel communication with their matrix products. It needs sequence parallelism
    and `backend: transformer_engine`, and has not been run. Default: `false`."""
    tp_comm_overlap_ag: bool | None = None
    """Whether `tp_comm_overlap` covers the all-gathers. Default: `true`."""
    tp_comm_overlap_rs: bool | None = None
    """Whether `tp_comm_overlap` covers the reduce-scatters. Default: `true`."""
    tp_comm_bootstrap_backend: Literal["nccl", "gloo", "mpi"] | None = None
    """The back end over which `tp_comm_overlap` sets up its buffers. Default: `nccl`."""
    overlap_grad_reduce: bool | None = None
    """Whether the reduction of gradients overlaps with the backward pass. Default: `true`."""
    overlap_param_gather: bool | None = None
    """Whether the gathering of updated parameters overlaps with the next forward pass. Default: as
    `overlap_grad_reduce`."""
    align_param_gather: bool | None = None
    """With virtual stages, all pipeline ranks start to gather a stage's parameters at once. Default: `false`."""
    bucket_size: PositiveInt | None = None
    """The parameters in one bucket of the overlapped collectives. Default: 40 million, or a million for each
    data-parallel rank if that is more."""
    pad_buckets_for_high_nccl_busbw: bool | None = None
    """Pads each bucket to a multiple of 65,536 parameters, for many data-parallel ranks. Default: `false`."""

    @classmethod
    def check_keys(cls, given: dict[str, Any]) -> None:
        for key in given:
            if key not in cls.model_fields and (reason := why_refused(str(key))):
                raise ValueError(f"'{key}' is not passed to Megatron. {reason}")
        super().check_keys(given)

    def given(self) -> dict[str, Any]:
        """Returns the settings that the recipe states."""
        return self.model_dump(exclude_none=True)

    def transformer_fields(self) -> dict[str, Any]:
        return {key: value for key, value in self.given().items() if key not in self.DDP_KEYS}

    def ddp_fields(self) -> dict[str, Any]:
        return {key: value for key, value in self.given().items() if key in self.DDP_KEYS}
