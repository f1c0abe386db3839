"""Faults of scaling with depth.

With the branch multiplier, the init and the rate going as depth^a, depth^b and depth^r, the
branches' sizes must go as depth^-1/2 to depth^-1, and each block's change as 1/depth.
"""

from statistics import geometric_mean

from mupkit import names
from mupkit.check.diagnose.layers import TOLERANCE, Fault
from mupkit.check.diagnose.wording import describe_faults, power
from mupkit.check.findings import Finding
from mupkit.check.fit import Evidence, slope


def depth_faults(evidence: Evidence) -> tuple[list[Finding], list[Fault]]:
    """Findings about the forward pass, and the faults of the rates."""
    branches = {size: evidence.found.structures[size].branches for size in evidence.sizes}
    a = slope((size, geometric_mean(map(abs, b.values()))) for size, b in branches.items() if b)
    blocks = [t for t in evidence.tensors.values() if len(set(t.copies.values())) > 1]
    matrices = {
        t.name: t.exponent(lambda r: r.rms) or 0.0 for t in blocks if t.largest.dimensions > 1
    }
    if a is None or not matrices:
        return [], []
    size = a + min(matrices.values())

    rates = []
    for name, tensor in evidence.tensors.items():
        # Where the init does the multiplier's work, a bias's place in the branch is unknown.
        known = name in matrices or abs(size - a) < TOLERANCE or tensor not in blocks
        if known and tensor.rate is not None:
            reach = (size - matrices.get(name, 0.0)) * (2 if tensor.behaviour.style == "sgd" else 1)
            expected = -1 - reach if tensor in blocks else 0.0
            if abs(tensor.rate - expected) > TOLERANCE:
                rates.append(
                    Fault("learning-rate", tensor, tensor.module, tensor.rate, expected, True)
                )

    if a > -0.5 + TOLERANCE and (rates or size > -0.5 + TOLERANCE):
        modules = tuple(branches[evidence.sizes[-1]])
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
    twice = [
        Fault("init", evidence.tensors[name], names.owner(name), b, 0.0, True)
        for name, b in matrices.items()
        if b < -TOLERANCE and a < -TOLERANCE and (rates or size < -1 - TOLERANCE)
    ]
    return ([describe_faults(twice, evidence)], []) if twice else ([], rates)
