"""The exponents that a tensor's share of the loss change may have under muP."""

from dataclasses import dataclass

from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.fit import slope
from mupkit.check.diagnose.products import growing_products
from mupkit.check.records import Axis
from mupkit.check.thresholds import THRESHOLDS


@dataclass(frozen=True)
class Share:
    """One row of a report's table of tensors."""

    tensor: str
    exponent: float
    error: float
    expected: float
    low: float
    high: float
    axis: Axis | None = None
    """None in a report of version 1."""

    @property
    def excess(self) -> float:
        """How far outside the band the exponent lies; negative inside it."""
        return max(self.exponent - self.high, self.low - self.exponent)

    def bears_out(self, error: float) -> bool:
        """Whether it is nearer to where an error of this size would put it than to muP's."""
        return (self.exponent - self.expected) / error > 0.5


def _bottleneck(tensor: TensorEvidence) -> bool:
    """An inner tensor whose outputs do not keep pace with the width, such as a router."""
    outputs = tensor.exponent(
        lambda r: r.size / next((use.fan_in for use in r.uses if use.kind == "matmul"), 1)
    )
    return (outputs or 0.0) < THRESHOLDS.bottleneck_exponent and not any(tensor.last)


def _follows_readout(tensor: TensorEvidence) -> bool:
    """A gain or a matrix of fixed size that acts on the logits, which start as width^-0.5."""
    uses = zip(tensor.largest.uses, tensor.last, strict=True)
    return not tensor.grows and any(last and use.kind in ("gain", "matmul") for use, last in uses)


def _is_latent(tensor: TensorEvidence) -> bool:
    """An inner layer that starts as a readout does, and whose fixed-size result is read next."""
    kinds = {tuple(use.kind for use in reading.uses) for reading in tensor.readings.values()}
    if kinds != {("matmul",)} or not (tensor.is_hidden and _bottleneck(tensor)):
        return False
    fixed = set.intersection(*({*r.uses[0].next_fan_ins} for r in tensor.readings.values()))
    fan_in = tensor.exponent(lambda r: r.uses[0].fan_in) or 0.0
    size = tensor.exponent(lambda r: r.uses[0].multiplier * r.rms) or 0.0
    return bool(fixed) and size < -fan_in / 2 - THRESHOLDS.exponent_tolerance


def _band(
    tensor: TensorEvidence, axis: Axis, head_growth: float, latents: int
) -> tuple[float, float, float]:
    """The expected exponent, the lowest and the highest.

    Where the step is proportional to the gradient, a share goes as its square: `power` is 2.
    """
    power, slack = tensor.behaviour.model.power, THRESHOLDS.attention_share_slack
    margin = THRESHOLDS.wider_share_margins.get(
        tensor.behaviour.update_model, THRESHOLDS.share_margin
    )
    if axis == "depth":
        # While the branches outweigh the embedding, the early stream shrinks with them, at most as
        # 1/depth, and the norms that read it magnify gradients by as much.
        return 0.0, -0.5 * power - margin, float(power)
    # At initialization a gradient is a sum of random terms, not aligned ones, wherever it is
    # summed over the width into something of fixed size, and in 1/d attention.
    expected = -0.5 * power * head_growth if tensor.largest.scores_only else 0.0
    low = expected - (0.5 * power if _bottleneck(tensor) or _follows_readout(tensor) else 0.0)
    # A latent starts small for the layers after it, and gives such a sum to those before it.
    low -= 0.5 * power * latents
    if tensor.largest.scores_only:
        low -= power * (slack + (0.5 if tensor.late else 0.0))
    if tensor.late:
        margin *= THRESHOLDS.late_margin_factor
        return expected, low - margin, margin
    return expected, low - margin, expected + margin + (slack * power if expected < 0 else 0.0)


def _widening(tensor: TensorEvidence, evidence: Evidence, damped: dict[int, float]) -> list[float]:
    """Exponents by which a share may move for reasons that are no fault of its own."""
    # The gradient behind a zero init is proportional to steps that eps may have damped.
    moves = [sum(exponent for delay, exponent in damped.items() if delay < tensor.delay)]
    if not tensor.rescaled and tensor.behaviour.model.power == 1:
        moves.append(tensor.backward)
    if tensor.experts > 0:
        # Experts divide the effect among them. Under SGD, a batch that is small for their count
        # leaves each one a few tokens, whose gradients do not average out.
        power = tensor.behaviour.model.power
        moves += [-tensor.experts * (power - tensor.is_fused), tensor.experts * (power - 1)]
    if any(use.kind == "lookup" for use in tensor.largest.uses):
        moves.append(evidence.embedding_lr_exponent)
    return moves


def judge_shares(evidence: Evidence) -> list[Share]:
    structures = evidence.structures.items()
    heads = [(size, site.head_size) for size, s in structures for site in s.attention.values()]
    head_growth = slope(heads) or 0.0
    latents = sum(map(_is_latent, evidence.tensors.values()))
    # A mean of random products starts small, as a latent does.
    latents += bool(growing_products(evidence))
    latents = min(latents, THRESHOLDS.max_latents)
    damped: dict[int, float] = {}
    for tensor in evidence.tensors.values():
        exponent = slope((size, update.damping) for size, update in tensor.usual_updates) or 0.0
        damped[tensor.delay] = min(exponent, damped.get(tensor.delay, 0.0))
    shares: dict[str, Share] = {}
    for tensor in evidence.tensors.values():
        if (line := tensor.share) and tensor.label not in shares:
            scatter = max(line.scatter, THRESHOLDS.min_scatter * tensor.behaviour.model.power)
            expected, low, high = _band(tensor, evidence.axis, head_growth, latents)
            for move in _widening(tensor, evidence, damped):
                low, high = low + min(move, 0.0), high + max(move, 0.0)
            fitted = line.exponent, line.leverage * scatter
            shares[tensor.label] = Share(tensor.label, *fitted, expected, low, high, evidence.axis)
    return list(shares.values())
