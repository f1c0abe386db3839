"""Faults that people have made, with cause and module, and correct models that look odd."""

import math
from dataclasses import dataclass

import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, ReduceLROnPlateau

import mupkit
from zoo.builtin import WIDTHS, text_batches
from zoo.models import MLP, ConvNet, Dials, Transformer, optimizer_for


class Writes:
    """A scheduler that writes `rule(step, group)` into each group."""

    def __init__(self, optimizer, rule):
        self.optimizer, self.rule, self.count = optimizer, rule, -1
        self.step()

    def step(self):
        self.count += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.rule(self.count, group)


def writes(rule):
    return lambda optimizer: Writes(optimizer, rule)


def warm_up(optimizer):
    return LambdaLR(optimizer, lambda step: min(1.0, step / 2000))


def cosine(step):
    return 1e-3 * (1 + math.cos(math.pi * min(1, step / 20_000)))


def written_out_softmax(logits):
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def frozen_parameter(number):
    return torch.nn.Parameter(torch.tensor(number), requires_grad=False)


@dataclass(frozen=True)
class Case:
    dials: Dials
    cause: str | None = None
    module: str | None = None
    attention: bool = False
    """Only a transformer has this one."""


TABLE_3 = {"std": {"readout": -1}, "mult": {"readout": 0}}
UNSEEN_MULTIPLIER = {"mult_outside": True, "mult_under_no_grad": True}
RATE = "learning-rate"
FAULTS = {
    "one rate in every group": Case(
        Dials(scheduler=writes(lambda t, g: 2e-3 / g.get("width_mult", 1))), "scheduler", "probe"
    ),
    "one rate during warm-up": Case(
        Dials(scheduler=writes(lambda t, g: 2e-3 * (t / 500 if t < 500 else g["factor"]))),
        "scheduler",
        "probe",
    ),
    "shared minimum rate": Case(
        Dials(scheduler=writes(lambda t, g: max(cosine(t) * g["factor"], 2e-5))),
        "scheduler",
        "probe",
    ),
    "shared eta_min": Case(
        Dials(scheduler=lambda o: CosineAnnealingLR(o, 9000, eta_min=1e-4)), "scheduler", "probe"
    ),
    "ordinary optimizer": Case(Dials(rate={"hidden": 0}), RATE, "probe"),
    "ordinary optimizer behind a warm-up": Case(
        Dials(rate={"hidden": 0}, scheduler=warm_up), RATE, "probe"
    ),
    "one matrix left out": Case(Dials(one_matrix_rate=0), RATE, "probe"),
    "rate over the root of m": Case(Dials(rate={"hidden": -0.5}), RATE, "probe"),
    "Adam's rule under SGD": Case(
        Dials(optimizer="sgd", rate={"hidden": -1, "input": 0, "readout": 0, "vector": 0}),
        RATE,
        "probe",
    ),
    "no rule under SGD": Case(
        Dials(optimizer="sgd", rate={"input": 0, "readout": 0, "vector": 0}), RATE, "first"
    ),
    "readout scaled twice": Case(Dials(rate={"readout": -1}), RATE, "last"),
    "zero readout scaled twice": Case(Dials(rate={"readout": -1}, zero=("readout",)), RATE, "last"),
    "no multiplier": Case(Dials(mult={"readout": 0}), "multiplier", "last"),
    "no multiplier under SGD": Case(
        Dials(mult={"readout": 0}, optimizer="sgd", lr=1e-3), "multiplier", "last"
    ),
    "multiplier on inner layers": Case(Dials(mult={"hidden": -1}), "multiplier", "probe"),
    "multiplier over the bias": Case(Dials(mult_covers_bias=True), "multiplier", "last"),
    "multiplier under no_grad, under SGD": Case(
        Dials(**UNSEEN_MULTIPLIER, optimizer="sgd", lr=0.01), "gradient", "last"
    ),
    "std over m": Case(Dials(std={"hidden": -1}), "init", "probe"),
    "input shrunk with width": Case(Dials(std={"input": -0.5}), "init", "first"),
    "readout initialized again": Case(Dials(std={"readout": -0.5}), "init", "last"),
    "tied embedding inflated": Case(Dials(tied=True, std={"input": 0.5}), "init", "first", True),
    "1/sqrt(d)": Case(Dials(attention="1/sqrt(d)"), "attention-scale", "mixer", True),
    "kernel ignores the scale": Case(
        Dials(attention="ignored", fused=True), "attention-scale", "mixer", True
    ),
    "L2 decay": Case(Dials(optimizer="adam", decay=0.1), "weight-decay", "probe"),
    "large eps": Case(Dials(eps=3e-3), "epsilon", "probe"),
    "tiny rate": Case(Dials(lr=1e-9), "not-learning", "probe"),
    "hidden weights stand still": Case(Dials(rate={"hidden": "off"}), "not-learning", "probe"),
    "m is always 1": Case(Dials(ignore_width=True), "multiplier", "last"),
    "one width overflows": Case(Dials(overflow_at=128), "non-finite"),
    "1/sqrt(d) in a written-out softmax": Case(
        Dials(attention="1/sqrt(d)", weigh=written_out_softmax), "attention-scale", "mixer", True
    ),
    "a branch grows behind a norm": Case(Dials(probe_mult=0.5), "multiplier", "probe", True),
    "1/sqrt(d) before a sigmoid": Case(
        Dials(attention="1/sqrt(d)", weigh=torch.sigmoid), "attention-scale", "mixer", True
    ),
    "1/sqrt(d) with no softmax": Case(
        Dials(attention="1/sqrt(d)", weigh=torch.relu), "attention-scale", "mixer", True
    ),
    "rate a little high": Case(Dials(rate={"hidden": -0.85}), RATE, "probe"),
    "rate between the halves": Case(Dials(rate={"hidden": -0.75}), RATE, "probe"),
    "multiplier a little high": Case(Dials(mult={"readout": -0.8}), "multiplier", "last"),
    "std a little low": Case(Dials(std={"hidden": -0.65}), "init", "probe"),
    "a branch shrinks a little": Case(Dials(probe_mult=-0.25), "multiplier", "probe", True),
    "a sound scheduler, and groups without the rule": Case(
        Dials(rate={"hidden": 0}, scheduler=writes(lambda t, g: cosine(t) * g["factor"])),
        RATE,
        "probe",
    ),
    "large eps behind a zero readout": Case(Dials(eps=3e-3, zero=("readout",)), "epsilon"),
    "SP with per-layer rates": Case(
        Dials(std={"readout": -0.5}, mult={"readout": 0}, rate={"readout": -1}), "init", "last"
    ),
    "one rate over m": Case(
        Dials(**TABLE_3, rate={"input": -1, "readout": -1, "vector": -1}), RATE, "first"
    ),
}
CORRECT = {
    "table 8": Case(Dials(decay=0.1)),
    "table 8 under SGD": Case(Dials(optimizer="sgd")),
    "table 3": Case(Dials(**TABLE_3, rate={"readout": -1})),
    "table 3 under SGD": Case(Dials(**TABLE_3, rate={"readout": -1}, optimizer="sgd")),
    "unit weights": Case(Dials(std={"hidden": 0}, mult={"hidden": -0.5}, rate={"hidden": -0.5})),
    "multiplier outside": Case(Dials(mult_outside=True)),
    "zero readout": Case(Dials(zero=("readout",))),
    "zero query": Case(Dials(zero=("query",)), attention=True),
    "zero readout and query": Case(Dials(zero=("readout", "query")), attention=True),
    "fixed head size": Case(Dials(attention="1/sqrt(d)", head_size=16), attention=True),
    "fused kernel": Case(Dials(fused=True), attention=True),
    "tied": Case(Dials(tied=True), attention=True),
    "dropout": Case(Dials(dropout=0.1)),
    "warm-up from zero": Case(Dials(scheduler=warm_up)),
    "scheduler that divides": Case(Dials(scheduler=writes(lambda t, g: cosine(t) * g["factor"]))),
    "cut on a plateau": Case(Dials(scheduler=ReduceLROnPlateau)),
    "frozen layer": Case(Dials(frozen=True)),
    "written-out softmax": Case(Dials(weigh=written_out_softmax), attention=True),
    "multiplier in a frozen parameter": Case(Dials(mult_outside=True, store=frozen_parameter)),
    "constant under no_grad": Case(Dials(hidden_from_backward=3.0)),
    "multiplier under no_grad, under Adam": Case(Dials(**UNSEEN_MULTIPLIER)),
    "1/d with no softmax": Case(Dials(weigh=torch.relu), attention=True),
    "usual eps behind zeros": Case(Dials(eps=1e-8, zero=("readout", "query")), attention=True),
}


def pairs(cases):
    """Each case on a transformer and an MLP, and every third on a convnet."""
    for index, (name, case) in enumerate(cases.items()):
        yield name, Transformer
        if not case.attention:
            yield from [(name, MLP), (name, ConvNet)][: 1 if index % 3 else 2]


def batches(architecture):
    if architecture is Transformer:
        return text_batches()
    noise = torch.Generator().manual_seed(0)
    shape = (64, 24) if architecture is MLP else (16, 3, 6, 6)
    inputs = [torch.randn(shape, generator=noise) for _ in range(4)]
    return [(x, x.flatten(1)[:, :10].argmax(1)) for x in inputs]


def check(architecture, dials, **options):
    return mupkit.coord_check(
        lambda width: architecture(width, dials),
        WIDTHS,
        data=batches(architecture),
        optimizer=optimizer_for,
        scheduler=dials.scheduler,
        **options,
    )


def leads_rightly(report, case, architecture):
    lead = report.findings[0] if report.findings else None
    return bool(lead) and lead.cause == case.cause and case.module in (None, *lead.modules)
