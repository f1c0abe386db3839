"""Faults of scaling with depth.

With the branch multiplier, the init and the lr going as depth^a, depth^b and depth^r, the
branches' sizes must go as depth^-1/2 to depth^-1, and each block's change as 1/depth.
"""

from dataclasses import replace
from statistics import geometric_mean, median

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import ConstantFaults, Fault, lr_tolerance, sampling_noise
from mupkit.check.diagnose.tensor_evidence import TensorEvidence, fit
from mupkit.check.diagnose.wording import correction, describe_faults, misscaled, snapped
from mupkit.check.findings import Finding
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names
from mupkit.util.power_law import PowerLaw


def fit_branches(evidence: Evidence) -> PowerLaw | None:
    """Fit the residual branches' multiplier, as a geometric mean over the branches."""
    branches = {size: structure.branches for size, structure in evidence.structures.items()}
    return fit((size, geometric_mean(map(abs, b.values()))) for size, b in branches.items() if b)


def _init_exponent(tensor: TensorEvidence) -> float:
    """Return the exponent of a tensor's initial size, or 0 if that is within the noise."""
    line = tensor.fit(lambda reading: reading.rms)
    return line.exponent if line and abs(line.exponent) > sampling_noise(tensor, line) else 0.0


def _wrong_multiplier(evidence: Evidence, a: float, matrices: list[TensorEvidence]) -> Finding:
    """Return the finding on the branches' multiplier.

    Of the two published exponents, it advises the one that the learning rates are made for.
    """
    suited = [(-1 - t.lr) / t.behaviour.model.power for t in matrices if t.lr is not None]
    expected = min((-1.0, -0.5), key=lambda exponent: abs(exponent - median(suited or [-1.0])))
    modules = tuple(evidence.runs[-1].structure.branches)
    return Finding(
        "multiplier",
        modules,
        f"the multiplier of the residual branches {names.summarize(modules)} "
        f"{misscaled(evidence, a, expected)}, or else the blocks' changes add up to more in a "
        "deeper model.",
        f"Take each branch and {correction('depth', a - expected)}.",
        measured=a,
        expected=expected,
        corrections=tuple((module, snapped(expected - a)) for module in modules),
    )


def _wrong_inits(evidence: Evidence, wrong: dict[TensorEvidence, float]) -> Finding:
    """Return the finding on inits that change with the depth."""
    limit = THRESHOLDS.exponent_tolerance
    faults = [Fault("init", tensor, tensor.module, b, b, limit) for tensor, b in wrong.items()]
    # Blocks that differ from the shallowest model's do so by any factor, and not by a power.
    least = evidence.sizes[0]
    fix = f"The branch multiplier accounts for depth, so give each its std at depth {least}."
    return replace(describe_faults(faults, evidence), mend=fix, corrections=())


def find_depth_faults(evidence: Evidence) -> ConstantFaults:
    """Return what is wrong with the branches' multiplier, or else the inits, or else the lrs."""
    multiplier = fit_branches(evidence)
    limit = THRESHOLDS.exponent_tolerance
    matrices = [t for t in evidence.tensors.values() if t.id and len(t.largest.shape) > 1]
    inits = {tensor: _init_exponent(tensor) for tensor in matrices}
    if multiplier is None or not inits:
        return ConstantFaults([], [], set())
    a = multiplier.exponent
    a_error = multiplier.error if len(evidence.sizes) > 2 else 0.0
    size = a + min(inits.values())

    lr_faults = []
    read = set()
    for tensor in evidence.tensors.values():
        # Where the init does the multiplier's work, a bias's place in the branch is unknown.
        known = tensor in inits or abs(size - a) < limit or not tensor.id
        if known and tensor.lr is not None:
            read.add(tensor.name)
            held = tensor.exponent(lambda r: r.uses[0].holds if r.uses else 1.0) or 0.0
            reach = (size - inits.get(tensor, 0.0) - held) * tensor.behaviour.model.power
            excess = tensor.lr - (-1 - reach if tensor.id else 0.0)
            # An init's exponent is only as sharp as its sample.
            allowed = limit if tensor.id and any(inits.values()) else lr_tolerance(tensor, a_error)
            if abs(excess) > allowed:
                fault = Fault("learning-rate", tensor, tensor.module, tensor.lr, excess, allowed)
                lr_faults.append(fault)

    if a > -0.5 + limit and (lr_faults or size > -0.5 + limit):
        return ConstantFaults([_wrong_multiplier(evidence, a, matrices)], [], read)
    wrong = {tensor: b for tensor, b in inits.items() if abs(b) > limit}
    if wrong and a < -limit and (lr_faults or size < -1 - limit):
        return ConstantFaults([_wrong_inits(evidence, wrong)], [], read)
    return ConstantFaults([], lr_faults, read)
