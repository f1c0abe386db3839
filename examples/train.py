"""A small transformer with muP written by hand, and one mistake in it. To find the mistake:

mupkit check --widths 64 256 --seeds 1 -- python examples/train.py --width={width}
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

BASE_WIDTH, HEADS, LENGTH, BATCH = 64, 4, 32, 16
LR, WARMUP, STEPS = 4e-3, 50, 500


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=4 / q.shape[-1])
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width_mult = width / BASE_WIDTH
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)
        nn.init.normal_(self.head.weight, std=BASE_WIDTH**-0.5)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)) / self.width_mult)


def lr_at(step: int) -> float:
    return LR * min(step / WARMUP, (1 + math.cos(math.pi * step / STEPS)) / 2)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    model = Model(args.width)
    hidden = {p for p in model.blocks.parameters() if p.ndim == 2}
    groups = [
        {"params": [p for p in model.parameters() if p in hidden], "lr": LR / model.width_mult},
        {"params": [p for p in model.parameters() if p not in hidden], "lr": LR},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.0)

    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = lr_at(step)
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1))
        batch = text[starts + torch.arange(LENGTH + 1)]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
