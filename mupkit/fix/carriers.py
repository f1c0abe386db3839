"""Which tensors can absorb a multiplier, so that the model needs no hook."""

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Layer
from mupkit.check.records import AttentionReading, Structure
from mupkit.util import names

Carriers = dict[str, float]
"""By tensor, the power of the multiplier that it absorbs. Empty if nothing can absorb it."""


def _bias_of(structure: Structure, weight: str) -> list[str]:
    """Return the bias that is added to a weight's result, if there is one."""
    beside = [n for n in structure.tensors if n != weight and names.owner(n) == names.owner(weight)]
    if len(beside) > 1:  # several layers in one module, as in nn.MultiheadAttention
        beside = [name for name in beside if name == "bias".join(weight.rsplit("weight", 1))]
    return [name for name in beside if len(structure.tensors[name].shape) == 1]


def _with_bias(structure: Structure, weight: str, power: float = 1.0) -> Carriers:
    return dict.fromkeys([weight, *_bias_of(structure, weight)], power)


def of_attention(structure: Structure, site: AttentionReading) -> Carriers:
    """Return the queries' own weight or gain, or else a fused weight and what undoes its values."""
    own = [name for name in site.projections if structure.tensors[name].scores_only]
    for choices in (own, list(site.gains)):
        if choices:
            return _with_bias(structure, choices[0], 1 / choices.count(choices[0]))
    if not (site.projections and site.outputs):
        return {}
    fused = site.projections[0]
    power = 1 / site.projections.count(fused)
    return _with_bias(structure, fused, power) | dict.fromkeys(site.outputs, -power)


def of_layer(layer: Layer) -> Carriers:
    """Return what scales one use of a tensor, and leaves its other uses as they are."""
    uses = layer.tensor.largest.uses
    if len(uses) == 1:
        return {layer.tensor.name: 1.0}
    before_readout = [name for use in uses for name in use.norm_before]
    if layer.use.norm_before:
        return dict.fromkeys(before_readout, 1.0)
    if before_readout and len(uses) == 2:
        return {layer.tensor.name: 1.0} | dict.fromkeys(before_readout, -1.0)
    return {}


def _all_or_none(parts: list[Carriers]) -> Carriers:
    return {name: power for part in parts for name, power in part.items()} if all(parts) else {}


def of_constants(evidence: Evidence, layers: list[Layer]) -> dict[str, Carriers]:
    """Return the carriers of each multiplier that a sweep may tune."""
    structure = evidence.runs[-1].structure

    def with_bias(layer: Layer) -> Carriers:
        in_module = (n for n in structure.tensors if names.owner(n) == layer.use.module)
        biases = [n for n in in_module if [u.kind for u in structure.tensors[n].uses] == ["bias"]]
        return of_layer(layer) and of_layer(layer) | dict.fromkeys(biases[:1], 1.0)

    growing = [layer for layer in layers if layer.tensor.grows]
    tables = [layer for layer in growing if layer.use.kind == "lookup"]
    inputs = [
        x for x in growing if x.use.kind == "matmul" and not (x.usual_a or x.tensor.is_hidden)
    ]
    embeddings = [*map(of_layer, tables)] or [*map(with_bias, inputs[:1])]
    attention = [of_attention(structure, site) for site in structure.attention.values()]
    return {
        "embedding_mult": _all_or_none(embeddings),
        "attention_mult": _all_or_none(attention),
        "output_mult": _all_or_none([with_bias(layer) for layer in layers if layer.usual_a]),
    }
