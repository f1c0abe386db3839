"""The exponents that muP asks of each tensor, for a report to show beside the measured ones.

muP fixes the multiplier times the init, and the multiplier times the learning rate. So the expected
form is the one nearest to the model's own, and keeps its multiplier unless that is to blame.
"""

from mupkit.check.diagnose.depth import depth_faults, fit_branches
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.layers import Layer, read_layers
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util.stored import Data


class Expected(Data):
    """For one use of a tensor. None is what the check holds to no value."""

    multiplier: float | None
    init: float | None
    lr: float | None


ByModule = dict[str, Expected]


def _of_layer(layer: Layer) -> Expected:
    shifts = (fault.excess for fault in layer.faults() if fault.cause == "multiplier")
    shift, init, lr = next(shifts, 0.0), None, None
    if layer.init_error and layer.b is not None:
        init = layer.b - layer.init_error.value + shift
    if layer.lr_error and layer.tensor.lr is not None:
        lr = layer.tensor.lr - layer.lr_error.value + shift * layer.power
    return Expected(multiplier=layer.a - shift if layer.errors else None, init=init, lr=lr)


def across_widths(evidence: Evidence) -> dict[str, ByModule]:
    accepted = evidence.embedding_lr_exponent
    return {
        name: {layer.module: _of_layer(layer) for layer in read_layers(tensor, accepted)}
        for name, tensor in evidence.tensors.items()
    }


def across_depths(evidence: Evidence) -> tuple[dict[str, ByModule], float | None]:
    """Also returns the exponent of the branches' multiplier, which answers for the tensors'."""
    measured = fit_branches(evidence)
    if measured is None:
        return {}, None
    constants = depth_faults(evidence)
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
