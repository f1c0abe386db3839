"""Faults of scaling with depth.

With the branch multiplier, the init and the lr going as depth^a, depth^b and depth^r, the
branches' sizes must go as depth^-1/2 to depth^-1, and each block's change as 1/depth.
"""

import math
from statistics import geometric_mean

from mupkit import names
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.fit import Fit, fit
from mupkit.check.diagnose.layers import TOLERANCE, Fault
from mupkit.check.diagnose.wording import describe_faults, power
from mupkit.check.findings import Finding
from mupkit.check.thresholds import THRESHOLDS


def fit_branches(evidence: Evidence) -> Fit | None:
    branches = {size: structure.branches for size, structure in evidence.structures.items()}
    return fit((size, geometric_mean(map(abs, b.values()))) for size, b in branches.items() if b)


def _init_exponent(tensor: TensorEvidence) -> float:
    """0 within the noise: the RMS of n random entries has a relative error of (2n)^-1/2."""
    line = fit((size, reading.rms) for size, reading in tensor.readings.items())
    noise = THRESHOLDS.init_noise_errors / math.sqrt(2 * max(tensor.largest.size, 1))
    return line.exponent if line and abs(line.exponent) > noise * line.leverage else 0.0


def depth_faults(evidence: Evidence) -> tuple[list[Finding], list[Fault]]:
    """Findings about the forward pass, and the faults of the learning rates."""
    multiplier = fit_branches(evidence)
    matrices = [t for t in evidence.tensors.values() if t.id and len(t.largest.shape) > 1]
    inits = {tensor: _init_exponent(tensor) for tensor in matrices}
    if multiplier is None or not inits:
        return [], []
    a = multiplier.exponent
    size = a + min(inits.values())

    lr_faults = []
    for tensor in evidence.tensors.values():
        # Where the init does the multiplier's work, a bias's place in the branch is unknown.
        known = tensor in inits or abs(size - a) < TOLERANCE or not tensor.id
        if known and tensor.lr is not None:
            held = tensor.exponent(lambda r: r.uses[0].holds if r.uses else 1.0) or 0.0
            reach = (size - inits.get(tensor, 0.0) - held) * tensor.behaviour.model.power
            expected = -1 - reach if tensor.id else 0.0
            if abs(tensor.lr - expected) > TOLERANCE:
                fault = Fault("learning-rate", tensor, tensor.module, tensor.lr, expected, True)
                lr_faults.append(fault)

    if a > -0.5 + TOLERANCE and (lr_faults or size > -0.5 + TOLERANCE):
        modules = tuple(evidence.runs[-1].structure.branches)
        finding = Finding(
            "multiplier",
            modules,
            f"the multiplier of the residual branches {names.summarize(modules)} goes as "
            f"{power('depth', a)}, so the blocks' changes add up to more in a deeper model.",
            "Divide each branch by depth / base depth.",
            measured=a,
            expected=-1.0,
        )
        return [finding], []
    if a < -TOLERANCE and (lr_faults or size < -1 - TOLERANCE):
        # The multiplier already answers for the depth, so an init that does so too is wrong.
        wrong = [
            Fault("init", t, t.module, b, 0.0, True) for t, b in inits.items() if abs(b) > TOLERANCE
        ]
        if wrong:
            return [describe_faults(wrong, evidence)], []
    return [], lr_faults
