"""Tell the kind of an update that no torch optimizer made, from the update itself."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from statistics import median

import torch
from torch import Tensor

from mupkit.check.records import Behaviour
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import DEFAULT_UPDATE_MODEL, NORMALIZED, ROTATED, UPDATE_MODELS
from mupkit.trace.tensor_utils import beside, cosine

FirstStep = tuple[Tensor, Tensor, Tensor]
"""A weight, its gradient, and how far it fell."""


def _kind(weight: Tensor, gradient: Tensor, fall: Tensor) -> str:
    flat_weight, flat_gradient = weight.flatten().double(), gradient.flatten().double()
    beside_decay = beside(fall.flatten().double(), flat_weight)
    along_gradient, along_signs = (
        cosine(beside_decay, beside(direction, flat_weight))
        for direction in (flat_gradient, flat_gradient.sign())
    )
    if along_gradient > max(along_signs, THRESHOLDS.rounded_proportional_cosine):
        return "sgd"
    mixes_entries = UPDATE_MODELS["muon"].matches(gradient, -fall, -fall)
    if mixes_entries and along_signs < THRESHOLDS.rounded_proportional_cosine:
        return "muon"
    return DEFAULT_UPDATE_MODEL


def _descent(gradient: Tensor, fall: Tensor) -> float:
    """Return a step's descent over the most that one of its spectral norm can make."""
    gradient, fall = (tensor.flatten(1).double() for tensor in (gradient, fall))
    most = torch.linalg.matrix_norm(fall, 2) * torch.linalg.matrix_norm(gradient, "nuc")
    return float((gradient * fall).sum() / most)


def _count_repeats(numbers: Iterable[float]) -> int:
    pairs = pairwise(sorted(numbers))
    return sum(math.isclose(*pair, rel_tol=THRESHOLDS.same_rate) for pair in pairs)


def _are_normalized(steps: list[FirstStep]) -> bool:
    """Whether steps along the gradient have a fixed size, and are no fixed multiple of it.

    Tensors share learning rates, so the one that is fixed comes out the same in several.
    """
    multiples, norms, sizes = [], [], []
    for step in steps:
        weight, gradient, fall = (tensor.flatten().double() for tensor in step)
        direction = beside(gradient, weight)
        multiples.append(float(direction.dot(fall) / direction.dot(direction)))
        norms.append(multiples[-1] * float(gradient.norm()))
        sizes.append(norms[-1] / math.sqrt(len(gradient)))
    repeats = max(_count_repeats(norms), _count_repeats(sizes))
    return repeats > max(_count_repeats(multiples), len(steps) / 4)


def read_behaviours(
    weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], falls: Mapping[str, Tensor]
) -> dict[str, Behaviour]:
    """Return the kind of each first update in `falls`. A tiny tensor's is that of most others."""
    large = [name for name in falls if falls[name].numel() >= THRESHOLDS.tiny_tensor_entries]
    kinds = {name: _kind(weights[name], gradients[name], falls[name]) for name in large}
    along, mixing = ([n for n in large if kinds[n] == kind] for kind in ("sgd", "muon"))
    if _are_normalized([(weights[name], gradients[name], falls[name]) for name in along]):
        kinds |= dict.fromkeys(along, NORMALIZED)
    descents = [_descent(gradients[name], falls[name]) for name in mixing]
    if descents and median(descents) < THRESHOLDS.orthogonal_descent:
        kinds |= dict.fromkeys(mixing, ROTATED)
    entrywise = Counter(kind for name, kind in kinds.items() if name not in mixing)
    usual = max(entrywise, key=entrywise.__getitem__, default=DEFAULT_UPDATE_MODEL)
    return {name: Behaviour(update_model=kinds.get(name, usual)) for name in falls}
