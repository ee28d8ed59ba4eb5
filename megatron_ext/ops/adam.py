"""AdamW, for every back end."""

from typing import Any

import torch
from torch.optim.adamw import adamw


class GroupStepAdamW(torch.optim.Optimizer):
    """torch's fused AdamW kernel with the state layout of FusedAdam: the step count is kept in the parameter group.

    Megatron's fallback, torch's AdamW, counts steps for each parameter, which its distributed optimizer cannot load
    from a reshardable checkpoint. The caller creates each parameter's `exp_avg` and `exp_avg_sq`.
    """

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float, **_: Any):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "step": 0})
        # Both are scalar tensors on the device, so that the host need not wait for their values.
        self.grad_divisor: torch.Tensor | None = None
        """What the next step divides the gradients by, to clip them."""
        self.skip: torch.Tensor | None = None
        """1.0 if the next step must change nothing, and otherwise 0.0."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if params := group["params"]:
                state_steps = torch.full((len(params),), float(group["step"]), device=params[0].device)
                adamw(
                    params=params,
                    grads=[param.grad for param in params],
                    exp_avgs=[self.state[param]["exp_avg"] for param in params],
                    exp_avg_sqs=[self.state[param]["exp_avg_sq"] for param in params],
                    max_exp_avg_sqs=[],
                    state_steps=list(state_steps.unbind()),
                    fused=True,
                    grad_scale=self.grad_divisor,
                    found_inf=self.skip,
                    amsgrad=False,
                    maximize=False,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    lr=group["lr"],
                    eps=group["eps"],
                    weight_decay=group["weight_decay"],
                )
            group["step"] += 1
