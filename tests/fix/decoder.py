"""A training script with no muP, and no mupkit: `decoder.py WIDTH [KEY=VALUE ...]`."""

import ast
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

TEXT = torch.tensor(list((Path(__file__).parents[1] / "release/572a90d/corpus.txt").read_bytes()))


@dataclass(frozen=True)
class Setup:
    layers: int = 2
    heads: int = 4
    tied: bool = False
    fused: bool = True
    qk_norm: str | None = None  # "gain" or "bare"
    norm: str = "gain"  # or "bare", and then the model has no bias either
    std: float = 0.05
    optimizer: str = "adamw"
    clip: float | None = None


def make_norm(kind, size):
    return nn.LayerNorm(size, elementwise_affine=kind == "gain") if kind else nn.Identity()


class Attention(nn.Module):
    def __init__(self, width, setup):
        super().__init__()
        self.n_head, self.scale, bias = setup.heads, None, setup.norm == "gain"
        sizes = [3 * width] if setup.fused else [width] * 3
        self.inputs = nn.ModuleList(nn.Linear(width, size, bias) for size in sizes)
        self.q_norm, self.k_norm = (make_norm(setup.qk_norm, width // setup.heads) for _ in "qk")
        self.out = nn.Linear(width, width, bias)

    def forward(self, x):
        parts = [layer(x) for layer in self.inputs]
        parts = parts if len(parts) == 3 else parts[0].chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for part in parts)
        q, k = self.q_norm(q), self.k_norm(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, setup):
        super().__init__()
        bias = setup.norm == "gain"
        self.norm, self.attention = make_norm(setup.norm, width), Attention(width, setup)
        up, down = nn.Linear(width, 2 * width, bias), nn.Linear(2 * width, width, bias)
        self.mlp = nn.Sequential(make_norm(setup.norm, width), up, nn.GELU(), down)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, width, setup):
        super().__init__()
        self.setup, self.embed = setup, nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(Block(width, setup) for _ in range(setup.layers)))
        self.norm, self.head = make_norm(setup.norm, width), nn.Linear(width, 256, bias=False)
        self.initialize()

    def initialize(self):
        if self.setup.tied:
            self.head.weight = self.embed.weight
        for name, tensor in self.named_parameters():
            if tensor.ndim > 1:
                nn.init.normal_(tensor, std=self.setup.std)
            else:
                nn.init.constant_(tensor, name.endswith("weight"))

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def build(width, setup, seed=0):
    torch.manual_seed(seed)
    return Decoder(width, setup)


def is_hidden(name, tensor):
    return tensor.ndim > 1 and "blocks" in name


def groups_of(model):
    tensors = list(model.parameters())
    return [
        {"params": [t for t in tensors if t.ndim > 1], "weight_decay": 0.1},
        {"params": [t for t in tensors if t.ndim < 2], "weight_decay": 0.0},
    ]


def make_optimizers(model, kind):
    tensors = list(model.parameters())
    if kind == "muon":
        hidden = {tensor for name, tensor in model.named_parameters() if is_hidden(name, tensor)}
        matrices, rest = (
            [t for t in tensors if t in hidden],
            [t for t in tensors if t not in hidden],
        )
        muon = torch.optim.Muon(matrices, lr=4e-3, adjust_lr_fn="match_rms_adamw")
        return [muon, torch.optim.AdamW(rest, lr=2e-3)]
    if kind == "sgd":
        return [torch.optim.SGD(groups_of(model), lr=0.05, momentum=0.9)]
    return [torch.optim.AdamW(groups_of(model), lr=2e-3)]


def batch(step):
    noise = torch.Generator().manual_seed(step)
    return TEXT[torch.randint(len(TEXT) - 17, (16, 1), generator=noise) + torch.arange(17)]


def loss_on(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def train(model, optimizers, steps=range(4), clip=None):
    for step in steps:
        model.zero_grad()
        loss_on(model, batch(step)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
    return model


def run(width, setup, seed=0):
    model = build(width, setup, seed)
    return train(model, make_optimizers(model, setup.optimizer), range(6), setup.clip)


if __name__ == "__main__":
    pairs = (word.split("=") for word in sys.argv[2:])
    trained = run(int(sys.argv[1]), Setup(**{key: ast.literal_eval(text) for key, text in pairs}))
    print(f"loss {loss_on(trained, batch(9)).item()!r}")
