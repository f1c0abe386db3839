"""One optimizer that runs Muon on hidden matrices and AdamW on the rest. It needs torch 2.9."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from mupkit.errors import MupkitError

_ADAMW_KEYS = ("lr", "weight_decay", "betas", "eps")
_MUON_KEYS = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")
_RENAMED = {"ns_coefficients": "ns_coefficients", "ns_eps": "eps"}


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def _sharded_like(whole: Tensor, other: Any) -> Tensor:
    """Return this rank's part of a tensor that every rank holds, if `other` is a `DTensor`."""
    if not _is_sharded(other):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, other.device_mesh, other.placements, src_data_rank=None)


def closure_loss(closure: Callable[[], float] | None) -> float | None:
    with torch.enable_grad():
        return closure() if closure else None


def _step_part(kind: Any, parameters: list[Tensor], options: dict[str, Any], state: Any) -> None:
    # The parts hold no state of their own, so saving and loading need no special care.
    part = kind(parameters, **options)
    part.state = state
    part.step()


def step_adamw(group: dict[str, Any], state: Any) -> None:
    _step_part(torch.optim.AdamW, group["params"], {key: group[key] for key in _ADAMW_KEYS}, state)


class MuonWithAdamW(torch.optim.Optimizer):
    """Groups with `use_muon` take the step of `torch.optim.Muon`. `eps` and `betas` are AdamW's."""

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
        ns_coefficients: tuple[float, float, float] | None = None,
        ns_eps: float | None = None,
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
        # A distributed checkpoint does not load into groups that have more keys than it does.
        optional = {"ns_coefficients": ns_coefficients, "ns_eps": ns_eps}
        super().__init__(params, defaults | {k: v for k, v in optional.items() if v is not None})

    def _step_by_matrix(self, parameter: Tensor, options: dict[str, Any], stacked: bool) -> None:
        """Step experts, a convolution or a shard. Only the step is ever whole on a rank."""
        assert parameter.grad is not None
        state, gradient, momentum = self.state[parameter], parameter.grad, options["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        mean = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction: Any = gradient.lerp(mean, momentum) if options["nesterov"] else mean
        if _is_sharded(direction):
            direction = direction.full_tensor()
        whole = direction.flatten(1)[None]
        directions = direction.reshape(-1, *direction.shape[-2:]) if stacked else whole
        steps = directions.new_zeros(directions.shape)
        bare: dict[str, Any] = {**options, "weight_decay": 0.0, "momentum": 0.0, "nesterov": False}
        for step, matrix in zip(steps, directions, strict=True):
            step.grad = matrix
            torch.optim.Muon([step], **bare).step()
        parameter.mul_(1 - options["lr"] * options["weight_decay"])
        parameter.add_(_sharded_like(steps.view(direction.shape), parameter))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure_loss(closure)
        for group in (group for group in self.param_groups if group["params"]):
            if not group["use_muon"]:
                step_adamw(group, self.state)
                continue
            if any(parameter.ndim < 2 for parameter in group["params"]):
                raise MupkitError("Muon needs whole matrices, not ZeRO's or FSDP1's flat shards.")
            options = {key: group[key] for key in _MUON_KEYS}
            options |= {theirs: group[key] for key, theirs in _RENAMED.items() if key in group}
            matrices = []
            for parameter in (p for p in group["params"] if p.grad is not None):
                if parameter.ndim == 2 and not _is_sharded(parameter):
                    matrices.append(parameter)
                else:
                    self._step_by_matrix(parameter, options, group.get("stacked", False))
            if matrices:
                _step_part(torch.optim.Muon, matrices, options, self.state)
        return loss
