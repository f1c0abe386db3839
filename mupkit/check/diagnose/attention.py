"""The attention scale in use."""

from mupkit import names
from mupkit.check.diagnose.layers import TOLERANCE, Layer
from mupkit.check.diagnose.wording import correction, power
from mupkit.check.findings import Finding
from mupkit.check.fit import Evidence, slope
from mupkit.check.record import ROOT


def attention_scale(evidence: Evidence, layers: list[Layer]) -> tuple[Finding | None, set[str]]:
    """Also returns the projections that carry the 1/d in their own init and rate, rightly."""
    carried = {layer.tensor.name: layer.common_error for layer in layers}
    wrong: dict[str, tuple[float, float]] = {}
    excused: set[str] = set()
    structures = [(size, evidence.found.structures[size].attention) for size in evidence.sizes]
    for key, site in structures[-1][1].items():
        series = [(size, sites[key]) for size, sites in structures if key in sites]
        measured = slope((size, reading.scale) for size, reading in series)
        expected = -(slope((size, reading.head_size) for size, reading in series) or 0.0)
        if measured is None or abs(measured - expected) < TOLERANCE:
            continue
        if (
            abs(measured + sum(carried.get(n, 0.0) for n in site.projections) - expected)
            < TOLERANCE
        ):
            excused.update(site.projections)
        else:
            wrong[site.module or ROOT] = measured, expected
    if not wrong:
        return None, excused
    measured, expected = next(iter(wrong.values()))
    where = names.summarize(wrong, [site.module for site in structures[-1][1].values()])
    finding = Finding(
        "attention-scale",
        tuple(wrong),
        f"the scale that {where} really applies to query times key goes as "
        f"{power('width', measured)} and should go as {power('width', expected)}, one over the "
        "head size.",
        f"Use 1/d, not 1/sqrt(d): {correction('width', measured - expected)}, and see that the "
        "kernel is passed that scale.",
        measured=measured,
        expected=expected,
    )
    return finding, excused
