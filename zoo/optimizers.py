"""Optimizers as users write them for themselves."""

import torch


def original(step):
    return max(1, step.shape[0] / step.shape[1]) ** 0.5


SHAPE_FACTORS = {
    "none": lambda step: 1.0,
    "original": original,
    "spectral": lambda step: (step.shape[0] / step.shape[1]) ** 0.5,
    "rms": lambda step: 0.2 * max(step.shape) ** 0.5,
    "renormalized": lambda step: min(step.shape) ** 0.5 / (step.norm() + 1e-12),
}


def orthogonalized(matrix):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left * (values > values[0] * 1e-4) @ right


class Muon(torch.optim.Optimizer):
    """It steps plain matrices only. With `shaped_decay`, its decay has the shape factor too."""

    def __init__(self, params, lr=0.02, weight_decay=0.0, factor=original, shaped_decay=False):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.factor, self.shaped_decay = factor, shaped_decay

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                step = orthogonalized(weight.grad)
                factor = self.factor(step)
                decay = group["weight_decay"] * (factor if self.shaped_decay else 1)
                weight -= group["lr"] * (factor * step + decay * weight)


class Dion(torch.optim.Optimizer):
    """Algorithm 1 of arXiv 2504.05295: one power iteration a step, with error feedback."""

    def __init__(self, params, lr=0.01, rank_fraction=1.0, momentum=0.95):
        super().__init__(params, {"lr": lr, "rank_fraction": rank_fraction, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                (rows, columns), state = weight.shape, self.state[weight]
                if not state:
                    rank = max(1, round(group["rank_fraction"] * min(rows, columns)))
                    state.update(buffer=torch.zeros_like(weight), right=torch.randn(columns, rank))
                buffer = state["buffer"].add_(weight.grad)
                left = torch.linalg.qr(buffer @ state["right"]).Q
                right = buffer.T @ left
                buffer -= (1 - group["momentum"]) * left @ right.T
                state["right"] = right / (right.norm(dim=0) + 1e-8)
                weight -= group["lr"] * (rows / columns) ** 0.5 * left @ state["right"].T
