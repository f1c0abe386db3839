"""An ordinary training script for a small transformer, with no muP, for docs/tutorial.md."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

HEADS, LENGTH, BATCH = 4, 16, 16
TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))
TRAINING, VALIDATION = TEXT[:-10_000], TEXT[-10_000:]


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.n_head = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width, heads=HEADS):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.block = Block(width, heads)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.head(self.norm(self.block(x)))


def loss_on(model, text, rows, generator):
    starts = torch.randint(len(text) - LENGTH, (rows, 1), generator=generator)
    batch = text[starts + torch.arange(LENGTH + 1)]
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def train(width, lr, seed=0, steps=100, heads=HEADS):
    """Return the validation loss."""
    torch.manual_seed(seed)
    model = GPT(width, heads)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        loss_on(model, TRAINING, BATCH, generator).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    with torch.no_grad():
        return loss_on(model, VALIDATION, 256, generator.manual_seed(0)).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--heads", type=int, default=HEADS)
    parser.add_argument("--lr", type=float, default=4e-3)
    parser.add_argument("--seed", type=int, default=0)
    print(f"validation loss {train(**vars(parser.parse_args())):.4f}")
