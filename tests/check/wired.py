"""muP by hand around a middle that each test wires as it likes. Nothing here uses the patcher."""

import torch
from torch import nn

import mupkit
from zoo.builtin import WIDTHS
from zoo.plain import labelled


def in_series(net, h):
    return net.two(net.one(h).relu()).relu()


def linear(width, std=0.0):
    """`std` is the exponent by which its init departs from muP's."""
    layer = nn.Linear(width, width)
    layer.weight.data *= (width / 32) ** std
    return layer


class Wired(nn.Module):
    def __init__(self, width, wire=in_series, one=linear, zero_readout=False):
        super().__init__()
        self.width, self.m, self.wire = width, width / 32, wire
        self.entry, self.one, self.two = nn.Linear(12, width), one(width), linear(width)
        self.exit = nn.Linear(width, 5, bias=False)
        nn.init.normal_(self.exit.weight, std=0.0 if zero_readout else 0.2)

    def forward(self, x):
        return self.exit(self.wire(self, self.entry(x).relu())) / self.m


def groups(net, sgd=False, rates=None):
    """`rates` gives exponents of m, by the end of a parameter's name, in place of muP's."""
    listed = []
    for name, parameter in net.named_parameters():
        long_sides = sum(side >= net.width for side in parameter.shape)
        exponent = int(long_sides == 1) if sgd else -int(long_sides > 1)
        exponent = next((x for end, x in (rates or {}).items() if name.endswith(end)), exponent)
        listed.append({"params": [parameter], "lr": (0.05 if sgd else 2e-3) * net.m**exponent})
    return listed


def check(wire=in_series, one=linear, sgd=False, rates=None, zero_readout=False, **options):
    kind = torch.optim.SGD if sgd else torch.optim.AdamW
    defaults = {
        "widths": WIDTHS,
        "data": labelled(64, 12),
        "optimizer": lambda net: kind(groups(net, sgd, rates)),
    }
    return mupkit.coord_check(lambda w: Wired(w, wire, one, zero_readout), **defaults | options)


def lead(report):
    """The verdict, or for a failure the first cause and its first module."""
    if not report.findings:
        return report.verdict
    return report.findings[0].cause, report.findings[0].modules[0]


def note(report, start):
    return next(line for line in report.notes if line.startswith(start))
