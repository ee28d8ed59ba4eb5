"""Functions that tests run inside the ranks. Each takes the rank's reporter first."""

import argparse
import contextlib
import dataclasses
import errno
import functools
import gc
import pkgutil
import time
import traceback
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer

from data_prep.loader.batch import make_batch
from megatron_ext.checkpoint.reader import RandomInitReader, StateDictReader, open_reader
from megatron_ext.model import scoring
from megatron_ext.model.backends import kernels
from megatron_ext.model.experts import GroupedLinear
from megatron_ext.model.gpt import LMHead, PackedGPTModel, transformer_config
from megatron_ext.model.packed_seq import make_packed_seq_info
from megatron_ext.model.parallel import current_device, model_parallel
from megatron_ext.model.sharding import load_weights
from megatron_ext.ops.skip_step import SkipThresholds
from megatron_ext.training import kernel_check, loop
from megatron_ext.training.callbacks import Callback
from megatron_ext.training.step import queue_step, train_step
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError, Stopped
from recipes.schema.training import OptimizerSettings, ParallelConfig, RuntimeConfig

FP32 = RuntimeConfig(precision="fp32")


def logits(_reporter, checkpoint, documents, architecture=None):
    """Returns the logits, [tokens, vocab], of documents packed into one sequence."""
    architecture = architecture or checkpoint.architecture
    with model_parallel(FP32) as parallel, torch.no_grad():
        model = load_weights(PackedGPTModel(architecture, FP32, parallel), open_reader(checkpoint))
        batch = make_batch(documents, sum(map(len, documents)))
        padded_logits = model.forward_stage(model.chunks[0], batch, lambda hidden: hidden[:, 0] @ model.head.weight.T)
    return padded_logits[:, : architecture.vocab_size].cpu().numpy()


def tokens_sent_to_experts(_reporter, checkpoint, batch):
    """Returns how many tokens each expert of the first layer computes."""
    with model_parallel(FP32) as parallel:
        model = load_weights(PackedGPTModel(checkpoint.architecture, FP32, parallel), open_reader(checkpoint))
        counts = []
        model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, inputs: counts.extend(inputs[1].tolist()))
        model.forward_backward([batch])
    return counts


def parameters_left_by_a_step(_reporter, checkpoint, runtime, batch):
    """Returns how many of a trainer's parameters are still in memory once it is dropped."""
    with model_parallel(runtime) as parallel:
        trainer = new_trainer(open_reader(checkpoint), runtime, parallel)
        trainer.compute_grads([batch], 0.0)
        references = [weakref.ref(parameter) for parameter in trainer.model.parameters()]
        del trainer
    gc.collect()
    return sum(reference() is not None for reference in references)


