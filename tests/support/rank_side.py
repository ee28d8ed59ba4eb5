"""Functions that tests run inside the ranks. Each takes the rank's link first."""

import argparse
import dataclasses
import errno
import functools
import pkgutil
import traceback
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
from megatron_ext.checkpoint.reader import RandomInitReader, open_weights
from megatron_ext.model import packed_seq as segments
from megatron_ext.model.backends import kernels
from megatron_ext.model.gpt import Model, transformer_config
from megatron_ext.model.parallel import device, model_parallel
from megatron_ext.model.sharding import load_weights
from megatron_ext.training import kernel_check, loop
from megatron_ext.training.step import queue_step
from megatron_ext.training.trainer import Trainer
from midtrain_common.errors import MidtrainError, Stopped
from recipes.schema.training import OptimizerSettings, ParallelConfig, RuntimeConfig

FP32 = RuntimeConfig(precision="fp32")


def logits(_link, checkpoint, documents, architecture=None):
    """For documents packed into one row."""
    architecture = architecture or checkpoint.architecture
    with model_parallel(FP32) as world, torch.no_grad():
        model = load_weights(Model(architecture, FP32, world), open_weights(checkpoint))
        row = make_batch(documents, sum(map(len, documents)), 0)
        found = model.through(row, lambda hidden: model.head.whole(hidden) @ model.head.weight.T)
    return found[:, : architecture.vocab].cpu().numpy()


def read_with_megatron(_link, prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(prefix, mmap=False)
    return [dataset[n].tolist() for n in range(len(dataset))], dataset.document_indices.tolist()


def write_with_megatron(_link, prefix, documents):
    """Each document is a list of sentences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for sentences in documents:
        builder.add_document([n for sentence in sentences for n in sentence], [len(one) for one in sentences])
    builder.finalize(f"{prefix}.idx")


def kernel_verdict(_link, architecture, execution, fault):
    """The kernel check's words, with a fault planted in the real path."""
    make, start = segments.make_segments, kernels.TorchAttention.__init__
    faults = {
        "wide window": mock.patch.object(kernels.TorchAttention, "__init__", lambda self, w: start(self, w and w + 1)),
        "no mask": mock.patch("megatron_ext.model.gpt.make_segments", lambda edges, *rest: make(edges[[0, -1]], *rest)),
        None: mock.patch.dict({}),
    }
    with model_parallel(execution) as world, faults[fault]:
        try:
            return kernel_check.check_kernels(architecture, execution, world)
        except MidtrainError as error:
            return str(error)


def attention_errors(_link, architecture, lengths, window):
    """Of the bf16 path's output and three gradients, each as a share of the fp32 path's size."""
    edges = np.cumsum([0, *lengths])
    described, kernel = segments.make_segments(edges, architecture, slice(None)), kernels.TorchAttention(window)
    *inputs, slope = (torch.randn(edges[-1], heads, 128, device=device()).bfloat16() for heads in (4, 2, 2, 4))
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        leaves = [(2 * one).to(dtype).requires_grad_() for one in inputs]
        attended = kernel(*leaves, described)
        results.append([attended, *torch.autograd.grad(attended, leaves, slope.to(dtype))])
    return [((fast - plain).norm() / plain.norm()).item() for fast, plain in zip(*results, strict=True)]


def waits_in_a_step(_link, architecture):
    """What torch says when it must not wait for the GPU: while a step is queued, and while its figures are read."""

    def complaint(work):
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError:
            return traceback.format_exc()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with model_parallel(execution := RuntimeConfig(backend="torch")) as world:
        trainer = Trainer(architecture, execution, OptimizerSettings(), world)
        trainer.load(RandomInitReader(architecture), with_moments=False)
        rows = [make_batch([np.arange(n) % 1000 for n in (9, 2100, 30)], 2400, 0)] * 2
        queue = functools.partial(queue_step, trainer, rows, 1, 1e-5, 1e-3, [9.0, 9.0])
        first = queue()
        return complaint(queue), complaint(first.tolist)


def stock_model(architecture, parallel):
    """Megatron's own Llama, with none of our layers."""
    config = transformer_config(architecture, RuntimeConfig(precision="fp32", parallel=parallel))
    config = dataclasses.replace(config, perform_initialization=True, use_cpu_initialization=True, init_method_std=0.2)
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, spec, 1024, 32, position_embedding_type="rope").to(device())
    sharing = DistributedDataParallelConfig(use_distributed_optimizer=True)
    wrapped = DistributedDataParallel(config, sharing, model)
    return model, wrapped, get_megatron_optimizer(OptimizerConfig(lr=1e-2, use_distributed_optimizer=True), [wrapped])


