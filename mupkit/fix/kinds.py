"""The kinds of tensors in a checked model: what the script does with each, and what it needs."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from statistics import geometric_mean
from typing import NamedTuple

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import layers_of
from mupkit.check.diagnose.tensor_evidence import TensorEvidence
from mupkit.fix import carriers
from mupkit.fix.corrections import Correction
from mupkit.standalone.patterns import by_pattern, widest_pattern
from mupkit.util import names

_SAME_SIZE = 0.05
_LEAST_DRAWN = 1024  # entries; the size of fewer is too noisy to be recognized later
_OUTSIDE_MODULES = re.compile(r"parameter_\d+")


class Length(NamedTuple):
    """A number that is fixed, or else a multiple of the width."""

    value: Fraction
    grows: bool


class Size(NamedTuple):
    """The root mean square of an init: `at_base` times m^exponent."""

    at_base: float
    exponent: float

    def is_about(self, other: "Size") -> bool:
        is_close = math.isclose(self.at_base, other.at_base, rel_tol=_SAME_SIZE)
        return is_close and self.exponent == other.exponent


@dataclass(frozen=True)
class Kind:
    """Tensors that take one rule."""

    tensors: list[str]
    shape: tuple[Length | None, ...]
    size: Size | None
    """None if it follows no power law."""
    is_constant: bool
    offset: float
    step: str
    correction: Correction
    constants: dict[str, float]
    """The power of each tunable constant that it takes."""
    pattern: str = ""
    count: int | None = None
    group: int | None = None
    """The optimizer's group, if all of them are in one."""

    def differs_only_in_size(self, other: "Kind") -> bool:
        ours, theirs = (astuple(replace(kind, tensors=[], size=None)) for kind in (self, other))
        return ours == theirs


def length_of(by_width: Mapping[int, int]) -> Length | None:
    """Return a number as the widths show it, unless it is neither fixed nor proportional."""
    for grows in (False, True):
        values = {Fraction(length, width if grows else 1) for width, length in by_width.items()}
        if len(values) == 1:
            return Length(values.pop(), grows)
    return None


def _shape(tensor: TensorEvidence) -> tuple[Length | None, ...]:
    """Return the lengths that the rule depends on, which a vocabulary's or a context's are not."""
    uses = list(zip(tensor.largest.uses, tensor.last, strict=True))
    is_inner = bool(uses) and all(use.kind == "matmul" and not last for use, last in uses)
    shapes = {width: reading.shape for width, reading in tensor.readings.items()}
    if len(set(map(len, shapes.values()))) > 1:
        return ()
    axes = range(len(tensor.largest.shape))
    lengths = (length_of({width: shape[axis] for width, shape in shapes.items()}) for axis in axes)
    return tuple(length if length and (length.grows or is_inner) else None for length in lengths)


def _size(tensor: TensorEvidence, base_width: int) -> Size | None:
    exponent = round(4 * (tensor.exponent(lambda reading: reading.rms) or 0.0)) / 4
    sizes = [r.rms * (base_width / width) ** exponent for width, r in tensor.readings.items()]
    if tensor.largest.constant:
        return Size(sizes[-1], exponent)
    is_regular = 0 < max(sizes) < min(sizes) * (1 + 2 * _SAME_SIZE)
    is_matrix = not tensor.is_vector and tensor.largest.size >= _LEAST_DRAWN
    return Size(sizes[-1], exponent) if is_regular and is_matrix else None


def _kind_of(
    tensor: TensorEvidence, base_width: int, correction: Correction, constants: dict[str, float]
) -> Kind:
    reading = tensor.largest
    is_gain = any(use.kind == "gain" for use in reading.uses)
    if tensor.grows and not (reading.constant or is_gain):
        constants = {"init_scale": 1.0} | constants
    # A gain that starts at zero and does not act directly is Gemma's 1 + w.
    acts_beside_one = is_gain and not reading.rms and not any(use.direct for use in reading.uses)
    step = tensor.behaviour.update_model
    return Kind(
        tensors=[tensor.name],
        shape=_shape(tensor),
        size=_size(tensor, base_width),
        is_constant=reading.constant,
        offset=float(acts_beside_one),
        step=step if step in ("adam", "sgd", "muon") else "other",
        correction=correction,
        constants=constants,
    )


def _joined(pattern: str, members: list[Kind], count: int | None) -> Kind:
    """Return one kind for all. Their inits may differ, as where each depends on its layer."""
    first = members[0]
    size = first.size
    sizes = [member.size for member in members if member.size]
    if size and not first.is_constant:
        is_one = len(sizes) == len(members) and all(map(size.is_about, sizes))
        mean = size._replace(at_base=geometric_mean(each.at_base for each in sizes))
        size = mean if is_one else None
    tensors = [name for member in members for name in member.tensors]
    return replace(first, tensors=tensors, size=size, pattern=pattern, count=count)


def _group_of(evidence: Evidence, tensors: list[str]) -> int | None:
    groups = evidence.runs[-1].groups
    indices = {groups[name].index if name in groups else None for name in tensors}
    return indices.pop() if len(indices) == 1 else None


def kinds_of(
    evidence: Evidence, base_width: int, corrections: Mapping[str, Correction]
) -> list[Kind]:
    """Return the kinds of a model's tensors, in the order of their first use."""
    constants = carriers.of_constants(evidence, layers_of(evidence))
    own = {
        name: _kind_of(
            tensor,
            base_width,
            corrections.get(name, Correction()),
            {constant: powers[name] for constant, powers in constants.items() if name in powers},
        )
        for name, tensor in evidence.tensors.items()
        if not _OUTSIDE_MODULES.fullmatch(name)  # no name leads to it
    }
    groups = by_pattern(
        list(own),
        lambda members: all(own[n].differs_only_in_size(own[members[0]]) for n in members),
    )
    # The count of experts, for one, may grow with the width.
    counts = [Counter(map(names.abbreviate, s.tensors)) for s in evidence.structures.values()]
    kinds = []
    for pattern, members in groups.items():
        varies = len({count[names.abbreviate(members[0])] for count in counts}) > 1
        kind = _joined(pattern, [own[n] for n in members], None if varies else len(members))
        kinds.append(replace(kind, group=_group_of(evidence, members)))
    return kinds


class Heads(NamedTuple):
    """The size of one kind of attention's heads, and an attribute that shows it in a model."""

    size: Length | None
    attribute: str | None
    value: Length | None


def heads_of(evidence: Evidence) -> list[Heads]:
    found = []
    for key, widest in evidence.runs[-1].structure.attention.items():
        sites = {w: s.attention[key] for w, s in evidence.structures.items() if key in s.attention}
        sizes = {width: site.head_size for width, site in sites.items()}
        values = {
            name: {width: site.head_attributes.get(name, 0) for width, site in sites.items()}
            for name in widest.head_attributes
        }
        # The size itself comes first, since tensor parallelism may divide a count.
        telling = [name for name in values if values[name] == sizes]
        telling += [n for n in values if all(values[n][w] * sizes[w] == w for w in sites)]
        heads = Heads(length_of(sizes), None, None)
        if telling and (value := length_of(values[telling[0]])):
            heads = heads._replace(attribute=widest_pattern(telling[0]), value=value)
        found.append(heads)
    return list(dict.fromkeys(found))
