"""Runs inside the ranks: the FP8 linear layers."""

from unittest import mock

import torch

from megatron_ext.checkpoint.reader import open_reader
from megatron_ext.model.fp8_linear import Fp8ColumnParallelLinear, Fp8RowParallelLinear, Fp8SpecProvider
from megatron_ext.model.gpt import transformer_config
from megatron_ext.model.parallel import current_device, model_parallel
from megatron_ext.training.live_scoring import model_for_scoring
from midtrain_common.errors import MidtrainError
from tests.support.rank_side import new_trainer


def products(_reporter, architecture, runtime, kind, inputs, weight, grad_output):
    """Runs a layer twice. Returns its whole output, input gradient and summed `main_grad`, from all ranks' shares."""
    with model_parallel(runtime) as parallel:
        config = transformer_config(architecture, runtime)
        options = {"config": config, "init_method": None, "bias": False, "skip_bias_add": False}
        token_dim = 0 if config.sequence_parallel else None
        # The dimension in which the ranks divide the input, the weight and the output.
        if kind == "column":
            layer = Fp8ColumnParallelLinear(*weight.shape[::-1], **options)
            input_dim, weight_dim, output_dim = token_dim, 0, 1
        else:
            layer = Fp8RowParallelLinear(*weight.shape[::-1], input_is_parallel=True, **options)
            input_dim, weight_dim, output_dim = 1, 1, token_dim

        def share(array, dim):
            whole = torch.from_numpy(array).to(current_device(), torch.bfloat16)
            return whole if dim is None else whole.chunk(parallel.tp_size, dim)[parallel.tp_rank].contiguous()

        def joined(tensor, dim):
            shares = parallel.all_gather_object(tensor.detach().double().cpu())
            return (shares[-1] if dim is None else torch.cat(shares, dim)).numpy()

        layer.weight.data.copy_(share(weight, weight_dim))
        layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
        for _ in range(2):
            leaf = share(inputs, input_dim).requires_grad_()
            output = layer(leaf[:, None])[0][:, 0]
            output.backward(share(grad_output, output_dim))
        return joined(output, output_dim), joined(leaf.grad, input_dim), joined(layer.weight.main_grad, weight_dim)


def count_products(_reporter, checkpoint, runtime, batch):
    """Returns the number of FP8 products in a training pass, and in scoring."""
    with (
        model_parallel(runtime) as parallel,
        mock.patch.object(torch, "_scaled_mm", wraps=torch._scaled_mm) as scaled_mm,
    ):
        trainer = new_trainer(open_reader(checkpoint), runtime, parallel)
        with model_for_scoring(trainer, runtime, runtime.for_scoring()) as model:
            model.forward_backward([batch])
        in_scoring = scaled_mm.call_count
        trainer.compute_grads([batch], 0.0)
        return scaled_mm.call_count - in_scoring, in_scoring


def grads(_reporter, checkpoint, runtime, batch):
    """Returns rank 0's gradient of each parameter, summed over two micro-batches."""
    with model_parallel(runtime) as parallel:
        trainer = new_trainer(open_reader(checkpoint), runtime, parallel)
        trainer.compute_grads([batch, batch], 0.0)
        return [shard.main_grad.cpu().numpy() for shard in trainer.optimizer_shards]


def refusal_on(_reporter, capability):
    answers = {"is_available": True, "get_device_capability": capability, "get_device_name": "a card"}
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in answers.items()}):
        try:
            Fp8SpecProvider()
        except MidtrainError as error:
            return str(error)
