"""A backward pass that departs from the forward pass. That is a fault only if steps scale by it."""

from collections.abc import Iterator

from mupkit import names
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.layers import Fault
from mupkit.check.diagnose.wording import about, power
from mupkit.check.findings import Finding
from mupkit.check.thresholds import THRESHOLDS


def misscaled_steps(
    evidence: Evidence, lr_faults: list[Fault], shares: list[Share]
) -> Finding | None:
    """For tensors whose steps would scale rightly if their gradients were the true ones."""
    faults = {fault.tensor: fault for fault in lr_faults}
    by_label = {share.tensor: share for share in shares}

    def is_blamed(tensor: TensorEvidence) -> bool:
        if tensor.behaviour.model.power < 2:
            return False  # Adam and Muon ignore a gradient's size
        if tensor.rescaled:
            fault = faults.get(tensor)
            return fault is not None and abs(fault.excess - tensor.backward) < fault.tolerance
        share = by_label.get(tensor.label)
        if not share or tensor in faults or abs(tensor.backward) < THRESHOLDS.min_missed_constant:
            return False
        same_way = (share.exponent - share.expected) * tensor.backward > 0
        return same_way and share.excess > THRESHOLDS.errors_to_fail * share.error

    # A factor shows in every gradient before it, so the last tensor is the nearest.
    blamed = [tensor for tensor in reversed(evidence.tensors.values()) if is_blamed(tensor)]
    if not blamed:
        return None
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
            "allowed for, and is no fault of scaling. If it is not meant, run the doctor."
        )
