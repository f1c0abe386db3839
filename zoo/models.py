"""muP written by hand, with a dial for each way of getting it wrong. Nothing here uses mupkit.

Layers have meaningless names, so that no diagnosis can lean on them.
"""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

BASE = 32


@dataclass(frozen=True)
class Dials:
    """Dicts give exponents of m = width / BASE, by kind of layer, in place of Table 8's."""

    std: dict = field(default_factory=dict)
    mult: dict = field(default_factory=dict)
    rate: dict = field(default_factory=dict)
    optimizer: str = "adamw"
    lr: float | None = None
    eps: float = 1e-12
    decay: float = 0.0
    one_matrix_rate: float | None = None
    probe_mult: float = 0.0
    scheduler: object = None
    ignore_width: bool = False
    mult_covers_bias: bool = False
    mult_outside: bool = False
    hidden_from_backward: float = 1.0
    """A constant on the first layer's output, applied under no_grad."""
    mult_under_no_grad: bool = False
    """For the multiplier outside the readout."""
    zero: tuple = ()
    tied: bool = False
    dropout: float = 0.0
    frozen: bool = False
    overflow_at: int = 0
    """The width at which the first layer's output is a million times too large on its way."""
    precision: torch.dtype = torch.float16
    """On that way."""
    attention: str = "1/d"
    fused: bool = False
    weigh: object = partial(torch.softmax, dim=-1)
    store: object = float
    """Turns the multiplier outside the readout into what the model keeps."""
    head_size: int = 0


_STD = {"hidden": -0.5}
_MULT = {"readout": -1.0}
_RATE = {"adamw": {"hidden": -1.0}, "sgd": {"input": 1.0, "readout": 1.0, "vector": 1.0}}


class Layer(nn.Module):
    def __init__(self, net, kind, shape, apply=F.linear, bias=True):
        super().__init__()
        dials, self.kind, self.run = net.dials, kind, apply
        base_fan_in = math.prod(shape[1:]) / (1 if kind == "input" else net.growth)
        std = base_fan_in**-0.5 * net.m ** (_STD | dials.std).get(kind, 0)
        std = 0.5 * net.m ** dials.std.get(kind, 0) if apply is lookup else std
        self.weight = nn.Parameter(torch.randn(shape) * std * (kind not in dials.zero))
        self.bias = nn.Parameter(torch.zeros(shape[0])) if bias else None
        self.mult = net.m ** (_MULT | dials.mult).get(kind, 0)
        self.covers_bias = dials.mult_covers_bias or apply is lookup
        if kind == "readout" and dials.mult_outside:
            self.mult, self.bias = 1.0, None

    def forward(self, x):
        if self.covers_bias:
            return self.run(x, self.weight, self.bias) * self.mult
        return self.run(x * self.mult, self.weight, self.bias)


def lookup(tokens, weight, bias):
    return F.embedding(tokens, weight)


def convolve(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1)


class Net(nn.Module):
    """`first` takes the input, `probe` is one hidden matrix, and `last` is the readout."""

    def __init__(self, width, dials):
        super().__init__()
        self.dials, self.width, self.growth = dials, width, width / BASE
        self.m = 1.0 if dials.ignore_width else self.growth
        self.knob = dials.store(1 / self.m)

    def enter(self, x):
        x = self.first(x)
        if self.width == self.dials.overflow_at:
            x = (x * 1e6).to(self.dials.precision).to(x.dtype) / 1e6
        if self.dials.hidden_from_backward != 1:
            with torch.no_grad():
                x.mul_(self.dials.hidden_from_backward)
        return x

    def leave(self, x):
        logits = self.last(F.dropout(x, self.dials.dropout, self.training))
        if self.dials.mult_under_no_grad:
            logits = logits.clone()
            with torch.no_grad():
                return logits.mul_(self.knob)
        return logits * self.knob if self.dials.mult_outside else logits


