"""The training of a mixture of experts, in transformers alone."""

import torch
from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func

from tests.support.models import EXPERTS, load

NUM_EXPERTS = EXPERTS["num_experts"]
TOP_K = EXPERTS["num_experts_per_tok"]
MOE_FAMILIES = ["olmoe", "qwen3_moe"]
LOGGED = ("loss", "grad_norm", "balance_loss", "router_z_loss")


def curve(project, name="anneal"):
    return [row[key] for row in project.metrics(name) for key in LOGGED]


def sequences_of(project, step):
    """Returns the step's documents, without padding, in a list for each sequence."""
    pieces = iter(project.pieces(step))
    sequences = project.json("explain", "anneal", "--step", step)["sequences"]
    return [[next(pieces) for _ in sequence["documents"]] for sequence in sequences]


def losses_of(model, sequences, balance_over):
    """Runs each document alone. Returns the cross-entropy, the three other losses, and [layers, tokens, experts]."""
    cross_entropy = z_loss = num_labels = 0
    logits_by_sequence = []
    for documents in sequences:
        router_logits = []
        for ids in map(torch.tensor, documents):
            output = model(ids[None], output_router_logits=True)
            cross_entropy += torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[1:], reduction="sum")
            z_loss += output.logits[0, :-1].logsumexp(-1).square().sum()
            num_labels += len(ids) - 1
            router_logits.append(torch.stack(output.router_logits))
        logits_by_sequence.append(torch.cat(router_logits, dim=1))
    logits = torch.cat(logits_by_sequence, dim=1)
    divisor = len(logits) * (logits.shape[1] - len(sequences))
    # transformers' function, given one layer of one group at a time, is TOP_K times the group's mean.
    balance_loss = sum(
        load_balancing_loss_func((layer,), NUM_EXPERTS, TOP_K) / TOP_K * len(layer)
        for group in (logits_by_sequence if balance_over == "sequence" else [logits])
        for layer in group
    )
    router_z_loss = logits.logsumexp(-1).square().sum()
    return cross_entropy / num_labels, z_loss / num_labels, balance_loss / divisor, router_z_loss / divisor, logits


def plain_loop(project, steps, balance_loss, z_loss, balance_over):
    """Trains with torch's AdamW. Returns the model, its `curve`, and the routers' logits at the last step."""
    model = load(project.recipe["base"])
    groups = [{"params": [p], "weight_decay": 0.1 * ("embed" not in name)} for name, p in model.named_parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    values = []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss, head_z_loss, balance, router_z, logits = losses_of(model, sequences_of(project, step), balance_over)
        (loss + 1e-5 * head_z_loss + balance_loss * balance + z_loss * router_z).backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        values += [value.item() for value in (loss, grad_norm, balance_loss * balance, z_loss * router_z)]
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (1 - step / steps)
        optimizer.step()
    return model, values, logits.detach()


def farthest_weights(folder, model):
    """Returns the largest mean difference of any tensor between an export and a model."""
    exported = load(folder).state_dict()
    return max((exported[name] - tensor).abs().mean().item() for name, tensor in model.state_dict().items())
