"""One optimizer that runs Muon on hidden matrices and AdamW on the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.scaling.optim.construct import Group, OptimizerClass, construct
from mupkit.scaling.plan.rules import matrix_shape
from mupkit.util import sharding_compat

_ADAMW_KEYS = ("lr", "weight_decay", "betas", "eps")
_MUON_KEYS = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")
_RENAMED = {"ns_coefficients": "ns_coefficients", "ns_eps": "eps"}


def _loss(closure: Callable[[], float] | None) -> float | None:
    with torch.enable_grad():
        return closure() if closure else None


def _step_part(kind: Any, parameters: list[Tensor], options: Group, state: Any) -> None:
    # The parts hold no state of their own, so saving and loading need no special care.
    part = kind(parameters, **options)
    part.state = state
    part.step()


def _step_adamw(group: Group, state: Any) -> None:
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

    def _step_by_matrix(self, parameter: Tensor, options: Group, stacked: bool) -> None:
        """Step experts, a convolution or a shard. Only the step is ever whole on a rank."""
        assert parameter.grad is not None
        state, gradient, momentum = self.state[parameter], parameter.grad, options["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        mean = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction = sharding_compat.full_tensor(
            gradient.lerp(mean, momentum) if options["nesterov"] else mean
        )
        directions = direction.reshape(matrix_shape(direction.shape, stacked))
        steps = directions.new_zeros(directions.shape)
        bare: Group = options | {"weight_decay": 0.0, "momentum": 0.0, "nesterov": False}
        for step, matrix in zip(steps, directions, strict=True):
            step.grad = matrix
            torch.optim.Muon([step], **bare).step()
        parameter.mul_(1 - options["lr"] * options["weight_decay"])
        parameter.add_(sharding_compat.sharded_like(steps.view(direction.shape), parameter))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = _loss(closure)
        for group in (group for group in self.param_groups if group["params"]):
            if not group["use_muon"]:
                _step_adamw(group, self.state)
                continue
            if any(parameter.ndim < 2 for parameter in group["params"]):
                raise MupkitError("Muon needs whole matrices, not ZeRO's or FSDP1's flat shards.")
            options = {key: group[key] for key in _MUON_KEYS}
            options |= {theirs: group[key] for key, theirs in _RENAMED.items() if key in group}
            matrices = []
            for parameter in (p for p in group["params"] if p.grad is not None):
                if parameter.ndim == 2 and not sharding_compat.is_sharded(parameter):
                    matrices.append(parameter)
                else:
                    self._step_by_matrix(parameter, options, group.get("stacked", False))
            if matrices:
                _step_part(torch.optim.Muon, matrices, options, self.state)
        return loss


class BesideAdamW(torch.optim.Optimizer):
    """Groups with `use_muon` go to a class that steps matrices only, and the others to AdamW."""

    def __init__(self, groups: list[Group], kind: OptimizerClass, options: Group) -> None:
        muon = construct(kind, [group for group in groups if group["use_muon"]], options)
        # Kept as its attributes, since a copy of an optimizer drops those of its own class.
        self.muon = type(muon), vars(muon)
        others = [group for group in groups if not group["use_muon"]]
        super().__init__([*muon.param_groups, *others], {"lr": options["lr"]})
        self.state = muon.state

    def add_param_group(self, param_group: Group) -> None:
        if param_group.get("use_muon"):
            param_group |= self.muon[1]["defaults"] | param_group
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"muon": self.muon}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = _loss(closure)
        groups = [group for group in self.param_groups if group["params"]]
        muon = object.__new__(self.muon[0])
        muon.__dict__ = self.muon[1]
        muon.param_groups = [group for group in groups if group["use_muon"]]
        muon.state = self.state
        muon.step()
        for group in groups:
            if not group["use_muon"]:
                _step_adamw(group, self.state)
        return loss
