"""A training run, checked one step at a time against transformers in float64.

Each step is compared from the run's own weights, so that the rounding of earlier steps plays no part.
"""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode

from megatron_ext.checkpoint.formats.megatron_names import MOMENT_KINDS
from megatron_ext.checkpoint.identify import open_checkpoint
from tests.support.models import load, mean_loss


class InFloat64(TorchFunctionMode):
    """Makes each cast to fp32 one to float64. transformers has them in its norms, softmax, RoPE and delta rule."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        def widen(argument):
            return torch.float64 if argument is torch.float32 else argument

        function = torch.Tensor.double if function is torch.Tensor.float else function
        result = function(*map(widen, args), **{key: widen(value) for key, value in (kwargs or {}).items()})
        assert not (isinstance(result, torch.Tensor) and result.requires_grad and result.dtype == torch.float32)
        return result


@dataclass
class Step:
    """One step of midtrain's. The tensors are flat, in the order of transformers' parameters."""

    loss: float
    grad_norm: float
    weights: torch.Tensor
    grads: torch.Tensor
    updated_weights: torch.Tensor
    adam_state: dict[str, torch.Tensor]
    """Before the step, under torch's keys."""


def by_name(model, flat):
    """Cuts a flat tensor into the model's parameters."""
    parameters = dict(model.named_parameters())
    pieces = flat.split([parameter.numel() for parameter in parameters.values()])
    return {name: piece.view_as(parameters[name]) for name, piece in zip(parameters, pieces, strict=True)}


def recorded_run(project, hf_folder, fault=None):
    """Runs the project on one rank, and returns each `Step`. `hf_folder` has a model of the same shapes."""
    model = load(hf_folder)
    # Read as a checkpoint, these numbers say where each of Megatron's elements is in transformers. Padding reads as 0.
    numbers = torch.arange(1.0, model.num_parameters() + 1)
    model.load_state_dict(by_name(model, numbers))
    model.save_pretrained(project.folder / "numbered")
    numbered = open_checkpoint(project.folder / "numbered")
    project.pools[1].call("float64_rank_side:record_next_job", numbered, project.folder, fault)
    project.run()
    return [
        Step(row["loss"], row["grad_norm"], *torch.load(project.folder / f"step-{row['step']}.pt"))
        for row in project.metrics()
    ]


def loss_and_grads(model, weights, documents, z_loss_coeff):
    """Returns transformers' loss and flat gradient at these weights, in the model's precision."""
    model.load_state_dict(by_name(model, weights))
    model.zero_grad()
    with InFloat64() if model.dtype == torch.float64 else nullcontext():
        entropy, objective = mean_loss(model, documents, z_loss_coeff)
    objective.backward()
    return entropy.item(), parameters_to_vector(parameter.grad for parameter in model.parameters())


class PlainAdamW:
    """Clipping and torch's AdamW on a copy of the model's weights, from the state that a run began with."""

    def __init__(self, model, first_step):
        self.model = model
        self.weights = first_step.weights.to(model.dtype, copy=True)
        self.parameters = by_name(model, self.weights)
        groups = [
            {"params": [p], "weight_decay": 0.1 * ("embed_tokens" not in name)} for name, p in self.parameters.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
        for kind in MOMENT_KINDS:
            for name, moment in by_name(model, first_step.adam_state[kind].to(model.dtype, copy=True)).items():
                self.optimizer.state[self.parameters[name]][kind] = moment
        for state in self.optimizer.state.values():
            state["step"] = first_step.adam_state["step"].clone()

    def step(self, grads, lr):
        """Updates `weights`, and returns the gradient norm."""
        for name, grad in by_name(self.model, grads.to(self.model.dtype, copy=True)).items():
            self.parameters[name].grad = grad
        grad_norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        return grad_norm.item()


def relative_errors(model, kind, actual, exact):
    """Returns the relative error of a flat tensor in each parameter."""
    differences = by_name(model, actual - exact)
    return {
        f"{kind} of {name}": (differences[name].norm() / piece.norm()).item()
        for name, piece in by_name(model, exact).items()
    }


def errors_by_step(hf_folder, steps, batches, rates, z_loss_coeff):
    """Returns midtrain's relative errors against float64, and those of the reference in fp32: two dicts of lists.

    They are of the loss, and of each parameter's gradient and updated weights. All optimizers get midtrain's gradients.
    """
    models = [load(hf_folder, dtype) for dtype in (torch.float32, torch.float64)]
    optimizers = [PlainAdamW(model, steps[0]) for model in models]
    ours, theirs = defaultdict(list), defaultdict(list)
    for step, documents, lr in zip(steps, batches, rates, strict=True):
        results = []
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.weights.copy_(step.weights)
            optimizer.step(step.grads, lr)
            results.append((*loss_and_grads(model, step.weights, documents, z_loss_coeff), optimizer.weights))
        in_fp32, (exact_loss, exact_grads, exact_weights) = results
        for errors, (loss, grads, weights) in (
            (ours, (step.loss, step.grads, step.updated_weights)),
            (theirs, in_fp32),
        ):
            row = {"loss": abs(loss / exact_loss - 1)}
            row |= relative_errors(models[0], "gradient", grads, exact_grads)
            row |= relative_errors(models[0], "update", weights, exact_weights)
            for key, error in row.items():
                errors[key].append(error)
    return ours, theirs


def plain_grad_norms(model, first_step, batches, rates, z_loss_coeff, nudge=0.0):
    """Returns the gradient norms of a plain loop. Each initial weight is first moved by up to `nudge` of itself."""
    optimizer = PlainAdamW(model, first_step)
    noise = torch.empty_like(optimizer.weights).uniform_(-nudge, nudge, generator=torch.Generator().manual_seed(1))
    optimizer.weights.mul_(1 + noise)
    return [
        optimizer.step(loss_and_grads(model, optimizer.weights, documents, z_loss_coeff)[1], lr)
        for documents, lr in zip(batches, rates, strict=True)
    ]
