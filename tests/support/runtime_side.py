"""Jobs for the ranks that watch what Megatron does under a recipe's pipeline stages, `recompute` and `megatron`."""

import dataclasses
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from megatron.core.distributed import DistributedDataParallelConfig, param_and_grad_buffer
from megatron.core.optimizer import OptimizerConfig
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.tensor_parallel.random import CheckpointWithoutOutput
from megatron.core.transformer import TransformerConfig

from data_prep.loader.batch import make_batch
from megatron_ext.checkpoint.reader import StateDictReader
from megatron_ext.config.experts import router_losses
from megatron_ext.model.parallel import model_parallel
from megatron_ext.ops.reference import sensitive_state_dict
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.training import kernel_check, loop
from megatron_ext.training.step import train_step
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError
from recipes.schema.training import OptimizerSettings, RouterSettings


def config_fields(_reporter):
    configs = {"transformer": TransformerConfig, "ddp": DistributedDataParallelConfig, "optimizer": OptimizerConfig}
    return {name: {field.name for field in dataclasses.fields(config)} for name, config in configs.items()}


def spy(stack, owner, name, note):
    """Calls `note` with the arguments of each call."""
    real = getattr(owner, name)

    def noted(*args, **kwargs):
        note(*args, **kwargs)
        return real(*args, **kwargs)

    stack.enter_context(mock.patch.object(owner, name, noted))


def watch_communication(stack, events):
    def collective(kind):
        return lambda output, inputs, async_op, **_: events.append((kind, async_op, max(len(output), len(inputs))))

    spy(stack, param_and_grad_buffer, "dist_reduce_scatter_func", collective("reduce"))
    spy(stack, param_and_grad_buffer, "dist_all_gather_func", collective("gather"))
    spy(stack, P2PCommunicator, "_communicate", lambda _, wait_on_reqs=True, **__: events.append(("p2p", wait_on_reqs)))
    spy(stack, torch.distributed, "batch_isend_irecv", lambda _: events.append(("p2p batch",)))
    spy(stack, torch.cuda, "synchronize", lambda: events.append(("synchronize",)))


def watch_passes(model, events):
    """Notes each chunk's and each layer's passes. Returns a list that gets the chunks' outputs."""
    outputs = []

    def after_forward(index, output):
        events.append(("forward", index))
        outputs.append(output)
        output.register_hook(lambda _: events.append(("backward", index)))

    for index, chunk in enumerate(model.chunks):
        chunk.register_forward_hook(lambda _chunk, _inputs, output, index=index: after_forward(index, output))
    for layer in model.layers:
        layer.register_forward_hook(lambda *_: events.append(("layer",)))
    return outputs


def kept_bytes(model, batch):
    """Returns the bytes that the model's first chunk keeps for the backward pass, besides its weights."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        model.forward_stage(model.chunks[0], batch, lambda hidden: hidden)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    # The graph holds the hook, so the garbage collector would never free the list, nor the model's process groups.
    saved.clear()
    # So do the recomputed norms, which only a backward pass would release.
    for layer in model.layers:
        for value in vars(layer).values():
            if isinstance(value, CheckpointWithoutOutput):
                vars(value).clear()
    return sum(size for address, size in sizes.items() if address not in weights)


def observe(_reporter, architecture, runtime, num_sequences):
    """Takes two steps, and returns for each rank their losses and norms, and what happened in the second."""
    rng = np.random.default_rng(0)
    sequences = [make_batch(np.split(rng.integers(1000, size=29), [5 + n]), 32) for n in range(num_sequences)]
    with model_parallel(runtime) as parallel, ExitStack() as stack:
        losses = router_losses(
            architecture, RouterSettings(**{"balance_over": "sequence"} if architecture.experts else {})
        )
        trainer = Trainer(architecture, runtime, OptimizerSettings(), parallel, losses)
        trainer.load(StateDictReader(architecture, sensitive_state_dict(architecture)), load_optimizer_state=False)
        micro_batches = sequences[parallel.dp_rank :: parallel.dp_size]
        steps = [train_step(trainer, micro_batches, ["web"], 1e-4, 1e-3, SkipThresholds())]
        events = []
        watch_communication(stack, events)
        outputs = watch_passes(trainer.model, events)
        steps.append(train_step(trainer, micro_batches, ["web"], 1e-4, 1e-3, SkipThresholds()))
        seen = SimpleNamespace(
            curve=[step.get(key, 0) for step in steps for key in ("loss", "grad_norm", "balance_loss")],
            events=list(events),
            kept_bytes=kept_bytes(trainer.model, micro_batches[0]) if parallel.is_first_pp_stage else None,
            output_size=outputs[0].numel(),
            chunks=[[layer.layer_number - 1 for layer in chunk.decoder.layers] for chunk in trainer.model.chunks],
        )
        outputs.clear()
        return parallel.all_gather_object(seen)


@contextmanager
def stand_in_user_buffers(calls):
    """Stands in for Transformer Engine's buffers, with its rules: one set at a time, there first, and of one shape."""
    held = []

    def initialize_ub(shape, tp_size, quantization_modes, dtype, bootstrap_backend):
        assert not held
        held.append(shape)
        calls.append({"shape": shape, "tp_size": tp_size, "modes": quantization_modes, "backend": bootstrap_backend})

    def check_buffers(_layer, *_, config, **__):
        assert held or not config.tp_comm_overlap

    def check_shape(layer, hidden):
        config = layer.config
        if config.tp_comm_overlap:
            assert held == [[len(hidden) * config.tensor_model_parallel_size, hidden.shape[-1]]]
            calls[-1]["overlaps"] = (config.tp_comm_overlap_ag, config.tp_comm_overlap_rs)

    modes = SimpleNamespace(NONE="none", FP8="fp8")
    module = SimpleNamespace(initialize_ub=initialize_ub, destroy_ub=held.clear, UserBufferQuantizationMode=modes)
    with ExitStack() as stack:
        stack.callback(sys.modules.pop, "transformer_engine.pytorch")
        sys.modules["transformer_engine.pytorch"] = module
        stack.enter_context(mock.patch("megatron_ext.model.tp_overlap.uses_te", lambda _: True))
        stack.enter_context(mock.patch("megatron_ext.model.gpt.uses_te", lambda _: False))
        spy(stack, ColumnParallelLinear, "__init__", check_buffers)
        spy(stack, ColumnParallelLinear, "forward", check_shape)
        yield
    assert not held


def train_with_user_buffers(reporter, job):
    """Runs a kernel check and a training job. Returns the buffers set up, and the error without the stand-in."""
    settings = job.loader_config.settings
    calls = []
    with model_parallel(settings) as parallel:
        try:
            kernel_check.check_kernels(job.architecture, settings, parallel)
        except MidtrainError as error:
            refusal = str(error)
        with stand_in_user_buffers(calls):
            miniature = kernel_check.miniature_for(job.architecture, settings.parallel)
            kernel_check.miniature_gradient(miniature, settings, parallel, kernel_check.SHORT_SEQLENS)
    with stand_in_user_buffers(calls):
        loop.train(job, reporter)
    return calls, refusal