def read_with_megatron(_reporter, prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(prefix, mmap=False)
    return [dataset[n].tolist() for n in range(len(dataset))], dataset.document_indices.tolist()


def write_with_megatron(_reporter, prefix, documents):
    """Each document is a list of sentences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for sentences in documents:
        builder.add_document([n for sentence in sentences for n in sentence], list(map(len, sentences)))
    builder.finalize(f"{prefix}.idx")


def kernel_verdict(_reporter, architecture, runtime, fault):
    """Returns the kernel check's message, with a fault planted in the real model."""
    real_init = kernels.TorchAttention.__init__

    def init_with_wider_window(self, window):
        real_init(self, window and window + 1)

    def as_one_document(cu_seqlens, *arguments):
        return make_packed_seq_info(cu_seqlens[[0, -1]], *arguments)

    real_grouped_forward = GroupedLinear.forward

    def with_the_first_group_too_long(self, inputs, counts):
        return real_grouped_forward(self, inputs, [counts[0] + counts[1] // 4, counts[1] - counts[1] // 4, *counts[2:]])

    faults = {
        "wide window": mock.patch.object(kernels.TorchAttention, "__init__", init_with_wider_window),
        "no mask": mock.patch("megatron_ext.model.gpt.make_packed_seq_info", as_one_document),
        "wrong groups": mock.patch.object(GroupedLinear, "forward", with_the_first_group_too_long),
        None: contextlib.nullcontext(),
    }
    with model_parallel(runtime) as parallel, faults[fault]:
        try:
            return kernel_check.check_kernels(architecture, runtime, parallel)
        except MidtrainError as error:
            return str(error)


def attention_errors(_reporter, architecture, seqlens, window):
    """Returns the relative errors of bf16 attention's output and three gradients, against fp32's."""
    cu_seqlens = np.cumsum([0, *seqlens])
    packed_seq = make_packed_seq_info(cu_seqlens, architecture, slice(None))
    kernel = kernels.TorchAttention(window)
    *inputs, grad_output = (
        torch.randn(cu_seqlens[-1], heads, 128, device=current_device()).bfloat16() for heads in (4, 2, 2, 4)
    )
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        leaves = [(2 * states).to(dtype).requires_grad_() for states in inputs]
        output = kernel(*leaves, packed_seq)
        results.append([output, *torch.autograd.grad(output, leaves, grad_output.to(dtype))])
    return [((fast - plain).norm() / plain.norm()).item() for fast, plain in zip(*results, strict=True)]


def waits_in_a_step(_reporter, architecture):
    """Returns torch's complaints, if any, about waiting for the GPU: while a step is queued, and while it is read."""

    def complaint(work):
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError:
            return traceback.format_exc()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    runtime = RuntimeConfig(backend="torch")
    with model_parallel(runtime) as parallel:
        trainer = new_trainer(RandomInitReader(architecture), runtime, parallel)
        micro_batches = [make_batch([np.arange(n) % 1000 for n in (9, 2100, 30)], 2400)] * 2
        queue = functools.partial(queue_step, trainer, micro_batches, 1, 1e-5, 1e-3, SkipThresholds(9.0, 9.0))
        first = queue()
        return complaint(queue), complaint(first.tolist)


def new_trainer(reader, runtime, parallel):
    trainer = Trainer(reader.architecture, runtime, OptimizerSettings(), parallel)
    trainer.load(reader, load_optimizer_state=False)
    return trainer


def take_steps(_reporter, checkpoint, batches):
    """Trains on each list of micro-batches, and returns the metrics."""
    with model_parallel(FP32) as parallel:
        trainer = new_trainer(open_reader(checkpoint), FP32, parallel)
        return [train_step(trainer, batch, ["web"], 1e-4, 1e-2, SkipThresholds()) for batch in batches]


def grads_of_scaled_loss(_reporter, checkpoint, batch, layout, scale, scaled_by, expected_grads):
    """Returns a pair of flat arrays for each parameter shard of every rank: its gradient, and the expected one.

    The loss is multiplied by `scale` after the `head`, by `megatron`'s `grad_scale_func`, or by nothing (None).
    """
    real_forward = LMHead.forward

    def scaled_forward(self, *arguments):
        loss, scores = real_forward(self, *arguments)
        return loss * scale, scores

    runtime = RuntimeConfig(precision="fp32", parallel=layout)
    with (
        model_parallel(runtime) as parallel,
        mock.patch.object(LMHead, "forward", scaled_forward if scaled_by == "head" else real_forward),
        # Several chunks of logits in each micro-batch.
        mock.patch.dict("megatron_ext.model.loss.CHUNK_LOGITS", cpu=1 << 13, cuda=1 << 13),
    ):
        trainer = new_trainer(open_reader(checkpoint), runtime, parallel)
        if scaled_by == "megatron":
            trainer.model.config.grad_scale_func = lambda loss: loss * scale
        trainer.compute_grads([batch, batch], 1e-2)
        expected = StateDictReader(checkpoint.architecture, {k: torch.from_numpy(v) for k, v in expected_grads.items()})
        pairs = [
            (shard.main_grad.cpu().numpy(), shard.param_shard.read(expected, "param", shard.start, shard.end).numpy())
            for shard in trainer.optimizer_shards
        ]
        return [pair for rank_pairs in parallel.all_gather_object(pairs) for pair in rank_pairs]


def scalars_read_in_backward(_reporter, checkpoint, batch):
    """Returns how often a training step's passes read a tensor's value, which on a GPU waits for the device."""
    with model_parallel(FP32) as parallel:
        trainer = new_trainer(open_reader(checkpoint), FP32, parallel)
        with mock.patch.object(torch.Tensor, "item", autospec=True, side_effect=torch.Tensor.item) as item:
            trainer.compute_grads([batch], 1e-2)
        return item.call_count


def device_inside_a_meta_block(_reporter):
    with torch.device("meta"):
        return torch.empty(1).device.type


def stock_model(architecture, parallel):
    """Returns Megatron's own Llama or Qwen 3, with none of midtrain's layers, and its DDP wrapper and optimizer."""
    config = transformer_config(architecture, RuntimeConfig(precision="fp32", parallel=parallel))
    config = dataclasses.replace(config, perform_initialization=True, use_cpu_initialization=True, init_method_std=0.2)
    spec = get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm", qk_layernorm=config.qk_layernorm)
    if config.num_moe_experts:
        # As under Transformer Engine, which Megatron-LM's checkpoints come from.
        del spec.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    model = GPTModel(config, spec, 1024, 32, position_embedding_type="rope").to(current_device())
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    wrapped = DistributedDataParallel(config, ddp_config, model)
    return model, wrapped, get_megatron_optimizer(OptimizerConfig(lr=1e-2, use_distributed_optimizer=True), [wrapped])


def causal_mask(length):
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=current_device()).triu(1)


def stock_logits(model, tokens):
    ids = torch.tensor([tokens], device=current_device())
    return model(ids, None, causal_mask(len(tokens)), runtime_gather_output=True)[0]


def save_as_megatron_lm(_reporter, architecture, folder, tokens, parallel):
    """Two steps, then a checkpoint as Megatron-LM saves one. Returns logits and the final norm's first moment."""
    # Megatron can save an optimizer's state only with a fused Adam, whose layout ours has.
    with (
        model_parallel(RuntimeConfig(parallel=parallel)),
        mock.patch.multiple(distrib_optimizer, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True),
    ):
        model, wrapped, optimizer = stock_model(architecture, parallel)
        for inner in (each.optimizer for each in optimizer.chained_optimizers):
            for parameter in (param for group in inner.param_groups for param in group["params"]):
                inner.state[parameter] = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        for _ in range(2):
            wrapped.zero_grad_buffer()
            ids = torch.tensor([tokens], device=current_device())
            wrapped(ids, None, causal_mask(len(tokens)), labels=ids.roll(-1)).mean().backward()
            wrapped.finish_grad_sync()
            optimizer.step()
        state = {"model": model.sharded_state_dict()}
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"distrib_optim_sharding_type": "fully_reshardable", "dp_cp_group": group}
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
        state |= {"iteration": 2, "args": argparse.Namespace(lr=1e-2)}
        Path(folder).mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state, folder)
        logits = stock_logits(model, tokens).detach().cpu().numpy()
        dense, norm = optimizer.chained_optimizers[0], model.decoder.final_layernorm.weight
        # Another data-parallel rank may have the moment.
        if norm not in dense.model_param_group_index_map:
            return logits, None
        return logits, dense._get_main_param_and_optimizer_states(norm)["exp_avg"].cpu().numpy()


