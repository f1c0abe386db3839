"""Find experts that are modules of their own, and whose count grows with the width."""

from collections import defaultdict

from mupkit.scaling.plan.model_trace import ModelTrace
from mupkit.trace.graph import Op
from mupkit.trace.identity import Pairing, Shapes
from mupkit.trace.uses import later_labels


def expert_stacks(base: ModelTrace, second: ModelTrace) -> set[str]:
    """Return the containers that gain children, none of which reads another's result."""
    more, fewer = sorted((base, second), key=lambda traced: -len(traced.shapes))
    ids = Pairing(more.shapes, fewer.shapes).ids
    blocks: dict[str, dict[Op, int]] = defaultdict(dict)
    for op, use in more.layers.items():
        if use.parameter in ids:
            blocks[ids[use.parameter].stack][op] = ids[use.parameter].block
    stacks = set()
    for stack, labels in blocks.items():
        assert more.tape
        later = later_labels(more.tape, labels)
        if len(set(labels.values())) > 1 and all(later[op] <= {b} for op, b in labels.items()):
            stacks.add(stack)
    return stacks


def _expert(name: str, stack: str) -> str | None:
    if not name.startswith(f"{stack}."):
        return None
    return name.removeprefix(f"{stack}.").partition(".")[0]


def outside(stacks: set[str], shapes: Shapes) -> Shapes:
    return {n: shape for n, shape in shapes.items() if not any(_expert(n, s) for s in stacks)}


def growth(stacks: set[str], target: Shapes, base: Shapes) -> dict[str, float]:
    """Return, by tensor of an expert, the count of experts over the base model's."""
    ratios: dict[str, float] = {}
    for stack in stacks:
        now, then = ({_expert(name, stack) for name in side} - {None} for side in (target, base))
        ratios |= {name: len(now) / len(then) for name in target if _expert(name, stack)}
    return ratios