class MLP(Net):
    def __init__(self, width, dials):
        super().__init__(width, dials)
        self.first = Layer(self, "input", (width, 24))
        self.other = Layer(self, "hidden", (2 * width, width))
        self.probe = Layer(self, "hidden", (width, 2 * width))
        self.last = Layer(self, "readout", (10, width))

    def forward(self, x):
        return self.leave(self.probe(self.other(self.enter(x).relu()).relu()).relu())


class ConvNet(Net):
    def __init__(self, width, dials):
        super().__init__(width, dials)
        self.first = Layer(self, "input", (width, 3, 3, 3), convolve)
        self.other = Layer(self, "hidden", (width, width, 1, 1), F.conv2d)
        self.probe = Layer(self, "hidden", (width, width, 3, 3), convolve)
        self.last = Layer(self, "readout", (10, width))

    def forward(self, x):
        x = self.other(F.max_pool2d(F.gelu(self.enter(x)), 2))
        return self.leave(F.gelu(self.probe(F.gelu(x))).mean((2, 3)))


class Mixer(nn.Module):
    def __init__(self, net):
        super().__init__()
        width, self.dials = net.width, net.dials
        self.a, self.b, self.c, self.d = (Layer(net, "hidden", (width, width)) for _ in range(4))
        if "query" in self.dials.zero:
            nn.init.zeros_(self.a.weight)
        self.size = self.dials.head_size or width // 4
        right = self.dials.attention != "1/sqrt(d)" and not self.dials.ignore_width
        self.scale = math.sqrt(BASE / 4) / self.size if right else self.size**-0.5
        self.passes_scale = self.dials.attention != "ignored"

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for f in (self.a, self.b, self.c)
        )
        if self.dials.fused:
            scale = self.scale if self.passes_scale else None
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        else:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            mixed = self.dials.weigh((q @ k.mT * self.scale).masked_fill(future, -math.inf)) @ v
        return self.d(mixed.transpose(1, 2).flatten(2))


class Transformer(Net):
    def __init__(self, width, dials):
        super().__init__(width, dials)
        self.first = Layer(self, "input", (256, width), lookup, bias=False)
        self.n1, self.n2, self.n3 = (nn.LayerNorm(width) for _ in range(3))
        self.mixer = Mixer(self)
        self.other = Layer(self, "hidden", (2 * width, width))
        self.probe = Layer(self, "hidden", (width, 2 * width))
        self.probe.mult *= self.m**dials.probe_mult
        self.last = Layer(self, "readout", (256, width))
        if dials.tied:
            self.first.weight.data *= 0.1
            self.last.weight = self.first.weight

    def forward(self, tokens):
        x = self.enter(tokens)
        x = x + self.mixer(self.n1(x))
        return self.leave(self.n3(x + self.probe(F.gelu(self.other(self.n2(x))))))


def optimizer_for(net):
    dials = net.dials
    if dials.frozen:
        net.other.requires_grad_(False)
    family = "sgd" if dials.optimizer == "sgd" else "adamw"
    lr = dials.lr or (0.05 if family == "sgd" else 2e-3)
    layers = {id(m.weight): m for m in reversed(list(net.modules())) if isinstance(m, Layer)}
    groups = {}
    for parameter in (p for p in net.parameters() if p.requires_grad):
        layer = layers.get(id(parameter))
        kind = layer.kind if layer else "fixed" if parameter is net.last.bias else "vector"
        exponent = (_RATE[family] | dials.rate).get(kind, 0.0)
        if layer is net.probe and dials.one_matrix_rate is not None:
            exponent = dials.one_matrix_rate
        factor = 0.0 if exponent == "off" else net.m**exponent
        groups.setdefault(exponent, {"params": [], "lr": lr * factor, "factor": factor})
        groups[exponent]["params"].append(parameter)
    if family == "sgd":
        return torch.optim.SGD(groups.values(), momentum=0.9)
    kind = torch.optim.AdamW if dials.optimizer == "adamw" else torch.optim.Adam
    return kind(groups.values(), eps=dials.eps, weight_decay=dials.decay)