def load_in_stock_megatron(_reporter, architecture, folder, tokens):
    with model_parallel(FP32):
        model = stock_model(architecture, ParallelConfig())[0]
        wanted = {key: value for key, value in model.sharded_state_dict().items() if "_extra_state" not in key}
        loaded = dist_checkpointing.load(wanted, folder)
        model.load_state_dict({key: loaded[key] for key in wanted}, strict=False)
        return stock_logits(model, tokens)[:, : architecture.vocab_size].detach().cpu().numpy()


def keys_not_in_stock_megatron(_reporter, architecture, keys):
    """Returns those of a checkpoint's model keys that stock Megatron's `sharded_state_dict` lacks."""
    with model_parallel(FP32):
        sharded_state_dict = stock_model(architecture, ParallelConfig())[0].sharded_state_dict()
        return set(keys) - {sharded.key for sharded in sharded_state_dict.values()}


class CallLog(Callback):
    """Writes each call that it gets to a file."""

    def __init__(self, path):
        self.file = path.open("w")

    def on_step(self, metrics):
        print("step", metrics["step"], file=self.file)

    def on_save(self, step):
        print("save", step, file=self.file)

    def on_close(self):
        print("close", file=self.file)
        self.file.close()


class Disturbance(Callback):
    """Asks the last rank to stop after step `stop_after`, and plants `fault`, a key of FAULTS and its step."""

    def __init__(self, train_loop, stop_after, fault):
        self.train_loop = train_loop
        self.stop_after = stop_after
        self.fault = fault

    def on_step(self, metrics):
        parallel = self.train_loop.parallel
        is_last_rank = parallel.rank == parallel.world_size - 1
        self.train_loop.reporter.stop_requested = is_last_rank and metrics["step"] == self.stop_after
        if self.fault and metrics["step"] == self.fault[1]:
            FAULTS[self.fault[0]](self.train_loop)


