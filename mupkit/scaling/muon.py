"""One optimizer that runs `torch.optim.Muon` on hidden matrices and AdamW on the rest."""

from collections.abc import Callable
from typing import Any

import torch

from mupkit.errors import MupkitError


class MuonWithAdamW(torch.optim.Optimizer):
    """Groups with `use_muon` take Muon's step. `eps` and `betas` are AdamW's."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise MupkitError(f"adjust_lr_fn {adjust_lr_fn!r} is not original or match_rms_adamw.")
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "eps": eps,
            "use_muon": False,
        }
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            kind: Any = torch.optim.AdamW
            keys = ["lr", "weight_decay", "betas", "eps"]
            if group["use_muon"]:
                if any(parameter.ndim != 2 for parameter in group["params"]):
                    raise MupkitError("Muon needs whole matrices, not ZeRO's flat shards.")
                kind = torch.optim.Muon
                keys = ["lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn"]
            # The parts hold no state of their own, so saving and loading need no special care.
            part = kind(group["params"], **{key: group[key] for key in keys})
            part.state = self.state
            part.step()
        return loss
