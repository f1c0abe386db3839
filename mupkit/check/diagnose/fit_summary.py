"""The fits that a report keeps beside its verdict, and the exponents that muP asks for.

muP fixes the multiplier times the init, and the multiplier times the learning rate. So the expected
form is the one nearest to the model's own, and keeps its multiplier unless that is to blame.
"""

import numpy as np

from mupkit.check.diagnose.attention_faults import fit_attention
from mupkit.check.diagnose.clipping import fit_clipping
from mupkit.check.diagnose.depth_faults import find_depth_faults, fit_branches
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Layer, read_layers
from mupkit.check.diagnose.tensor_evidence import TensorEvidence, fit
from mupkit.check.records import Schedule
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util.plain_data import Measured
from mupkit.util.power_law import PowerLaw
from mupkit.util.stored import Data

_SCHEDULE_POINTS = 50


class Expected(Data):
    """The exponents for one use of a tensor. None is what the check holds to no value."""

    multiplier: float | None
    init: float | None
    lr: float | None


ByModule = dict[str, Expected]


def _expected_of(layer: Layer) -> Expected:
    """Return a layer's measured exponents with its errors taken out."""
    shifts = (fault.excess for fault in layer.faults() if fault.cause == "multiplier")
    shift = next(shifts, 0.0)
    init = lr = None
    if layer.init_error and layer.b is not None:
        init = layer.b - layer.init_error.value + shift
    if layer.lr_error and layer.tensor.lr is not None:
        lr = layer.tensor.lr - layer.lr_error.value + shift * layer.power
    return Expected(multiplier=layer.a - shift if layer.errors else None, init=init, lr=lr)


def _expected_across_widths(evidence: Evidence) -> dict[str, ByModule]:
    accepted = evidence.embedding_lr_exponent
    return {
        name: {layer.module: _expected_of(layer) for layer in read_layers(tensor, accepted)}
        for name, tensor in evidence.tensors.items()
    }


def _expected_across_depths(evidence: Evidence) -> tuple[dict[str, ByModule], float | None]:
    """Return the tensors' exponents, and the branches' multiplier's, which stands for theirs."""
    measured = fit_branches(evidence)
    if measured is None:
        return {}, None
    constants = find_depth_faults(evidence)
    findings = {finding.cause: finding for finding in constants.forward}
    branches = measured.exponent
    if "multiplier" in findings:
        branches = findings["multiplier"].expected or -1.0
    excess = {fault.tensor.name: fault.excess for fault in constants.lr_faults}

    def of_tensor(tensor: TensorEvidence) -> Expected:
        by_rule = -1 - branches * tensor.behaviour.model.power if tensor.id else 0.0
        if findings:
            return Expected(multiplier=None, init=0.0, lr=by_rule)
        lr = None
        if tensor.name in constants.read and tensor.lr is not None:
            # The rule is for a multiplier that does all the work. An init may do some of it.
            lr = tensor.lr - excess.get(tensor.name, 0.0)
            if abs(lr - by_rule) < THRESHOLDS.exponent_tolerance:
                lr = by_rule
        init = None if tensor.id and abs(branches) < THRESHOLDS.exponent_tolerance else 0.0
        return Expected(multiplier=None, init=init, lr=lr)

    return {name: {t.module: of_tensor(t)} for name, t in evidence.tensors.items()}, branches


class Settings(Data):
    """One tensor's optimizer settings at one size, as they were inside the first step."""

    lr: Measured
    weight_decay: Measured
    eps: Measured
    decay: Measured
    """The fraction of the weight that decay took."""


class TensorFits(Data):
    """One tensor's exponents. None is what could not be measured."""

    multiplier: dict[str, PowerLaw | None]
    """By the module that uses it: a tied table has two."""
    init: PowerLaw | None
    lr: PowerLaw | None
    share: PowerLaw | None
    update_model: str
    groups: dict[int, int]
    """By size, the index of its parameter group."""
    expected: ByModule | None = None
    """By the module that uses it, the exponents that muP asks for. Earlier reports have none."""
    decay: PowerLaw | None = None
    """Of lr times decay."""
    eps: PowerLaw | None = None
    gradient: PowerLaw | None = None
    settings: dict[int, Settings] = {}
    """By size."""


class Summary(Data):
    """A report's `evidence`: every fit along one axis, and a sample of the schedule."""

    tensors: dict[str, TensorFits]
    attention: dict[str, PowerLaw | None]
    branches: PowerLaw | None
    schedule: dict[int, dict[int, list[Measured]]]
    """By size and step, each group's learning rate. The steps are a sample of those audited."""
    across_depths: "Summary | None" = None
    """The fits across depths, in a check of both. The other fields are then across widths."""
    expected_attention: dict[str, float] | None = None
    expected_branches: float | None = None
    clipping: PowerLaw | None = None
    """Of the factor that clipping puts on the gradients."""


def _tensor_fits(tensor: TensorEvidence, wanted: ByModule) -> TensorFits:
    uses = [(size, use) for size, reading in tensor.readings.items() for use in reading.uses]
    multipliers = {}
    for use in tensor.largest.uses:
        points = [(size, like.multiplier) for size, like in uses if like.kind == use.kind]
        multipliers[use.module or tensor.name] = fit(points)
    return TensorFits(
        multiplier=multipliers,
        init=tensor.fit(lambda reading: reading.rms),
        lr=tensor.lr_fit,
        share=tensor.share,
        update_model=tensor.behaviour.update_model,
        groups={size: group.index for size, group in tensor.groups.items()},
        expected=wanted,
        decay=tensor.decay_fit,
        eps=fit((size, group.eps) for size, group in tensor.groups.items()),
        gradient=fit((size, update.gradient) for size, update in tensor.usual_updates),
        settings={
            size: Settings(
                lr=tensor.rates.get(size, group.lr),
                weight_decay=group.weight_decay,
                eps=group.eps,
                decay=tensor.decay_at(size),
            )
            for size, group in tensor.groups.items()
        },
    )


def _sample(schedule: Schedule, boost: float) -> dict[int, list[float]]:
    """Return each group's learning rate at some of the steps, as the loop itself set it."""
    # Geometric steps show the warm-up, and even ones the decay.
    geometric = np.geomspace(1, schedule.steps, _SCHEDULE_POINTS)
    even = np.linspace(1, schedule.steps, _SCHEDULE_POINTS)
    steps = sorted({0, *map(round, geometric), *map(round, even)})
    return {step: [series[step] / boost for series in schedule.lrs] for step in steps}


def summarize(evidence: Evidence) -> Summary:
    if evidence.axis == "width":
        wanted, branches = _expected_across_widths(evidence), None
    else:
        wanted, branches = _expected_across_depths(evidence)
    attention = fit_attention(evidence)
    return Summary(
        tensors={n: _tensor_fits(t, wanted.get(n, {})) for n, t in evidence.tensors.items()},
        attention={key: scale for key, (scale, _) in attention.items()},
        branches=fit_branches(evidence),
        schedule={
            size: _sample(schedule, evidence.boosts[size])
            for size, schedule in evidence.schedules.items()
        },
        expected_attention={key: -head_growth for key, (_, head_growth) in attention.items()},
        expected_branches=branches,
        clipping=fit_clipping(evidence),
    )