def run_job(reporter, job, stop_after=None, fault=None):
    """Runs a training job with a `Disturbance`, or a `CallLog` for "log calls". Returns its error, or None."""
    real_run = loop.TrainLoop.run

    def disturbed_run(self, callbacks):
        if fault == "log calls":
            real_run(self, [*callbacks, CallLog(job.folder / "calls.txt"), Disturbance(self, stop_after, None)])
        else:
            real_run(self, [*callbacks, Disturbance(self, stop_after, fault)])

    try:
        with mock.patch.object(loop.TrainLoop, "run", disturbed_run):
            return pkgutil.resolve_name(job.function)(job, reporter)
    except (Stopped, MidtrainError) as error:
        return error
    finally:
        reporter.stop_requested = False
        mock.patch.stopall()


def fill_the_disk(train_loop):
    train_loop.checkpointer.finish()
    full = OSError(errno.ENOSPC, "No space left on device")
    mock.patch("megatron.core.dist_checkpointing.strategies.filesystem_async._write_item", side_effect=full).start()


def scale_a_weight(factor):
    def scale(train_loop):
        with torch.no_grad():
            train_loop.trainer.model.chunks[-1].decoder.final_layernorm.weight.mul_(factor)

    return scale


def ruin_the_model(train_loop):
    """Unlike `scale_a_weight`, it changes the main parameters, so the loss stays high."""
    for shard in train_loop.trainer.optimizer_shards:
        if "final_layernorm" in shard.param_shard.mapping.key:
            shard.state["param"].mul_(8)
    train_loop.trainer.copy_main_params_to_model()


def slow_the_last_rank(train_loop):
    if train_loop.parallel.rank == train_loop.parallel.world_size - 1:
        real_forward = kernels.TorchAttention.forward

        def forward(*arguments):
            time.sleep(0.05)
            return real_forward(*arguments)

        mock.patch.object(kernels.TorchAttention, "forward", forward).start()


def stop_during_scoring(train_loop):
    real_round = scoring.score_round

    def score_round(model, sequences):
        train_loop.reporter.stop_requested = model.parallel.rank == model.parallel.world_size - 1
        return real_round(model, sequences)

    mock.patch.object(scoring, "score_round", score_round).start()


FAULTS = {
    "full disk": fill_the_disk,
    "nan": scale_a_weight(float("nan")),
    "spike": scale_a_weight(8.0),
    "ruin": ruin_the_model,
    "slow rank": slow_the_last_rank,
    "stop during scoring": stop_during_scoring,
}
