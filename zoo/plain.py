"""Ordinary models, as users write them."""

import math

import torch
from torch import nn
from torch.nn import functional as F


def mlp(width, bias=True, inner=None):
    inner = inner or width
    sizes = [(12, width), (width, inner), (inner, width), (width, 5)]
    layers = [layer for a, b in sizes for layer in (nn.Linear(a, b, bias), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def convnet(width):
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3, bias=False)),
        *(nn.BatchNorm2d(width), nn.ReLU(), nn.Flatten(), nn.Linear(16 * width, 5)),
    )


def labelled(*shape):
    noise = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=noise) for _ in range(4)]
    return [(x, x.flatten(1)[:, :5].argmax(1)) for x in inputs]


class NanoAttention(nn.Module):
    def __init__(self, width, style):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.style, self.cache = style, None

    def forward(self, x):
        parts = self.c_attn(x).split(x.shape[-1], dim=2)
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        if self.style == "cached":
            k = k if self.cache is None else k + 0 * self.cache
            self.cache = k
        if self.style == "normalized":
            q, k = F.rms_norm(q, q.shape[-1:]), F.rms_norm(k, k.shape[-1:])
        if self.style == "linear":
            y = (q @ k.mT).tril() @ v
        elif self.style in ("literal", "logged"):
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            future = torch.ones_like(scores, dtype=torch.bool).triu(1)
            weights = scores.masked_fill(future, -math.inf).softmax(-1)
            self.cache = weights if self.style == "logged" else None
            y = weights @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(y.transpose(1, 2).flatten(2))


class NanoGPT(nn.Module):
    def __init__(self, width, style="sdpa"):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(256, width), nn.Embedding(32, width)
        self.ln_1, self.ln_f = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = NanoAttention(width, style)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.lm_head = nn.Linear(width, 256, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets=None):
        x = self.wte(idx) + self.wpe(torch.arange(idx.shape[1]))
        x = x + self.attn(self.ln_1(x))
        return self.lm_head(self.ln_f(x + self.mlp(x))), None


class StockEncoder(nn.Module):
    """`nn.MultiheadAttention` keeps its projections in one bare parameter."""

    def __init__(self, width):
        super().__init__()
        self.width, self.embed = width, nn.Embedding(256, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens) * math.sqrt(self.width)))
