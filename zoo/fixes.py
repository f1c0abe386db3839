"""Do to a model of the zoo what a report says, and check it again.

Each fix is taken from the finding's words and its `corrections`, and never from the case.
"""

import re
from dataclasses import replace
from functools import partial

import torch
from torch.optim.lr_scheduler import LambdaLR

import mupkit
from zoo import cases, deep, models
from zoo.builtin import WIDTHS
from zoo.plain import labelled


def _said(report, pattern):
    return next(filter(None, (re.search(pattern, f.mend) for f in report.findings)), None)


def _corrections(report, cause):
    """By name. Each must be the power that the finding's words state."""
    corrections = {}
    for finding in (f for f in report.findings if f.cause == cause):
        stated = re.findall(r"(ultiply|ivide) it by (?:\([\w /]+\)\^([\d.]*\d))?", finding.mend)
        powers = {float(size or 1) * (1 if verb == "ultiply" else -1) for verb, size in stated}
        assert {power for _, power in finding.corrections} == powers, finding
        corrections |= finding.corrections
    return corrections


def _scheduler(report, scheduler):
    if _said(report, "must multiply each group's own lr"):
        return partial(LambdaLR, lr_lambda=lambda step: 1 / (1 + step / 1000))
    return scheduler


def _corrected_groups(report, optimizer, names, m):
    """One group for each parameter. `names` gives each the name that the report uses."""
    lrs, decays = (_corrections(report, cause) for cause in ("learning-rate", "weight-decay"))
    key = _said(report, r"from its '(\w+)': do it there")
    groups = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            groups.append(group | {"params": [parameter]})
            groups[-1][key[1] if key else "lr"] *= m ** lrs.get(names[parameter], 0.0)
            groups[-1]["weight_decay"] *= m ** decays.get(names[parameter], 0.0)
    return type(optimizer)(groups)


def _fixed_dials(report, dials):
    if _said(report, "Use AdamW"):
        dials = replace(dials, optimizer="adamw")
    if _said(report, "where autograd sees it"):
        dials = replace(dials, mult_under_no_grad=False)
    if _said(report, "raise the precision"):
        dials = replace(dials, precision=torch.float32)
    if _said(report, "the learning rate that muP asks for"):
        dials = replace(dials, rate={})
    if factor := _said(report, r"Raise the learning rate, by a factor of ([\d,]+)"):
        dials = replace(dials, lr=dials.lr * float(factor[1].replace(",", "")))
    return dials


def _with_multipliers(run, on_weight, on_bias, x, weight, bias):
    return run(x, weight * on_weight, None if bias is None else bias * on_bias)


def _fixed_model(report, architecture, dials, width):
    if eps := _said(report, r"Lower eps to (\S+), and divide it by width / base width"):
        dials = replace(dials, eps=float(eps[1]) / (width / models.BASE))
    model, m = architecture(width, dials), width / models.BASE
    for name, power in _corrections(report, "init").items():
        model.get_parameter(name).data *= m**power
    multipliers = _corrections(report, "multiplier")
    for name, layer in model.named_modules():
        if isinstance(layer, models.Layer):
            factors = (m ** multipliers.get(f"{name}.{key}", 0.0) for key in ("weight", "bias"))
            layer.run = partial(_with_multipliers, layer.run, *factors)
    for name, power in _corrections(report, "attention-scale").items():
        mixer = model.get_submodule(name)
        in_use = mixer.scale if mixer.passes_scale else mixer.size**-0.5
        mixer.scale, mixer.passes_scale = in_use * m**power, True
    return model


def recheck(report, architecture, dials, **options):
    """For `zoo.cases`."""
    dials = _fixed_dials(report, dials)

    def optimizer(model):
        names = {parameter: name for name, parameter in model.named_parameters()}
        return _corrected_groups(report, models.optimizer_for(model), names, model.growth)

    return mupkit.coord_check(
        partial(_fixed_model, report, architecture, dials),
        WIDTHS,
        data=cases.batches(architecture),
        optimizer=optimizer,
        scheduler=_scheduler(report, dials.scheduler),
        **options,
    )


def _deepest_names(layout, model):
    """A report across depths names each tensor as the deepest model does."""
    deepest = deep.plain(layout, 4, deep.DEPTHS[-1])
    names = {parameter: name for name, parameter in deepest.named_parameters()}
    pairs = zip(deep.blocks_of(model), deep.blocks_of(deepest), strict=False)
    in_blocks = {
        ours: names[theirs]
        for block, counterpart in pairs
        for ours, theirs in zip(block.parameters(), counterpart.parameters(), strict=True)
    }
    return {parameter: in_blocks.get(parameter) for parameter in model.parameters()}


def _fixed_deep_model(report, layout, dials, width, depth):
    model, m = deep.build(layout, dials, width, depth), depth / deep.BASE_DEPTH
    names, multipliers = _deepest_names(layout, model), _corrections(report, "multiplier")
    for block in deep.blocks_of(model):
        block.multiplier *= m ** multipliers.get(names[block[3].weight].removesuffix(".weight"), 0)
    if least := _said(report, r"give each its std at depth (\d+)"):
        shallow = deep.blocks_of(deep.build(layout, dials, width, int(least[1])))
        wrong = {name for finding in report.findings for name in finding.tensors}
        for index, block in enumerate(deep.blocks_of(model)):
            counterpart = shallow[min(index, len(shallow) - 1)]
            for ours, theirs in zip(block.parameters(), counterpart.parameters(), strict=True):
                if names[ours] in wrong:
                    ours.data *= theirs.data.std() / ours.data.std()
    return model


def recheck_deep(report, layout, dials, **options):
    """For `zoo.deep`."""

    def optimizer(model):
        names, m = _deepest_names(layout, model), len(deep.blocks_of(model)) / deep.BASE_DEPTH
        return _corrected_groups(report, deep.optimizer_for(dials, model), names, m)

    return mupkit.coord_check(
        partial(_fixed_deep_model, report, layout, dials),
        [32],
        depths=deep.DEPTHS,
        data=labelled(64, 12),
        optimizer=optimizer,
        scheduler=_scheduler(report, dials.scheduler),
        **options,
    )
