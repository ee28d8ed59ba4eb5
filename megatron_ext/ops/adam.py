"""AdamW for machines without Transformer Engine or Apex."""

from typing import Any

import torch
from torch.optim.adamw import adamw


class GroupStepAdamW(torch.optim.Optimizer):
    """torch's fused kernel with FusedAdam's layout: the step count lives in the parameter group."""

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float, weight_decay: float, **_: Any):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "step": 0})
        # Tensors, so that the host need not know them: what gradients are divided by, and whether to do nothing.
        self.divisor: torch.Tensor | None = None
        self.skip: torch.Tensor | None = None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if params := group["params"]:
                counts = torch.full((len(params),), float(group["step"]), device=params[0].device)
                adamw(
                    params,
                    [param.grad for param in params],
                    [self.state[param]["exp_avg"] for param in params],
                    [self.state[param]["exp_avg_sq"] for param in params],
                    [],
                    list(counts.unbind()),
                    fused=True,
                    grad_scale=self.divisor,
                    found_inf=self.skip,
                    amsgrad=False,
                    maximize=False,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    **{key: group[key] for key in ("lr", "eps", "weight_decay")},
                )
            group["step"] += 1
