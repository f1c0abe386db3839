import math
import os
import subprocess
import sys
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch

import mupkit
from mupkit.adapters.huggingface import HuggingFaceBuilder, load_config
from mupkit.engines.batches import default_loss
from zoo.builtin import WIDTHS, text_batches

ROOT = Path(__file__).parent.parent
FAMILIES = [
    "gpt_neox", "gpt2", "gptj", "llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2",
    "phi", "opt", "falcon", "bloom", "bert",
]  # fmt: skip
TOKENS = torch.arange(24).view(2, 12) * 7 % 256
ALL_TESTS = bool(os.environ.get("MUPKIT_ALL_TESTS"))
_CHECK = {"data": text_batches(), "seeds": 2, "quick": not ALL_TESTS}


def every(step, cases):
    """Every so many of the cases. `make test-all` runs them all."""
    return list(cases)[:: 1 if ALL_TESTS else step]


def named(cases):
    """A dict's values as parameters, with its keys as their ids."""
    return [pytest.param(value, id=name) for name, value in cases.items()]


def one_each(pairs):
    """Each case with one of its variants, taken in turn. `make test-all` runs every pair."""
    variants = defaultdict(list)
    for case, variant in pairs:
        variants[case].append(variant)
    return [
        (case, variant)
        for index, (case, own) in enumerate(variants.items())
        for variant in (own if ALL_TESTS else [own[index % len(own)]])
    ]


def hf(family, head_size=None, attention=None, **settings):
    config = load_config(family)
    no_dropout = [(k, 0.0) for k, v in vars(config).items() if "drop" in k and type(v) is float]
    overrides = (("vocab_size", 256), *no_dropout, *settings.items())
    builder = HuggingFaceBuilder(config, None if head_size else 4, head_size, attention, overrides)
    return lambda width, depth=2: builder(width, depth)


def seeded(make, *args, **kwargs):
    torch.manual_seed(0)
    return make(*args, **kwargs)


def train(model, optimizer, batches=None, after_step=lambda: None):
    for batch in batches or text_batches():
        optimizer.zero_grad()
        default_loss(model, batch).backward()
        optimizer.step()
        after_step()
    return model


def largest(values):
    """`max`, which fails on NaN. The built-in one may pass over it."""
    values = [float(value) for value in values]
    assert not any(map(math.isnan, values)), values
    return max(values)


def distance(first, second):
    """The largest difference between two models' weights."""
    first, second = (m if isinstance(m, dict) else m.state_dict() for m in (first, second))
    assert first.keys() == second.keys()
    return largest((first[key].float() - second[key].float()).abs().max() for key in first)


def differ(first, second, by=0.0):
    """Whether two tensors are further apart than this. Unlike `not allclose`, it fails on NaN."""
    return bool((first - second).abs().max() > by)


def perturb(model):
    """Move biases and gains off their constants, where a wrong factor would not show."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def change_exponent(build, measure, batch, loss=default_loss):
    """Without the check: the exponent in width of what two Adam steps do to `measure(model)`."""
    changes = {32: 0.0, 256: 0.0}
    for width, seed in product(changes, range(4)):
        torch.manual_seed(seed)
        model = build(width)
        optimizer = mupkit.make_optimizer(model, "adamw", 2e-3, weight_decay=0.0)
        before = measure(model).detach()
        for _ in range(2):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        changes[width] += float((measure(model).detach() - before).abs().mean())
    return math.log(changes[256] / changes[32], 8)


def check_patched(build, kind="adamw", lr=2e-3, widths=WIDTHS, options=None, **check):
    return mupkit.coord_check(
        lambda width: mupkit.parametrize(build, width, widths[0], **(options or {})),
        widths,
        optimizer=lambda model: mupkit.make_optimizer(model, kind, lr),
        **_CHECK | check,
    )


def check_plain(build, kind=torch.optim.AdamW, lr=2e-3, widths=WIDTHS, **check):
    return mupkit.coord_check(
        build,
        widths,
        optimizer=lambda model: kind(model.parameters(), lr=lr),
        **_CHECK | check,
    )


# Tests of the patcher need only a verdict. Those of the checker need all of its runs.
check_patched_in_full = partial(check_patched, quick=False)
check_plain_in_full = partial(check_plain, quick=False)


def causes(report):
    return [finding.cause for finding in report.findings]


def python(*args, cwd=ROOT, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, **options
    )
