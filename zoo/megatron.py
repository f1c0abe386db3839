"""A model in the manner of Megatron and GPT-NeoX: own linear classes, tuples, bool masks."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class ColumnParallelLinear(nn.Module):
    def __init__(self, inputs, outputs, std, skip_bias_add=False):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * std)
        self.bias, self.skip_bias_add = nn.Parameter(torch.zeros(outputs)), skip_bias_add

    def forward(self, x):
        if self.skip_bias_add:
            return F.linear(x, self.weight), self.bias
        return F.linear(x, self.weight, self.bias), None


class RowParallelLinear(ColumnParallelLinear):
    pass


class SelfAttention(nn.Module):
    def __init__(self, width, std, flash):
        super().__init__()
        self.query_key_value = ColumnParallelLinear(width, 3 * width, std)
        self.dense = RowParallelLinear(width, width, std, skip_bias_add=True)
        self.norm_factor, self.flash = math.sqrt(width // 4), flash

    def forward(self, x, mask):
        mixed, _ = self.query_key_value(x)
        q, k, v = mixed.unflatten(-1, (4, -1)).transpose(1, 2).flatten(0, 1).chunk(3, dim=-1)
        if self.flash:
            context = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            empty = torch.empty(len(q), x.shape[1], x.shape[1])
            scores = torch.baddbmm(empty, q, k.mT, beta=0.0, alpha=1 / self.norm_factor)
            context = scores.masked_fill(mask[0], -10000.0).softmax(-1) @ v
        return self.dense(context.unflatten(0, (-1, 4)).transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    def __init__(self, width, std, flash):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = SelfAttention(width, std, flash)
        self.up = ColumnParallelLinear(width, 4 * width, std, skip_bias_add=True)
        self.down = RowParallelLinear(4 * width, width, std, skip_bias_add=True)

    def forward(self, inputs):
        x, mask = inputs
        output, bias = self.attention(self.norm1(x), mask)
        x = x + (output + bias)
        output, bias = self.up(self.norm2(x))
        output, bias = self.down(F.gelu(output + bias))
        return x + (output + bias), mask


class Megatron(nn.Module):
    """`small_init` throughout, and a tied readout that has no module."""

    def __init__(self, width, depth=2, flash=False):
        super().__init__()
        std, self.logit_scale = math.sqrt(2 / (5 * width)), 1.0
        self.embedding = nn.Embedding(256, width)
        nn.init.normal_(self.embedding.weight, std=std)
        self.layers = nn.Sequential(*(TransformerLayer(width, std, flash) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        mask = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        hidden, _ = self.layers((self.embedding(tokens), mask))
        return F.linear(self.norm(hidden) * self.logit_scale, self.embedding.weight)
