"""Refusing those of `recompute` and `megatron` that would have no effect on a model in its layout."""

from collections.abc import Iterator

from megatron_ext.config.architecture import Architecture
from midtrain_common.errors import MidtrainError
from recipes.schema.training import RuntimeConfig


def check_recompute(architecture: Architecture, runtime: RuntimeConfig) -> None:
    """Refuses to recompute a module that none of the model's layers has."""
    names = {name for layer in range(architecture.num_layers) for name in architecture.layer_shapes(layer)}
    has_experts = architecture.experts is not None
    absences = {
        "layernorm": "input_layernorm.weight" not in names and "norms before attention and the MLP",
        "mlp": has_experts and "dense MLP",
        "moe": not has_experts and "experts",
    }
    for module in runtime.recomputed_modules:
        if absent := absences.get(module):
            model_type = architecture.spec.model_type
            raise MidtrainError(f"recompute: {module} would have no effect, since {model_type} has no {absent}.")


def requirements(architecture: Architecture, runtime: RuntimeConfig) -> Iterator[tuple[str, bool, str]]:
    """Yields keys of `megatron`, each with whether something that it needs is there, and the words for that."""
    layout = runtime.parallel
    settings = runtime.megatron
    is_virtual = layout.virtual > 1
    for key in ("recompute_method", "recompute_num_layers", "distribute_saved_activations"):
        yield key, runtime.recompute is True, "recompute: true"
    is_unsplit = layout.tensor > 1 and not layout.sequence
    yield "distribute_saved_activations", is_unsplit, "parallel.tensor above 1 with parallel.sequence: false"
    yield "deallocate_pipeline_outputs", layout.pipeline > 1, "parallel.pipeline above 1"
    for key in ("batch_p2p_comm", "batch_p2p_sync"):
        yield key, layout.pipeline > 1 and not is_virtual, "parallel.pipeline above 1, without virtual stages"
    yield "batch_p2p_sync", settings.batch_p2p_comm is not False, "batch_p2p_comm"
    for key in ("microbatch_group_size_per_vp_stage", "overlap_p2p_comm", "overlap_p2p_comm_warmup_flush"):
        yield key, is_virtual, "parallel.virtual above 1"
    is_large_enough = runtime.micro_batch_group >= layout.pipeline
    yield "microbatch_group_size_per_vp_stage", is_large_enough, "a value of at least parallel.pipeline"
    yield "overlap_p2p_comm_warmup_flush", settings.overlap_p2p_comm is not False, "overlap_p2p_comm"
    for key in ("overlap_param_gather", "align_param_gather", "bucket_size"):
        is_off_too = getattr(settings, key) is False
        yield key, settings.overlap_grad_reduce is not False or is_off_too, "overlap_grad_reduce"
    yield "align_param_gather", is_virtual, "parallel.virtual above 1"
    yield "align_param_gather", settings.overlap_param_gather is not False, "overlap_param_gather"
    for key in ("tp_comm_overlap_ag", "tp_comm_overlap_rs", "tp_comm_bootstrap_backend"):
        yield key, bool(settings.tp_comm_overlap), "tp_comm_overlap"
    if settings.tp_comm_overlap:
        key = "tp_comm_overlap"
        yield key, layout.tensor > 1 and layout.sequence, "parallel.tensor above 1 with parallel.sequence"
        yield key, runtime.backend == "transformer_engine", "backend: transformer_engine"
        is_all_attention = len(architecture.attention_layers) == architecture.num_layers
        yield key, is_all_attention, "a model without linear attention, for which Transformer Engine has no buffers"
        covers_any = settings.tp_comm_overlap_ag is not False or settings.tp_comm_overlap_rs is not False
        yield key, covers_any, "tp_comm_overlap_ag or tp_comm_overlap_rs"


def check_runtime(architecture: Architecture, runtime: RuntimeConfig) -> None:
    """Refuses the first setting that would be ignored."""
    check_recompute(architecture, runtime)
    given = runtime.megatron.given()
    for key, is_met, requirement in requirements(architecture, runtime):
        if key in given and not is_met:
            raise MidtrainError(f"megatron.{key} takes effect only with {requirement}. Set it to null, or change that.")
