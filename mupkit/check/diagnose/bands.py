"""The exponents that a tensor's share of the loss change may have under muP."""

from dataclasses import dataclass

from mupkit.check.fit import Evidence, TensorEvidence, slope

# Under SGD a share goes as the gradient squared, which doubles its exponents and its noise.
_POWER = {"adam": 1, "muon": 1, "sgd": 2}
_MARGIN = {"adam": 0.3, "muon": 0.35, "sgd": 0.45}
# A share varies by about this much from seed to seed. A few points can line up by chance.
_LEAST_SCATTER = 0.25


@dataclass(frozen=True)
class Share:
    """One row of a report's table of tensors."""

    tensor: str
    exponent: float
    error: float
    expected: float
    low: float
    high: float

    @property
    def excess(self) -> float:
        """How far outside the band the exponent lies; negative inside it."""
        return max(self.exponent - self.high, self.low - self.exponent)


def _bottleneck(tensor: TensorEvidence) -> bool:
    """An inner tensor whose outputs do not keep pace with the width, such as a router."""
    reading = tensor.largest
    products = [at for at, use in enumerate(reading.uses) if use.kind == "product"]
    outputs = tensor.exponent(lambda r: r.size / (r.uses[products[0]].fan_in if products else 1))
    return (outputs or 0.0) < 0.97 and not any(use.last for use in reading.uses)


def _band(tensor: TensorEvidence, evidence: Evidence, head_growth: float) -> tuple[float, ...]:
    power, margin = _POWER[tensor.behaviour.style], _MARGIN[tensor.behaviour.style]
    if evidence.found.axis == "depth":
        # While the branches outweigh the embedding, the early stream shrinks with them, at most as
        # 1/depth, and the norms that read it magnify gradients by as much.
        return 0.0, -0.5 * power - margin, float(power)
    # At initialization a gradient is a sum of random terms, not aligned ones, wherever it is
    # summed over the width into something of fixed size, and in 1/d attention.
    expected = -0.5 * power * head_growth if tensor.largest.scores_only else 0.0
    low = expected - 0.5 * power * _bottleneck(tensor)
    if tensor.largest.scores_only:
        low -= power * (0.15 + 0.5 * tensor.late)
    if tensor.late:
        return expected, low - 1.5 * margin, 1.5 * margin
    return expected, low - margin, expected + margin + 0.15 * power * (expected < 0)


def judge_shares(evidence: Evidence) -> list[Share]:
    structures = [(size, evidence.found.structures[size]) for size in evidence.sizes]
    heads = [(size, site.head_size) for size, s in structures for site in s.attention.values()]
    head_growth = slope(heads) or 0.0
    shares = []
    for name, tensor in evidence.tensors.items():
        if fit := tensor.share:
            scatter = max(fit.scatter, _LEAST_SCATTER * _POWER[tensor.behaviour.style])
            band = _band(tensor, evidence, head_growth)
            shares.append(Share(name, fit.slope, scatter * fit.leverage, *band))
    return shares