def stock_logits(model, tokens):
    ids = torch.tensor([tokens], device=device())
    unseen = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool, device=device()).triu(1)
    return model(ids, None, unseen, runtime_gather_output=True)[0]


def save_as_megatron_lm(_link, architecture, folder, tokens, parallel):
    """Two steps, then a checkpoint as Megatron-LM saves one. Returns logits and the final norm's first moment."""
    # Megatron can save an optimizer's state only with a fused Adam, whose layout ours has.
    with (
        model_parallel(RuntimeConfig(parallel=parallel)),
        mock.patch.multiple(distrib_optimizer, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True),
    ):
        model, wrapped, optimizer = stock_model(architecture, parallel)
        inner = optimizer.chained_optimizers[0].optimizer
        for parameter in (one for group in inner.param_groups for one in group["params"]):
            inner.state[parameter] = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        for _ in range(2):
            wrapped.zero_grad_buffer()
            ids = torch.tensor([tokens], device=device())
            unseen = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool, device=device()).triu(1)
            wrapped(ids, None, unseen, labels=ids.roll(-1)).mean().backward()
            wrapped.finish_grad_sync()
            optimizer.step()
        state = {"model": model.sharded_state_dict()}
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"distrib_optim_sharding_type": "fully_reshardable", "dp_cp_group": group}
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
        state |= {"iteration": 2, "args": argparse.Namespace(lr=1e-2)}
        Path(folder).mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state, folder)
        moments = optimizer.chained_optimizers[0]._get_main_param_and_optimizer_states(
            model.decoder.final_layernorm.weight
        )
        return stock_logits(model, tokens).detach().cpu().numpy(), moments["exp_avg"].cpu().numpy()


def load_in_stock_megatron(_link, architecture, folder, tokens):
    with model_parallel(FP32):
        model = stock_model(architecture, ParallelConfig())[0]
        wanted = {key: value for key, value in model.sharded_state_dict().items() if "_extra_state" not in key}
        loaded = dist_checkpointing.load(wanted, folder)
        model.load_state_dict({key: loaded[key] for key in wanted}, strict=False)
        return stock_logits(model, tokens)[:, : architecture.vocab].detach().cpu().numpy()


def run_job(link, job, stop_after=None, fault=None):
    """A training job that stops itself after a step, or meets a fault. Returns the error's words, or None."""
    real = loop.Loop._report

    def report(self, step, figures):
        real(self, step, figures)
        link.stop_requested = step == stop_after and self.world.rank == self.world.ranks - 1
        if fault and step == fault[1]:
            FAULTS[fault[0]](self)

    try:
        with mock.patch.object(loop.Loop, "_report", report):
            return pkgutil.resolve_name(job.function)(job, link)
    except (Stopped, MidtrainError) as error:
        return error
    finally:
        link.stop_requested = False
        mock.patch.stopall()


def fill_the_disk(running):
    running.saver.finish()
    full = OSError(errno.ENOSPC, "No space left on device")
    mock.patch("megatron.core.dist_checkpointing.strategies.filesystem_async._write_item", side_effect=full).start()


def scale_a_weight(factor):
    def scale(running):
        with torch.no_grad():
            running.trainer.model.decoder.final_layernorm.weight.mul_(factor)

    return scale


FAULTS = {"full disk": fill_the_disk, "nan": scale_a_weight(float("nan")), "spike": scale_a_weight(8.0)}
