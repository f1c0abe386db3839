"""A backward pass that departs from the forward pass. That is a fault only if steps scale by it."""

from collections.abc import Iterator

from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.layers import Fault
from mupkit.check.diagnose.wording import about, power
from mupkit.check.findings import Finding
from mupkit.util import names


def misscaled_steps(evidence: Evidence, lr_faults: list[Fault]) -> Finding | None:
    """For tensors whose steps would scale rightly if their gradients were the true ones."""
    faults = {fault.tensor: fault for fault in lr_faults}

    def is_blamed(tensor: TensorEvidence) -> bool:
        fault = faults.get(tensor)
        # Adam and Muon ignore a gradient's size.
        if fault is None or tensor.behaviour.model.power < 2 or not tensor.rescaled:
            return False
        return abs(fault.excess - tensor.backward) < fault.tolerance

    # A factor shows in every gradient before it, so the last tensor is the nearest.
    blamed = [tensor for tensor in reversed(evidence.tensors.values()) if is_blamed(tensor)]
    return wrong_backward(evidence, blamed) if blamed else None


def wrong_backward(evidence: Evidence, blamed: list[TensorEvidence]) -> Finding:
    return about(
        "gradient",
        blamed,
        "the backward pass disagrees with finite differences for {}, by a factor that goes as "
        f"{power(evidence.axis, blamed[0].backward)}. This optimizer's steps scale with it.",
        f"Look just after {blamed[0].module} for a multiplier under no_grad or on .data, or a "
        "wrong custom backward, and apply it where autograd sees it.",
        blamed[0].backward,
        0.0,
    )


def notes(evidence: Evidence, findings: list[Finding]) -> Iterator[str]:
    checks = [run.gradients for run in evidence.runs if run.gradients]
    wrong = [name for check in checks for name in check.wrong]
    if wrong and not any(finding.cause == "gradient" for finding in findings):
        yield (
            f"The gradients of {names.summarize(wrong, evidence.tensors)} are not those of the "
            "forward pass, as with a detach, a straight-through estimator or unit scaling. That is "
            "allowed for, and is not a scaling fault. If it is not meant, run the doctor."
        )
