"""Write the kinds of a model's tensors as a plan for every width."""

from collections.abc import Iterator, Sequence

from mupkit.fix.kinds import Heads, Kind, Length
from mupkit.standalone.launcher import OPTIONS
from mupkit.standalone.writer import PlanText, rule_text

CONSTANTS = [name for name in OPTIONS if name != "width"]


def power(base: str, exponent: float) -> str:
    """Write a power as Python does; "" for 1."""
    exponent = round(exponent, 4)
    return {0.0: "", 1.0: base}.get(exponent, f"{base}**{exponent:g}")


def _product(*factors: str) -> str:
    return " * ".join(filter(None, factors))


def _length(length: Length | None) -> str:
    if length is None:
        return "None"
    value, grows = length
    if not grows:
        return str(value)
    times = "width" if value.numerator == 1 else f"{value.numerator} * width"
    return times if value.denominator == 1 else f"{times} / {value.denominator}"


def _about(kind: Kind) -> Iterator[str]:
    """Yield the fields that describe the tensors as the script has them."""
    yield f"({', '.join(map(_length, kind.shape))}{',' if len(kind.shape) == 1 else ''})"
    if kind.count != 1:
        yield f"count={kind.count}"
    if kind.size:
        size = _product(f"{kind.size.at_base:.3g}", power("m", kind.size.exponent))
        yield f"{'constant' if kind.is_constant else 'drawn'}={size}"
    if kind.offset:
        yield f"offset={kind.offset:g}"
    if kind.step != "adam":
        yield f"step={kind.step!r}"
    if kind.group != 0:
        yield f"group={kind.group}"


def _rule(kind: Kind) -> str:
    constants = {name: power(name, exponent) for name, exponent in kind.constants.items()}
    factors = {key: power("m", exponent) for key, exponent in vars(kind.correction).items()}
    factors["init"] = _product(constants.pop("init_scale", ""), factors["init"])
    absorbed = _product(*constants.values(), factors.pop("fold"))
    fields = [f"{key}={factor}" for key, factor in factors.items() if factor]
    return rule_text([kind.pattern], list(_about(kind)), fields, absorbed)


def _unseen_heads(heads: Sequence[Heads]) -> Iterator[str]:
    """Yield how the heads must grow, where no attribute shows it."""
    for size in dict.fromkeys(each.size for each in heads if not each.attribute):
        yield f"have the size {_length(size)}" if size else "grow as they did in the check"


def _unseen(kinds: Sequence[Kind], heads: Sequence[Heads]) -> Iterator[str]:
    for grown in _unseen_heads(heads):
        yield f"attention's heads {grown}"
    if any(kind.correction for kind in kinds):
        yield "the script's init and multipliers scale with the width as they did in the check"


def plan_notes(kinds: Sequence[Kind], heads: Sequence[Heads]) -> Iterator[str]:
    """Yield what the plan assumes and cannot verify, and what it cannot do."""
    for grown in _unseen_heads(heads):
        yield (
            f"Attention's heads must {grown}. The attention scale depends on that, and the model "
            "has no attribute that shows it."
        )
    if missing := [name for name in CONSTANTS if not any(name in k.constants for k in kinds)]:
        yield f"{', '.join(missing)} cannot be set, since this model has no weight to absorb that."


def plan_text(
    kinds: Sequence[Kind], heads: Sequence[Heads], base_width: int, checked: str
) -> PlanText:
    """`checked` is a sentence on how the plan did in its own check."""
    return PlanText(
        summary=f"muP for one model at any width, tuned at width {base_width}. `mupkit fix` wrote "
        f"it from a check of the training command. {checked}",
        base_width=base_width,
        notes=list(plan_notes(kinds, heads)),
        unseen=list(_unseen(kinds, heads)),
        constants=[name for name in CONSTANTS if any(name in kind.constants for kind in kinds)],
        rules=[_rule(kind) for kind in kinds],
        heads={each.attribute: _length(each.value) for each in heads if each.attribute},
    )
