"""Tell the kind of an update that no torch optimizer made, from the update itself."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from mupkit.check.records import Behaviour
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import DEFAULT_UPDATE_MODEL, UPDATE_MODELS
from mupkit.trace.tensor_utils import beside, cosine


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


def read_behaviours(
    weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], falls: Mapping[str, Tensor]
) -> dict[str, Behaviour]:
    """Return the kind of each first update in `falls`. A tiny tensor's is that of most others."""
    large = [name for name in falls if falls[name].numel() >= THRESHOLDS.tiny_tensor_entries]
    kinds = {name: _kind(weights[name], gradients[name], falls[name]) for name in large}
    entrywise = Counter(kind for kind in kinds.values() if not UPDATE_MODELS[kind].spectral)
    usual = max(entrywise, key=entrywise.__getitem__, default=DEFAULT_UPDATE_MODEL)
    return {name: Behaviour(update_model=kinds.get(name, usual)) for name in falls}
